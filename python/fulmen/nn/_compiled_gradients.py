"""Keeps a compiled layer's loss from giving the model gradients of zero.

A compiled graph is one autograd node. If only the indexer's loss is differentiated, it still gives
every weight a gradient, of zeros, and weight decay then moves a model that should stand still.
These hooks turn those gradients into None, as they are in eager mode.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._tracing import is_exporting

Gradients = tuple[Tensor | None, ...]
_KEY = "fulmen_loss_edges"


class LossParameters:
    """Those that a loss reaches. In a container, FSDP would take them for outputs."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters


def when_compiled(parameters: Iterable[Tensor]) -> LossParameters | None:
    if not torch.compiler.is_dynamo_compiling() or is_exporting():
        return None
    return LossParameters([p for p in parameters if p.requires_grad])


def without_zero_gradients(loss: Tensor, reached: LossParameters | None) -> Tensor:
    """For a loss that has left its graph."""
    node: Any = None if reached is None or torch.compiler.is_compiling() else loss.grad_fn
    if reached is not None and node is not None and node.name() == "CompiledFunctionBackward":
        own = {id(parameter) for parameter in reached.parameters}
        leaves = (getattr(edge, "variable", None) for edge, _ in node.next_functions)
        edges = {i for i, leaf in enumerate(leaves) if id(leaf) in own}
        if len(edges) == len(own):  # or else the indexer is in another graph, behind some edge
            _hook_from(node)
            node.metadata[_KEY][loss.output_nr] = edges
    return loss


def _hook_from(last: Any) -> None:
    """Earlier compiled graphs, like all Python functions, would turn None into zeros again."""
    nodes = [last]
    while nodes:
        node = nodes.pop()
        if node is None or not node.next_functions or _KEY in node.metadata:
            continue
        node.metadata[_KEY] = {}
        if isinstance(node, BackwardCFunction):
            node.register_hook(partial(_without_zeros, node.metadata[_KEY]))
        nodes += [edge for edge, _ in node.next_functions]


def _without_zeros(
    edges_of_losses: dict[int, set[int]], gradients: Gradients, upstream: Gradients
) -> Gradients:
    used = [i for i, grad in enumerate(upstream) if grad is not None]
    if any(i not in edges_of_losses for i in used):
        return gradients
    reached = [edge for i in used for edge in edges_of_losses[i]]
    return tuple(gradient if i in reached else None for i, gradient in enumerate(gradients))
