"""convert's folder: which run it belongs to, and how far that has come.

A kill may come at any time, so each step becomes visible by one rename. config.json comes last,
which is when the folder becomes a model.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors

from .secrets import is_digest, publishable

SETTINGS, WORK = "convert.json", "unfinished"
REPORT, PICTURE = "report.json", "report.png"


def write_json(path: Path, value: Any) -> None:
    partial = path.with_name(f".{path.name}.fulmen-partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    partial.replace(path)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def claim(out: Path, settings: dict[str, Any], is_writer: bool) -> None:
    """Refuses a folder that holds anything but a run with these settings, and records them."""
    earlier, settings = read_json(out / SETTINGS), publishable(settings)
    if earlier is None and any(path.suffix != ".fulmen-partial" for path in out.iterdir()):
        raise ValueError("it is not empty, and is not from fulmen convert")
    if earlier is not None:
        if not isinstance(earlier, dict) or "the data's checksum" not in earlier:
            raise ValueError(f"its {SETTINGS} is not from fulmen convert")
        earlier = publishable(earlier)
    if is_writer:  # also over a file that was written with its secrets
        write_json(out / SETTINGS, earlier or settings)
    for name in {**earlier, **settings} if earlier else ():
        old, new = earlier.get(name), settings.get(name)
        if old != new:
            is_text = is_digest(old) or is_digest(new)
            change = "has changed" if is_text else f"was {old!r}, and is now {new!r}"
            raise ValueError(f"it holds a run with other settings: {name} {change}")


def is_finished(out: Path) -> bool:
    return (out / "config.json").exists()


def check_result(out: Path) -> None:
    """Refuses a finished folder that has since lost a part."""
    index = read_json(out / "model.safetensors.index.json")
    weights = sorted({*index["weight_map"].values()}) if index else ["model.safetensors"]
    for name in (*weights, "tokenizer_config.json", REPORT, PICTURE):
        if not (out / name).exists():
            raise ValueError(f"its {name} is missing; convert into an empty folder")
    for name in weights:
        safetensors.safe_open(out / name, "pt")  # raises on a file that was cut short


def check_report_may_be_written(out: Path) -> None:
    """Only an earlier report of `fulmen evaluate` may be replaced."""
    if (out / SETTINGS).exists():
        raise ValueError("it holds the report of fulmen convert")
    try:
        is_ours = {"topk", "tokens", "recall", "retrieval"} <= read_json(out / REPORT).keys()
    except (AttributeError, ValueError):  # absent, or no JSON object
        is_ours = False
    for name in () if is_ours else (REPORT, PICTURE):
        if os.path.lexists(out / name):
            raise ValueError(f"its {name} was not written by fulmen")


def last_checkpoint(folder: Path) -> str | None:
    """Trainer writes a checkpoint's state last, so one whose state can be read is whole."""
    for path in sorted(folder.glob("checkpoint-*"), key=lambda p: -int(p.name.partition("-")[2])):
        try:
            json.loads((path / "trainer_state.json").read_bytes())
        except (OSError, ValueError):
            continue
        return str(path)
    return None


def publish(result: Path, out: Path) -> None:
    """The folder was empty at the start, so a file that no earlier try moved is the user's."""
    record = result.with_name("published.json")
    paths = sorted(result.iterdir(), key=lambda path: path.name == "config.json")
    ours = read_json(record) or []
    if taken := [p.name for p in paths if os.path.lexists(out / p.name) and p.name not in ours]:
        raise ValueError(f"its {taken[0]} was not written by fulmen; move it, and run this again")
    write_json(record, sorted({*ours, *(path.name for path in paths)}))
    for path in paths:
        if path.is_dir():
            shutil.rmtree(out / path.name, ignore_errors=True)
        os.replace(path, out / path.name)
