"""Fused PyTorch operators for training the lightning indexer of DeepSeek Sparse Attention."""

from importlib import import_module
from types import ModuleType

from . import _callbacks, _rules, distributed, nn, reference  # noqa: F401  (they register)
from ._attention import attention, merge_attention, sparse_attention
from ._checkpointing import ops_to_save
from ._indexer import (
    dense_lightning_indexer_kl_loss_grad,
    dense_lightning_indexer_kl_loss_grad_metadata,
    indexer_kl_loss,
    indexer_kl_loss_from_target,
    indexer_lse,
    indexer_scores,
    indexer_topk,
    indexer_topk_with_scores,
)
from ._matmul import addmm, matmul, matmul_all_reduce
from ._quantize import fake_quantize
from ._ranges import block_keys, key_ranges
from ._repeat import feeds_repeat

__version__ = "0.2.0"
__all__ = [
    "addmm",
    "attention",
    "block_keys",
    "dense_lightning_indexer_kl_loss_grad",
    "dense_lightning_indexer_kl_loss_grad_metadata",
    "distributed",
    "fake_quantize",
    "feeds_repeat",
    "indexer_kl_loss",
    "indexer_kl_loss_from_target",
    "indexer_lse",
    "indexer_scores",
    "indexer_topk",
    "indexer_topk_with_scores",
    "key_ranges",
    "matmul",
    "matmul_all_reduce",
    "merge_attention",
    "nn",
    "ops_to_save",
    "reference",
    "sparse_attention",
]


def __getattr__(name: str) -> ModuleType:
    if name == "hf":  # it needs transformers, which is an extra
        return import_module(".hf", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
