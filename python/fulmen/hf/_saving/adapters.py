"""Puts the indexers into every folder that a PEFT adapter is saved to."""

import copy
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..._format import files
from ..._format.folders import ADAPTER_CONFIG, has_model_weights, mixed_folder
from .._indexers import Indexers
from .._model_config import MODULE

CARD = "README.md"
# PEFT's own loaders would leave the indexers out. They fail on an unknown type, and quote it.
TYPE_SUFFIX = " with fulmen's indexers: open it with fulmen.hf.from_pretrained"


@torch.no_grad()
def fingerprint(indexers: Indexers) -> object:
    """Equal if the settings and the weights are. In fp32, so that widening is no change."""
    if any(isinstance(p, DTensor) or p.is_meta for p in indexers.parameters()):
        return None
    weights = (t.to("cpu", torch.float32) for t in indexers.weights_in_effect().values())
    return indexers.saved_form(), [files.digest(t.contiguous().numpy().data) for t in weights]


def save_adapters(
    indexers: Indexers | None, folder: Path, is_writer: bool, save: Callable[[Path], None]
) -> None:
    """`save` writes them into a scratch folder, since without the indexers they would open dense.
    After detach there are no `indexers`."""
    base = None if indexers is None else indexers.base_fingerprint
    is_plain = indexers is None or (base is not None and base == fingerprint(indexers))
    # Every rank takes part in gathering sharded weights, and only one writes.
    weights = {} if indexers is None else indexers.weights_in_effect()
    if is_writer:
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", folder if is_writer else None) as name:
        if (folder / CARD).exists():  # PEFT adds to it
            shutil.copy(folder / CARD, name)
        save(scratch := Path(name))
        saved = [path.parent for path in scratch.rglob(ADAPTER_CONFIG)] if is_writer else []
        targets = {own: folder / own.relative_to(scratch) for own in saved}
        for target in () if is_plain else filter(has_model_weights, targets.values()):
            raise mixed_folder(target, "an adapter's indexers")
        for own, target in targets.items():
            if indexers is not None and not is_plain:
                _lead_to_fulmen(own, indexers.family.model)
            _clear(target)
            if indexers is not None and not has_model_weights(target):
                files.write(target, indexers.saved_form(), weights)
        # A folder opens by its adapter's config, so that comes last.
        paths = sorted(scratch.rglob("*"), key=lambda path: path.name == ADAPTER_CONFIG)
        for path in filter(Path.is_file, paths if is_writer else ()):
            path.replace(folder / path.relative_to(scratch))


def _lead_to_fulmen(folder: Path, model: Any) -> None:
    fields = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    fields["peft_type"] += TYPE_SUFFIX
    (folder / ADAPTER_CONFIG).write_text(json.dumps(fields, indent=2), "utf-8")
    config = copy.copy(model.config)  # for the Auto classes
    config.architectures = [type(model).__name__]
    config.fulmen = model.config.fulmen | {"opens_plainly": False}
    config.to_json_file(folder / "config.json")


def _clear(folder: Path) -> None:
    """Takes away what an earlier save of this adapter opens by."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
    if not has_model_weights(folder):
        own = ["config.json", f"{MODULE}.py"] if (folder / f"{MODULE}.py").exists() else []
        for name in (*own, files.SETTINGS):
            (folder / name).unlink(missing_ok=True)
