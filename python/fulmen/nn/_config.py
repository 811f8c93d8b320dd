"""How a layer selects its keys, as one value that is checked when it is made."""

import textwrap
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar

from .._ranges import INT32_MAX, SPARE_SLOTS

STAGES = ("dense", "warmup", "sparse")
MOST_KEPT, LARGEST_BLOCK = SPARE_SLOTS // 4, SPARE_SLOTS // 8
HELP = {
    "topk": "How many tokens each query selects, the kept ones included. It is rounded up to "
    "whole blocks.",
    "keep_first": "So many of a query's first tokens are always selected, rounded up to blocks.",
    "keep_last": "So many of a query's latest tokens are always selected, rounded up to blocks.",
    "block_size": "Tokens are selected in blocks of this size, each by its best token. Blocks "
    "start at a query's first visible key.",
    "tail": "Up to so many of the keys that were not selected are sampled to stand for the rest, "
    "which keeps lookups in logs and tables right.",
}


def setting(
    kind: type,
    default: object = MISSING,
    within: tuple[float, float] | None = None,
    *,
    help: str,
    **more: object,
) -> Any:
    """`help` serves both the reference and the setting's flag."""
    if within is not None and kind is int and within[1] < INT32_MAX:
        help += f" At most {within[1]:,}."
    return field(default=default, metadata={"kind": kind, "within": within, "help": help, **more})


def described(config: "type[SelectionConfig]") -> str:
    """Its settings, as the lines of a docstring's arguments."""
    lines = (f"{each.name}: {each.metadata['help']}" for each in fields(config))
    return "\n" + "\n".join(textwrap.fill(line, 88, subsequent_indent="    ") for line in lines)


@dataclass(frozen=True, kw_only=True)
class SelectionConfig:
    """The sizes count tokens. IndexerConfig has each field too, and so saves it and has a flag."""

    OWNER: ClassVar[str] = "SparseAttention"  # in error messages

    topk: int = setting(int, within=(1, INT32_MAX), help=HELP["topk"])
    keep_first: int = setting(int, 0, (0, MOST_KEPT), help=HELP["keep_first"])
    keep_last: int = setting(int, 0, (0, MOST_KEPT), help=HELP["keep_last"])
    block_size: int = setting(int, 1, (1, LARGEST_BLOCK), help=HELP["block_size"])
    tail: int = setting(int, 0, (0, MOST_KEPT), help=HELP["tail"])

    def __post_init__(self) -> None:
        for each in fields(self):
            value, kind = getattr(self, each.name), each.metadata["kind"]
            if value is None and (each.default is None or "may_follow" in each.metadata):
                continue
            if expected := _unmet(value, kind, each.metadata["within"]):
                problem = f"{each.name} should be {expected}, got {value!r:.40}"
                raise ValueError(f"{self.OWNER}: {problem}")
            object.__setattr__(self, each.name, kind(value))
        kept = (self.keep_first or 0) + (self.keep_last or 0)
        self._check_at_most("keep_first + keep_last", kept, self.topk)

    def _check_at_most(self, name: str, value: int, most: int) -> None:
        if value > most:
            raise ValueError(f"{self.OWNER}: {name} should be at most {most}, got {value}")

    def in_blocks(self) -> tuple[int, int, int]:
        """topk, keep_first and keep_last, each rounded up."""
        size = self.block_size
        first, last = -(-self.keep_first // size), -(-self.keep_last // size)
        return max(-(-self.topk // size), first + last), first, last


def _unmet(value: Any, kind: type, within: tuple[float, float] | None) -> str | None:
    accepted: Any = {int: Integral, float: Real}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        return f"of type {kind.__name__}"
    if within and not within[0] <= value <= within[1]:
        return f"at most {within[1]}" if value > within[1] else f"at least {within[0]}"
    return None


def check_stage(who: str, stage: str) -> str:
    if stage not in STAGES:
        raise ValueError(f"{who}: stage should be one of {STAGES}, got {stage!r:.40}")
    return stage
