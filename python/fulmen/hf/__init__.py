"""Sparse attention for transformers models. docs/transformers.md is the guide."""

from ._attach import attach, detach, indexers_of, load
from ._config import IndexerConfig
from ._conversion import convert
from ._evaluation import evaluate
from ._indexers import Indexers
from ._inference.observers import LayerInputs
from ._inference.selections import Selections
from ._saving.auto import remote_code
from ._saving.pretrained import from_pretrained
from ._training.trainer import prepare

__all__ = [
    "IndexerConfig",
    "Indexers",
    "LayerInputs",
    "Selections",
    "attach",
    "convert",
    "detach",
    "evaluate",
    "from_pretrained",
    "indexers_of",
    "load",
    "prepare",
    "remote_code",
]
