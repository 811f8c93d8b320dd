"""Process groups by name, as the operators take them, and collectives that the compiler traces."""

from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = dist.ProcessGroup | DeviceMesh | str | None
_functional = torch.ops._c10d_functional


def default_name() -> str | None:
    """Usually "0", but not after an init_process_group that failed."""
    world = dist.group.WORLD
    return None if world is None else world.group_name


def name_of(group: Group, argument: str) -> str | None:
    if group is None or isinstance(group, str):
        return group
    if isinstance(group, int):  # what new_group() returns to the ranks outside it
        raise ValueError(f"fulmen: this rank should be a member of {argument}, and is not")
    return process_group(group, argument).group_name


def process_group(group: dist.ProcessGroup | DeviceMesh, argument: str) -> dist.ProcessGroup:
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise ValueError(f"fulmen: {argument} should be a mesh of one dimension, got {group.ndim}")
    return group.get_group()


def size_of(group: str | None) -> int:
    name: Any = group or default_name()
    return dist.distributed_c10d._get_group_size_by_name(name)


def all_reduced(x: Tensor, group: str | None, op: str = "sum") -> Tensor:
    total = _functional.all_reduce(x.detach().contiguous(), op, group or default_name())
    return _functional.wait_tensor(total)


def replicated_like(x: Tensor, constant: Tensor) -> Tensor:
    """A DTensor takes no plain tensor beside it."""
    if not hasattr(x, "device_mesh") or hasattr(constant, "device_mesh"):
        return constant
    from torch.distributed.tensor import DTensor, Replicate  # it is slow to import

    return DTensor.from_local(constant, x.device_mesh, [Replicate()] * x.device_mesh.ndim)


class Stacked(torch.autograd.Function):
    """Every rank's x, along a new first dimension. The gradient is summed in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, ranks: int) -> Tensor:
        ctx.group, ctx.ranks = group, ranks
        stacked = _functional.all_gather_into_tensor(x[None].contiguous(), ranks, group)
        return _functional.wait_tensor(stacked)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32)).contiguous()
        own = _functional.reduce_scatter_tensor(wide, "sum", ctx.ranks, ctx.group)
        return _functional.wait_tensor(own)[0].to(grad.dtype), None, None
