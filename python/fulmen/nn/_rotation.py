"""The indexer's rotary position embedding."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._groups import replicated_like


def angles_at(
    positions: Tensor, pairs: int, base: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """cos and sin. The frequencies are no buffer, which casting the module to bf16 would round."""
    is_plain = type(positions) is Tensor and not torch.compiler.is_compiling()
    make = _kept_frequencies if is_plain and positions.is_cpu else _frequencies
    frequencies = replicated_like(positions, make(pairs, base, dtype, positions.device))
    angles = positions.to(dtype).unsqueeze(-1) * frequencies
    return angles.cos(), angles.sin()


def _frequencies(pairs: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return 1 / base ** (torch.arange(pairs, device=device, dtype=dtype) / pairs)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _kept_frequencies(pairs: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Computing them takes as long as a decoding step's projection."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        return _frequencies(pairs, base, dtype, device)


def each_angle_once(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From a table that has every angle twice: a0 a1 … a0 a1 …, or a0 a0 a1 a1 …."""
    table = torch.stack([cos, sin])
    halves, neighbours = table.chunk(2, -1), (table[..., ::2], table[..., 1::2])
    in_halves, in_neighbours = (
        torch.isclose(a, b, atol=1e-6).all() for a, b in (halves, neighbours)
    )
    if not torch._C._are_functorch_transforms_active():  # vmap has no assertions, and gets NaN
        torch._assert_async(  # so that a GPU is not awaited
            in_halves | in_neighbours,
            "LightningIndexer: a rope of rope_dim columns should hold each of rope_dim / 2 angles "
            "twice, got other angles",
        )
    once = torch.where(in_halves, halves[0], neighbours[0].where(in_neighbours, torch.nan))
    return once[0], once[1]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns x's first pairs of channels, one for each angle."""
    pairs, cos, sin = cos.shape[-1], replicated_like(x, cos), replicated_like(x, sin)
    rest = x.shape[-1] - 2 * pairs
    if interleaved:
        turning, still = x.split_with_sizes([2 * pairs, rest], -1)
        a, b = turning.unflatten(-1, (pairs, 2)).unbind(x.dim())
    else:  # in few operators, which a decoding step notices
        a, b, still = x.split_with_sizes([pairs, pairs, rest], -1)
    turned = [torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)]
    if interleaved:
        turned = [torch.stack(turned, x.dim()).flatten(-2)]
    return torch.cat([*turned, still], -1).to(x.dtype)
