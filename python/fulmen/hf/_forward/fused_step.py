"""The sparse step of one token, as one operator for each layer.

Calling the step's parts takes longer than running them. `fused_step_for` says which passes may
take the operator, and `FusedStep.run` which of their layers.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..._library import ops
from ...nn._candidates import Candidates
from ...nn._config import SelectionConfig
from ...nn._indexer import LightningIndexer
from ...nn._projection import is_plain, projection_arguments
from ...nn._step import keeps_all
from .._inputs.call import LayerCall, ModelCall


class FusedStep(NamedTuple):
    keys: int  # of each layer; a static cache counts all that it has room for
    slots: Tensor | None  # of the new keys in a static cache
    selecting: tuple[object, ...]  # the operator's arguments after the scale, up to the tail's seed
    device: torch.device

    def run(
        self, layer: LayerCall, indexer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor | None:
        """On attention's operands as transformers gives them. None if they are not the usual."""
        call, cache, x = layer.call, layer.cache_layer, layer.x
        if type(q) is not Tensor or q.device != self.device or k.shape[2] != self.keys:
            return None
        if not q.dtype == k.dtype == v.dtype != torch.double:
            return None
        if cache is None or not is_plain(indexer, LightningIndexer):
            return None
        rope = call.angles(x) if call.config.rope_dim else None
        projection = projection_arguments(indexer, x, None, rope, may_widen=True)
        if projection is None or (keys := cache.room_for_index_key(call.past, q.dtype)) is None:
            return None
        out = ops._decode_token.default(
            *projection, keys, self.slots, q, k, v, scale, *self.selecting, layer.number
        )
        cache.keep_index_key(keys)
        return out


def fused_step_for(
    call: ModelCall, selection: SelectionConfig, device: torch.device
) -> FusedStep | None:
    config, padding, (topk, first, last) = call.config, call.padding, selection.in_blocks()
    is_step = call.length == 1 and call.has_cache and call.stage == "sparse"
    if not is_step or torch.is_grad_enabled() or padding.real_keys is not None:
        return None
    if torch.compiler.is_compiling():
        if not call.is_static:  # a graph writes no other cache in place
            return None
    elif is_in_torch_dispatch_mode():  # which should see the step's parts
        return None
    keys = call.room if call.is_static else int(call.past) + 1
    candidates = Candidates(selection, keys, padding.key_range, padding.max_keys)
    if config.quantize or config.hadamard or keeps_all(candidates):
        return None
    slots = call.past + keys * torch.arange(call.batch, device=device) if call.is_static else None
    sizes = topk, selection.block_size, first, last
    selecting = *sizes, candidates.key_range, candidates.block_start, selection.tail
    return FusedStep(keys, slots, selecting, device)
