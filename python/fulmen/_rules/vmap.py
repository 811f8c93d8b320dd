"""Runs the private operators under torch.vmap."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._library import ops
from .arguments import library


def in_a_loop(
    op: OpOverload, info: Any, dims: Sequence[int | None], *arguments: Any
) -> tuple[Any, Any]:
    """One call per vmapped entry, which costs little beside a kernel that is parallel inside."""

    def entry(argument: Any, dim: int | None, i: int) -> Any:
        if dim is None:
            return argument
        # With no entries, a row of zeros gives the results their shapes.
        return argument.select(dim, i) if info.batch_size else argument.sum(dim).to(argument)

    results = [
        op(*(entry(a, dim, i) for a, dim in zip(arguments, dims, strict=True)))
        for i in range(max(info.batch_size, 1))
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    stacked = [torch.stack(each)[: info.batch_size] for each in zip(*results, strict=True)]
    return tuple(stacked), (0,) * len(stacked)


def product(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
    """The vmapped dimension becomes one more batch dimension, in front of all the others."""
    *tensors, beta, alpha, batch, dtype = arguments
    pairs = list(zip(tensors, dims, strict=False))
    rank = max(len(batch) + 2, *(t.dim() - (dim is not None) for t, dim in pairs[:2]))

    def in_front(tensor: Tensor, dim: int) -> Tensor:
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

    tensors = [t if dim is None else in_front(t, dim) for t, dim in pairs]
    padded = [info.batch_size, *[1] * (rank - 2 - len(batch)), *batch]
    result = ops._product(*tensors, beta, alpha, padded, dtype)
    return result.flatten(0, rank - 2 - len(batch)), 0


for name in torch._C._dispatch_get_all_op_names():
    if name.startswith("fulmen::_") and name != "fulmen::_instruction_set":
        op = getattr(ops, name.removeprefix("fulmen::")).default
        rule = product if op is ops._product.default else partial(in_a_loop, op)
        torch.library.register_vmap(op, rule, lib=library)
