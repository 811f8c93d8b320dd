"""Turns transformers' descriptions of who sees whom into key ranges, or refuses them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.masking_utils import causal_mask_function, sdpa_mask

from .._errors import refusal, refuse_where

MOST_PAIRS = 2**22  # of a mask that is read pair by pair, at one time
# The dtype of a mask in which `generate` has found padding between tokens. A graph cannot look.
WITH_GAPS = torch.int16


class Padding(NamedTuple):
    """Where a batch's padding and documents lie. All None is one causal document in each row."""

    key_range: Tensor | None = None  # [B,S,2], over every key so far; padding sees nothing
    real: Tensor | None = None  # [B,S]: the queries that are no padding
    left: Tensor | None = None  # [B,1]: how many keys are left padding
    max_keys: int | None = None  # the longest range, where that is known
    is_packed: Tensor | None = None  # whether a row has several documents, if one may
    real_keys: Tensor | None = None  # [B,keys], if padding lies between them


def describe_batch(
    tokens: Tensor,
    past: int | Tensor,
    is_static: bool,
    mask: Any,
    positions: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Padding:
    """In a static cache, the keys and the mask may go on after the last query."""
    (batch, length), is_compiling = tokens.shape[:2], torch.compiler.is_compiling()
    real_keys = None if mask is None else _real_keys(mask, batch, past, length, is_static)
    if not is_static and cu_seqlens is None and _is_plain(real_keys, positions, past):
        return Padding()

    query = past + torch.arange(length, device=tokens.device)
    left: Any = None
    real = torch.ones(batch, length, dtype=torch.bool, device=tokens.device)
    if real_keys is not None:
        real_keys = real_keys.to(tokens.device)
        left, real = real_keys.int().argmax(1, keepdim=True), real_keys[:, query]
    first = torch.zeros_like(query[:1]) if left is None else left
    begins = _begins(real, query > first, positions, mask is not None, past - first)
    if cu_seqlens is not None:
        begins = begins | torch.isin(query - past, cu_seqlens[1:].to(query))
    start = torch.where(begins & real, query, 0).cummax(1).values.maximum(first)
    ranges = torch.stack([start, torch.where(real, query + 1, start)], -1)
    is_packed = ((start > first) & real).any()
    if is_compiling:
        if real_keys is not None and mask.dtype != WITH_GAPS:
            refuse_where(_has_gaps(real_keys), "padding between tokens in a compiled model")
            real_keys = None
        # A step's graph should not depend on the one before it.
        return Padding(ranges, real, left, None, is_packed if length > 1 else None, real_keys)
    if not is_static and not ((start > 0) | ~real).any() and (mask is None or mask.all()):
        return Padding()
    return Padding(
        ranges,
        real,
        left,
        None if is_static and not tokens.is_cpu else int(ranges.diff().max()),
        is_packed if is_packed else None,
        real_keys if real_keys is not None and _has_gaps(real_keys).any() else None,
    )


def _is_plain(real_keys: Tensor | None, positions: Tensor | None, past: int | Tensor) -> bool:
    """A quick look, which settles a usual decoding step."""
    if torch.compiler.is_compiling():
        return real_keys is None and positions is None
    is_one_document = positions is None or (
        positions.shape[-1] == 1 and (past == 0 or bool(positions.all()))
    )
    return is_one_document and (real_keys is None or bool(real_keys.all()))


def _begins(
    real: Tensor, is_later: Tensor, positions: Tensor | None, has_mask: bool, earlier: Tensor
) -> Tensor:
    """The tokens that begin a document. `earlier` counts a row's tokens in the cache."""
    if positions is None:
        return torch.zeros_like(real)
    positions = positions.to(real.device).expand_as(real)
    has_risen = (positions.where(real, 0).cummax(1).values > 0) | (earlier > 0)
    begins = (positions == 0) & has_risen & is_later
    if has_mask:  # transformers then sees one document, and a position may repeat within it
        return begins
    return begins | (positions.diff(dim=1, prepend=positions[:, :1] - 1) <= 0)


def _real_keys(mask: Any, batch: int, past: int | Tensor, length: int, is_static: bool) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        kind = f"{mask.dim()}-D" if isinstance(mask, Tensor) else type(mask).__name__
        raise refusal(f"a {kind} attention_mask, rather than [batch, length] for padding,")
    shape = [batch, mask.shape[1] if is_static else past + length]
    if list(mask.shape) != shape:
        raise ValueError(
            f"fulmen.hf: attention_mask should have shape {shape}, got {list(mask.shape)}"
        )
    return mask.bool()


def _has_gaps(real: Tensor) -> Tensor:
    return real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1) > 1


def without_gaps(real: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The places of the `real` keys first, and the ranges among the keys in that order."""
    before = torch.nn.functional.pad(real.cumsum(1), (1, 0))
    bounds = ranges.clamp(0, real.shape[1])
    return (~real).argsort(dim=1, stable=True), before.gather(1, bounds.flatten(1)).view_as(bounds)


def key_ranges_of_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """What the model gets in place of a mask: each query's window, chunk or image as [B,1,S,2].

    None if each sees all the earlier keys that the layer holds."""
    if mask_function is causal_mask_function:
        return None
    is_compiling = torch.compiler.is_compiling()
    entry = torch.arange(batch_size, device=device)[:, None]
    query = (q_offset + torch.arange(q_length, device=device)).expand(batch_size, q_length)
    head, low = torch.zeros_like(entry), torch.full_like(query, kv_offset)
    if not use_vmap and q_length > 1:
        following = (query + 1).minimum(query[:, -1:])
        sees_ahead = mask_function(entry, head, query, following) & (following > query)
        if is_compiling:
            refuse_where(sees_ahead, "a mask that is not causal in a compiled model")
    if use_vmap or (q_length > 1 and not is_compiling and sees_ahead.any()):
        return _read_pair_by_pair(query, kv_length, kv_offset, mask_function, use_vmap)[:, None]
    if not is_compiling and mask_function(entry, head, query, low).all():
        return None
    high = query
    # Bisection: no S × S matrix. Asking a compiled length for its bits would fix it.
    for _step in range(24 if is_compiling else kv_length.bit_length()):
        middle = (low + high) // 2
        seen = mask_function(entry, head, query, middle)
        low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
    return torch.stack([high, query + 1], -1)[:, None]


def _read_pair_by_pair(
    query: Tensor, keys: int, kv_offset: int, mask_function: Any, use_vmap: bool
) -> Tensor:
    """For a mask with an overlay of the model's own, such as an image that sees all of itself."""
    parts = []
    options: Any = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": query.device}
    for rows in query[0].split(max(MOST_PAIRS // (len(query) * keys), 1)):
        seen: Any = sdpa_mask(
            len(query), len(rows), keys, rows[0], kv_offset, mask_function, **options
        )
        seen = seen[:, 0]
        refuse_where(_has_gaps(seen.flatten(0, 1)), "a mask whose keys are not one run")
        start = seen.int().argmax(-1) + kv_offset
        parts.append(torch.stack([start, start + seen.sum(-1)], -1))
    return torch.cat(parts, 1)


def within(ranges: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """The batch's `ranges` under what key_ranges_of_mask gave the model."""
    if mask is None:
        return ranges
    if mask.dim() != 4 or mask.dtype != torch.long:
        raise refusal("a mask that the model builds by itself")
    if ranges is None:
        return mask[:, 0]
    (start, end), (own_start, own_end) = ranges.to(mask.device).unbind(-1), mask[:, 0].unbind(-1)
    first = start.maximum(own_start)
    return torch.stack([first, torch.where(end > start, own_end, first)], -1)


def in_chunks(ranges: Tensor, size: int) -> Tensor:
    """Chunked attention from each document's start. transformers may count from the row's."""
    start, end = ranges.unbind(-1)
    return torch.stack([start + (end - start - 1).clamp_min(0) // size * size, end], -1)


def padding_mask_for_generate(attention_mask: Tensor | None, cache: Any, **_: Any) -> Tensor | None:
    """For a static cache, generate would turn this into a mask of size Sq × Sk. It gets the cache's
    length instead, so that a compiled step has one shape."""
    if attention_mask is None:
        return None
    if attention_mask.dim() == 2 and _has_gaps(attention_mask.bool()).any():
        attention_mask = attention_mask.to(WITH_GAPS)
    # A recurrent layer reads the mask's last columns.
    if any(isinstance(x, LinearAttentionCacheLayerMixin) for x in cache.layers):
        return attention_mask
    missing = (
        max(getattr(layer, "max_cache_len", 0) for layer in cache.layers) - attention_mask.shape[1]
    )
    return torch.nn.functional.pad(attention_mask, (0, max(missing, 0)))
