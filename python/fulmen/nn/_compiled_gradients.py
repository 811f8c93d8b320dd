"""Keeps a compiled layer's loss from giving the model gradients of zero.

A compiled graph is one autograd node. If only the indexer's loss is differentiated, it still gives
every weight a gradient, of zeros, and weight decay then moves a model that should stand still.
These hooks turn those gradients into None, as they are in eager mode.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

Gradients = tuple[Tensor | None, ...]
_KEY = "fulmen_loss_edges"


class Trained:
    """The parameters that a loss reaches. In a container, FSDP would take them for outputs."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters

    def spare_the_rest(self, loss: Tensor | None) -> None:
        node: Any = None if loss is None else loss.grad_fn
        if loss is None or node is None or node.name() != "CompiledFunctionBackward":
            return
        own = {id(parameter) for parameter in self.parameters}
        leaves = (getattr(edge, "variable", None) for edge, _ in node.next_functions)
        edges = {i for i, leaf in enumerate(leaves) if id(leaf) in own}
        if len(edges) == len(own):  # or else the indexer is in another graph, behind some edge
            _hook_from(node)
            node.metadata[_KEY][loss.output_nr] = edges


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
