"""The indexers' losses of one forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._format.config import IndexerConfig
from ..._groups import Group
from ...nn._step import Index, Step, attend, mask_of
from ...nn._training import Teacher, far_keys, indexer_loss
from .._families import LayerPlan
from .._inputs.call import ModelCall


class LayerLosses:
    """Its tables go by the number of the layer that has the indexer."""

    def __init__(
        self, call: ModelCall, shared_owners: set[int], dense: IndexerConfig | None
    ) -> None:
        self.batch, self.shared_owners = call.batch, shared_owners
        self.config, self.is_dense = dense or call.config, dense is not None
        real = call.padding.real
        self.tokens = call.batch * call.length if real is None else real.sum().clamp_min(1)
        # Reentrant checkpointing turns gradients off inside a layer, so this is noted outside.
        self.wants_gradients = torch.is_grad_enabled()
        self.sums: dict[int, list[Tensor]] = {}
        self.parameters: dict[int, list[Tensor]] = {}
        self.shared: dict[int, Index] = {}

    def grad_mode_for(
        self, owner: int, indexer: nn.Module
    ) -> Callable[[], AbstractContextManager[None]]:
        trained = (p for p in indexer.parameters() if self.wants_gradients and p.requires_grad)
        self.parameters[owner] = list(trained)
        return partial(_own_graph, len(self.parameters[owner]) > 0)

    def add(self, owner: int, plan: LayerPlan, step: Step, head_group: Group) -> None:
        """Differentiated at once, so that a layer keeps gradients of its parameters' size rather
        than activations. A compiled graph plans that itself."""
        operands, config, parameters = plan.operands, self.config, self.parameters[owner]
        index = self.shared[owner] if step.projection is None else step.projection
        if owner in self.shared_owners:
            self.shared[owner] = index
        if self.is_dense and step.selection is not None:
            with torch.no_grad():
                step = Step(*attend(operands, mask_of(operands, plan.candidates, None)))
        teacher = Teacher(operands.q, operands.k, operands.scale, step.lse, head_group)
        mask, weight = mask_of(operands, plan.candidates, step.selection, scored=True), None
        if config.loss_skips_last:
            skipped = config.keep_first or 0, config.loss_skips_last
            far, weight = far_keys(teacher, operands.key_range, operands.sink, *skipped)
            mask = mask._replace(key_range=far)
        with _own_graph(len(parameters) > 0):
            q, k, w = (t.to(operands.q.device) for t in index)  # a shared one may be elsewhere
            loss = indexer_loss(
                (q, k, w), teacher, plan.candidates, mask, "sum", by_rows=True, row_weight=weight
            )
            loss = loss / (len(q) // self.batch)  # a family may fold groups of heads into the batch
            if parameters and not torch.compiler.is_compiling():
                # A layer that shares this indexer may come to the same graph.
                found = torch.autograd.grad(
                    loss, parameters, retain_graph=True, materialize_grads=True
                )
                loss = _WithGradients.apply(loss.detach(), found, *parameters)
        self.sums.setdefault(owner, []).append(loss)

    def mean(self) -> Tensor:
        """Over indexers and real tokens."""
        total = _mean([_mean(own) for own in self.sums.values()])
        return total / (self.tokens.to(total) if isinstance(self.tokens, Tensor) else self.tokens)


def _mean(losses: list[Tensor]) -> Tensor:
    return torch.stack([loss.to(losses[0].device) for loss in losses]).mean()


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
