"""A sparse layer's part of a cache: transformers' own layer, which then also holds the indexer's
keys and grows in place. Beams, cropping and windows act on both alike."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from ..._format.config import IndexerConfig
from ...nn._cache import write_tokens
from .._errors import refusal

# Among a layer's **kwargs. MLA's key is its latent beside its rotated part, which the model stores
# as key and value. A layer that says so gets the two joined, with no value.
IS_LATENT = "fulmen_is_latent"
RESERVED = "fulmen_reserved"  # a cache's attribute: how many tokens are known to come
SPARE_SHARE, LEAST_SPARE = 8, 16  # a buffer has room for an eighth more tokens, and at least 16


class Buffers:
    """Memory with room after the last token. Callers hold views of it, tokens on dimension -2."""

    def __init__(self, reserved: int) -> None:
        self.reserved = reserved
        self.parts: list[Tensor] = []
        self.held: Tensor | None = None  # the caller's view of the first part

    def appended(self, held: list[Tensor], new: list[Tensor], join: bool = False) -> list[Tensor]:
        """Views of `held` followed by `new`, or with `join` one of them side by side."""
        old = held[0].shape[-2] if held[0].dim() > 1 else 0
        count, start, fits = old + new[0].shape[-2], 0, False
        expected = max(count, self.reserved)
        room = expected + max(expected // SPARE_SHARE, LEAST_SPARE)
        new = [torch.cat(new, -1)] if join else new
        if held[0] is self.held and len(self.parts) == len(new):
            first = self.parts[0]
            start = held[0].storage_offset() // first.stride(-2)
            # After a prompt, a window holds a small part of its buffers.
            fits = start + count <= first.shape[-2] <= 2 * room and first.dtype == new[0].dtype
            fits = fits and (torch.is_inference_mode_enabled() or not first.is_inference())
        if not fits:  # views that are full, and so move
            start, self.parts = 0, [torch.cat(held, -1)] if join else held
        self.parts = [
            write_tokens(part if old else None, start + old, tokens, room)
            for part, tokens in zip(self.parts, new, strict=True)
        ]
        return [part.narrow(-2, start, count) for part in self.parts]


class SparseLayer:
    """What is added to each kind of transformers' layers."""

    index_keys: Any = None  # a layer of the same kind, with no values
    rounding: tuple[str | None, bool] = (None, False)  # of those keys
    is_packed: Tensor | None = None
    buffers: dict[str, Buffers] | None = None
    reserved = 0  # tokens, for a layer without a window
    joined: Tensor | None = None
    compressed_states: dict[str, Tensor]  # of a model's own indexer
    max_cache_len: int
    sliding_window: int

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not append into the same memory."""
        return vars(self) | {"buffers": None, "joined": None}

    def append_index_keys(
        self, k: Tensor, past: int | Tensor, dropped: int | Tensor, config: IndexerConfig
    ) -> Tensor:
        """Stores the indexer's new keys [B,S,D], and returns one for each key of the layer."""
        if self.index_keys is None:
            self.index_keys = self._empty_twin()
            self.index_keys.reserved = self.reserved
        twin, new = self.index_keys, k.detach().unsqueeze(1)
        # On a GPU, a look at a static cache's length would wait for the device.
        if not isinstance(self, StaticLayer) or (
            not torch.compiler.is_compiling() and (k.is_cpu or not twin.is_initialized)
        ):
            if twin.get_seq_length() != past:
                raise missing_keys(int(past), int(twin.get_seq_length()))
            self.check_rounding(past, config)
        if hasattr(twin, "record_past"):
            twin.record_past = getattr(self, "record_past", False)
        known = twin.update(new, new[..., :0])[0].squeeze(1)
        if not k.requires_grad:
            return known
        return known.index_copy(1, past - dropped + torch.arange(k.shape[1], device=k.device), k)

    def room_for_index_key(self, past: int | Tensor, dtype: torch.dtype) -> Tensor | None:
        """The indexer's keys with room for one more, if they need no moving or rounding."""
        twin = self.index_keys
        if twin is None or twin.is_sliding or not twin.is_initialized:
            return None
        fits = twin.keys.dtype == dtype and self.rounding == (None, False)
        return self._room_in(twin, past) if fits else None

    def _room_in(self, twin: Any, past: int | Tensor) -> Tensor | None:
        may_look = twin.keys.is_cpu and not torch.compiler.is_compiling()
        return None if may_look and twin.get_seq_length() != past else twin.keys

    def keep_index_key(self, keys: Tensor) -> None:
        """Once that one is written."""
        self.index_keys.cumulative_length.add_(1)

    def check_rounding(self, past: int | Tensor, config: IndexerConfig) -> None:
        rounding = config.quantize, config.hadamard
        if rounding != self.rounding:
            if past > 0:
                raise refusal("a cache that was filled under another quantize or hadamard")
            self.rounding = rounding

    def _empty_twin(self) -> Any:
        if isinstance(self, StaticSlidingWindowLayer):
            return StaticSlidingWindowLayer(self.max_cache_len, self.max_cache_len)
        if isinstance(self, StaticLayer):
            return StaticLayer(self.max_cache_len)
        if isinstance(self, DynamicSlidingWindowLayer):
            return KINDS[DynamicSlidingWindowLayer](self.sliding_window)
        return KINDS[DynamicLayer]()

    def _with_twin(self, method: str, *args: Any) -> None:
        getattr(super(), method)(*args)
        if self.index_keys is not None:
            getattr(self.index_keys, method)(*args)

    def reset(self) -> None:
        self.is_packed = None
        self._with_twin("reset")

    def crop(self, tokens_to_remove: int) -> None:
        self._with_twin("crop", tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._with_twin("reorder_cache", beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._with_twin("batch_repeat_interleave", repeats)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._with_twin("batch_select_indices", indices)


def _is_latent(options: dict[str, Any]) -> bool:
    return (options.get("kwargs") or {}).get(IS_LATENT, False)


def _may_write_in_place() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


class Growing(SparseLayer):
    def update(self: Any, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> Any:
        if not _may_write_in_place():
            return super().update(keys, values, *args, **options)  # type: ignore[misc]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        buffers, (new, rank) = self._buffers_for("keys"), keys.shape[-2:]
        if not self.is_sliding and _is_latent(options):
            (joined,) = buffers.appended([self.keys, self.values], [keys, values], join=True)
            buffers.held, self.values = joined[..., :rank], joined[..., rank:]
            self.keys = buffers.held
            return joined, joined[..., :0]
        if values.shape[-1]:
            keys, values = buffers.appended([self.keys, self.values], [keys, values])
        else:  # the indexer's keys
            (keys,) = buffers.appended([self.keys], [keys])
            values = keys.narrow(-1, 0, 0)
        buffers.held, self.keys, self.values = keys, keys, values
        if not self.is_sliding:
            return keys, values
        self.cumulative_length += new
        if not self.record_past:
            first = max(keys.shape[-2] - self.sliding_window + 1, 0)
            self.keys, self.values = keys[..., first:, :], values[..., first:, :]
            buffers.held = self.keys
        seen = self.sliding_window - 1 + new
        return keys[..., -seen:, :], values[..., -seen:, :]

    def _room_in(self, twin: Any, past: int | Tensor) -> Tensor | None:
        buffers, keys, count = twin._buffers_for("keys"), twin.keys, int(past) + 1
        if keys is not buffers.held or keys.shape[2] != past:
            return None
        is_writable = torch.is_inference_mode_enabled() or not keys.is_inference()
        memory = buffers.parts[0]
        return memory.narrow(2, 0, count) if is_writable and count <= memory.shape[2] else None

    def keep_index_key(self, keys: Tensor) -> None:
        twin = self.index_keys
        twin.buffers["keys"].held, twin.keys, twin.values = keys, keys, keys.narrow(3, 0, 0)

    def update_compressed_states(
        self: Any,
        states: Tensor,
        counts: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *rest: Any,
    ) -> Tensor:
        """For a model's own indexer. transformers would make room by a padded copy."""
        held = self.compressed_states.get(name)
        if held is not None and _may_write_in_place():
            missing = (counts.shape[1] + group_size - 2) // group_size - held.shape[1]
            if missing > 0:
                zeros = held.new_zeros(len(held), missing, held.shape[2])
                buffers = self._buffers_for(name)
                buffers.held = self.compressed_states[name] = buffers.appended([held], [zeros])[0]
        arguments = states, counts, query_length, group_size, name, *rest
        return super().update_compressed_states(*arguments)  # type: ignore[misc]

    def crop(self: Any, tokens_to_remove: int) -> None:
        buffers = self._buffers_for("keys")
        is_held = buffers.held is self.keys
        super().crop(tokens_to_remove)
        if is_held:
            buffers.held = self.keys

    def _with_twin(self, method: str, *args: Any) -> None:
        if method != "crop":  # the keys move to other memory
            self.buffers = None
        super()._with_twin(method, *args)

    def _buffers_for(self, name: str) -> Buffers:
        if self.buffers is None:
            self.buffers = {}
        if name not in self.buffers:
            self.buffers[name] = Buffers(self.reserved)
        return self.buffers[name]


class StaticLatent(SparseLayer):
    def update(self: Any, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> Any:
        is_latent = _is_latent(options) and not torch.is_grad_enabled()
        if is_latent and self.joined is None and not torch.compiler.is_compiling():
            if not self.is_initialized:
                self.lazy_initialization(keys, values)
            self.joined, rank = torch.cat([self.keys, self.values], -1), keys.shape[-1]
            self.keys, self.values = self.joined[..., :rank], self.joined[..., rank:]
            torch._dynamo.mark_static_address(self.joined)
        if not is_latent or self.joined is None:
            return super().update(keys, values, *args, **options)  # type: ignore[misc]
        places = torch.arange(keys.shape[-2], device=self.device) + self.cumulative_length
        self.cumulative_length.add_(keys.shape[-2])
        new = torch.cat([keys, values], -1).to(self.joined.dtype)
        return self.joined.index_copy_(2, places, new), self.joined[..., :0]


def _sparse_kind(stock: type) -> type:
    added: type = Growing if issubclass(stock, DynamicLayer) else SparseLayer
    added = StaticLatent if stock is cache_utils.StaticCompressedLayer else added
    name = f"Sparse{stock.__name__}"
    globals()[name] = type(name, (added, stock), {"__module__": __name__})  # for pickle
    return globals()[name]


KINDS = {
    stock: _sparse_kind(stock)
    for mapping in (cache_utils.DYNAMIC_LAYER_TYPE_MAPPING, cache_utils.STATIC_LAYER_TYPE_MAPPING)
    for stock in dict.fromkeys(mapping.values())
    if issubclass(stock, DynamicLayer | StaticLayer) and stock.__module__ == cache_utils.__name__
}


def sparse_layer(cache: Any, number: int, is_packed: Tensor | None) -> SparseLayer | None:
    """That layer of the cache, made sparse on first use. None if it reads another layer's keys."""
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= number:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[number]
    if isinstance(layer, DummyLayer):
        return None
    if not isinstance(layer, SparseLayer):
        if type(layer) not in KINDS:
            raise refusal(f"a cache with a {type(layer).__name__}")
        stock, layer = layer, object.__new__(KINDS[type(layer)])
        for name in list(vars(stock)):
            setattr(layer, name, getattr(stock, name))
        layer.reserved = 0 if layer.is_sliding else getattr(cache, RESERVED, 0)
        cache.layers[number] = layer
    if is_packed is not None:
        layer.is_packed = is_packed
    return layer


def missing_keys(keys: int, indexer_keys: int) -> ValueError:
    return ValueError(
        f"fulmen.hf: the cache has {keys} keys, but the indexer's for only {indexer_keys}: it was "
        "filled in the dense stage, without these indexers or by prefix tuning, or rebuilt from "
        "its keys and values"
    )
