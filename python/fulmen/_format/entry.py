"""The indexers' settings as JSON, which config.json and indexers.json both hold."""

from dataclasses import asdict, replace
from typing import Any

from .config import SETTINGS, IndexerConfig, version_1_settings

NEWEST_VERSION = 3
IN_VERSION_1 = (
    *("num_heads", "head_dim", "topk", "loss_weight", "share_every", "distill_shared"),
    *("keep_first", "keep_last", "quantize", "hadamard"),
)


def written(config: IndexerConfig, stage: str, has_rotation_tensor: bool = False) -> dict[str, Any]:
    """With the value of each setting that follows the others, so that no later rule changes it."""
    values = asdict(config.resolved())
    derived = [name for name, value in values.items() if getattr(config, name) != value]
    version = 3 if has_rotation_tensor or values["tail"] else 2  # the oldest that can hold it
    return {"format_version": version, "stage": stage, **values, "followers": derived}


def version_of(saved: Any, source: object) -> int:
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"fulmen.hf: {source} should have a format_version, got {version!r:.40}")
    if version > NEWEST_VERSION:
        raise ValueError(
            f"fulmen.hf: {source} has format version {version}, and this fulmen reads up to "
            f"{NEWEST_VERSION}: upgrade fulmen"
        )
    return version


def read(saved: Any, source: object, makes_indexers: bool = True) -> tuple[IndexerConfig, str]:
    """The config and the stage. A model's own indexers rotate as that model says."""
    is_old = version_of(saved, source) == 1
    try:
        values = {
            name: saved[name] for name in (IN_VERSION_1 if is_old else SETTINGS) if name in saved
        }
        config = IndexerConfig(**values)
        if is_old:
            old: Any = version_1_settings(config.head_dim) | (
                {} if makes_indexers else {"rope_dim": 0}
            )
            config = IndexerConfig(**old | values)
        derived: Any = dict.fromkeys(saved.get("followers", ()))
        following = replace(config, **derived)
        return following if following.resolved() == config.resolved() else config, saved["stage"]
    except (KeyError, TypeError, ValueError) as error:
        reason = str(error).removeprefix("fulmen.hf: ")
        raise ValueError(f"fulmen.hf: a setting in {source} is damaged: {reason}") from None
