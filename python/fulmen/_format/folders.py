"""Tells what a folder holds: a model, an adapter, saved indexers or an unfinished conversion."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from . import files

ADAPTER_CONFIG, CONVERSION = "adapter_config.json", "convert.json"
Hub = dict[str, Any]  # the options by which transformers finds a file


def optional_file(name: str, file: str, hub: Hub) -> str | None:
    """The local path of a file in a folder or on the hub."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def has_model_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def is_adapter(name: str, hub: Hub) -> bool:
    path = optional_file(name, ADAPTER_CONFIG, hub)
    return path is not None and not has_model_weights(Path(path).parent)


def saved_indexers(name: str, hub: Hub) -> Path | None:
    """The local folder of what Indexers.save wrote there."""
    path = optional_file(name, files.SETTINGS, hub)
    if path is None:
        return None
    optional_file(name, files.read_settings(Path(path).parent)["weights"], hub)
    return Path(path).parent


def newer_indexers(name: str, saved: dict[str, Any] | None, hub: Hub) -> Path | None:
    """Formats 1 and 2 let them share a model's folder. In 2, a later model has their digest."""
    folder = saved_indexers(name, hub)
    if folder is None or saved is None:
        return folder
    is_older = saved.get("older_indexers") == files.digest((folder / files.SETTINGS).read_bytes())
    return None if is_older or files.read_settings(folder)["format_version"] == 1 else folder


def mixed_folder(folder: Path, other: str) -> ValueError:
    return ValueError(
        f"fulmen.hf: {folder} would hold both a whole model and {other}. Save them to two folders."
    )


def is_finished(folder: Path) -> bool:
    return (folder / "config.json").exists()


def refuse_unfinished(name: str) -> None:
    if Path(name, CONVERSION).exists() and not is_finished(Path(name)):
        raise ValueError(
            f"fulmen.hf: {name} holds a conversion that has not finished. The same "
            "`fulmen convert` command resumes it."
        )
