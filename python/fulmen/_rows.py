"""Splits the indexer's work over tensor-parallel ranks by query rows instead of by heads.

Summing a dense teacher over ranks that share its heads sends Sq×Sk values. Giving each rank all
the heads of some rows sends a linear amount, and divides the indexer's own work too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ._docs import fill_in
from ._groups import Stacked, all_reduced, process_group
from ._indexer import indexer_kl_loss
from ._ranges import count_nonempty_rows, divided_by_rows, stated_ranges

_functional = torch.ops._c10d_functional


class RowSplit:
    """Of n ranks, rank r takes rows r, r + n and so on, which evens out causal work.

    Tensors are [B,S,...]. Shares are padded to one length with zeros, which as ranges are empty.
    """

    def __init__(self, group: ProcessGroup, rows: int) -> None:
        self.group, self.size, self.rank = group.group_name, group.size(), group.rank()
        self.rows, self.share = rows, -(-rows // self.size)

    def take(self, x: Tensor) -> Tensor:
        """This rank's rows of a replicated x. Every rank gets the whole gradient."""
        return _Take.apply(x, self)

    def join(self, own: Tensor) -> Tensor:
        """Every row, from each rank's share."""
        return self._stacked(own).movedim(0, 2).flatten(1, 2)[:, : self.rows]

    def total(self, own: Tensor) -> Tensor:
        """The sum over the ranks. Its gradient is that of this rank's own term."""
        return all_reduced(own, self.group) + (own - own.detach())

    def all_heads(self, x: Tensor) -> Tensor:
        """[B,S,H,D] with this rank's heads becomes [B,S,n·H,D]."""
        return self._stacked(x).movedim(0, 2).flatten(2, 3)

    def all_heads_of_own_rows(self, x: Tensor) -> Tensor:
        """[B,S,H,D] with this rank's heads becomes [B,S/n,n·H,D]."""
        by_rank = _padded(x.detach(), self.share * self.size).unflatten(1, (-1, self.size))
        one_each = [1] * self.size
        swapped = _functional.all_to_all_single(
            by_rank.movedim(2, 0).contiguous(), one_each, one_each, self.group
        )
        return _functional.wait_tensor(swapped).movedim(0, 2).flatten(2, 3)

    def _stacked(self, x: Tensor) -> Tensor:
        return Stacked.apply(x.detach(), self.group, self.size)


def with_summed_gradient(x: Tensor, group: ProcessGroup) -> Tensor:
    """A replicated x, of which each rank makes its own use. Every rank gets the whole gradient."""
    return _Keep.apply(x, group.group_name)


@fill_in
def indexer_kl_loss_by_rows(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    attn_q: Tensor,
    attn_k: Tensor,
    *,
    head_group: ProcessGroup | DeviceMesh,
    attn_lse: Tensor | None = None,
    key_range: Tensor | None = None,
    reduction: str = "mean",
    causal: bool | None = None,
    row_weight: Tensor | None = None,
    attn_k_is_replicated: bool = False,
    **options: Any,
) -> Tensor:
    """`indexer_kl_loss` for a teacher with sharded heads, with traffic linear in the length.

    Each rank takes every head for some of the queries. It takes ranges of keys, and no indices.

    Args:
        {index}
        attn_q: This rank's heads of the model's queries. The ranks hold equal numbers.
        attn_k: This rank's heads of its keys.
        head_group: A process group or a one-dimensional device mesh.
        attn_lse: The log-sum-exp of this rank's heads.
        {ranges}
        reduction: `"mean"` or `"sum"`.
        row_weight: A weight for each query's loss, `[B, Sq]`.
        attn_k_is_replicated: Says that every rank has the same `attn_k`, as with MLA's latent.
        **options: They go to `indexer_kl_loss`, and must include `attn_scale`.

    Returns:
        The loss, the same on every rank.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"fulmen: reduction should be 'mean' or 'sum' here, got {reduction!r}")
    head_group = process_group(head_group, "head_group")
    ranges = stated_ranges("indexer_kl_loss_by_rows", q, k.shape[1], key_range, causal)
    split, ranges = RowSplit(head_group, q.shape[1]), ranges.expand(*q.shape[:2], 2)
    if attn_lse is not None:
        attn_lse = split.all_heads_of_own_rows(attn_lse.mT[..., None])[..., 0].mT
    own = indexer_kl_loss(
        split.take(q),
        with_summed_gradient(k, head_group),
        split.take(w),
        split.all_heads_of_own_rows(attn_q),
        attn_k if attn_k_is_replicated else split.all_heads(attn_k),
        attn_lse=attn_lse,
        key_range=split.take(ranges),
        row_weight=None if row_weight is None else split.take(row_weight.detach()),
        reduction="sum",
        **options,
    )
    if reduction == "sum":
        return split.total(own)
    rows = count_nonempty_rows(q, k.shape[1], key_range=ranges, row_weight=row_weight)
    return divided_by_rows(split.total(own), rows.detach())


def _padded(x: Tensor, rows: int) -> Tensor:
    if x.shape[1] == rows:
        return x
    return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 2) + (0, rows - x.shape[1]))


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, split: RowSplit) -> Tensor:
        ctx.split = split
        return _padded(x[:, split.rank :: split.size], split.share)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.split.join(grad), None


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return all_reduced(wide, ctx.group).to(grad.dtype), None
