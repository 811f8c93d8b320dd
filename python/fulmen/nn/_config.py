"""How a layer selects its keys, as one value that is checked when it is made."""

from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar

from .._ranges import INT32_MAX, SPARE_SLOTS

STAGES = ("dense", "warmup", "sparse")
MOST_KEPT, LARGEST_BLOCK = SPARE_SLOTS // 4, SPARE_SLOTS // 8


def setting(
    kind: type, default: object = MISSING, within: tuple[float, float] | None = None, **more: object
) -> Any:
    return field(default=default, metadata={"kind": kind, "within": within, **more})


@dataclass(frozen=True, kw_only=True)
class SelectionConfig:
    """The sizes count tokens. IndexerConfig has each field too, and so saves it and has a flag."""

    OWNER: ClassVar[str] = "SparseAttention"  # in error messages

    topk: int = setting(int, within=(1, INT32_MAX))
    keep_first: int = setting(int, 0, (0, MOST_KEPT))
    keep_last: int = setting(int, 0, (0, MOST_KEPT))
    block_size: int = setting(int, 1, (1, LARGEST_BLOCK))
    tail: int = setting(int, 0, (0, MOST_KEPT))  # the most of the other keys that are sampled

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
