"""What the families with indexers of their own share.

A layer's forward would call its indexer, which scores every pair at once, and then build a mask of
that size. So the indexer's forward selects nothing here, and the attention function does its work.
"""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._format.config import IndexerConfig, rounded, version_1_settings
from ..._ranges import INT32_MAX
from ..._rows import with_summed_gradient
from ...nn._candidates import Candidates
from ...nn._config import SelectionConfig
from ...nn._step import Index, Operands
from .._errors import refusal
from .._inputs.cache import missing_keys
from .._inputs.call import LAYER, LayerCall
from .._inputs.masks import Padding
from .._peft import as_plain
from .base import Family, Finish, LayerPlan
from .quantized import dequantize, matrix_of, narrowed, widen

# The settings that only new indexers can change.
AS_THE_MODEL = ("rope_dim", "rope_base", "normalize_input", "block_size", "loss_skips_last")


def select_nothing(hidden_states: Tensor, **options: Any) -> Tensor:
    options[LAYER].q_input = options.get("q_resid")
    return hidden_states.new_empty(len(hidden_states), 0, 0, dtype=torch.long)


def keep_latent(latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for MLA's expand_kv. A cache gives the two joined already."""
    k = torch.cat([latent, k_rope.to(latent.dtype)], -1) if k_rope.shape[-1] else latent
    return k, k


def head_weights(projection: Any, x: Tensor, q: Tensor) -> Tensor:
    w = projection(x.to(projection.weight.dtype))
    return w.to(torch.promote_types(w.dtype, torch.float32)) * (q.shape[2] * q.shape[3]) ** -0.5


class OwnCache:
    """The projection has stored the keys already, in the model's own layout."""

    def append_index_keys(self, k: Tensor) -> Tensor:
        return k


class Native(Family):
    first_stage, makes_indexers = "sparse", False
    block_size = 1  # of the indexer's keys, in a candidate
    keep_last = 0  # the model's own
    # In the model's config.
    HEADS, HEAD_DIM, TOPK = "index_n_heads", "index_head_dim", "index_topk"
    INDEXED = "indexed_attention"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.own_topk = getattr(self.config, self.TOPK)
        self.own_dtypes: dict[str, torch.dtype] = {}  # of an indexer's weights that train in fp32
        classes = type(next(iter(self.layers.values()))).__mro__
        self.source_name = next(c.__module__ for c in classes if ".modeling_" in c.__module__)
        owners, owner = {}, None
        for number in self.layers:
            if self.config.layer_types[number] == self.INDEXED:
                owner = owner if self.holder(number).indexer is None else number
                if owner is None:
                    raise refusal("a layer that shares an indexer, with none before it,")
                owners[number] = owner
        if not owners:
            raise refusal(f"a {self.config.model_type} in which no layer has an indexer")
        self.set_owners(owners)

    @property
    def source(self) -> Any:
        """The model's own file, whose helpers decide its rotations and its cache's layout."""
        return sys.modules[self.source_name]

    def own_config(self) -> IndexerConfig:
        heads, dim = getattr(self.config, self.HEADS), getattr(self.config, self.HEAD_DIM)
        own: Any = version_1_settings(0) | {"keep_last": self.keep_last}
        return IndexerConfig(num_heads=heads, head_dim=dim, topk=self.own_topk, **own)

    def config_with(self, config: IndexerConfig | None, changes: dict[str, Any]) -> IndexerConfig:
        return replace(config or self.own_config(), **changes)

    def selection(self, config: IndexerConfig) -> SelectionConfig:
        own, config = self.own_config(), config.resolved()
        if (config.num_heads, config.head_dim) != (own.num_heads, own.head_dim):
            raise ValueError(
                f"fulmen.hf: num_heads and head_dim should be those of the model's own indexers, "
                f"{own.num_heads} and {own.head_dim}, got {config.num_heads} and {config.head_dim}"
            )
        for name in (*AS_THE_MODEL, "share_every", "tail"):
            if getattr(config, name) != getattr(own, name):
                raise refusal(f"another {name} for a model that has its own indexers")
        first, last, size = config.keep_first or 0, config.keep_last or 0, self.block_size
        if first + last > (most := config.topk // self.topk_unit):
            raise ValueError(
                f"fulmen.hf: keep_first + keep_last should be at most {most}, got {first + last}"
            )
        topk = min(most * size, INT32_MAX)
        return SelectionConfig(
            topk=topk, keep_first=first * size, keep_last=last * size, block_size=size
        )

    def check_batch(self, padding: Padding) -> None:
        super().check_batch(padding)
        if padding.real_keys is not None:
            raise refusal("padding between tokens, in a model that has its own indexers,")

    def opens_plainly(self, config: IndexerConfig, stage: str) -> bool:
        config = config.resolved()
        acting = config.keep_first, config.keep_last, config.quantize, config.hadamard
        return stage == "sparse" and acting == (0, self.keep_last, None, False)

    def publish(self, config: IndexerConfig, stage: str) -> None:
        super().publish(config, stage)
        setattr(self.config, self.TOPK, config.topk)

    def make_indexers(self, config: IndexerConfig) -> dict[int, nn.Module]:
        own = {n: self.holder(n).indexer for n in sorted(set(self.owners.values()))}
        for indexer in own.values() if hasattr(self.model, "hf_quantizer") else ():
            dequantize(indexer, self.model)
        return own

    def weight_shapes(self, config: IndexerConfig) -> dict[str, list[int]]:
        return {
            f"layers.{number}.{name}": list(weight.shape)
            for number, indexer in self.make_indexers(config).items()
            for name, weight in as_plain(indexer).state_dict().items()
        }

    def make_trainable(self, indexers: nn.ModuleDict) -> None:
        for indexer in indexers.values():
            self.own_dtypes |= widen(indexer)

    def absorbs(self, module: Any) -> bool:
        return hasattr(module, "expand_kv")

    def stand_ins(self, indexers: nn.ModuleDict) -> list[tuple[nn.Module, str, Any]]:
        """Methods to replace on these instances."""
        latent = [layer for layer in self.layers.values() if self.absorbs(layer)]
        return [
            *((indexer, "forward", select_nothing) for indexer in indexers.values()),
            *((layer, "expand_kv", keep_latent) for layer in latent),
        ]

    def install(self, indexers: nn.ModuleDict) -> None:
        super().install(indexers)
        for module, method, stand_in in self.stand_ins(indexers):
            # A user's hooks on an indexer should not see its stand-in's empty selection.
            for name in (method, "_call_impl") if method == "forward" else (method,):
                self.replace(module, name, stand_in)

    def remove(self) -> None:
        super().remove()
        setattr(self.config, self.TOPK, self.own_topk)
        for number in set(self.owners.values()):  # PEFT may have copied one
            for module in self.holder(number).indexer.modules():
                if vars(module).pop("_call_impl", None) is not None:
                    del module.forward
            for name, parameter in self.holder(number).indexer.named_parameters():
                parameter.data = parameter.data.to(self.own_dtypes.get(name, parameter.dtype))

    def project(self, indexer: Any, layer: LayerCall, keys_only: bool) -> Index:
        if layer.cache_layer is not None and not torch.compiler.is_compiling():
            if "indexer" not in layer.cache_layer.compressed_states and layer.call.past > 0:
                raise missing_keys(int(layer.call.past), 0)
            layer.cache_layer.check_rounding(layer.call.past, layer.call.config)
        if self.own_dtypes and not torch.compiler.is_compiling():  # which takes the fp32 weights
            indexer = narrowed(indexer, self.own_dtypes)
        dtype = next(m.weight.dtype for m in indexer.children() if hasattr(m, "in_features"))
        q_input = None if layer.q_input is None else layer.q_input.detach().to(dtype)
        q, k, w = self.run_indexer(indexer, layer.x.detach().to(dtype), q_input, layer)
        return rounded_for(layer, q), k, w

    def run_indexer(
        self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall
    ) -> Index:
        """q, a key for each candidate (those in the cache too), and w."""
        raise NotImplementedError

    def candidates(
        self, layer: LayerCall, operands: Operands, selection: SelectionConfig
    ) -> Candidates:
        keys, longest = operands.k.shape[1], layer.call.padding.max_keys
        return Candidates(selection, keys, operands.key_range, longest)

    def plan(self, layer: LayerCall, selection: SelectionConfig) -> LayerPlan:
        if layer.call.stage == "dense":  # which adds no indexer keys, and should leave no gap
            getattr(layer.cache_layer, "compressed_states", {}).pop("indexer", None)
        operands, finish = self.operands(layer)
        candidates = self.candidates(layer, operands, selection)
        return LayerPlan(operands, candidates, None if layer.cache is None else OwnCache(), finish)

    def operands(self, layer: LayerCall) -> tuple[Operands, Finish]:
        module, number = layer.module, layer.number
        ranges = self.visible(layer, None if number in self.owners else layer.mask)
        operands = layer.operands._replace(key_range=ranges)
        if not self.absorbs(module):
            return operands, None

        q, k, rank = operands.q, operands.k, module.kv_lora_rank
        if layer.call.stage != "sparse" or number not in self.owners:
            # Over every key, expanded heads are a third of the work.
            latent = k.transpose(1, 2)
            expanded = type(module).expand_kv(module, latent[..., :rank], latent[..., rank:])
            k, v = (t.transpose(1, 2).to(q.dtype) for t in expanded)
            return operands._replace(k=k, v=v), None
        # Absorbed, there is one key head to gather, whose start is the value.
        sizes = [module.qk_nope_head_dim, module.v_head_dim]
        to_key, to_value = (
            matrix_of(module.kv_b_proj, k).unflatten(0, (-1, sum(sizes))).split(sizes, 1)
        )
        if (group := self.head_group(number, q)) is not None:  # as kv_b_proj would have seen to
            k = torch.cat([with_summed_gradient(k[..., :rank], group), k[..., rank:]], -1)
        q_plain, q_rope = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
        q = torch.cat([torch.einsum("bshd,hdr->bshr", q_plain, to_key), q_rope], -1)
        absorbed = operands._replace(q=q, k=k, v=k, value_dim=rank)
        return absorbed, lambda out: torch.einsum("bshr,hdr->bshd", out, to_value)


def rounded_for(layer: LayerCall, x: Tensor) -> Tensor:
    return rounded(x, layer.operands.q.dtype, layer.call.config)


def with_stored(
    k: Tensor, counts: Tensor, layer: LayerCall, group_size: int = 1, **pooling: Tensor
) -> Tensor:
    """Adds an indexer's new keys to the cache, in the model's own layout, and returns them all.
    `counts` is the model's running count of real tokens."""
    k = rounded_for(layer, k)
    if layer.cache is None:
        return k
    length, rest = layer.call.length, {name: t.detach() for name, t in pooling.items()}
    known = layer.cache.update_compressed_states(
        k.detach(), layer.number, counts, length, group_size=group_size, **rest
    ).to(k.dtype)
    if not k.requires_grad:
        return known
    first = counts[:, -length - 1, None] // group_size
    places = first + torch.arange(k.shape[1], device=k.device)
    return known.scatter(1, places[..., None].expand_as(k), k)
