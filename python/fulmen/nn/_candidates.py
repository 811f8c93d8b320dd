"""What an indexer chooses among, and how its choice reaches attention and the loss."""

import copy
from typing import NamedTuple

from torch import Tensor

from .._ranges import block_keys, explicit_ranges
from ._config import SelectionConfig


class Mask(NamedTuple):
    """A range of keys, a list of blocks, or the keys in both. With neither it is causal."""

    key_range: Tensor | None = None
    indices: Tensor | None = None  # [B,Sq,K], of blocks
    block_size: int = 1
    block_start: Tensor | None = None
    keys: int = 0  # how many there are, for blocks

    @property
    def causal(self) -> bool | None:
        """A block may reach past a query's last key."""
        return True if self.block_size > 1 and self.key_range is None else None

    def tokens(self) -> Tensor | None:
        """The list as token numbers."""
        if self.indices is None or self.block_size == 1:
            return self.indices
        blocks = self.indices, self.block_size, self.keys
        return block_keys(*blocks, key_range=self.key_range, block_start=self.block_start)


class Candidates:
    """Attention's `keys`, singly or in blocks. A block scores its best key, and the loss is token
    by token. `key_range` counts the indexer's keys, and None is causal. No range is longer than
    `max_keys`."""

    pool_size, pool = 1, "sum"  # how many of attention's keys one of the indexer's stands for
    can_be_dense = True  # selecting every candidate is dense attention

    def __init__(
        self,
        config: SelectionConfig,
        keys: int,
        key_range: Tensor | None = None,
        max_keys: int | None = None,
        *,
        relu: bool = True,
        seed: int = 0,
    ) -> None:
        self.config, self.keys, self.key_range, self.relu = config, keys, key_range, relu
        self.seed = seed  # of the tail, so that layers sample different keys
        self.max_keys = None if key_range is None else max_keys
        # From a range's own start, so that packing and padding change no selection.
        self.block_start: Tensor | None = None
        if config.block_size > 1 and key_range is not None:
            self.block_start = key_range[..., 0].clamp_min(0)

    def most_seen(self, keys: int) -> int:
        """A bound on one query's candidates, if the indexer has so many keys."""
        keys = keys if self.max_keys is None else min(keys, self.max_keys)
        return (keys + self.config.block_size - 1) // self.config.block_size

    def scored(self, selected: Tensor) -> Mask:
        """The selection as the indexer's keys."""
        if self.config.block_size == 1:
            return Mask(indices=selected)
        return Mask(self.key_range, selected, self.config.block_size, self.block_start, self.keys)

    def attended(self, selected: Tensor) -> Mask:
        """The selection as attention's keys."""
        return self.scored(selected)

    def teacher_keys(self, attn_k: Tensor) -> Tensor:
        return attn_k

    def of_rows(self, rows: slice, q: Tensor, keys: int) -> "Candidates":
        """For some of the queries q."""
        part = copy.copy(self)
        part.key_range = explicit_ranges(self.key_range, q, keys)[:, rows]
        part.block_start = None if self.block_start is None else self.block_start[..., rows]
        return part
