"""What an indexer chooses among, and how its choice reaches attention and the loss."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._ranges import block_keys, explicit_ranges
from ._mask import Mask


class Candidates:
    """Attention's own keys, one for one. `key_range` counts the indexer's keys; None is causal."""

    can_be_dense = True  # selecting every candidate is dense attention

    def __init__(
        self, key_range: Tensor | None, max_keys: int | None = None, *, relu: bool = True
    ) -> None:
        self.key_range, self.max_keys = key_range, None if key_range is None else max_keys
        self.topk_options: dict[str, Any] = {} if relu else {"relu": False}
        self.loss_options: dict[str, Any] = dict(self.topk_options)

    def most_seen(self, keys: int) -> int:
        """A bound on one query's candidates, if the indexer has so many keys."""
        return keys if self.max_keys is None else min(keys, self.max_keys)

    def attended(self, selected: Tensor) -> Mask:
        """The selection as attention's keys."""
        return Mask(indices=selected)

    def scored(self, selected: Tensor) -> Mask:
        """The selection as the indexer's keys."""
        return Mask(indices=selected)

    def teacher_keys(self, attn_k: Tensor) -> Tensor:
        return attn_k

    def of_rows(self, rows: slice, q: Tensor, keys: int) -> Any:
        """For some of the queries q."""
        part = copy.copy(self)
        part.key_range = explicit_ranges(self.key_range, q, keys)[:, rows]
        return part


class Pools(Candidates):
    """Runs of `size` tokens, from a sequence's first real one. A query sees the whole pools before
    it, and `with_tail` it also attends to the tokens after the last of those."""

    can_be_dense = False

    def __init__(self, tokens: Tensor, count: int, size: int, pool: str, with_tail: bool) -> None:
        self.start, self.end = tokens.int().split(1, -1)  # [B,Sq,1]; a sequence has one start
        self.whole = (self.end - self.start) // size
        super().__init__(torch.cat([torch.zeros_like(self.whole), self.whole], -1))
        self.count, self.size, self.with_tail = count, size, with_tail
        self.loss_options = {"pool_size": size, "pool": pool}

    def attended(self, selected: Tensor) -> Mask:
        pools = torch.cat([selected, self.whole], -1) if self.with_tail else selected
        seen = torch.cat([torch.zeros_like(self.start), self.end - self.start], -1)
        keys = block_keys(pools, self.size, (self.count + 1) * self.size, key_range=seen)
        return Mask(indices=torch.where(keys < 0, -1, keys + self.start))

    def teacher_keys(self, attn_k: Tensor) -> Tensor:
        """Without the left padding, so that pool s begins at token s · size."""
        tokens = self.start[:, 0] + torch.arange(self.count * self.size, device=attn_k.device)
        entries = torch.arange(len(attn_k), device=attn_k.device)[:, None]
        return attn_k.detach()[entries, tokens.clamp(max=attn_k.shape[1] - 1)]

    def of_rows(self, rows: slice, q: Tensor, keys: int) -> Any:
        part = super().of_rows(rows, q, keys)
        part.start, part.end, part.whole = (t[:, rows] for t in (self.start, self.end, self.whole))
        return part


class Blocks(Candidates):
    """Blocks of keys, each of which scores its best key. The loss is token by token.

    A query's blocks begin at its `start`, or else at key 0.
    """

    def __init__(
        self,
        key_range: Tensor | None,
        max_keys: int | None,
        keys: int,
        size: int,
        *,
        start: Tensor | None = None,
        relu: bool = True,
    ) -> None:
        super().__init__(key_range, max_keys, relu=relu)
        self.keys, self.size, self.start = keys, size, start
        self.topk_options["block_size"] = size
        if start is not None:
            self.topk_options["block_start"] = start

    def most_seen(self, keys: int) -> int:
        keys = keys if self.start is None else super().most_seen(keys)
        return (keys + self.size - 1) // self.size

    def attended(self, selected: Tensor) -> Mask:
        return Mask(self.key_range, selected, self.size, self.start, self.keys)

    scored = attended

    def of_rows(self, rows: slice, q: Tensor, keys: int) -> Any:
        part = super().of_rows(rows, q, keys)
        if self.start is not None:
            part.start = self.start[..., rows]
            part.topk_options = self.topk_options | {"block_start": part.start}
        return part


def tokens_or_blocks(
    settings: Any, key_range: Tensor | None, max_keys: int | None, keys: int
) -> tuple[Candidates, int]:
    """And how many of them to select. The `settings` count tokens, rounded up to whole blocks."""
    size = settings.block_size
    first, last = -(-settings.keep_first // size), -(-settings.keep_last // size)
    among = Candidates(key_range, max_keys)
    if size > 1:  # from a range's own start, so that packing and padding change no selection
        start = None if key_range is None else key_range[..., 0].clamp_min(0)
        among = Blocks(key_range, max_keys, keys, size, start=start)
    among.topk_options.update(keep_first=first, keep_last=last)
    return among, max(-(-settings.topk // size), first + last)
