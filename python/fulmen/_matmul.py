"""Matrix products that stay accurate at any size. docs/matmul.md defines them."""

import torch
from torch import Tensor

from ._groups import Group, default_name, name_of
from ._library import ops

_matmul, _addmm = ops.matmul.default, ops.addmm.default


def matmul(a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """torch.matmul's shapes and broadcasting. fp16 and bf16 sum in fp32 and round once, or not at
    all with out_dtype=torch.float32."""
    if out_dtype is None:  # parsing keywords is much of a small call
        return _matmul(a, b)
    return _matmul(a, b, out_dtype=out_dtype)


def addmm(
    input: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """beta · input + alpha · matmul(a, b), rounded once. beta = 0 ignores input, NaN included."""
    if beta == 1 and alpha == 1 and out_dtype is None:
        return _addmm(input, a, b)
    return _addmm(input, a, b, beta=beta, alpha=alpha, out_dtype=out_dtype)


def matmul_all_reduce(
    x1: Tensor,
    x2: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    group: Group = None,
    reduce_dtype: torch.dtype | None = None,
) -> Tensor:
    """The sum over `group`'s ranks of x1 [...,K] @ x2 [K,N] + bias [N] + residual [...,N].

    K may differ between ranks, from 0. reduce_dtype=torch.float32 sums unrounded products. The
    backward pass is local: it takes every rank to have the same loss.
    """
    name = name_of(group, "group")
    if name is None and not torch.compiler.is_compiling():  # the library would call back for it
        name = default_name()
    return ops.matmul_all_reduce.default(
        x1, x2, bias=bias, residual=residual, group=name, reduce_dtype=reduce_dtype
    )
