"""The sparse step of one token on the CPU, as one operator for each layer.

A small model spends longer calling the step's parts than running them. `fused_step_for` says which
passes may take it. A compiled pass has no such cost, and calls the parts.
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
from .._inputs.cache import Growing
from .._inputs.call import LayerCall, ModelCall


class FusedStep(NamedTuple):
    selecting: tuple[object, ...]  # the operator's arguments after the scale, up to the tail's seed

    def run(
        self, layer: LayerCall, indexer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor | None:
        """On attention's operands as transformers gives them. None if they are not the usual."""
        call, cache, x = layer.call, layer.cache_layer, layer.x.float()
        if (
            type(q) is not Tensor
            or not q.is_cpu
            or not q.dtype == k.dtype == v.dtype != torch.double
        ):
            return None
        if not isinstance(cache, Growing) or not is_plain(indexer, LightningIndexer):
            return None
        rope = call.angles(x) if call.config.rope_dim else None
        projection = projection_arguments(indexer, x, None, rope)
        if projection is None or (keys := cache.room_for_index_key(k.shape[2], q.dtype)) is None:
            return None
        out = ops._decode_token.default(
            *projection, keys, q, k, v, scale, *self.selecting, layer.number
        )
        cache.keep_index_key(keys)
        return out


def fused_step_for(call: ModelCall, selection: SelectionConfig) -> FusedStep | None:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or is_in_torch_dispatch_mode():
        return None
    config, padding, (topk, first, last) = call.config, call.padding, selection.in_blocks()
    if (
        call.length != 1
        or call.is_static
        or not call.has_cache
        or call.stage != "sparse"
        or padding.real_keys is not None
    ):
        return None
    candidates = Candidates(selection, int(call.past) + 1, padding.key_range, padding.max_keys)
    if config.quantize or config.hadamard or keeps_all(candidates):
        return None
    sizes = topk, selection.block_size, first, last
    return FusedStep((*sizes, candidates.key_range, candidates.block_start, selection.tail))
