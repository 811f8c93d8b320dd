"""Puts the indexers into every folder that a PEFT adapter is saved to."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _peft
from . import files
from .model_config import MODULE

ADAPTER_CONFIG = "adapter_config.json"
# PEFT's own loaders would leave the indexers out. They fail on an unknown type, and quote it.
TYPE_SUFFIX = " with fulmen's indexers: open it with fulmen.hf.from_pretrained"


@torch.no_grad()
def fingerprint(indexers: Any) -> Any:
    """Equal if the settings and the weights are. In fp32, so that widening is no change."""
    if any(isinstance(p, DTensor) or p.is_meta for p in indexers.parameters()):
        return None
    weights = (t.to("cpu", torch.float32) for t in _peft.weights_in_effect(indexers).values())
    return indexers.saved_form(), [files.digest(t.contiguous().numpy().data) for t in weights]


def save_adapters(attachment: Any, folders: list[Path], is_writer: bool, save: Any) -> None:
    """Calls `save`, which writes the adapters into `folders`, and adds the indexers to each."""
    if attachment is None:  # after detach
        save()
        for folder in folders if is_writer else ():
            _remove_own_files(folder)
        return
    indexers = attachment.indexers
    is_plain = attachment.base is not None and attachment.base == fingerprint(indexers)
    if not is_plain and any(map(has_model_weights, folders)):
        raise mixed_folder(folders[0])
    # Every rank takes part in gathering sharded weights, and only one writes.
    weights = _peft.weights_in_effect(indexers)
    save()
    for folder in folders if is_writer else ():
        if is_plain:
            _remove_own_files(folder)
        else:
            _lead_to_fulmen(folder, indexers.family.model)
        files.write(folder, indexers.saved_form(), weights)


def _lead_to_fulmen(folder: Path, model: Any) -> None:
    fields = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    fields["peft_type"] += TYPE_SUFFIX
    (folder / ADAPTER_CONFIG).write_text(json.dumps(fields, indent=2), "utf-8")
    config = copy.copy(model.config)  # for the Auto classes
    config.architectures = [type(model).__name__]
    config.fulmen = model.config.fulmen | {"opens_plainly": False}
    config.to_json_file(folder / "config.json")


def _remove_own_files(folder: Path) -> None:
    """Those of an earlier save of this adapter."""
    if has_model_weights(folder):
        return
    if (folder / f"{MODULE}.py").exists():
        (folder / "config.json").unlink(missing_ok=True)
        (folder / f"{MODULE}.py").unlink()
    (folder / files.SETTINGS).unlink(missing_ok=True)


def has_model_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def has_sparse_adapter(folder: Path) -> bool:
    path = folder / ADAPTER_CONFIG
    return path.exists() and TYPE_SUFFIX in path.read_text("utf-8")


def mixed_folder(folder: Path) -> ValueError:
    return ValueError(
        f"fulmen.hf: {folder} would hold both a whole model and an adapter with its own indexers, "
        "and could not be opened. Save them to two folders."
    )


def read_adapter_config(path: str) -> Any:
    import peft

    fields = json.loads(Path(path).read_bytes())
    fields["peft_type"] = fields["peft_type"].removesuffix(TYPE_SUFFIX)
    return peft.PeftConfig.from_peft_type(**fields)
