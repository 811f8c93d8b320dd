"""Modules built on fulmen's operators."""

from ._cache import SparseCache
from ._indexer import LightningIndexer
from ._linear import Linear, RowParallelLinear
from ._model import collect_losses, set_stage
from ._output import SparseAttentionOutput
from ._sparse_attention import SparseAttention

__all__ = [
    "LightningIndexer",
    "Linear",
    "RowParallelLinear",
    "SparseAttention",
    "SparseAttentionOutput",
    "SparseCache",
    "collect_losses",
    "set_stage",
]
