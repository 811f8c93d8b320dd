"""Calls on a whole model that holds SparseAttention layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ._compiled_gradients import without_zero_gradients
from ._data_parallel import losses_through_ddp, show_to_fsdp, zero_for_idle_indexers
from ._kept_losses import ALLOW_SIDE_EFFECTS, KeptLosses
from ._sparse_attention import SparseAttention


def _layers_of(model: nn.Module, who: str) -> list[SparseAttention]:
    layers = [module for module in model.modules() if isinstance(module, SparseAttention)]
    if not layers:
        raise ValueError(f"fulmen.nn.{who}: model should hold a SparseAttention, and has none")
    return layers


def set_stage(model: nn.Module, stage: str) -> None:
    """Sets the stage of every `SparseAttention` in a model.

    Args:
        model: Any module that holds such layers.
        stage: `"dense"`, `"warmup"` or `"sparse"`.

    Raises:
        ValueError: If the model has no such layer, or the stage is unknown.

    Example:
        >>> layer = fulmen.nn.SparseAttention(fulmen.nn.LightningIndexer(64, 4, 32), 4)
        >>> fulmen.nn.set_stage(torch.nn.Sequential(layer), "sparse")
        >>> layer.stage
        'sparse'
    """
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
    """Collects the indexers' losses from the forward passes inside a `with` block.

    It works under DDP, FSDP2, checkpointing and `torch.compile`, whatever your blocks return and
    whether or not the rest of the model is frozen. Call it outside the compiled part. A block that
    is both compiled and sharded by FSDP2 must return its loss or leave it to this call, because
    FSDP2 cannot see an attribute that a graph sets.

    A pass under `no_grad` inside the block is left out. If such a pass calls a compiled layer
    without going through the model, that is an error, because it looks like a reentrant checkpoint.

    A compiled graph gives zeros to the weights that a loss does not reach, and weight decay acts on
    those. These losses and `result.loss`, read outside the graph, leave such gradients None. If you
    add up the losses inside the graph, freeze what should not train.

    Args:
        model: The outermost module, so that DDP and FSDP2 are seen.

    Yields:
        The losses, to be read after the block. `mean()` and `sum()` are over the layers' calls, and
            are 0 in the dense stage. `each` and `rows` list each call's loss and its queries.

    Example:
        >>> layer = fulmen.nn.SparseAttention(fulmen.nn.LightningIndexer(64, 4, 32), 4)
        >>> with fulmen.nn.collect_losses(layer) as losses:
        ...     result = layer(torch.randn(1, 10, 64), *torch.randn(3, 1, 10, 2, 8), scale=0.35)
        >>> losses.mean().backward()
    """
    layers, losses = _layers_of(model, "collect_losses"), Losses()
    kept = [layer._kept or KeptLosses() for layer in layers]
    if any(own.is_collecting for own in kept):
        raise RuntimeError(
            "fulmen.nn.collect_losses: this model's losses are being collected already"
        )
    with ExitStack() as stack:
        for layer, own in zip(layers, kept, strict=True):
            layer._kept = own
            stack.enter_context(_collecting(own))
        stack.enter_context(_watching_grad_mode(model, kept))
        through_ddp = stack.enter_context(
            losses_through_ddp(model, lambda: [each.loss for own in kept for each in own.losses])
        )
        stack.enter_context(torch._dynamo.config.patch({ALLOW_SIDE_EFFECTS: True}))
        yield losses

        kept_by = list(zip(layers, kept, strict=True))
        for own in kept:
            for entry in own.losses:
                loss = without_zero_gradients(entry.loss, entry.parameters)
                if entry.parameters is not None and loss.grad_fn is not None:
                    loss.grad_fn.register_hook(own.clear)  # of what a recomputation leaves
                losses.each.append(through_ddp.get(loss, loss))
                losses.rows.append(entry.rows)
        show_to_fsdp(model, {layer: [x.loss for x in own.losses] for layer, own in kept_by})
        first = next(iter(losses.each), next(model.parameters(), None))
        idle = (layer for layer, own in kept_by if not own.losses)
        zero = torch.zeros((), device=None if first is None else first.device)
        losses._zero = zero_for_idle_indexers(model, idle, zero)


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
