"""A forward pass that teaches the indexers: each layer's step, and then its loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...nn._inference import Index
from ...nn._mask import Mask
from ...nn._training import Teacher, far_keys, indexer_loss
from .._inference.layer import LayerCall, Operands, attend_to, project, run_layer, select_keys


class Lesson:
    """Takes a Call's layers in hand until `finish`, so that a recomputed layer runs no teacher."""

    def __init__(self, call: Any) -> None:
        self.call, call.run_layer = call, self.run_layer
        # Reentrant checkpointing turns gradients off inside a layer, so this is noted outside.
        self.wants_gradients = torch.is_grad_enabled()
        # By the number of the layer that has the indexer. A loss is summed over its rows.
        self.losses: dict[int, list[Tensor]] = {}
        self.shared: dict[int, tuple[Index, tuple[Tensor, ...]]] = {}

    def run_layer(self, layer: LayerCall, operands: Operands) -> Tensor:
        call, owner = self.call, layer.owner
        if owner is None or (owner != layer.number and not call.settings.distill_shared):
            return run_layer(layer, operands)
        if owner == layer.number:
            weights = call.indexer(owner).parameters()
            parameters = tuple(p for p in weights if self.wants_gradients and p.requires_grad)
            with _own_graph(bool(parameters)):
                index = project(layer)
            if owner in call.family.shared_owners:
                self.shared[owner] = index, parameters
        else:
            index, parameters = self.shared[owner]
        selection = select_keys(layer, operands, index if owner == layer.number else None)
        attended, scored = selection.masks(operands)
        out, lse = attend_to(layer, operands, attended)
        loss = _loss(layer, operands, index, parameters, scored, lse)
        self.losses.setdefault(owner, []).append(loss)
        return out

    def finish(self) -> Tensor:
        """The mean over indexers and real tokens."""
        call = self.call
        call.run_layer = run_layer
        each = [_mean(own) for own in self.losses.values()]
        total, real = _mean(each), call.padding.real
        return total / (
            call.batch * call.length if real is None else real.sum().clamp_min(1).to(total)
        )


def _mean(losses: list[Tensor]) -> Tensor:
    return torch.stack([loss.to(losses[0].device) for loss in losses]).mean()


def _loss(
    layer: LayerCall,
    operands: Operands,
    index: Any,
    parameters: tuple[Tensor, ...],
    mask: Mask,
    lse: Tensor,
) -> Tensor:
    """Differentiated at once, so that a layer keeps gradients of its parameters' size rather than
    activations. A compiled graph plans that itself."""
    call, q, settings = layer.call, operands.q, layer.call.settings
    teacher = Teacher(q, operands.k, layer.scale, lse, call.family.head_group(layer.number, q))
    weight = None
    if settings.loss_skips_last:
        skipped = settings.keep_first, settings.loss_skips_last
        far, weight = far_keys(teacher, operands.key_range, operands.sink, *skipped)
        mask = mask._replace(key_range=far)
    with _own_graph(bool(parameters)):
        index = tuple(t.to(q.device) for t in index)  # a shared indexer may be on another device
        options: Any = {"by_rows": True, "row_weight": weight}
        loss = indexer_loss(index, teacher, operands.among, mask, "sum", **options)
        loss = loss / (len(q) // call.batch)  # a family may fold groups of heads into the batch
        if not parameters or torch.compiler.is_compiling():
            return loss
        # A layer that shares this indexer may come to the same graph.
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return _WithGradients.apply(loss.detach(), gradients, *parameters)


class _WithGradients(torch.autograd.Function):
    """A loss whose gradients in the parameters are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * grad.to(gradient.device) for gradient in ctx.gradients)


@contextmanager
def _own_graph(enabled: bool) -> Iterator[None]:
    """The indexer's graph is apart from the model's, and hidden from activation checkpointing."""
    with torch.set_grad_enabled(enabled):
        if torch.compiler.is_compiling():
            yield
        else:
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                yield
