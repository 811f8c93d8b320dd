"""Sparse attention for transformers models. docs/transformers.md is the guide."""

from .._format.config import IndexerConfig
from ._attach import attach, detach, load
from ._compiling import cpu_compile_config
from ._conversion import convert
from ._evaluation import evaluate
from ._forward.observers import LayerInputs
from ._forward.selections import Selections
from ._indexers import Indexers, indexers_of
from ._opening.auto import remote_code
from ._opening.pretrained import from_pretrained
from ._trainers.muon import Muon
from ._trainers.trainer import prepare

__all__ = [
    "IndexerConfig",
    "Indexers",
    "LayerInputs",
    "Muon",
    "Selections",
    "attach",
    "convert",
    "cpu_compile_config",
    "detach",
    "evaluate",
    "from_pretrained",
    "indexers_of",
    "load",
    "prepare",
    "remote_code",
]
