"""Keeps the compiler from dropping, merging, repeating or reordering a call that communicates."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode

from .._library import ops
from .arguments import library

COLLECTIVES = [
    packet.default
    for packet in (ops._matmul_all_reduce, ops._sharded_kl_loss, ops._sharded_kl_loss_backward)
]


@cache
def _tell_inductor() -> None:
    """Effects order these calls among themselves. Inductor also keeps them in their places among
    PyTorch's collectives, if it knows them as such. Importing it takes seconds, so this waits."""
    from torch._inductor import ir, lowering

    def lower(op: OpOverload, *arguments: Any) -> Any:
        results = ir._CollectiveKernel.create(op, *arguments)
        return torch.utils._pytree.tree_map(ir.TensorBox.create, results)

    for op in COLLECTIVES:
        lowering.lowerings[op] = partial(lower, op)


def _trace(mode: Any, op: OpOverload, types: Any, arguments: Sequence[Any], options: Any) -> Any:
    """In a compiled checkpoint, keeps the results: an effect cannot be replayed in the backward
    graph."""
    if isinstance(mode, FunctionalTensorMode):
        _tell_inductor()
    proxy_mode = get_proxy_mode() if torch._C._current_graph_task_id() == -1 else None
    nodes: Any = [] if proxy_mode is None else proxy_mode.tracer.graph.nodes
    before = len(nodes)
    results = mode.__torch_dispatch__(op, types, arguments, options)
    for node in islice(reversed(nodes), len(nodes) - before):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return results


for op in COLLECTIVES:
    library._register_effectful_op(op.name(), EffectType.ORDERED)
    for kind in (FunctionalTensorMode, _CachingTorchDispatchMode):  # the second tags the nodes
        torch.library.register_torch_dispatch(op, kind, _trace, lib=library)
