"""The keys and values that a sparse layer keeps between decoding steps."""

import torch
from torch import Tensor

SPARE_TOKENS = 256  # the least that a cache grows by
INDEX_K = "the indexer's k"


class SparseCache:
    """One layer's keys, values and indexer's keys so far. `position` is how many tokens it holds.

    A step writes in place. A full cache moves once, into half as much room again, which `capacity`
    tokens of room from the start avoid.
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
        self, layer: object, k: Tensor, v: Tensor, index_k: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each with the earlier tokens' before it. The caller then advances `position`, so a step
        that fails leaves the cache as it was."""
        if self.position == 0:
            self._buffers = {}
        new = {"k": k} if v is k and "v" not in self._buffers else {"k": k, "v": v}
        if index_k is not None:
            new[INDEX_K] = index_k.detach()[:, :, None]
        self._check(layer, new)
        if "v" in new and "v" not in self._buffers and self.position > 0:
            self._buffers["v"] = self._buffers["k"].clone()  # so far they were one tensor
        whole = {name: self._write(name, tokens) for name, tokens in new.items()}
        all_index_k = None if index_k is None else whole[INDEX_K][:, :, 0]
        return whole["k"], whole.get("v", whole["k"]), all_index_k

    def _write(self, name: str, tokens: Tensor) -> Tensor:
        start, end, buffer = self.position, self.position + tokens.shape[1], self._buffers.get(name)
        if buffer is None or end > buffer.shape[2]:
            room = self._capacity if end <= self._capacity else end + end // 2 + SPARE_TOKENS
            larger = tokens.new_empty(tokens.shape[0], tokens.shape[2], room, tokens.shape[3])
            if buffer is not None:
                larger[:, :, :start] = buffer[:, :, :start]
            buffer = self._buffers[name] = larger
        buffer[:, :, start:end] = tokens.transpose(1, 2)
        return buffer[:, :, :end].transpose(1, 2)

    def _check(self, layer: object, new: dict[str, Tensor]) -> None:
        for name, tokens in new.items():
            if tokens.dim() != 4 or tokens.shape[:2] != new["k"].shape[:2]:
                raise ValueError(
                    f"SparseCache: {name} should be [B, S, heads, dim] for k's new tokens, "
                    f"got {list(tokens.shape)}"
                )
        if not torch.compiler.is_compiling():
            if self.position > 0 and self._layer not in (0, id(layer)):
                raise ValueError("SparseCache: each layer needs a cache of its own")
            self._layer = id(layer)
        if self.position == 0:
            return
        if (INDEX_K in new) != (INDEX_K in self._buffers):
            raise ValueError(f"SparseCache: {INDEX_K} should come with every step, or with none")
        for name, tokens in new.items():
            held = self._buffers.get(name, self._buffers["k"]).transpose(1, 2)
            if any(a != b for a, b in zip(_kind(tokens), _kind(held), strict=True)):
                raise ValueError(
                    f"SparseCache: {name} should have the (B, heads, dim, dtype, device) "
                    f"{_kind(held)} of the earlier steps, got {_kind(tokens)}"
                )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_layer": 0}  # a copy may serve a copy of the layer


def _kind(tokens: Tensor) -> tuple[object, ...]:
    return tokens.shape[0], tokens.shape[2], tokens.shape[3], tokens.dtype, tokens.device
