"""Selective activation checkpointing."""

from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload

from ._library import ops

_PRIVATE = {
    "addmm": ["_product"],
    "attention": ["_attention"],
    "dense_lightning_indexer_kl_loss_grad": ["_kl_gradients"],
    "fake_quantize": ["_fake_quantize"],
    "feeds_repeat": ["_feeds_repeat"],
    "indexer_kl_loss": ["_indexer_kl_loss", "_sharded_kl_loss"],
    "indexer_kl_loss_from_target": ["_indexer_kl_loss_from_target"],
    "indexer_lse": ["_indexer_lse"],
    "indexer_scores": ["_indexer_scores"],
    "indexer_topk": ["_indexer_topk"],
    "indexer_topk_with_scores": ["_indexer_topk", "_indexer_scores"],
    "matmul": ["_product"],
    "matmul_all_reduce": ["_matmul_all_reduce"],
    "merge_attention": ["_merge_attention"],
    "sparse_attention": ["_attention"],
}


def ops_to_save(*operators: Callable[..., Any]) -> list[OpOverload]:
    """Lists what a selective checkpoint policy must name, so that some operators run only once.

    A policy sees the private operators that a public one calls, and never the public one.

    Args:
        *operators: Public operators, such as `fulmen.indexer_topk`. The default is those of
            `nn.SparseAttention`: attention, top-k and the loss.

    Returns:
        The operators to give to `create_selective_checkpoint_contexts`.

    Raises:
        ValueError: If one of them is not an operator of fulmen's.

    Example:
        >>> len(fulmen.ops_to_save(fulmen.indexer_topk, fulmen.sparse_attention))
        2
    """
    names = [getattr(op, "__name__", repr(op)).partition(".")[0] for op in operators]
    if unknown := [name for name in names if name not in _PRIVATE]:
        raise ValueError(f"fulmen.ops_to_save: expected operators of {[*_PRIVATE]}, got {unknown}")
    names = names or ["attention", "indexer_topk", "indexer_kl_loss"]
    return [*{getattr(ops, own).default: None for name in names for own in _PRIVATE[name]}]
