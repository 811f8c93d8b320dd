"""The keys and values that a sparse layer keeps between decoding steps."""

import torch
from torch import Tensor

SPARE_TOKENS = 256  # the least that a cache grows by
INDEX_K = "the indexer's k"


def write_tokens(memory: Tensor | None, start: int, tokens: Tensor, room: int) -> Tensor:
    """`memory` with `tokens` from `start` on, along dimension -2. If they do not fit, the earlier
    ones first move to new memory, which has `room` for so many in all."""
    count = tokens.shape[-2]
    if memory is None or start + count > memory.shape[-2]:
        earlier, memory = memory, tokens.new_empty(*tokens.shape[:-2], room, tokens.shape[-1])
        if earlier is not None:
            memory.narrow(-2, 0, start).copy_(earlier.narrow(-2, 0, start))
    memory.narrow(-2, start, count).copy_(tokens)
    return memory


class SparseCache:
    """One layer's keys, values and indexer's keys, for decoding with `SparseAttention`.

    A step writes in place, and a full cache grows by half. Under `torch.compile(dynamic=True)`, a
    prompt and its steps take two graphs while they fit in the capacity.

    Args:
        capacity: Reserves room for so many tokens at once. It is below 2^31.

    Attributes:
        position: How many tokens it holds.

    Example:
        >>> layer = fulmen.nn.SparseAttention(fulmen.nn.LightningIndexer(64, 4, 32), 4)
        >>> cache, x, q = fulmen.nn.SparseCache(), torch.randn(1, 10, 64), torch.randn(1, 10, 2, 8)
        >>> result = layer(x, q, q, q, scale=0.35, cache=cache)
        >>> cache.position
        10
    """

    def __init__(self, capacity: int = 0) -> None:
        if not isinstance(capacity, int) or not 0 <= capacity < 2**31:
            raise ValueError(f"SparseCache: capacity should lie in [0, 2^31), got {capacity!r}")
        self.position, self._capacity, self._layer = 0, capacity, 0
        # [B,heads,capacity,dim], so that neighbouring keys of a head are neighbours in memory.
        self._buffers: dict[str, Tensor] = {}

    # A size, since the compiler takes an int in a module's attribute for a constant, and so it does
    # sizes of 0 and 1.
    @property
    def position(self) -> int:
        return self._counter.shape[0] - 2

    @position.setter
    def position(self, tokens: int) -> None:
        self._counter = torch.empty(tokens + 2, 0, device="cpu")

    def extended(
        self, layer: object, k: Tensor, v: Tensor, has_indexer: bool
    ) -> tuple[Tensor, Tensor]:
        """Each with the earlier tokens' before it. The caller then advances `position`, so a step
        that fails leaves the cache as it was."""
        if self.position == 0:
            self._buffers = {}
        self._check_layer(layer, has_indexer)
        is_one = v is k and "v" not in self._buffers
        for name, new in (("k", k), ("v", v)):
            if new.dim() != 4 or new.shape[:2] != k.shape[:2]:
                raise ValueError(
                    f"SparseCache: {name} should be [B, S, heads, dim] for k's new tokens, "
                    f"got {list(new.shape)}"
                )
        if not is_one and "v" not in self._buffers and self.position > 0:
            self._buffers["v"] = self._buffers["k"].clone()  # so far they were one tensor
        k = self._write("k", k)
        return k, k if is_one else self._write("v", v)

    def append_index_keys(self, k: Tensor) -> Tensor:
        return self._write(INDEX_K, k.detach()[:, :, None])[:, :, 0]

    def _write(self, name: str, tokens: Tensor) -> Tensor:
        self._check(name, tokens)
        end, held = self.position + tokens.shape[1], self._buffers.get(name)
        room = end + end // 2 + SPARE_TOKENS
        if (held is None or end > held.shape[2]) and end <= self._capacity:
            room = self._capacity
        self._buffers[name] = write_tokens(held, self.position, tokens.transpose(1, 2), room)
        return self._buffers[name][:, :, :end].transpose(1, 2)

    def _check_layer(self, layer: object, has_indexer: bool) -> None:
        if not torch.compiler.is_compiling():
            if self.position > 0 and self._layer not in (0, id(layer)):
                raise ValueError("SparseCache: each layer needs a cache of its own")
            self._layer = id(layer)
        if self.position > 0 and has_indexer != (INDEX_K in self._buffers):
            raise ValueError(f"SparseCache: {INDEX_K} should come with every step, or with none")

    def _check(self, name: str, tokens: Tensor) -> None:
        held = self._buffers[name].transpose(1, 2) if name in self._buffers else tokens
        if any(a != b for a, b in zip(_kind(tokens), _kind(held), strict=True)):
            raise ValueError(
                f"SparseCache: {name} should have the (B, heads, dim, dtype, device) "
                f"{_kind(held)} of the earlier steps, got {_kind(tokens)}"
            )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_layer": 0}  # a copy may serve a copy of the layer


def _kind(tokens: Tensor) -> tuple[object, ...]:
    return tokens.shape[0], tokens.shape[2], tokens.shape[3], tokens.dtype, tokens.device
