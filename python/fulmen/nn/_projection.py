"""An indexer's projections in one operator, where that gives what the modules would."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .._library import ops
from ._indexer import LightningIndexer
from ._inference import Index

PARTS = {"wq_b": nn.Linear, "wk": nn.Linear, "k_norm": nn.LayerNorm, "weights_proj": nn.Linear}


def project_tokens(indexer: Any, x: Tensor, rope: tuple[Tensor, Tensor] | None) -> Index | None:
    """indexer(x, rope=rope), in fp32 on the CPU and without gradients; else None.

    `rope` has each angle once, and is None only where nothing rotates."""
    arguments = projection_arguments(indexer, x, rope)
    return None if arguments is None else ops._project_tokens.default(*arguments)


def projection_arguments(
    indexer: Any, x: Tensor, rope: tuple[Tensor, Tensor] | None
) -> tuple[Any, ...] | None:
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu:
        return None
    if x.dtype != torch.float32 or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    if is_in_torch_dispatch_mode() or not _is_plain(indexer, LightningIndexer):
        return None
    if indexer.hadamard or indexer.quantize or indexer.rope_interleaved:
        return None
    parameters = []
    for name, kind in PARTS.items():  # from the dicts, as a module's attributes are slow to find
        part = indexer._modules[name]
        weight = part._parameters.get("weight") if _is_plain(part, kind) else None
        if type(weight) is not nn.Parameter or weight.dtype != torch.float32:
            return None
        parameters += [weight, part._parameters.get("bias")]
    wq, q_bias, wk, k_bias, gain, shift, *heads = parameters
    if q_bias is not None or k_bias is not None or shift is None:
        return None
    rope, eps = rope or (x.new_empty(0),) * 2, indexer._modules["k_norm"].eps
    return x, wq, wk, gain, shift, *heads, *rope, eps, indexer.normalize_input


def _is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Adapters, quantisers, sharding and observers all replace a module's forward or hook it."""
    if type(module) is not kind or "forward" in vars(module):
        return False
    return not module._forward_hooks and not module._forward_pre_hooks
