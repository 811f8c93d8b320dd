"""Context and tensor parallelism for the indexer. docs/distributed.md is the guide."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ._groups import Group, Stacked, all_reduced, process_group
from ._indexer import indexer_kl_loss, indexer_topk
from ._ranges import count_nonempty_rows, key_ranges
from ._rows import indexer_kl_loss_by_rows

__all__ = ["ContextParallel", "indexer_kl_loss_by_rows"]


class _Cut:
    """A sequence in pieces, and the pieces that each rank holds."""

    def __init__(
        self, what: str, length: int, sizes: Sequence[int] | None, ranks: int, zigzag: bool
    ) -> None:
        count = 2 * ranks if zigzag else ranks
        if sizes is None:
            sizes = [length // count + (i < length % count) for i in range(count)]
        if len(sizes) != count or min(sizes) < 0 or sum(sizes) != length:
            raise ValueError(
                f"ContextParallel: {what}_sizes should be {count} lengths of 0 or more that add "
                f"up to {length}, got {list(sizes)}"
            )
        self.length, self.sizes, self.starts = length, list(sizes), [0, *accumulate(sizes)]
        self.pieces = [[r, count - 1 - r] if zigzag else [r] for r in range(ranks)]
        self.held = [sum(sizes[piece] for piece in pieces) for pieces in self.pieces]

    def take(self, x: Tensor, dim: int, rank: int) -> Tensor:
        if x.shape[dim] != self.length:
            raise ValueError(
                f"ContextParallel: dimension {dim} should have the whole length, {self.length}, "
                f"got shape {list(x.shape)}"
            )
        own = [x.narrow(dim, self.starts[piece], self.sizes[piece]) for piece in self.pieces[rank]]
        return torch.cat(own, dim)

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        """Puts [B,rows,...] shards, which may be padded, back in order."""
        found: dict[int, Tensor] = {}
        for pieces, held, shard in zip(self.pieces, self.held, shards, strict=True):
            parts = shard.split([*(self.sizes[p] for p in pieces), shard.shape[1] - held], 1)
            found.update(zip(pieces, parts, strict=False))
        return torch.cat([found[piece] for piece in range(len(self.sizes))], 1)


class ContextParallel:
    """One sequence's queries and keys, cut over the ranks of a group.

    Every rank must make the same calls in the same order. The guide to several devices has an
    example.

    Args:
        seqlen_q: The length of the whole sequence.
        seqlen_k: Its number of keys, if that differs.
        layout: `"contiguous"` gives each rank one piece. `"zigzag"` gives rank `r` the `r`-th piece
            from each end, which evens out causal work.
        group: A process group or a one-dimensional device mesh. The default is every rank.
        query_sizes: The pieces' lengths in sequence order. By default they are near equal.
        key_sizes: The same for the keys.

    Raises:
        ValueError: If the sizes do not add up, or this rank is not in the group.
    """

    def __init__(
        self,
        seqlen_q: int,
        seqlen_k: int | None = None,
        *,
        layout: str = "contiguous",
        group: dist.ProcessGroup | DeviceMesh | None = None,
        query_sizes: Sequence[int] | None = None,
        key_sizes: Sequence[int] | None = None,
    ) -> None:
        if layout not in ("contiguous", "zigzag"):
            raise ValueError(
                f"ContextParallel: layout should be 'contiguous' or 'zigzag', got {layout!r}"
            )
        group = None if group is None else process_group(group, "group")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("ContextParallel: this rank should be a member of group, and is not")
        chosen: Any = dist.group.WORLD if group is None else group
        self._group: str = chosen.group_name
        if seqlen_k is None:
            seqlen_k, key_sizes = seqlen_q, query_sizes if key_sizes is None else key_sizes
        self._queries = _Cut("query", seqlen_q, query_sizes, self.size, layout == "zigzag")
        self._keys = _Cut("key", seqlen_k, key_sizes, self.size, layout == "zigzag")

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's part of a tensor that has every query along `dim`."""
        return self._queries.take(x, dim, self.rank)

    def shard_keys(self, x: Tensor, dim: int = 1) -> Tensor:
        """The same for keys, where their length or their pieces differ from the queries'."""
        return self._keys.take(x, dim, self.rank)

    def positions(self, device: torch.device | str | None = None) -> Tensor:
        """Where this rank's queries stand in the whole sequence."""
        return self.shard(torch.arange(self._queries.length, device=device), 0)

    def key_ranges(self, **options: Any) -> Tensor:
        """This rank's rows of fulmen.key_ranges for the whole sequence."""
        return self.shard(key_ranges(self._queries.length, self._keys.length, **options), 0)

    def _causal_ranges(self, device: torch.device) -> Tensor:
        if self._queries.length > self._keys.length:
            raise ValueError(
                f"ContextParallel: key_range should be given for {self._queries.length} queries on "
                f"{self._keys.length} keys, as the causal default would leave the first without one"
            )
        return self.key_ranges(device=device)

    def gather(self, keys: Tensor) -> Tensor:
        """All the keys [B,Sk,...] in order, from this rank's. The gradient is reduce-scattered."""
        held, most = self._keys.held[self.rank], max(self._keys.held)
        if keys.dim() < 2 or keys.shape[1] != held:
            raise ValueError(
                f"ContextParallel: rank {self.rank} should hold [B, {held}, ...] keys, "
                f"got shape {list(keys.shape)}"
            )
        padded = torch.nn.functional.pad(keys, (0, 0) * (keys.dim() - 2) + (0, most - held))
        return self._keys.join(Stacked.apply(padded, self._group, self.size).unbind())

    def totals(self, total: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """Each summed over the ranks. The gradient is that of this rank's own term."""
        sums = all_reduced(torch.stack([total.double(), count.double()]), self._group)
        return sums[0].to(total.dtype) + (total - total.detach()), sums[1].to(count.dtype)

    def mean(self, total: Tensor, count: Tensor) -> Tensor:
        """Σ total / Σ count over the ranks. Its gradient is that of this rank's own term."""
        whole, rows = self.totals(total.double(), count)
        return (whole / rows.clamp_min(1)).to(total.dtype)

    def indexer_topk(
        self, q: Tensor, k: Tensor, w: Tensor, topk: int, *, key_range: Tensor | None = None
    ) -> Tensor:
        """fulmen.indexer_topk on this rank's shards. The indices count in the whole sequence."""
        if key_range is None:
            key_range = self._causal_ranges(q.device)
        return indexer_topk(q, self.gather(k.detach()), w, topk, key_range=key_range)

    def indexer_kl_loss(
        self,
        q: Tensor,
        k: Tensor,
        w: Tensor,
        attn_q: Tensor,
        attn_k: Tensor,
        *,
        attn_scale: float,
        attn_lse: Tensor | None = None,
        indices: Tensor | None = None,
        key_range: Tensor | None = None,
        reduction: str = "mean",
        head_group: Group = None,
    ) -> Tensor:
        """fulmen.indexer_kl_loss on this rank's shards; causal without `indices` or `key_range`.

        "mean" and "sum" give the whole sequence's loss on every rank, and "none" this rank's rows.
        q, k and w get their rows of the whole gradient, so a parameter's is the sum over the ranks.
        """
        if indices is None and key_range is None:
            key_range = self._causal_ranges(q.device)
        loss = indexer_kl_loss(
            q,
            self.gather(k),
            w,
            attn_q,
            self.gather(attn_k.detach()),
            attn_scale=attn_scale,
            attn_lse=attn_lse,
            indices=indices,
            key_range=key_range,
            reduction="sum" if reduction == "mean" else reduction,
            head_group=head_group,
        )
        if reduction == "none":
            return loss
        if reduction == "sum":
            return self.totals(loss, loss.new_zeros(()))[0]
        return self.mean(loss, count_nonempty_rows(q, self._keys.length, indices, key_range))
