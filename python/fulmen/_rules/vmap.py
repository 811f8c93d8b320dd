"""Runs the private operators under torch.vmap."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._library import ops
from .arguments import by_name, library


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
    call = by_name(ops._product, arguments)
    vmapped = dict(zip(call, dims, strict=False))
    tensors = {name: call[name] for name in ("a", "b", "input") if call[name] is not None}

    def one_entry(tensor: Tensor, dim: int | None) -> Tensor:
        shape = [size for d, size in enumerate(tensor.shape) if d != dim]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    entry = {name: one_entry(tensor, vmapped[name]) for name, tensor in tensors.items()}
    shape = ops._product(**call | entry).shape  # which also checks the call
    has_rows, has_columns = entry["a"].dim() > 1, entry["b"].dim() > 1
    matrices = [*shape] if has_columns else [*shape, 1]
    matrices = matrices if has_rows else [*matrices[:-1], 1, matrices[-1]]
    rank = max(len(matrices), entry["a"].dim(), entry["b"].dim())

    def in_front(name: str, tensor: Tensor) -> Tensor:
        dim = vmapped[name]
        tensor = tensor[None] if dim is None else tensor.movedim(dim, 0)
        tensor = tensor if has_columns or name == "a" else tensor[..., None]
        tensor = tensor if has_rows or name == "b" or tensor.dim() < 2 else tensor[..., None, :]
        return tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

    call |= {name: in_front(name, tensor) for name, tensor in tensors.items()}
    call["shape"] = [info.batch_size, *[1] * (rank - len(matrices)), *matrices]
    return ops._product(**call).view(info.batch_size, *shape), 0


for name in torch._C._dispatch_get_all_op_names():
    if name.startswith("fulmen::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
        op = getattr(ops, name.removeprefix("fulmen::")).default
        rule = product if op is ops._product.default else partial(in_a_loop, op)
        torch.library.register_vmap(op, rule, lib=library)
