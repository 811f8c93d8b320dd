"""Hands a layer's selection to the layers that share it.

As in Megatron, a selection waits on the micro-batch's PackedSeqParams, or else on the config. The
config outlives a micro-batch, so a recomputed layer could find the selection of a later one.
Autograd numbers its nodes as it makes them, and the number of the node that asks for the
recomputation tells which forward pass is being repeated.
"""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ._errors import refusal

_ATTRIBUTE = "_fulmen_selections"
_STALE = (
    "recomputing a layer that shares a selection (dsa_indexer_topk_freq > 1) after a later forward "
    "pass has replaced that selection"
)


class _Call(NamedTuple):
    """A sharing layer's latest call in a forward pass."""

    indices: Tensor
    next_node: int  # the number that autograd was about to give
    had_gradients: bool
    thread: int  # each has numbers of its own
    own_nodes: range  # a node with such a number repeats this call, and no other


@dataclass
class _Selections:
    latest: dict[int, Tensor] = field(default_factory=dict)  # by source
    recomputed: dict[int, tuple[object, Tensor]] = field(default_factory=dict)  # and by what
    calls: dict[int, _Call] = field(default_factory=dict)  # by sharing layer


def publish(carrier: object, layer: int, indices: Tensor) -> None:
    selections = vars(carrier).setdefault(_ATTRIBUTE, _Selections())
    if (recomputation := _recomputation()) is None:
        selections.latest[layer] = indices
        selections.recomputed.pop(layer, None)
    else:
        selections.recomputed[layer] = recomputation, indices


def fetch(carrier: object, source: int, layer: int) -> Tensor:
    selections = vars(carrier).get(_ATTRIBUTE, _Selections())
    if source not in selections.latest:
        raise refusal(
            f"sharing a selection across pipeline stages (layer {layer} needs that of layer "
            f"{source}, which has not run here)"
        )
    call, recomputation = selections.calls.get(layer), _recomputation()
    if recomputation is None:
        selections.calls[layer] = _call_after(call, selections.latest[source])
        return selections.latest[source]
    made_by, indices = selections.recomputed.get(source, (None, None))
    if made_by == recomputation:
        return indices
    if call is None or recomputation[1] not in call.own_nodes:
        raise refusal(_STALE)
    return call.indices


def _recomputation() -> tuple[int, int] | None:
    """The backward pass that is running, and its current node."""
    task, node = torch._C._current_graph_task_id(), torch._C._current_autograd_node()
    return None if task == -1 else (task, -1 if node is None else node._sequence_nr())


def _call_after(before: _Call | None, indices: Tensor) -> _Call:
    now, thread = torch._C._autograd._get_sequence_nr(), threading.get_ident()
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    own_nodes = range(0)
    if before is None or before.thread == thread:
        if torch.is_grad_enabled():  # PyTorch's checkpoint: a node that was made after the call
            own_nodes = range(now, 2**63 - 1)
        elif in_function and (before is None or not before.had_gradients):
            # A reentrant checkpoint's node is made just before its forward pass.
            own_nodes = range(0 if before is None else before.next_node, now)
    return _Call(indices, now, torch.is_grad_enabled(), thread, own_nodes)
