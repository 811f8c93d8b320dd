"""The settings of a model's indexers, as one value that is checked when it is made."""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._ranges import INT32_MAX
from ..nn._config import LARGEST_BLOCK, MOST_KEPT, SelectionConfig, setting
from ..nn._indexer import MOST_CHANNELS, MOST_HEADS, LightningIndexer, check_quantization, quantized

MOST_WIDTH = 65536  # heads times channels
FEWEST_BLOCKS = 256  # that a query selects; with fewer it misses the key that it would copy
LONGEST_CONTEXT = 32768  # that the recommended settings aim at


@dataclass(frozen=True, kw_only=True)
class IndexerConfig(SelectionConfig):
    """docs/transformers.md explains each setting. Those that are None follow the others."""

    OWNER: ClassVar[str] = "fulmen.hf"

    # A `fixed` setting shapes the weights. `v1` is its value in format version 1, if another.
    num_heads: int = setting(int, within=(1, MOST_HEADS), fixed=True)
    head_dim: int = setting(int, within=(1, MOST_CHANNELS), fixed=True)
    block_size: int | None = setting(int, None, (1, LARGEST_BLOCK), v1=1)  # type: ignore[assignment]
    keep_first: int | None = setting(int, None, (0, MOST_KEPT), v1=0)  # type: ignore[assignment]
    keep_last: int | None = setting(int, None, (0, MOST_KEPT), v1=0)  # type: ignore[assignment]
    tail: int | None = setting(int, 0, (0, MOST_KEPT), may_follow=True)  # type: ignore[assignment]
    rope_dim: int = setting(int, 0, (0, MOST_CHANNELS), fixed=True)
    rope_base: float = setting(float, 10000.0, (1, 1e15), fixed=True)
    normalize_input: bool = setting(bool, True, fixed=True, v1=False)
    share_every: int = setting(int, 1, (1, 4096), fixed=True)
    distill_shared: bool | None = setting(bool, None, v1=False)
    quantize: str | None = setting(str, None)
    hadamard: bool = setting(bool, False)
    loss_weight: float = setting(float, 1.0, (0, 1e15))
    loss_skips_last: int | None = setting(int, None, (0, MOST_KEPT), v1=0)
    position_jump: int = setting(int, LONGEST_CONTEXT, (0, INT32_MAX), v1=0)
    repeats: int = setting(int, 4, (0, 16), v1=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_quantization("fulmen.hf", self.head_dim, self.quantize, self.hadamard)
        self._check_at_most("num_heads times head_dim", self.num_heads * self.head_dim, MOST_WIDTH)
        self._check_at_most("rope_dim", self.rope_dim, self.head_dim)
        skipped, kept = self.loss_skips_last or 0, self._derived()["keep_last"]
        self._check_at_most("loss_skips_last", skipped, kept)
        if self.rope_dim % 2:
            raise ValueError(f"fulmen.hf: rope_dim should be even, got {self.rope_dim}")

    @classmethod
    def recommended(
        cls,
        model_config: Any,
        topk: int | None = None,
        *,
        context: int | None = None,
        **changes: Any,
    ) -> "IndexerConfig":
        """For a model with that transformers config. The top-k defaults to a sixteenth of its
        context, from 128 to 2048.

        A `context` says that the warm-up will be `prepare`'s, whose jumps can show every distance
        that the model takes. Only then is it safe for the indexers to rotate, which lets them tell
        near keys from far ones. They also get a tail as large as the top-k."""
        heads, hidden_size = (
            size_of(model_config, n) for n in ("num_attention_heads", "hidden_size")
        )
        dim = size_of(model_config, "head_dim") or hidden_size // heads
        width = heads * 2 * dim // (16 if heads * dim >= 16 * 128 else 8)
        sizes = {
            "num_heads": max(min(width // 64, 4), width // 128, 2),
            "head_dim": max(min(width // 2, 64), 1),
        }
        limit = size_of(model_config, "max_position_embeddings") or 0
        topk = max(min(context or limit, LONGEST_CONTEXT) // 16, 128) if topk is None else topk
        config = cls(**sizes | changes, topk=topk)
        if context is None:
            return config
        chosen: dict[str, Any] = {"position_jump": context}
        base, reach = _rope_base(model_config), min(max(context, limit), INT32_MAX)
        if base and changes.get("rope_dim") != 0 and changes.get("position_jump", reach) >= reach:
            rope_dim = config.head_dim // 4 * 2
            chosen = {"rope_dim": rope_dim, "rope_base": base, "position_jump": reach}
        chosen["tail"] = None
        return replace(config, **chosen | changes)

    def resolved(self) -> "IndexerConfig":
        """With a value for each setting that follows the others."""
        return replace(self, **self._derived())

    def _derived(self) -> dict[str, Any]:
        def given(value: Any, otherwise: Any) -> Any:
            return otherwise if value is None else value

        size = given(
            self.block_size, next((n for n in (4, 2) if self.topk >= n * FEWEST_BLOCKS), 1)
        )
        first = given(self.keep_first, min(8, self.topk // 8, self.topk - (self.keep_last or 0)))
        last = given(self.keep_last, min(self.topk // 4, self.topk - first, MOST_KEPT))
        return {
            "block_size": size,
            "keep_first": first,
            "keep_last": last,
            "tail": given(self.tail, min(self.topk, MOST_KEPT)),
            "distill_shared": given(self.distill_shared, self.share_every > 1),
            # The last block that is kept may hold one key.
            "loss_skips_last": given(self.loss_skips_last, min(32, max(last - size + 1, 0))),
        }


SETTINGS = tuple(each.name for each in fields(IndexerConfig))
FIXED = tuple(each.name for each in fields(IndexerConfig) if "fixed" in each.metadata)
ROTATION = "rotation"  # in a state dict: the bytes of rope_dim and rope_base, as two fp64 values


def selection_of(config: IndexerConfig) -> SelectionConfig:
    resolved = config.resolved()
    return SelectionConfig(**{f.name: getattr(resolved, f.name) for f in fields(SelectionConfig)})


def new_indexer(
    config: IndexerConfig, hidden_size: int, device: str | None, dtype: torch.dtype | None
) -> LightningIndexer:
    return LightningIndexer(
        hidden_size,
        config.num_heads,
        config.head_dim,
        rope_dim=config.rope_dim,
        rope_base=config.rope_base,
        normalize_input=config.normalize_input,
        weights_bias=not has_version_1_weights(config),
        device=device,
        dtype=dtype,
    )


def rounded(x: Tensor, dtype: torch.dtype, config: IndexerConfig) -> Tensor:
    """An indexer's queries or new keys, as they are scored: in attention's dtype, and quantised."""
    return quantized(x if x.dtype == dtype else x.to(dtype), config.quantize, config.hadamard)


def version_1_settings(head_dim: int) -> dict[str, Any]:
    """What format version 1 means where it says nothing, and a new indexer differs."""
    values = {f.name: f.metadata["v1"] for f in fields(IndexerConfig) if "v1" in f.metadata}
    return values | {"rope_dim": head_dim // 4 * 2, "rope_base": 10000.0}


def has_version_1_weights(config: IndexerConfig) -> bool:
    """Any other indexer has a bias on w."""
    old = version_1_settings(config.head_dim)
    return all(getattr(config, name) == old[name] for name in FIXED if name in old)


def states_rotation(config: IndexerConfig) -> bool:
    """Whether the weights need the ROTATION entry, which came with format version 3."""
    return config.rope_dim > 0 and not has_version_1_weights(config)


def size_of(model_config: Any, name: str) -> Any:
    """Through a dict, because a config refuses to give a size that some layers replace."""
    text = model_config.get_text_config()
    return text.to_dict().get(text.attribute_map.get(name, name)) or getattr(text, name, None)


def _rope_base(model_config: Any) -> float | None:
    """The base that spans the model's frequencies, if there is one. Scaling slows the lowest by
    its factor, as a base does that is so much larger; linear scaling slows the highest too."""
    rope = size_of(model_config, "rope_parameters") or {}
    rope = rope.get("full_attention", rope) or {}
    if not rope.get("rope_theta") or rope.get("rope_type") == "linear":
        return None
    return rope["rope_theta"] * (rope.get("factor") or 1)
