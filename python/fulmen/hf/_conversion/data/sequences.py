"""Packs documents into sequences."""

import hashlib
import random
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

Span = tuple[int, int]


def without_loss(ids: np.ndarray) -> np.ndarray:
    """A token that the model's loss skips is stored as a negative number."""
    return -1 - ids


def inputs_of(stored: np.ndarray) -> dict[str, Tensor]:
    skipped = torch.tensor(stored < 0)
    ids = torch.tensor(np.maximum(stored, without_loss(stored)), dtype=torch.long)
    return {"input_ids": ids, "labels": ids.masked_fill(skipped, -100)}


class Packed:
    """Documents end to end."""

    def __init__(self, tokens: np.ndarray, spans: list[Span], length: int) -> None:
        self.tokens, self.length = tokens, length
        self.starts, self.ends = np.array(spans, np.int64).T
        self.offsets = np.concatenate([[0], np.cumsum(self.ends - self.starts)])
        self.size = int(self.offsets[-1])

    def checksum(self) -> str:
        digest = hashlib.sha256(self.offsets.tobytes())
        for start, end in zip(self.starts, self.ends, strict=True):
            digest.update(self.tokens[start:end].tobytes())
        return digest.hexdigest()

    def sequence(self, first: int, apart: bool) -> dict[str, Tensor]:
        """From that token on. Restarting the positions keeps the documents `apart`."""
        place = first + np.arange(self.length)
        document = np.searchsorted(self.offsets, place, "right") - 1
        inputs = inputs_of(self.tokens[self.starts[document] + place - self.offsets[document]])
        positions = torch.tensor(place - np.maximum(self.offsets[document] if apart else 0, first))
        inputs["labels"][positions == 0] = -100
        return inputs | {"position_ids": positions}


class Sequences(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Each depends on its number and the seed alone, so a run resumes on the same ones."""

    def __init__(
        self, packed: Packed, count: int, seed: int, *, apart: bool, needs_labels: bool
    ) -> None:
        self.packed, self.count, self.seed = packed, count, seed
        self.apart, self.needs_labels = apart, needs_labels
        starts = range(0, packed.size - packed.length + 1, packed.length)
        self.starts = [first for first in starts if self._is_usable(first)] if count else []
        if count and not self.starts:
            raise ValueError("it has no turn of the assistant to tune on")

    def _is_usable(self, first: int) -> bool:
        """A long prompt may fill a sequence, and the loss would then be 0 / 0."""
        if not self.needs_labels:
            return True
        return bool((self.packed.sequence(first, self.apart)["labels"] != -100).any())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        packed, (epoch, place) = self.packed, divmod(index, len(self.starts))
        first = self.starts[_order(len(self.starts), self.seed, epoch)[place]]
        if epoch:  # later epochs cut the text at other places
            shift = random.Random(f"{self.seed} {index}").randrange(packed.length)
            shifted = min(first + shift, packed.size - packed.length)
            first = shifted if self._is_usable(shifted) else first
        return packed.sequence(first, self.apart)


@lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)
