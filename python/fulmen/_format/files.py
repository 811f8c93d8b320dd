"""Saved indexers: indexers.json, and the safetensors file that it names."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock
from torch import Tensor

from .entry import version_of

SETTINGS = "indexers.json"
WEIGHTS = re.compile(r"indexers-[0-9a-f]{16}\.safetensors")


def digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _name_of(weights: bytes) -> str:
    return f"indexers-{digest(weights)}.safetensors"


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name("indexers.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write(folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """The weights are named by their content, so the old pair stays whole until the JSON moves."""
    weights = safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})
    name = _name_of(weights)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".indexers.lock"):
        _replace(folder / name, weights)
        text = json.dumps(settings | {"weights": name}, indent=1)
        _replace(folder / SETTINGS, text.encode() + b"\n")
        for path in folder.iterdir():
            if WEIGHTS.fullmatch(path.name) and path.name != name:
                path.unlink()


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    try:
        settings = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"fulmen.hf: {path} is truncated or damaged: {error}") from None
    version_of(settings, path)
    for key, fits in [
        ("weights", WEIGHTS.fullmatch(str(settings.get("weights")))),
        ("model", isinstance(settings.get("model"), dict)),
    ]:
        if not fits:
            raise ValueError(
                f"fulmen.hf: {path} is damaged: its {key} is {settings.get(key)!r:.80}"
            )
    return settings


def _read_once(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    settings = read_settings(folder)
    path = folder / settings["weights"]
    weights = path.read_bytes()
    if _name_of(weights) != path.name:
        raise ValueError(f"fulmen.hf: {path} is truncated or damaged: its checksum differs")
    return settings, safetensors.torch.load(weights)


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Takes no lock, as the folder may be read-only."""
    for _ in range(20):
        with suppress(FileNotFoundError):  # a save has replaced the weights since the JSON was read
            return _read_once(folder)
    return _read_once(folder)
