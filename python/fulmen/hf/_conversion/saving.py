"""Writes the converted model in the dtypes that it came in."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.distributed.tensor import DTensor

from .._parallel import is_sharded
from .folder import write_json
from .sharded import reshard

FILE_BYTES = 1 << 30  # the most of a sharded model that a rank holds, beyond one tensor
FEWEST_FILES = 8  # so that one file of a small model is not most of it
Dtypes = dict[str, torch.dtype]


def dtypes_of(model: Any) -> Dtypes:
    return {name: t.dtype for name, t in model.state_dict().items()}


def round_to(model: Any, dtypes: Dtypes) -> None:
    """So that the report measures the values that are saved."""
    reshard(model)
    for name, t in model.state_dict().items():
        if dtypes.get(name, t.dtype) != t.dtype:
            t.copy_(t.to(dtypes[name]))


def cast_to(model: Any, dtypes: Dtypes) -> None:
    """So that the report also times the model as it will open. FSDP2 holds its shards' dtypes."""
    if is_sharded(model):
        return round_to(model, dtypes)
    for name, t in model.state_dict(keep_vars=True).items():
        t.data = t.data.to(dtypes.get(name, t.dtype))
    return None


def save(model: Any, dtypes: Dtypes, folder: Path, is_writer: bool) -> None:
    if is_sharded(model):
        return _save_sharded(model, dtypes, folder, is_writer)
    return model.save_pretrained(folder)


def _save_sharded(model: Any, dtypes: Dtypes, folder: Path, is_writer: bool) -> None:
    """save_pretrained would gather the whole model on rank 0. This gathers one file at a time."""
    reshard(model)
    tied = model.all_tied_weights_keys
    tensors = {name: t for name, t in model.state_dict().items() if name not in tied}
    parts: list[list[str]] = []
    sizes = {name: t.numel() * t.element_size() for name, t in tensors.items()}
    size = most = min(FILE_BYTES, sum(sizes.values()) // FEWEST_FILES)
    for name in tensors:
        if (size := size + sizes[name]) > most:
            parts.append([])
            size = sizes[name]
        parts[-1].append(name)

    places = {}
    for number, names in enumerate(parts, 1):
        file, whole = f"model-{number:05}-of-{len(parts):05}.safetensors", {}
        for name in names:
            t = tensors[name].to(dtypes.get(name, tensors[name].dtype))
            t = t.full_tensor() if isinstance(t, DTensor) else t
            if is_writer:
                whole[name], places[name] = t.cpu().contiguous(), file
        if is_writer:
            safetensors.torch.save_file(whole, folder / file, {"format": "pt"})
    if is_writer:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)
