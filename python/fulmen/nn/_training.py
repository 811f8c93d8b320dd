"""What training adds to a sparse layer's forward pass: the indexer's loss, and its recall."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._attention import attention, sparse_attention
from .._groups import Group, all_reduced, name_of, replicated_like
from .._indexer import indexer_kl_loss
from .._ranges import explicit_ranges, stated_ranges
from .._rows import indexer_kl_loss_by_rows
from ._candidates import Candidates, Mask
from ._step import Index


class Teacher(NamedTuple):
    """The layer's attention. Without an `lse`, each head is normalised over the loss's keys."""

    q: Tensor
    k: Tensor
    scale: float
    lse: Tensor | None = None
    head_group: Group = None  # the ranks that share its heads
    k_is_replicated: bool = False  # among those ranks, as MLA's latent is


def indexer_loss(
    index: Index,
    teacher: Teacher,
    candidates: Candidates,
    mask: Mask,
    reduction: str,
    *,
    by_rows: bool = False,
    row_weight: Tensor | None = None,
) -> Tensor:
    """The KL loss over `mask`, which counts the indexer's keys. `by_rows` says that the teacher's
    ranks have equal numbers of heads, so that a dense loss needs less traffic."""
    loss = partial(indexer_kl_loss, head_group=teacher.head_group)
    if mask.indices is not None:
        loss = partial(loss, indices=mask.indices, causal=mask.causal)
        loss = partial(loss, block_size=mask.block_size, block_start=mask.block_start)
    elif by_rows and isinstance(group := teacher.head_group, ProcessGroup):
        is_replicated = teacher.k_is_replicated
        loss = partial(
            indexer_kl_loss_by_rows, head_group=group, attn_k_is_replicated=is_replicated
        )
    return loss(
        *index,
        teacher.q,
        candidates.teacher_keys(teacher.k),
        attn_scale=teacher.scale,
        attn_lse=teacher.lse,
        key_range=mask.key_range,
        reduction=reduction,
        relu=candidates.relu,
        max_keys=candidates.max_keys if mask.indices is None else None,
        pool_size=candidates.pool_size,
        pool=candidates.pool,
        row_weight=row_weight,
    )


def far_keys(
    teacher: Teacher, key_range: Tensor | None, sink: Tensor | None, first: int, last: int
) -> tuple[Tensor, Tensor]:
    """Each range without its `first` and `last` keys, and the share [B,Sq] of the teacher's
    attention that is left for it. The teacher's lse covers those keys and the sink.

    They take at most a quarter and a half of a range, so that short documents teach too."""
    assert teacher.lse is not None
    q, k, lse = teacher.q.detach(), teacher.k.detach(), teacher.lse.detach()
    start, end = explicit_ranges(key_range, q, k.shape[1]).clamp(0, k.shape[1]).unbind(-1)
    end = end.maximum(start)
    low = start + ((end - start) // 4).clamp_max(first)
    high = end - ((end - start) // 2).clamp_max(last)
    # The few near keys cost far less to read than the rest.
    near = torch.zeros_like(lse) if sink is None else (sink.detach()[:, None] - lse).exp()
    for bounds in [(high, end), (start, low)][: 2 if first else 1]:
        ranges = torch.stack(bounds, -1)
        part = attention(q, k, k[..., :0], scale=teacher.scale, key_range=ranges)[1]
        near = near + (part - lse).exp()
    sums = torch.stack([1 - near, torch.ones_like(near)]).sum(2)
    if (group := name_of(teacher.head_group, "head_group")) is not None:
        sums = all_reduced(sums, group)
    return torch.stack([low, high], -1), (sums[0] / sums[1]).clamp_min(0).where(high > low, 0)


def recall_sum(
    teacher: Teacher, sink: Tensor | None, key_range: Tensor | None, selected: Mask
) -> tuple[Tensor, Tensor]:
    """The share of dense attention that falls on the `selected` keys, summed over the queries that
    had to choose, and their number. The teacher's lse, if any, is the dense one without a sink."""
    q, k, tokens = teacher.q.detach(), teacher.k.detach(), selected.tokens()
    assert tokens is not None and selected.indices is not None
    ranges = stated_ranges("SparseAttention", q, k.shape[1], key_range)
    no_values, scale, dense = k[..., :0], teacher.scale, teacher.lse
    if dense is None:
        dense = attention(q, k, no_values, scale=scale, key_range=ranges)[1]
    dense = dense.detach()
    listed = tokens.sort().values
    later = listed[..., 1:].masked_fill(listed[..., 1:] == listed[..., :-1], -1)
    once = torch.cat([listed[..., :1], later], -1)
    share = (
        sparse_attention(q, k, no_values, once, scale=scale, key_range=ranges)[1] - dense
    ).exp()

    on_keys = torch.ones_like(dense) if sink is None else (dense - sink.detach()[:, None]).sigmoid()
    mass = torch.stack([on_keys * share, on_keys]).sum(2)
    if teacher.head_group is not None:
        assert isinstance(teacher.head_group, str)
        mass = all_reduced(mass, teacher.head_group)
    start, end = replicated_like(mass, ranges).clamp(0, k.shape[1]).unbind(-1)
    chose = (end - start > selected.indices.shape[2] * selected.block_size).expand_as(mass[0])
    return torch.where(chose, mass[0] / mass[1], 0).sum(), chose.sum()
