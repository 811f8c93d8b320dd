"""Calls on a whole model that holds SparseAttention layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ._data_parallel import DataParallel
from ._kept_losses import ALLOW_SIDE_EFFECTS, KeptLosses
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
        stack.enter_context(_watching_grad_mode(model, kept))
        stack.enter_context(parallel.showing_losses_to_ddp())
        stack.enter_context(torch._dynamo.config.patch({ALLOW_SIDE_EFFECTS: True}))
        yield losses

        for layer, own in zip(layers, kept, strict=True):
            for entry in own.losses:
                loss, trained = entry.loss, entry.trained
                if trained is not None and loss.grad_fn is not None:
                    trained.spare_the_rest(loss)
                    loss.grad_fn.register_hook(own.clear)  # of what a recomputation leaves
                losses.each.append(parallel.ready_for_backward(layer, loss))
                losses.rows.append(entry.rows)
        first = next(iter(losses.each), next(model.parameters(), None))
        losses._zero = parallel.zero_for_idle_indexers(None if first is None else first.device)


@contextmanager
def _watching_grad_mode(model: nn.Module, kept: list[KeptLosses]) -> Iterator[None]:
    """Inside a reentrant checkpoint, a layer cannot see whether the model runs under no_grad."""

    def note(has_grad: bool | None) -> None:
        for own in kept:
            own.model_has_grad = has_grad

    with (
        model.register_forward_pre_hook(lambda *_: note(torch.is_grad_enabled())),
        model.register_forward_hook(lambda *_: note(None), always_call=True),
    ):
        yield


@contextmanager
def _collecting(kept: KeptLosses) -> Iterator[None]:
    kept.last, kept.is_collecting, kept.wants_gradients = None, True, torch.is_grad_enabled()
    try:
        yield
    finally:
        kept.last, kept.is_collecting, kept.wants_gradients = None, False, False
