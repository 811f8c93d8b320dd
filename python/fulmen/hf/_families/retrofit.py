"""Gives indexers to a model that has none."""

import struct
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._format.config import (
    ROTATION,
    IndexerConfig,
    new_indexer,
    rounded,
    selection_of,
    states_rotation,
)
from ...nn._candidates import Candidates
from ...nn._config import SelectionConfig
from ...nn._indexer import LightningIndexer
from ...nn._step import Index
from .._errors import refusal, refuse_where
from .._inputs.call import LayerCall
from .._inputs.masks import Padding, without_gaps
from .._peft import in_effect
from .base import Family, LayerPlan
from .recurrent import ByDocument, recurrent_layers

START_SCALE = 0.1  # of new matrices, since a short warm-up never unlearns their noise


class IndexKeys(NamedTuple):
    """The indexer's part of the layer's cache."""

    layer: LayerCall
    real_keys: Tensor | None  # [B,keys]: their places, if padding lies between them

    def append_index_keys(self, k: Tensor) -> Tensor:
        layer, call, keys = self.layer, self.layer.call, self.layer.operands.k.shape[1]
        if layer.cache_layer is not None:
            k = layer.cache_layer.append_index_keys(k, call.past, layer.dropped, call.config)
        if k.shape[1] != keys:
            raise ValueError(
                f"fulmen.hf: layer {layer.number} attends to {keys} keys, but its indexer has "
                f"{k.shape[1]}"
            )
        return k if self.real_keys is None else _gathered(k, self.real_keys)


def _gathered(keys: Tensor, places: Tensor) -> Tensor:
    return keys[torch.arange(len(keys), device=keys.device)[:, None], places]


class Retrofit(Family):
    first_stage, makes_indexers = "warmup", True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.recurrent = recurrent_layers(self.decoder)

    def plan(self, layer: LayerCall, selection: SelectionConfig) -> LayerPlan:
        operands, padding, places = layer.operands, layer.call.padding, None
        ranges, keys = self.visible(layer, layer.mask), operands.k.shape[1]
        if padding.real_keys is not None:
            assert ranges is not None
            real = padding.real_keys[:, layer.dropped :][:, :keys]
            places, ranges = without_gaps(real.to(operands.k.device), ranges)
            k, v = _gathered(operands.k, places), _gathered(operands.v, places)
            operands = operands._replace(k=k, v=v)
        return LayerPlan(
            operands if ranges is None else operands._replace(key_range=ranges),
            Candidates(selection, keys, ranges, padding.max_keys, seed=layer.number),
            None if layer.cache is None and places is None else IndexKeys(layer, places),
            shows_tokens=True,
        )

    def project(self, indexer: LightningIndexer, layer: LayerCall, keys_only: bool) -> Index:
        call, dtype, x = layer.call, layer.operands.q.dtype, layer.x
        x = x if x.dtype == (own := indexer.k_norm.weight.dtype) else x.to(own)
        rope = call.angles(x) if call.config.rope_dim else None
        q, k, w = indexer(x, rope=rope, keys_only=keys_only)
        return q if keys_only else rounded(q, dtype, call.config), rounded(k, dtype, call.config), w

    def config_with(self, config: IndexerConfig | None, changes: dict[str, Any]) -> IndexerConfig:
        if config is None:
            return IndexerConfig.recommended(self.config, **changes)
        return replace(config, **changes)

    def selection(self, config: IndexerConfig) -> SelectionConfig:
        kinds, owners = getattr(self.config, "layer_types", None), self._owners(config)
        if kinds and any(kinds[layer] != kinds[owner] for layer, owner in owners.items()):
            raise refusal("share_every over layers that have different windows")
        return selection_of(config)

    def check_batch(self, padding: Padding) -> None:
        if self.recurrent and padding.is_packed is not None and torch.compiler.is_compiling():
            refuse_where(padding.is_packed, "packed input to compiled recurrent layers")

    def _owners(self, config: IndexerConfig) -> dict[int, int]:
        numbers = list(self.layers)
        return {n: numbers[i - i % config.share_every] for i, n in enumerate(numbers)}

    def _new_indexer(
        self, config: IndexerConfig, device: str, dtype: torch.dtype | None = None
    ) -> nn.Module:
        indexer = new_indexer(config, self.description["hidden_size"], device, dtype)
        for matrix in (p for p in indexer.parameters() if p.dim() == 2):
            matrix.detach().mul_(START_SCALE)
        stated = list(struct.pack("<2d", config.rope_dim, config.rope_base))
        rotation = torch.tensor(stated, dtype=torch.uint8, device=device)
        indexer.register_buffer(ROTATION, rotation if states_rotation(config) else None)
        return indexer

    def make_indexers(self, config: IndexerConfig) -> dict[int, nn.Module]:
        self.set_owners(self._owners(config))
        dtype = torch.promote_types(self.model.dtype, torch.float32)  # small steps vanish in bf16
        return {
            n: self._new_indexer(config, "cpu", dtype).to(next(self.layers[n].parameters()).device)
            for n in dict.fromkeys(self.owners.values())
        }

    def weight_shapes(self, config: IndexerConfig) -> dict[str, list[int]]:
        weights = list(self._new_indexer(config, "meta").named_parameters())
        numbers = set(self._owners(config).values())
        return {f"layers.{n}.{name}": list(t.shape) for n in numbers for name, t in weights}

    def reshape(self, indexers: nn.ModuleDict, config: IndexerConfig) -> None:
        """Each parameter stays the same object, since an optimizer may hold it."""
        indexer: Any
        for indexer in indexers.values():
            like = indexer.wk.weight
            with torch.random.fork_rng([]):
                form = self._new_indexer(config, "cpu", like.dtype).to(like.device)
            form.requires_grad_(like.requires_grad).train(indexer.training)
            for name, part in form.named_children():
                old = getattr(indexer, name)
                if _shapes(old) != _shapes(part):
                    for key, new in list(part.named_parameters()):
                        if (kept := getattr(old, key)) is not None:
                            kept.data = kept.data if kept.shape == new.shape else new.data
                            kept.grad = None
                            setattr(part, key, kept)
                    setattr(indexer, name, part)
            for name in (
                "num_heads",
                "head_dim",
                "rope_dim",
                "rope_base",
                "normalize_input",
                ROTATION,
            ):
                setattr(indexer, name, getattr(form, name))

    def is_trained(self) -> bool:
        """A bias starts as ones, and version 1 has none."""
        projections = (in_effect(self.layers[n].indexer).weights_proj for n in self.owners.values())
        return any(each.bias is None or bool((each.bias != 1).any()) for each in projections)

    def install(self, indexers: nn.ModuleDict) -> None:
        super().install(indexers)
        for number, indexer in indexers.items():
            self.layers[int(number)].indexer = indexer.train(self.layers[int(number)].training)
        for module in self.recurrent:
            self.replace(module, "forward", ByDocument(module))

    def remove(self) -> None:
        super().remove()
        for number in set(self.owners.values()):
            del self.layers[number].indexer


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}
