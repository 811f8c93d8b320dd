"""DDP and FSDP2 follow a backward pass from a module's outputs, and a collected loss is none."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel


def _ddp_in(model: nn.Module) -> DistributedDataParallel | None:
    return next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)


@contextmanager
def losses_through_ddp(
    model: nn.Module, losses: Callable[[], list[Tensor]]
) -> Iterator[dict[Tensor, Tensor]]:
    """For the settings under which DDP searches the output: the losses so far join it on the way.
    Gives each of them as it came out."""

    @torch.compiler.disable
    def add(module: nn.Module, inputs: Any, output: Any) -> Any:
        added[:] = [loss for loss in losses() if loss not in through]
        return output, list(added)

    @torch.compiler.disable
    def remove(module: nn.Module, inputs: Any, output: Any) -> Any:
        through.update(zip(added, output[1], strict=True))
        return output[0]

    added: list[Tensor] = []
    through: dict[Tensor, Tensor] = {}
    with ExitStack() as hooks:
        if (ddp := _ddp_in(model)) is not None and (ddp.find_unused_parameters or ddp.static_graph):
            hooks.enter_context(ddp.module.register_forward_hook(add))
            hooks.enter_context(ddp.register_forward_hook(remove, prepend=True))
        yield through


def zero_for_idle_indexers(model: nn.Module, idle: Iterable[nn.Module], zero: Tensor) -> Tensor:
    """DDP waits for every trainable parameter, also in the dense stage."""
    if (ddp := _ddp_in(model)) is None or ddp.find_unused_parameters:
        return zero
    return _Visit.apply(zero, *(p for own in idle for p in own.parameters() if p.requires_grad))


def show_to_fsdp(model: nn.Module, losses: Mapping[nn.Module, list[Tensor]]) -> None:
    """Each FSDP module around a layer then gathers its weights again, and reduces gradients."""
    owner: Any
    for owner in (module for module in model.modules() if hasattr(module, "_get_fsdp_state")):
        for loss in (loss for layer in owner.modules() for loss in losses.get(layer, ())):
            owner._get_fsdp_state()._register_pre_backward_hook(loss)


def show_to_running_fsdp(loss: Tensor) -> None:
    """FSDP2 would not reduce the gradients of a loss that leaves its module by another way than the
    output. A compiled graph cannot tell it."""
    for reference in () if torch.compiler.is_compiling() else list(_module_state_mapping.values()):
        state: Any = reference()
        if getattr(getattr(state, "_training_state", None), "name", None) == "FORWARD":
            state._register_pre_backward_hook(loss)


class _Visit(torch.autograd.Function):
    """Reaches the parameters in the backward pass, and leaves them without a gradient."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        untouched = [parameter for parameter in ctx.parameters if parameter.grad is None]

        def drop_zeros() -> None:  # which DDP writes, and weight decay would act on
            for parameter in untouched:
                parameter.grad = None

        # Queued from a callback, it runs after DDP's own.
        later = torch.autograd.Variable._execution_engine.queue_callback
        later(lambda: later(drop_zeros))
        return (None,) * (1 + len(ctx.parameters))
