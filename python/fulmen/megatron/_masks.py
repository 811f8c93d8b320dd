"""Turns Megatron's masks and packing into a range of keys for each query."""

from typing import Any, NamedTuple

import torch
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import dsa_layout
from torch import Tensor

from .._ranges import key_ranges
from ._context import Context
from ._errors import refusal, refuse_where

_MASK_ROWS = 256  # read at a time, so that no temporary has the mask's size


class Visible(NamedTuple):
    key_range: Tensor | None  # [B,Sq,2]; None for one causal sequence on one rank
    max_keys: int | None

    def of_rows(self, real: Tensor) -> Tensor:
        """The ranges, with those of the other rows empty."""
        ranges = self.key_range
        ranges = key_ranges(real.shape[1], device=real.device) if ranges is None else ranges
        return ranges.where(real[..., None], 0)


def document_bounds(packed: Any) -> Tensor | None:
    """The packed documents' cu_seqlens, padding included."""
    if getattr(packed, "local_cp_size", None) is not None:
        raise refusal("dynamic context parallelism (local_cp_size)")
    if packed is None or packed.qkv_format != "thd":
        return None
    of_queries, of_keys = dsa_layout.get_packed_qk_cu_seqlens(packed)
    if of_keys is not of_queries:
        what = "a cu_seqlens_kv that differs from cu_seqlens_q"
        if of_keys.shape != of_queries.shape:
            raise refusal(what)
        refuse_where(of_keys.to(of_queries.device) != of_queries, what)
    return of_queries


def visible_keys(
    q: Tensor, kind: Any, mask: Tensor | None, packed: Any, bounds: Tensor | None, context: Context
) -> Visible:
    """The keys that both the mask's kind and the mask itself leave."""
    if kind not in (None, AttnMaskType.causal):
        raise refusal(f"attn_mask_type={kind}")
    if kind is None:
        everything = key_ranges(q.shape[1], context.length, causal=False, device=q.device)
        return Visible(_within(everything, _hidden(mask, q, context)).expand(len(q), -1, -1), None)
    if mask is None and bounds is None and context.size == 1:
        return Visible(None, None)
    ranges = context.own_rows(key_ranges(context.length, cu_seqlens_q=bounds, device=q.device))
    ranges = ranges if mask is None else _within(ranges, _hidden(mask, q, context))
    longest = None if bounds is None else packed.max_seqlen_kv
    return Visible(
        ranges.expand(q.shape[0], -1, -1),
        longest if isinstance(longest, int) else None,  # reading a tensor would synchronise
    )


def _hidden(mask: Tensor | None, q: Tensor, context: Context) -> Tensor:
    """[B or 1, Sq, Sk]. One sequence or one query may stand for all."""
    batch, rows, keys = shape = q.shape[0], q.shape[1], context.length
    fitting = [torch.Size([b, 1, n, keys]) for b in (1, batch) for n in (1, rows, keys)]
    if mask is None or mask.dtype != torch.bool or mask.shape not in fitting:
        got = None if mask is None else f"{mask.dtype} {list(mask.shape)}"
        raise ValueError(
            f"fulmen.megatron: attention_mask should be bool {[batch, 1, *shape[1:]]}, or None "
            f"beside attn_mask_type=causal, got {got}"
        )
    hidden = mask[:, 0].to(q.device)
    if hidden.shape[1] not in (1, rows):  # it has every rank's queries
        hidden = context.own_rows(hidden.transpose(0, 1)).transpose(0, 1)
    return hidden.expand(-1, rows, -1)


def _within(ranges: Tensor, hidden: Tensor) -> Tensor:
    """What the mask leaves of each range."""
    key, parts = torch.arange(hidden.shape[2], device=hidden.device), []
    for own, rows in zip(ranges.split(_MASK_ROWS), hidden.split(_MASK_ROWS, 1), strict=True):
        seen = ~rows & (key >= own[:, :1]) & (key < own[:, 1:])
        runs = seen[..., 0] + (seen[..., 1:] & ~seen[..., :-1]).sum(-1)
        refuse_where(runs > 1, "an attention_mask with a gap in the keys that a query sees")
        start = seen.byte().argmax(-1)
        parts.append(torch.stack([start, start + seen.sum(-1)], -1))
    return torch.cat(parts, 1)
