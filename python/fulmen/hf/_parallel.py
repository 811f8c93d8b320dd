"""Models that transformers has sharded as it loaded them, by a DistributedConfig."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from . import _compat
from ._errors import refusal


def is_sharded(model: Any) -> bool:
    return getattr(model, "is_distributed_loading_by_transformers", False)


def head_group(model: Any, own_heads: int, all_heads: int) -> Any:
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


def reduce_gradients_after(loss: Tensor, model: Any) -> None:
    """FSDP notices a backward pass by the model's outputs, and one from this loss may miss them."""
    if isinstance(model, FSDPModule) and loss.requires_grad:
        state = model._get_fsdp_state()
        loss.register_hook(lambda _: state._register_root_post_backward_final_callback())


def agree_on(indexers: nn.Module) -> None:
    """New indexers are random, and ranks that share a sequence must select the same keys."""
    for parameter in indexers.parameters():
        dist.broadcast(parameter.data, 0)
