"""The folder that a conversion writes: who holds it, and how its result appears.

A kill may come at any time, so each step becomes visible by one rename. config.json comes last,
which is when the folder becomes a model.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors

from ..._format.folders import CONVERSION, is_finished

WORK, LOCK = "unfinished", "lock"
REPORT, PICTURE, CARD = "report.json", "report.png", "README.md"
PARTIAL = ".fulmen-partial"


def write_json(path: Path, value: Any) -> None:
    """Strict JSON, in which a number that is not finite is null."""
    strict = json.loads(json.dumps(value), parse_constant=lambda _: None)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    partial.write_text(json.dumps(strict, indent=1) + "\n")
    partial.replace(path)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def check_usable(out: Path) -> None:
    """Refuses a folder that is someone else's, or busy. Writes nothing."""
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"{existing.name} is not a folder that may be written to")
    ours = (out / WORK, out / WORK / LOCK)
    others = (path for path in out.rglob("*") if path not in ours and path.suffix != PARTIAL)
    if not (out / CONVERSION).exists() and any(others):
        raise ValueError("it is not empty, and is not from fulmen convert")
    if (out / WORK / LOCK).exists():
        with locked(out):
            pass


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    (out / WORK).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(out / WORK / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError("another run of fulmen convert is using it") from None
    try:
        yield
    finally:
        if is_finished(out):
            shutil.rmtree(out / WORK, ignore_errors=True)
        lock.release()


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
    if (out / CONVERSION).exists():
        raise ValueError("it holds the report of fulmen convert")
    try:
        is_ours = {"topk", "tokens", "recall", "retrieval"} <= read_json(out / REPORT).keys()
    except (AttributeError, ValueError):  # absent, or no JSON object
        is_ours = False
    for name in () if is_ours else (REPORT, PICTURE):
        if os.path.lexists(out / name):
            raise ValueError(f"its {name} was not written by fulmen")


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
