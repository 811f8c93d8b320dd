"""Which keys a layer's queries see, as one value."""

from typing import Any, NamedTuple

from torch import Tensor

from .._ranges import block_keys


class Mask(NamedTuple):
    """A range of keys, a list of blocks, or the keys in both. With neither it is causal."""

    key_range: Tensor | None = None
    indices: Tensor | None = None  # [B,Sq,K], of blocks
    block_size: int = 1
    block_start: Tensor | None = None
    keys: int = 0  # how many there are, for blocks

    def tokens(self) -> Tensor | None:
        """The list as token numbers."""
        if self.indices is None or self.block_size == 1:
            return self.indices
        return block_keys(
            self.indices,
            self.block_size,
            self.keys,
            key_range=self.key_range,
            block_start=self.block_start,
        )

    def arguments(self) -> dict[str, Any]:
        """As the operators take it."""
        if self.indices is None:
            return {"key_range": self.key_range}
        listed = {"key_range": self.key_range, "indices": self.indices}
        if self.block_size == 1:
            return listed
        causal = True if self.key_range is None else None
        return listed | {
            "causal": causal,
            "block_size": self.block_size,
            "block_start": self.block_start,
        }
