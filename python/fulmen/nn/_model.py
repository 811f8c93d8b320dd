"""Calls on a whole model that holds SparseAttention layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ._data_parallel import DataParallel
from ._kept_losses import KeptLosses
from ._sparse_attention import SparseAttention


def _layers_of(model: nn.Module, who: str) -> list[SparseAttention]:
    layers = [module for module in model.modules() if isinstance(module, SparseAttention)]
    if not layers:
        raise ValueError(f"fulmen.nn.{who}: model should hold a SparseAttention, and has none")
    return layers


def set_stage(model: nn.Module, stage: str) -> None:
    """Sets the stage of every SparseAttention in `model`."""
    for layer in _layers_of(model, "set_stage"):
        layer.stage = stage


class Losses:
    """What collect_losses found: `each` call's loss, layer by layer, and its `rows`."""

    def __init__(self) -> None:
        self.each: list[Tensor] = []
        self.rows: list[Tensor] = []
        self._zero: Tensor | None = None  # once the collecting has ended

    def sum(self) -> Tensor:
        """Over the calls. With none, as in the dense stage, it is 0."""
        if self._zero is None:
            raise RuntimeError("fulmen.nn.collect_losses: read the losses after the `with` block")
        return sum((loss.sum().to(self._zero.device) for loss in self.each), self._zero)

    def mean(self) -> Tensor:
        return self.sum() / max(len(self.each), 1)


@contextmanager
def collect_losses(model: nn.Module) -> Iterator[Losses]:
    """Collects the indexers' losses from the forward passes within, whatever the blocks return.

    `model` is the outermost module, so that DDP and FSDP2 are seen.
    """
    layers, losses = _layers_of(model, "collect_losses"), Losses()
    kept = [layer._kept or KeptLosses() for layer in layers]
    if any(own.is_collecting for own in kept):
        raise RuntimeError(
            "fulmen.nn.collect_losses: this model's losses are being collected already"
        )
    parallel = DataParallel(model, dict(zip(layers, kept, strict=True)))
    with ExitStack() as stack:
        for layer, own in zip(layers, kept, strict=True):
            layer._kept = own
            stack.enter_context(_collecting(own))
        stack.enter_context(parallel.showing_losses_to_ddp())
        # A compiled checkpoint otherwise refuses to let the layer leave its loss.
        allowed = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
        stack.enter_context(torch._dynamo.config.patch(allowed))
        yield losses

        for layer, own in zip(layers, kept, strict=True):
            for loss, rows, trained in own.losses:
                if trained is not None and loss.grad_fn is not None:
                    trained.spare_the_rest(loss)
                    loss.grad_fn.register_hook(own.clear)  # of what a recomputation leaves
                losses.each.append(parallel.ready_for_backward(layer, loss))
                losses.rows.append(rows)
        first = next(iter(losses.each), next(model.parameters(), None))
        losses._zero = parallel.zero_for_idle_indexers(None if first is None else first.device)


@contextmanager
def _collecting(kept: KeptLosses) -> Iterator[None]:
    kept.losses, kept.is_collecting, kept.wants_gradients = (), True, torch.is_grad_enabled()
    try:
        yield
    finally:
        kept.losses, kept.is_collecting, kept.wants_gradients = (), False, False
