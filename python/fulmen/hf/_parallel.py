"""Models that transformers has sharded as it loaded them, by a DistributedConfig."""

from typing import Any

import torch.distributed as dist
from torch import nn

from . import _compat
from ._errors import refusal


def is_sharded(model: Any) -> bool:
    return getattr(model, "is_distributed_loading_by_transformers", False)


def head_group(model: Any, own_heads: int, all_heads: int) -> dist.ProcessGroup | None:
    """The ranks that share a layer's attention heads, or None where each rank has them all."""
    ranks = _compat.tensor_parallel_size(model)
    if ranks == 1 or own_heads == all_heads:
        return None
    if own_heads * ranks != all_heads:
        raise refusal(f"a tensor-parallel plan with {own_heads} of {all_heads} heads on a rank")
    return _compat.tensor_parallel_group(model)


def refuse_other_plans(model: Any) -> None:
    config: Any = getattr(model.config, "distributed_config", None) if is_sharded(model) else None
    if config is not None and (config.pp_size > 1 or config.enable_sequence_parallel):
        raise refusal("pipeline or sequence parallelism")


def agree_on(indexers: nn.Module) -> None:
    """New indexers are random, and ranks that share a sequence must select the same keys."""
    for parameter in indexers.parameters():
        dist.broadcast(parameter.data, 0)
