"""Leaves to Inductor the CPU products of a graph on which our kernels gain little.

A graph takes some microseconds more to call a custom operator than to call BLAS, and cannot fuse
anything into it. These products still sum in fp32 at least, and round once.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .._library import ops
from .._tracing import is_exporting
from .arguments import Arguments, by_name, library

FEW_MULTIPLICATIONS = 1 << 18
FEW_TO_WIDEN = 1 << 15  # elements of 16-bit operands, which Inductor would first copy as fp32
SHORTEST_SIDE, LONGEST_DEPTH = 32, 1 << 14  # of a product that BLAS does well, and accurately


def suits_inductor(call: Arguments, result: Tensor) -> bool:
    a, b = call["a"], call["b"]
    sizes = *a.shape, *b.shape, *result.shape
    if not a.is_cpu or not all(isinstance(size, int) and size > 0 for size in sizes):
        return False
    # PyTorch's products would round their operands to bf16.
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        return False
    if call["alpha"] != 1 or call["beta"] != 1 or a.shape[-1] > LONGEST_DEPTH:
        return False
    if a.dtype.itemsize == 2 and a.numel() + b.numel() > FEW_TO_WIDEN:
        return False
    batch = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    if batch * math.prod(a.shape[-2:]) * (b.shape[-1] if b.dim() > 1 else 1) <= FEW_MULTIPLICATIONS:
        return True
    is_plain = b.dim() == 2 and a.dim() == result.dim() > 1 and a.dtype == b.dtype == result.dtype
    is_wide = result.dtype.itemsize > 2 and ops._uses_blas(result.dtype)
    return is_plain and is_wide and min(a.numel() // a.shape[-1], *b.shape) >= SHORTEST_SIDE


def by_aten(call: Arguments, result: Tensor) -> Tensor:
    wide = torch.promote_types(result.dtype, torch.float32)
    a, b, added = (None if call[x] is None else call[x].to(wide) for x in ("a", "b", "input"))
    assert a is not None and b is not None
    if added is not None and added.dim() <= 1 and b.dim() == 2 and call["shape"] is None:
        return torch.nn.functional.linear(a, b.T, added.expand(b.shape[1])).to(result.dtype)
    product = torch.matmul(a, b)
    # A gradient is summed to its operand's shape.
    shape = torch.broadcast_shapes(product.shape, result.shape)
    product = product.expand(shape).sum_to_size(result.shape)
    return (product if added is None else product + added).to(result.dtype).contiguous()


def _trace(mode: Any, op: OpOverload, types: Any, arguments: Sequence[Any], options: Any) -> Any:
    call = by_name(ops._product, arguments)
    result = mode.__torch_dispatch__(op, types, arguments, options)  # which checks the call
    is_compiled = torch._guards.CompileContext.try_get() is not None and not is_exporting()
    if not is_compiled or not suits_inductor(call, result):
        return result
    with mode, torch.autocast("cpu", enabled=False):
        return by_aten(call, result)


torch.library.register_torch_dispatch(
    ops._product.default, FunctionalTensorMode, _trace, lib=library
)
