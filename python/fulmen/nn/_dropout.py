"""Attention dropout, which the kernels lack. Models that use it are short, so a mask will do."""

import torch
from torch import Tensor

from .._ranges import explicit_ranges
from ._candidates import Mask


def with_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, rate: float) -> Tensor:
    """The output, by PyTorch's attention."""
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
    return out.transpose(1, 2).where(seen.any(-1)[..., None, None], 0)
