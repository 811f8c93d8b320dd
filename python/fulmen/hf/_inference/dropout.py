"""Attention dropout, which the kernels lack. Models that use it are short, so a mask will do."""

from typing import Any

import torch
from torch import Tensor

from ..._ranges import explicit_ranges
from ...nn._mask import Mask


def with_dropout(operands: Any, mask: Mask, scale: float, rate: float, lse: Tensor) -> Tensor:
    """The output again, by PyTorch's attention. `lse` tells what share a sink takes."""
    q, k, v = operands.q, operands.k, operands.v[..., : operands.value_dim]
    keys, tokens = k.shape[1], mask.tokens()
    if tokens is None:
        start, end = explicit_ranges(mask.key_range, q, keys).split(1, -1)
        places = torch.arange(keys, device=q.device)
        seen = (start <= places) & (places < end)
    else:
        slots = tokens.long().where((tokens >= 0) & (tokens < keys), keys)
        seen = slots.new_zeros(*slots.shape[:2], keys + 1, dtype=torch.bool).scatter(2, slots, True)
        seen = seen[..., :keys]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    out = attend(q, k, v, seen[:, None], rate, scale=scale, enable_gqa=True)
    if operands.sink is not None:
        out = out * -torch.expm1(operands.sink[:, None] - lse)[..., None].to(out.dtype)
    return out.transpose(1, 2).where(seen.any(-1)[..., None, None], 0)
