"""A sparse layer's step: project, append, select, attend.

nn.SparseAttention, fulmen.hf, fulmen.vllm and fulmen.megatron all call `sparse_step`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._attention import attention, merge_attention, sparse_attention
from .._indexer import indexer_topk
from .._library import ops
from .._ranges import explicit_ranges
from .._rows import RowSplit
from .._tracing import is_exporting
from ._candidates import Candidates, Mask
from ._dropout import with_dropout

MOST_SLOTS = 2**24  # of one table of indices; a longer prompt goes in parts
Index = tuple[Tensor, Tensor, Tensor]  # the indexer's q, k and w


class Operands(NamedTuple):
    """Attention's, as the operators take them."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    key_range: Tensor | None = None
    sink: Tensor | None = None
    value_dim: int | None = None
    dropout: float = 0.0
    window: tuple[Tensor, Tensor] | None = None  # the (out, lse) of other keys in the softmax
    # With these, the keys, the values and the indexer's keys are pools of pages.
    page_table: Tensor | None = None
    seqused_k: Tensor | None = None
    cu_seqlens_q: Tensor | None = None


class Selection(NamedTuple):
    indices: Tensor  # of candidates
    is_tokens: bool = False  # as a user gives them, though the candidates may be blocks


class KeyCache(Protocol):
    def append_index_keys(self, k: Tensor) -> Tensor:
        """Stores the indexer's new keys [B,S,D], and returns all of them."""


class Indexing(NamedTuple):
    """A layer's own indexer, for one step."""

    project: Callable[[bool], Index]  # the new tokens; under True, only their keys are read
    cache: KeyCache | None = None
    grad_mode: Callable[[], AbstractContextManager[object]] = torch.no_grad  # for those two
    is_wanted: bool = False  # the caller uses the step's projection or its selection
    always_selects: bool = False  # in any stage, and even where every key would be kept
    choose: Callable[[Index], Selection | None] | None = None  # may replace the top-k
    ranks: ProcessGroup | None = None  # they hold the same index, and share the top-k's work


class Step(NamedTuple):
    out: Tensor
    lse: Tensor
    projection: Index | None = None
    selection: Selection | None = None


def sparse_step(
    operands: Operands,
    candidates: Candidates,
    indexing: Indexing | None,
    selection: Selection | None = None,
    is_sparse: bool = True,
) -> Step:
    """A given `selection` replaces the indexer's. With none at all, attention is dense."""
    index = None
    if indexing is not None:
        selects = selection is None and (
            indexing.always_selects or (is_sparse and not keeps_all(candidates))
        )
        index = _project_and_append(indexing, keys_only=not (selects or indexing.is_wanted))
        if index is not None and indexing.choose is not None:
            selection = indexing.choose(index)
        if index is not None and selects and selection is None:
            if is_sparse and not indexing.is_wanted and _needs_parts(operands, candidates):
                return _in_parts(operands, candidates, index)
            selection = Selection(select(operands, candidates, index, indexing.ranks))
    mask = mask_of(operands, candidates, selection if is_sparse else None)
    return Step(*_attend_with_tail(operands, candidates, mask), index, selection)


def _project_and_append(indexing: Indexing, keys_only: bool) -> Index | None:
    """A cache gets the new keys in any case, since a later step may select among them."""
    if keys_only and indexing.cache is None:
        return None
    with indexing.grad_mode():
        q, k, w = indexing.project(keys_only)
        k = k if indexing.cache is None else indexing.cache.append_index_keys(k)
    return None if keys_only else (q, k, w)


def select(
    operands: Operands, candidates: Candidates, index: Index, ranks: ProcessGroup | None = None
) -> Tensor:
    """The best candidates of each query, in no more slots than there are candidates."""
    (q, k, w), ranges = index, candidates.key_range
    topk, keep_first, keep_last = candidates.config.in_blocks()
    keys = k.shape[1] if operands.page_table is None else candidates.keys
    fewest = 2 if is_exporting() else 0  # a size that may be 1 would limit the lengths
    split = None if ranks is None else RowSplit(ranks, q.shape[1])
    if split is not None:
        ranges = explicit_ranges(ranges, q, keys)
        q, w, ranges = split.take(q.detach()), split.take(w.detach()), split.take(ranges)
    selected = indexer_topk(
        q,
        k,
        w,
        min(topk, max(candidates.most_seen(keys), max(keep_first + keep_last, fewest))),
        key_range=ranges,
        relu=candidates.relu,
        max_keys=candidates.max_keys,
        block_size=candidates.config.block_size,
        keep_first=keep_first,
        keep_last=keep_last,
        block_start=candidates.block_start,
        page_table=operands.page_table,
        seqused_k=operands.seqused_k,
        cu_seqlens_q=operands.cu_seqlens_q,
    )
    return selected if split is None else split.join(selected)


def mask_of(
    operands: Operands, candidates: Candidates, selection: Selection | None, scored: bool = False
) -> Mask:
    """Of attention's keys, or with `scored` of the indexer's."""
    if selection is None:
        return Mask(candidates.key_range if scored else operands.key_range)
    indices = selection.indices.to(operands.q.device)  # a shared indexer may be on another one
    if selection.is_tokens:
        return Mask(operands.key_range, indices)
    return candidates.scored(indices) if scored else candidates.attended(indices)


def attend(operands: Operands, mask: Mask) -> tuple[Tensor, Tensor]:
    """out and lse."""
    q, k, v, scale, _, sink, value_dim = operands[:7]
    if mask.indices is None:
        out, lse = attention(
            q, k, v, scale=scale, key_range=mask.key_range, sink=sink, value_dim=value_dim
        )
    else:
        out, lse = sparse_attention(
            q,
            k,
            v,
            mask.indices,
            scale=scale,
            sink=sink,
            value_dim=value_dim,
            key_range=mask.key_range,
            causal=mask.causal,
            block_size=mask.block_size,
            block_start=mask.block_start,
            page_table=operands.page_table,
            seqused_k=operands.seqused_k,
            cu_seqlens_q=operands.cu_seqlens_q,
        )
    if operands.dropout:
        out = with_dropout(q, k, v[..., :value_dim], mask, scale, operands.dropout)
        if sink is not None:  # which takes its share of the softmax
            out = out * -torch.expm1(sink[:, None] - lse).mT[..., None].to(out.dtype)
    return (out, lse) if operands.window is None else merge_attention(out, lse, *operands.window)


def _attend_with_tail(
    operands: Operands, candidates: Candidates, mask: Mask
) -> tuple[Tensor, Tensor]:
    """Some heads spread their attention over thousands of keys, which any top-k drops. So a sample
    of those joins the softmax, each key with the weight of the run of keys that it stands for."""
    out, lse = attend(operands, mask)
    if mask.indices is None or candidates.config.tail == 0:
        return out, lse
    selected = mask.indices, candidates.key_range, mask.block_size, mask.block_start
    sampled, log_weight = ops._tail_keys.default(
        *selected, candidates.keys, candidates.config.tail, candidates.seed
    )
    tail_out, tail_lse = attend(operands._replace(sink=None), Mask(indices=sampled))
    return merge_attention(out, lse, tail_out, tail_lse + log_weight)


def keeps_all(candidates: Candidates) -> bool:
    """Dense attention then needs no scores. An exported program must serve every length."""
    if not candidates.can_be_dense or is_exporting():
        return False
    return bool(candidates.config.in_blocks()[0] >= candidates.most_seen(candidates.keys))


def _slots(candidates: Candidates) -> int:
    return candidates.config.in_blocks()[0] + candidates.config.tail


def _needs_parts(operands: Operands, candidates: Candidates) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    slots = operands.q.shape[0] * operands.q.shape[1] * _slots(candidates)
    return slots > MOST_SLOTS and operands.window is None and not operands.dropout


def _in_parts(operands: Operands, candidates: Candidates, index: Index) -> Step:
    (q, k, w), attn_q = index, operands.q
    out = attn_q.new_empty(*attn_q.shape[:3], operands.value_dim or operands.v.shape[3])
    size, lses = max(MOST_SLOTS // (len(q) * _slots(candidates)), 1), []
    for first in range(0, q.shape[1], size):
        rows = slice(first, first + size)
        own, part = operands._replace(q=attn_q[:, rows]), candidates.of_rows(rows, q, k.shape[1])
        selected = select(own, part, (q[:, rows], k, w[:, rows]))
        out[:, rows], lse = _attend_with_tail(own, part, part.attended(selected))
        lses.append(lse)
    return Step(out, torch.cat(lses, 2))
