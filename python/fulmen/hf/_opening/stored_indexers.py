"""Finds a checkpoint's indexers among its model's weights."""

import re
from dataclasses import replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..._format import entry
from ..._format.config import ROTATION
from .. import _compat
from .._attach import restore
from .._families import family_of


def restore_from_weights(
    model: Any,
    name: str,
    saved: dict[str, Any],
    source: str,
    options: dict[str, Any],
    hub: dict[str, Any],
) -> None:
    family = family_of(model)
    if not family.makes_indexers:  # transformers has loaded them, and applied a top-k of the user's
        config, stage = entry.read(saved, source, makes_indexers=False)
        config = replace(config, topk=family.config_with(None, {}).topk)
        restore(model, entry.written(config, stage), None, name)
        return
    numbers = {holder: number for number, holder in family.layers.items()}
    prefixes = {
        _tail(path): f"layers.{numbers[m]}." for path, m in model.named_modules() if m in numbers
    }
    tensors = {}
    for file in _compat.weight_files(name, options, hub):
        for key, tensor in _indexer_tensors(file).items():
            path, _, rest = key.partition(".indexer.")
            if rest != ROTATION:  # the settings have it too
                tensors[prefixes.get(_tail(path), path + ".") + rest] = tensor
    if not tensors:
        raise ValueError(
            f"fulmen.hf: {name} has the indexers' settings but not their weights. A model loses "
            "them when plain transformers opens and saves a checkpoint of format version 1."
        )
    restore(model, saved, tensors, name)


def _indexer_tensors(path: str) -> dict[str, Tensor]:
    if not path.endswith(".safetensors"):
        weights = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {key: tensor for key, tensor in weights.items() if ".indexer." in key}
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys() if ".indexer." in key}  # noqa: SIM118


def _tail(path: str) -> str:
    """From the layer's number on: a checkpoint may have other names before that."""
    return re.sub(r"^.*?(?=\b\d+\.)", "", path)
