"""Finds a checkpoint's indexers: among its model's weights, or in files beside them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from .. import _compat
from .._attach import restore
from .._families import family_of
from . import entry, files


def saved_indexers(name: str, hub: dict[str, Any]) -> Path | None:
    """The local folder of what Indexers.save wrote there."""
    path = _compat.optional_file(name, files.SETTINGS, hub)
    if path is None:
        return None
    _compat.optional_file(name, files.read_settings(Path(path).parent)["weights"], hub)
    return Path(path).parent


def newer_indexers(name: str, saved: Any, hub: dict[str, Any]) -> Path | None:
    """Those that were saved beside the model after it."""
    folder = saved_indexers(name, hub)
    if folder is None or saved is None:
        return folder
    is_older = saved.get("older_indexers") == files.digest((folder / files.SETTINGS).read_bytes())
    # Version 1 did not record the order, and took the model's.
    return None if is_older or files.read_settings(folder)["format_version"] == 1 else folder


def restore_from_weights(
    model: Any,
    name: str,
    saved: dict[str, Any],
    source: str,
    options: dict[str, Any],
    hub: dict[str, Any],
) -> None:
    family: Any = family_of(model)
    if not family.makes_indexers:  # transformers has loaded them, and applied a top-k of the user's
        config, stage = entry.read(saved, source, makes_indexers=False)
        config = replace(config, topk=family.own_config().topk)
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
