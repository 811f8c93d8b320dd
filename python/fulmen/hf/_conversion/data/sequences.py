"""Packs documents into sequences."""

import hashlib
import random
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

Span = tuple[int, int]


class Packed:
    """Documents end to end, so that short ones give the indexers something to select from."""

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

    def sequence(self, first: int) -> Tensor:
        """From that token on."""
        place = first + np.arange(self.length)
        document = np.searchsorted(self.offsets, place, "right") - 1
        return torch.tensor(
            self.tokens[self.starts[document] + place - self.offsets[document]]
        ).long()


class Sequences(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Each depends on its number and the seed alone, so a run resumes on the same ones."""

    def __init__(self, packed: Packed, count: int, seed: int) -> None:
        self.packed, self.count, self.seed = packed, count, seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        packed, each_epoch = self.packed, self.packed.size // self.packed.length
        epoch, place = divmod(index, each_epoch)
        first = _order(each_epoch, self.seed, epoch)[place] * packed.length
        if epoch:  # later epochs cut the text at other places
            shift = random.Random(f"{self.seed} {index}").randrange(packed.length)
            first = min(first + shift, packed.size - packed.length)
        return {"input_ids": packed.sequence(first)}


@lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)
