"""One attention layer's step: project, append, select, attend.

The layer keeps its own forward, and reaches this file through transformers' AttentionInterface.
For a model with new indexers, `family.attend` and `family.project` are the two functions below that
say so.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import AttentionInterface, AttentionMaskInterface

from ..._attention import merge_attention
from ..._tracing import is_exporting
from ...nn._candidates import Candidates, tokens_or_blocks
from ...nn._indexer import as_served
from ...nn._inference import Index, attend, select
from ...nn._mask import Mask
from .._errors import refusal
from .cache import LAYER
from .dropout import with_dropout
from .masks import in_chunks, key_ranges_of_mask, within, without_gaps
from .step import decode_token

IMPLEMENTATION = "fulmen"
VARIANTS = {"softcap": "a soft cap on the logits (softcap)", "position_bias": "a position bias"}
MOST_SLOTS = 2**24  # of one table of indices; a longer prompt goes in parts


@dataclass
class LayerCall:
    """One call of an attention layer. The attention function is given neither the layer's input
    nor the cache, so a hook sends this down the layer's **kwargs."""

    call: Any
    module: Any
    number: int
    x: Tensor
    arguments: dict[str, Any]
    cache: Any
    cache_layer: Any = None
    q_input: Any = None  # the query's latent, which a layer hands to its own indexer
    needs_queries: bool = True  # the indexer's, or else only its keys
    real_keys: Tensor | None = None  # [B,keys]: their places, if padding lies between them
    # The rest is what the attention function is given; q, k and v are [B,S,heads,dim].
    qkv: Any = None
    mask: Any = None
    scale: float = 1.0
    sink: Tensor | None = None
    dropout: float = 0.0

    @property
    def owner(self) -> int | None:
        """The layer whose indexer serves this one."""
        return None if self.call.stage == "dense" else self.call.family.owners.get(self.number)

    @property
    def dropped(self) -> int:
        return self.call.dropped(self.number, self.qkv[1].shape[1])

    def visible(self, mask: Tensor | None) -> Tensor | None:
        """Each query's range of this layer's keys, under the model's `mask`. None is causal."""
        padding, family = self.call.padding, self.call.family
        ranges: Tensor | None
        if padding.is_packed is not None and self.number in family.chunked:
            ranges = in_chunks(padding.key_range, family.config.attention_chunk_size)
        else:
            ranges = within(padding.key_range, mask)
        return None if ranges is None else (ranges - self.dropped).to(self.x.device)

    def served(self, x: Tensor) -> Tensor:
        """An indexer's queries or new keys, rounded as the settings say."""
        settings = self.call.settings
        return as_served(_as(x, self.qkv[0].dtype), settings.quantize, settings.hadamard)


class Operands(NamedTuple):
    """What a layer attends with, and what its indexer chooses `topk` among."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_range: Tensor | None
    among: Candidates
    topk: int
    sink: Tensor | None = None
    value_dim: int | None = None
    window: tuple[Tensor, Tensor] | None = None  # the (out, lse) of other keys in the softmax


class Selection(NamedTuple):
    indices: Tensor | None = None  # of candidates; None is every key
    is_tokens: bool = False  # as a user gives them, where the candidates are blocks

    def masks(self, operands: Operands) -> tuple[Mask, Mask]:
        """Of attention's keys, and of the indexer's."""
        if self.indices is None:
            return Mask(operands.key_range), Mask(operands.among.key_range)
        indices, among = self.indices.to(operands.q.device), operands.among
        if self.is_tokens:
            return Mask(indices=indices), Mask(indices=indices)
        attended = among.attended(indices)
        return attended, among.scored(indices)


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if LAYER not in options:
        raise ValueError(
            "fulmen.hf: a model has fulmen's attention but no indexers. Call fulmen.hf.attach on "
            "it, or fulmen.hf.prepare(trainer) if it is a trainer's reference model."
        )
    for option, name in VARIANTS.items():
        if options.get(option) is not None:
            raise refusal(name)
    if options.get("is_causal") is False:
        raise refusal("attention that is not causal")
    layer, call = options[LAYER], options[LAYER].call
    layer.scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer.sink = options.get("s_aux")
    layer.dropout = dropout if dropout and call.family.own_weights_train() else 0.0
    is_plain = attention_mask is None and layer.sink is None and not layer.dropout
    if call.step_sizes is not None and is_plain:
        out = decode_token(layer, query, key, value)
        if out is not None:
            return out, None
    device, dtype = value.device.type, value.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)  # it leaves what is rotated or normalised in fp32
    q, k, v = (_as(t.transpose(1, 2), dtype) for t in (query, key, value))
    layer.qkv, layer.mask = (q, k, k if value is key else v), attention_mask
    return call.family.attend(layer).contiguous(), None


def attend_with_new_indexers(layer: LayerCall) -> Tensor:
    """For a model that fulmen gave its indexers. The families that have their own differ here."""
    (q, k, v), call, ranges = layer.qkv, layer.call, layer.visible(layer.mask)
    if call.padding.real_keys is not None:
        real = call.padding.real_keys[:, layer.dropped :][:, : k.shape[1]]
        layer.real_keys, ranges = without_gaps(real.to(k.device), ranges)
        k, v = _real(k, layer), _real(v, layer)
    among, topk = tokens_or_blocks(call.settings, ranges, call.padding.max_keys, k.shape[1])
    return call.run_layer(layer, Operands(q, k, v, ranges, among, topk, layer.sink))


def project_with_new_indexer(indexer: Any, layer: LayerCall) -> Index:
    """Projects the new tokens, and appends their keys to the cache."""
    call, x, keys = layer.call, layer.x, layer.qkv[1].shape[1]
    x = _as(x, indexer.wk.weight.dtype)
    rope = call.angles(x) if indexer.rope_dim else None
    q, k, w = indexer(x, rope=rope, keys_only=not layer.needs_queries)
    k = layer.served(k)
    if layer.cache_layer is not None:
        k = layer.cache_layer.append_index_keys(k, call.past, layer.dropped, call.settings)
    if k.shape[1] != keys:
        raise ValueError(
            f"fulmen.hf: layer {layer.number} attends to {keys} keys, but its indexer has "
            f"{k.shape[1]}"
        )
    return q, _real(k, layer), w


def run_layer(layer: LayerCall, operands: Operands) -> Tensor:
    call, index = layer.call, None
    if layer.owner == layer.number:
        selects = call.stage == "sparse" and not _keeps_all(operands)
        layer.needs_queries = selects or call.observers is not None
        with torch.no_grad():
            if layer.needs_queries:
                index = project(layer)
            elif layer.cache is not None:  # a later step may select among these keys
                call.family.project(call.indexer(layer.number), layer)
        if selects and _goes_in_parts(layer, operands):
            return _in_parts(layer, operands, index)
    selection = select_keys(layer, operands, index)
    return attend_to(layer, operands, selection.masks(operands)[0])[0]


def project(layer: LayerCall) -> Index:
    """The indexer's q, a key for each candidate (those in the cache too), and w."""
    q, k, w = layer.call.family.project(layer.call.indexer(layer.number), layer)
    return layer.served(q), k, w


def select_keys(layer: LayerCall, operands: Operands, index: Index | None) -> Selection:
    """With no `index`, a layer takes the selection of the one whose indexer serves it."""
    call, selection = layer.call, Selection()
    if index is None:
        return call.shared.get(layer.owner, selection)
    if call.observers is not None:
        selection = Selection(*call.observers.select(layer, operands, index))
    if call.stage == "sparse" and selection.indices is None and not _keeps_all(operands):
        selection = Selection(select(index, operands.among, operands.topk))
    if layer.number in call.family.shared_owners:
        call.shared[layer.number] = selection
    return selection


def attend_to(layer: LayerCall, operands: Operands, mask: Mask) -> tuple[Tensor, Tensor]:
    """out and lse."""
    qkv, options = operands[:3], {"scale": layer.scale, "value_dim": operands.value_dim}
    out, lse = attend(*qkv, mask, sink=operands.sink, **options)  # type: ignore[arg-type]
    if layer.dropout:
        out = with_dropout(operands, mask, layer.scale, layer.dropout, lse)
    return (out, lse) if operands.window is None else merge_attention(out, lse, *operands.window)


def _keeps_all(operands: Operands) -> bool:
    """Dense attention then needs no scores. An exported program must serve every length."""
    among = operands.among
    keeps_all = among.can_be_dense and operands.topk >= among.most_seen(operands.k.shape[1])
    return statically_known_true(keeps_all) if is_exporting() else bool(keeps_all)


def _goes_in_parts(layer: LayerCall, operands: Operands) -> bool:
    call, (batch, queries) = layer.call, operands.q.shape[:2]
    if torch.compiler.is_compiling() or batch * queries * operands.topk <= MOST_SLOTS:
        return False
    needs_table = call.observers is not None or layer.number in call.family.shared_owners
    is_plain = operands.window is None and not layer.dropout and not torch.is_grad_enabled()
    return is_plain and not needs_table


def _in_parts(layer: LayerCall, operands: Operands, index: Any) -> Tensor:
    (q, k, w), attn_q = index, operands.q
    out = attn_q.new_empty(*attn_q.shape[:3], operands.value_dim or operands.v.shape[3])
    step = max(MOST_SLOTS // (len(q) * operands.topk), 1)
    for first in range(0, q.shape[1], step):
        rows = slice(first, first + step)
        among = operands.among.of_rows(rows, q, k.shape[1])
        mask = among.attended(select((q[:, rows], k, w[:, rows]), among, operands.topk))
        out[:, rows] = attend_to(layer, operands._replace(q=attn_q[:, rows]), mask)[0]
    return out


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A decoding step notices even a `to` that does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def _real(keys: Tensor, layer: LayerCall) -> Tensor:
    if layer.real_keys is None:
        return keys
    return keys[torch.arange(len(keys), device=keys.device)[:, None], layer.real_keys]


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, key_ranges_of_mask)
