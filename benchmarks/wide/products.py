"""The matrix products, and the layers on them."""

import math
from collections.abc import Callable

import fulmen
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from .draw import Call, Draw, Function, shape_of

Shape = tuple[int, ...]


def matrices(draw: Draw) -> tuple[Shape, Shape]:
    m, k, n = (draw.size(4, 2048) for _ in range(3))
    return (m, k), (k, n)


def small_matrices(draw: Draw) -> tuple[Shape, Shape]:
    m, k, n = (draw.size(2, 64) for _ in range(3))
    return (m, k), (k, n)


def vectors(draw: Draw) -> tuple[Shape, Shape]:
    m, k, long = draw.size(16, 4096), draw.size(16, 4096), draw.size(64, 4_000_000)
    return draw.choice(((long,), (long,)), ((m, k), (k,)), ((k,), (k, m)), ((m, 1), (1, k)))


def thin_matrices(draw: Draw) -> tuple[Shape, Shape]:
    """One or two of the three sizes are small."""
    sizes = [draw.size(1, 16), draw.size(64, 4096), draw.size(64, 4096)]
    if draw.chance(0.5):
        sizes[1:] = draw.size(2, 32), draw.size(256, 1_000_000)
    m, k, n = draw.random.sample(sizes, 3)
    return (m, k), (k, n)


def batches(draw: Draw) -> tuple[Shape, Shape]:
    m, k, n = (draw.size(2, 256) for _ in range(3))
    count = draw.size(2, 4096)
    return (count, m, k), (count, k, n)


def broadcasts(draw: Draw) -> tuple[Shape, Shape]:
    m, k, n = (draw.size(4, 256) for _ in range(3))
    outer, inner = draw.size(2, 512), draw.size(2, 8)
    a, b = draw.choice(
        ((outer,), ()), ((), (outer,)), ((outer, inner), (1, inner)), ((outer, inner), (outer, 1))
    )
    return (*a, m, k), (*b, k, n)


def operands(draw: Draw) -> tuple[Tensor, Tensor, Shape]:
    """And the shape of their product."""
    kind: Callable[[Draw], tuple[Shape, Shape]] = draw.choice(
        matrices, small_matrices, vectors, thin_matrices, batches, broadcasts
    )
    a, b = kind(draw)
    out = (torch.empty(a, device="meta") @ torch.empty(b, device="meta")).shape
    draw.limit(2 * math.prod(out) * a[-1], max(map(math.prod, (a, b, out))))
    return draw.tensor(*a, swap=(-1, -2)), draw.tensor(*b, swap=(-1, -2)), out


def matmul(draw: Draw) -> Call:
    a, b, _ = operands(draw)
    rivals = draw.and_widened(matmul=torch.matmul)
    return Call(shape_of(a, b, between=" @ "), (a, b), draw.api.matmul, rivals, 2)


def addmm(draw: Draw) -> Call:
    a, b, out = operands(draw)
    added = torch.randn(out[-1:] if draw.chance(0.5) else out).to(draw.dtype)
    fused: dict[Shape, Function] = {(2, 2): torch.addmm, (3, 3): torch.baddbmm, (2, 1): torch.addmv}
    rival = fused.get((a.dim(), b.dim()), lambda c, a, b: c + a @ b)
    label = f"{shape_of(added)} + {shape_of(a, b, between=' @ ')}"
    return Call(label, (added, a, b), draw.api.addmm, draw.and_widened(addmm=rival), 3)


def join_a_group_of_one() -> None:
    """With one rank a good user skips the all-reduce, so the rivals have none."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def layer_sizes(draw: Draw) -> tuple[Tensor, int]:
    """A linear layer's input, and its number of outputs."""
    rows = (draw.size(1, 4096),) if draw.chance(0.6) else (draw.size(1, 32), draw.size(1, 512))
    inputs, outputs = draw.size(16, 2048), draw.size(16, 2048) if draw.chance(0.85) else 1
    draw.limit(2 * math.prod(rows) * inputs * outputs, math.prod(rows) * max(inputs, outputs))
    return draw.tensor(*rows, inputs), outputs


def all_reduce(draw: Draw) -> Call:
    join_a_group_of_one()
    x, outputs = layer_sizes(draw)
    weight, bias = draw.tensor(x.shape[-1], outputs, swap=(0, 1)), draw.tensor(outputs)
    return Call(
        shape_of(x, weight, between=" @ "),
        (x, weight, bias),
        lambda x, weight, bias: draw.api.matmul_all_reduce(x, weight, bias=bias),
        draw.and_widened(linear=lambda x, weight, bias: functional.linear(x, weight.T, bias)),
        3,
    )


def layer_call(draw: Draw, kind: Callable[..., torch.nn.Module]) -> Call:
    x, outputs = layer_sizes(draw)
    ours = kind(x.shape[-1], outputs, draw.chance(0.7), dtype=draw.dtype)
    theirs = torch.nn.Linear(x.shape[-1], outputs, ours.bias is not None)
    for name, parameter in ours.named_parameters():
        setattr(theirs, name, parameter)
    parameters = list(ours.parameters())

    def widened(x: Tensor) -> Tensor:
        return functional.linear(x.float(), *[p.float() for p in parameters]).to(x.dtype)

    rivals = {"Linear": theirs} | ({"Linear in fp32": widened} if x.itemsize == 2 else {})
    return Call(f"{shape_of(x)} to {outputs}", (x,), ours, rivals, 1, parameters)


def linear(draw: Draw) -> Call:
    return layer_call(draw, fulmen.nn.Linear)


def row_parallel_linear(draw: Draw) -> Call:
    join_a_group_of_one()
    return layer_call(draw, fulmen.nn.RowParallelLinear)


KINDS = {
    "matmul": (matmul, 42),
    "addmm": (addmm, 22),
    "nn.Linear": (linear, 18),
    "matmul_all_reduce": (all_reduce, 4),
    "nn.RowParallelLinear": (row_parallel_linear, 3),
}
