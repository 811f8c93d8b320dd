"""An indexer's projections in one operator, where that gives what its modules would."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ._linear import Linear, WideLinear

Rope = tuple[Tensor, Tensor]  # cos and sin, with each angle once
PARTS = {"wq_b": Linear, "wk": Linear, "k_norm": nn.LayerNorm, "weights_proj": WideLinear}


def projection_arguments(
    indexer: nn.Module,
    x: Tensor,
    q_input: Tensor | None,
    rope: Rope | None,
    keys_only: bool = False,
    may_widen: bool = False,
) -> tuple[Any, ...] | None:
    """Those of _project_tokens. None if a gradient is wanted, or if anything watches or changes
    what the modules do. With `may_widen`, fp32 weights take an x of 16 bits."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return None
    parameters: list[Tensor | None] = []
    for name, kind in PARTS.items():  # from the dicts, as a module's attributes are slow to find
        part = indexer._modules[name]
        if part is None or not is_plain(part, kind):
            return None
        parameters += [part._parameters.get("weight"), part._parameters.get("bias")]
    wq, q_bias, wk, k_bias, gain, shift, ww, w_bias = parameters
    if wq is None or wk is None or gain is None or shift is None or ww is None:
        return None
    cos, sin = rope or (None, None)
    tensors = [t for t in (x, q_input, wq, wk, gain, shift, ww, w_bias, cos, sin) if t is not None]
    if q_bias is not None or k_bias is not None or not _are_plain(tensors):
        return None
    is_widened = may_widen and wk.dtype == torch.float and x.dtype.itemsize == 2
    if wq.dtype != wk.dtype or not (x.dtype == wk.dtype or is_widened):
        return None
    if indexer.normalize_input and wk.dtype == torch.half:
        # The products come before the input's norm, and could leave fp16's range.
        x, wq, wk, q_input = (
            x.float(),
            wq.float(),
            wk.float(),
            q_input if q_input is None else q_input.float(),
        )
    weights = None if keys_only else wq, wk, gain, shift, ww, w_bias
    options = indexer.k_norm.eps, indexer.normalize_input, indexer.rope_interleaved  # type: ignore[union-attr]
    return x, q_input, *weights, cos, sin, *options


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Adapters, quantisers, sharding and observers all replace a module's forward or hook it."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    return not module._forward_hooks and not module._forward_pre_hooks


def _are_plain(tensors: list[Tensor]) -> bool:
    if any(type(t) not in (Tensor, nn.Parameter) for t in tensors):
        return False
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return False
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    return not (torch._C._is_any_autocast_enabled() or torch.overrides.has_torch_function(tensors))
