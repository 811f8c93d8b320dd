"""Matrix products that stay accurate at any size."""

import torch
from torch import Tensor

from ._docs import fill_in
from ._groups import Group, default_name, name_of
from ._library import ops

_matmul, _addmm = ops.matmul.default, ops.addmm.default


@fill_in
def matmul(a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """`torch.matmul`, with an error that does not grow with the inner size.

    Products of 16-bit operands are summed in fp32 and rounded once. A long inner dimension is
    summed in blocks, and BLAS never gets more than 16,384 of it at a time. No global flag weakens
    this, except that fp32 uses TF32 where PyTorch has been told that it may.

    An operand that is broadcast over a batch is never copied, and its gradient is summed before
    it is rounded. On the CPU, a batch of thin matrices beside it is copied once, to make one wide
    product. Derivatives of any order work, in reverse and in forward mode. On CUDA a gradient can
    sum over at most four separate groups of broadcast dimensions.

    Under `torch.compile` on the CPU, Inductor takes the products on which a custom operator would
    only cost time, with the same accuracy. Those are ordinary products in fp32 and fp64, and
    products of static sizes with at most 2^18 multiplications and 2^15 elements of 16 bits.

    Args:
        {product}

    Returns:
        The product. An inner size of 0 gives zeros.

    Example:
        >>> a = torch.ones(5, 100_000, dtype=torch.float16)
        >>> fulmen.matmul(a, a.T, out_dtype=torch.float32)[0, 0].item()
        100000.0
    """
    if out_dtype is None:  # parsing keywords is much of a small call
        return _matmul(a, b)
    return _matmul(a, b, out_dtype=out_dtype)


@fill_in
def addmm(
    input: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`beta * input + alpha * matmul(a, b)`, with `matmul`'s accuracy and one rounding.

    Args:
        input: What is added. It broadcasts to the result, and has `a`'s dtype or `out_dtype`.
        {product}
        beta: The factor of `input`, applied in fp32 at least. 0 ignores `input`, even a NaN in it.
        alpha: The factor of the product. 0 does not hide a NaN in `a` or `b`.

    Returns:
        The result, which may be batched.

    Example:
        >>> a = torch.ones(5, 100_000, dtype=torch.float16)
        >>> fulmen.addmm(a[:, :5], a, a.T, beta=2, alpha=0.01)[0, 0].item()
        1002.0
    """
    if beta == 1 and alpha == 1 and out_dtype is None:
        return _addmm(input, a, b)
    return _addmm(input, a, b, beta=beta, alpha=alpha, out_dtype=out_dtype)


@fill_in
def matmul_all_reduce(
    x1: Tensor,
    x2: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    group: Group = None,
    reduce_dtype: torch.dtype | None = None,
) -> Tensor:
    """The sum over a group's ranks of `x1 @ x2 + bias + residual`, for row-parallel layers.

    The product's parts are sent while the next ones are computed. The backward pass is local, as
    it takes every rank to have the same loss. The guide to several devices has an example.

    Args:
        x1: This rank's input, `[..., K]`. `K` may differ between ranks, and may be 0.
        x2: This rank's weight, `[K, N]`.
        bias: Added on each rank that passes it, `[N]`.
        residual: Added on each rank that passes it, `[..., N]`.
        {group}

    Returns:
        `[..., N]`, the same on every rank.
    """
    name = name_of(group, "group")
    if name is None and not torch.compiler.is_compiling():  # the library would call back for it
        name = default_name()
    return ops.matmul_all_reduce.default(
        x1, x2, bias=bias, residual=residual, group=name, reduce_dtype=reduce_dtype
    )
