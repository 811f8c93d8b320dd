"""How one call is drawn: its sizes, dtype and strides, its passes, and the way it is made."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import fulmen
import torch
from torch import Tensor

Function = Callable[..., Any]
Option = TypeVar("Option")

DTYPES = {torch.float32: 5, torch.bfloat16: 2, torch.float16: 2, torch.float64: 1}
INTERFACES = {"torch.ops": 3, "fulmen": 3, "compiled": 1}
MOST_FLOPS, MOST_ELEMENTS = 4e9, 2e7


class TooLarge(Exception):
    """The sizes are drawn again."""


@dataclass
class Call:
    """Each rival takes the same `inputs` as `ours`, and gives the same result."""

    label: str
    inputs: Sequence[Tensor]
    ours: Function
    rivals: dict[str, Function]
    differentiable: int = 0  # how many of the first inputs
    parameters: Sequence[Tensor] = ()  # of a module, which the rivals share
    tolerance: float = 0  # for a result that a rounding can change by much, such as a selection


class Draw:
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.dtype = self.weighted(DTYPES)
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.interface = self.weighted(INTERFACES)
        self.backward = self.chance(0.5)
        self.api: Any = torch.ops.fulmen if self.interface == "torch.ops" else fulmen
        torch.manual_seed(self.random.getrandbits(32))

    def weighted(self, weights: dict[Option, int]) -> Option:
        return self.random.choices(list(weights), list(weights.values()))[0]

    def choice(self, *options: Option) -> Option:
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def size(self, low: int, high: int) -> int:
        """Uniform in the logarithm. Half are powers of two."""
        exponent = self.random.uniform(math.log2(low), math.log2(max(high, low)))
        return max(low, min(high, round(2 ** (round(exponent) if self.chance(0.5) else exponent))))

    def head_size(self) -> int:
        return self.choice(32, 64, 64, 128) if self.chance(0.7) else self.random.randint(8, 160)

    def limit(self, flops: float, elements: float) -> None:
        """`elements` are those of the largest tensor that a rival makes."""
        if flops * (3 if self.backward else 1) > MOST_FLOPS or elements > MOST_ELEMENTS:
            raise TooLarge

    def tensor(self, *shape: int, swap: tuple[int, int] | None = None) -> Tensor:
        """Often stored with the `swap` dimensions exchanged, and sometimes part of a wider one."""
        if swap is not None and len(shape) > 1 and self.chance(0.35):
            stored = list(shape)
            stored[swap[0]], stored[swap[1]] = shape[swap[1]], shape[swap[0]]
            return torch.randn(stored).to(self.dtype).transpose(*swap)
        if self.chance(0.1):
            return torch.randn(*shape[:-1], shape[-1] + 3).to(self.dtype)[..., 1:-2]
        return torch.randn(shape).to(self.dtype)

    def and_widened(self, **rivals: Function) -> dict[str, Function]:
        """Most CPUs multiply 16-bit floats sooner in fp32."""

        def widened(rival: Function) -> Function:
            def run(*inputs: Tensor) -> Any:
                result = rival(*(x.float() if x.dtype == self.dtype else x for x in inputs))
                is_float = isinstance(result, Tensor) and result.is_floating_point()
                return result.to(self.dtype) if is_float else result

            return run

        if self.dtype.itemsize > 2:
            return rivals
        return rivals | {f"{name} in fp32": widened(rival) for name, rival in rivals.items()}


def shape_of(*tensors: Tensor, between: str = ", ") -> str:
    """A prime marks a tensor that is not contiguous."""
    return between.join(
        "x".join(map(str, x.shape)) + ("" if x.is_contiguous() else "'") for x in tensors
    )
