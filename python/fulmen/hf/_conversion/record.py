"""convert.json: what each stage depends on, so that a later run knows what it may keep.

People publish the folder. Any text may hold a path or a password, so it is kept as a digest.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ..._format.folders import CONVERSION, is_finished
from . import folder
from .checkpoints import last_checkpoint

FORMAT_VERSION = 2
DIGEST = re.compile(r"sha256:[0-9a-f]{16}")
SECRET = re.compile(r"(token|password|secret|key)$")


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()[:16]


def publishable(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, int | float | None) or _is_digest(value) else digest(value)
        for name, value in settings.items()
        if not SECRET.search(name)
    }


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and DIGEST.fullmatch(value) is not None


def make(warm_up: dict[str, Any], tuning: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    """Each part depends on those before it too."""
    parts = {"warm-up": warm_up, "tuning": tuning, "report": report}
    return {"format_version": FORMAT_VERSION} | {k: publishable(v) for k, v in parts.items()}


def flat(record: Any) -> dict[str, Any]:
    """Every setting of a record of either version."""
    if not isinstance(record, dict) or "format_version" not in record:
        return record if isinstance(record, dict) else {}
    return record["warm-up"] | record["tuning"] | record["report"]


def tuning_folder(out: Path, record: dict[str, Any]) -> Path:
    """Named by its settings, so that other ones begin it again and destroy nothing."""
    name = digest([record["warm-up"], record["tuning"]]).removeprefix("sha256:")
    return out / folder.WORK / f"tune-{name}"


def warm_up_folder(out: Path) -> Path:
    return out / folder.WORK / "warmup"


def claim(out: Path, record: dict[str, Any]) -> None:
    """Writes the record, unless the folder holds work that depended on other settings."""
    path = out / CONVERSION
    earlier = folder.read_json(path)
    if earlier is not None:
        if not isinstance(earlier, dict) or earlier.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"its {path.name} is not from this version of fulmen convert")
        finished, started = is_finished(out), last_checkpoint(warm_up_folder(out))
        for part in ("warm-up", "tuning", "report") if finished else ("warm-up",) * bool(started):
            for name in record[part] | earlier[part]:
                old, new = earlier[part].get(name), record[part].get(name)
                if old != new:
                    is_text = _is_digest(old) or _is_digest(new)
                    change = "has changed" if is_text else f"was {old!r}, and is now {new!r}"
                    raise ValueError(f"it holds a {part} with other settings: {name} {change}")
    folder.write_json(path, record)
