"""The usual decoding step on the CPU, as one operator for each layer.

It gives what layer.py's steps give, which a small model spends longer calling than running. Any
step with something more to it, such as padding, a window or an observer, is left to them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..._library import ops
from ...nn import LightningIndexer
from ...nn._candidates import tokens_or_blocks
from ...nn._projection import is_plain, projection_arguments
from .cache import Growing

Sizes = tuple[int, int, int, int]  # topk, block_size, keep_first and keep_last, as the operator's


def plain_step_sizes(call: Any, tokens: Tensor) -> Sizes | None:
    """None unless the call is such a step, and has more keys than it selects."""
    settings, family = call.settings, call.family
    if torch.compiler.is_compiling() or call.length != 1 or call.is_static:
        return None
    if not tokens.is_cpu or torch.is_grad_enabled() or call.observers is not None:
        return None
    if call.stage != "sparse" or not family.makes_indexers or family.shared_owners:
        return None
    if call.padding.key_range is not None or settings.quantize or settings.hadamard:
        return None
    among, topk = tokens_or_blocks(settings, None, None, call.past + 1)
    kept = among.topk_options["keep_first"], among.topk_options["keep_last"]
    return (topk, settings.block_size, *kept) if topk < among.most_seen(call.past + 1) else None


def decode_token(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """For attention's operands as transformers gives them. None if this layer needs more."""
    call, cache, x = layer.call, layer.cache_layer, layer.x
    if not isinstance(cache, Growing) or k.shape[2] != call.past + 1:
        return None
    if type(q) is not Tensor or not q.is_cpu or not q.dtype == k.dtype == v.dtype != torch.float64:
        return None
    x = x if x.dtype == torch.float32 else x.float()
    indexer = call.indexer(layer.number)
    if not is_plain(indexer, LightningIndexer) or is_in_torch_dispatch_mode():
        return None
    projection = projection_arguments(
        indexer, x, None, call.angles(x) if indexer.rope_dim else None
    )
    if projection is None or (room := cache.room_for_index_key(call.past, q.dtype)) is None:
        return None
    out = ops._decode_token.default(*projection, room[0], q, k, v, layer.scale, *call.step_sizes)
    cache.keep_index_key(room)
    return out
