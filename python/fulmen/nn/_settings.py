"""What nn.SparseAttention does, which its state dict holds beside the weights."""

import json
from typing import NamedTuple

import torch
from torch import Tensor

from .._ranges import INT32_MAX, SPARE_SLOTS

STAGES = ("dense", "warmup", "sparse")
# torch.distributed.checkpoint loads a tensor into one of the same shape.
SAVED_BYTES = 256
MOST_KEPT, LARGEST_BLOCK = SPARE_SLOTS // 4, SPARE_SLOTS // 8


class Settings(NamedTuple):
    """The sizes count tokens."""

    stage: str
    topk: int
    keep_first: int
    keep_last: int
    block_size: int

    def checked(self) -> "Settings":
        if self.stage not in STAGES:
            raise ValueError(
                f"SparseAttention: stage should be one of {STAGES}, got {self.stage!r}"
            )
        for name, value, lowest, highest in [
            ("topk", self.topk, 1, INT32_MAX),
            ("keep_first", self.keep_first, 0, MOST_KEPT),
            ("keep_last", self.keep_last, 0, MOST_KEPT),
            ("block_size", self.block_size, 1, LARGEST_BLOCK),
        ]:
            if not hasattr(value, "__index__"):
                raise TypeError(f"SparseAttention: {name} should be an int, got {value!r}")
            if not lowest <= value <= highest:
                limit = f"at least {lowest}" if value < lowest else f"at most {highest}"
                raise ValueError(f"SparseAttention: {name} should be {limit}, got {value}")
        if self.keep_first + self.keep_last > self.topk:
            raise ValueError(
                f"SparseAttention: keep_first + keep_last should be at most topk, {self.topk}, "
                f"got {self.keep_first} + {self.keep_last}"
            )
        return Settings(self.stage, *map(int, self[1:]))

    def to_tensor(self) -> Tensor:
        """As bytes of JSON, which a state dict keeps even if it is cast to bf16."""
        text = json.dumps(self._asdict()).ljust(SAVED_BYTES)
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    @staticmethod
    def from_tensor(saved: Tensor) -> "Settings":
        try:
            fields = json.loads(bytes(round(value) for value in saved.tolist()))
            return Settings(**fields).checked()
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"SparseAttention: the state dict's _extra_state is damaged, or is from a later "
                f"release of fulmen: {error}"
            ) from error
