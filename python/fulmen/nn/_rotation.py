"""The indexer's rotary position embedding."""

from collections.abc import Callable
from functools import lru_cache
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._groups import replicated_like

KEPT_POSITIONS = 256
P = ParamSpec("P")
T = TypeVar("T")


def angles_at(
    positions: Tensor, pairs: int, base: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """cos and sin. The frequencies are no buffer, which casting the module to bf16 would round."""
    make = _kept_frequencies if _may_keep(positions) else _frequencies
    frequencies = replicated_like(positions, make(pairs, base, dtype, positions.device))
    angles = positions.to(dtype).unsqueeze(-1) * frequencies
    return angles.cos(), angles.sin()


def first_angles(x: Tensor, pairs: int, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """At the positions 0 to S - 1 of x [B,S,...]."""
    if _may_keep(x) and x.shape[1] <= KEPT_POSITIONS:
        return _kept_angles(x.shape[1], pairs, base, dtype)
    return angles_at(torch.arange(x.shape[1], device=x.device), pairs, base, dtype)


def _frequencies(pairs: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return 1 / base ** (torch.arange(pairs, device=device, dtype=dtype) / pairs)


def _may_keep(like: Tensor) -> bool:
    return type(like) is Tensor and not torch.compiler.is_compiling() and like.is_cpu


def _kept(compute: Callable[P, T]) -> Callable[P, T]:
    """These tables would take as long as the rest of a small call."""

    def plainly(*arguments: P.args, **options: P.kwargs) -> T:
        with torch.inference_mode(False), _disable_current_modes(), torch._C._DisableFuncTorch():
            return compute(*arguments, **options)

    return cast(Callable[P, T], lru_cache(maxsize=16)(plainly))


_kept_frequencies = _kept(_frequencies)


@_kept
def _kept_angles(length: int, pairs: int, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return angles_at(torch.arange(length, device="cpu"), pairs, base, dtype)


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
    else:
        a, b, still = x.split_with_sizes([pairs, pairs, rest], -1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        turned = [torch.stack(turned, x.dim()).flatten(-2)]
    return torch.cat([*turned, still], -1).to(x.dtype)
