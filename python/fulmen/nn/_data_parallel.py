"""DDP and FSDP2 follow a backward pass from a module's outputs, and a collected loss is none."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel

from ._kept_losses import KeptLosses


class DataParallel:
    """The wrappers around a model's layers, for one round of collecting."""

    def __init__(self, model: nn.Module, kept: Mapping[Any, KeptLosses]) -> None:
        self.kept = kept
        self.ddp: DistributedDataParallel | None = None
        self.owners: dict[nn.Module, tuple[Any, ...]] = {}  # the FSDP modules around a layer
        self.through_ddp: dict[Tensor, Tensor] = {}
        self._find(model, ())

    def _find(self, module: nn.Module, owners: tuple[Any, ...]) -> None:
        owners = (*owners, module) if hasattr(module, "_get_fsdp_state") else owners
        if isinstance(module, DistributedDataParallel):
            self.ddp = module
        if module in self.kept:
            self.owners[module] = owners
        for child in module.children():
            self._find(child, owners)

    @contextmanager
    def showing_losses_to_ddp(self) -> Iterator[None]:
        """For the settings under which it searches the output: the losses join it on the way."""

        @torch.compiler.disable
        def add(module: nn.Module, inputs: Any, output: Any) -> Any:
            losses = (entry.loss for own in self.kept.values() for entry in own.losses)
            added[:] = [loss for loss in losses if loss not in self.through_ddp]
            return output, list(added)

        @torch.compiler.disable
        def remove(module: nn.Module, inputs: Any, output: Any) -> Any:
            self.through_ddp.update(zip(added, output[1], strict=True))
            return output[0]

        added: list[Tensor] = []
        with ExitStack() as hooks:
            if self.ddp is not None and (self.ddp.find_unused_parameters or self.ddp.static_graph):
                hooks.enter_context(self.ddp.module.register_forward_hook(add))
                hooks.enter_context(self.ddp.register_forward_hook(remove, prepend=True))
            yield

    def ready_for_backward(self, layer: nn.Module, loss: Tensor) -> Tensor:
        # Each gathers the weights again, and reduces their gradients.
        for owner in self.owners[layer]:
            owner._get_fsdp_state()._register_pre_backward_hook(loss)
        return self.through_ddp.get(loss, loss)

    def zero_for_idle_indexers(self, device: torch.device | None) -> Tensor:
        """DDP waits for every trainable parameter, also in the dense stage."""
        zero = torch.zeros((), device=device)
        if self.ddp is None or self.ddp.find_unused_parameters:
            return zero
        idle = (layer for layer, own in self.kept.items() if not own.losses)
        return _Visit.apply(zero, *(p for own in idle for p in own.parameters() if p.requires_grad))


def show_to_running_fsdp(loss: Tensor) -> None:
    """FSDP2 would not reduce the gradients of a loss that leaves its module by another way than the
    output."""
    for reference in list(_module_state_mapping.values()):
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
