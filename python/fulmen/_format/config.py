"""The settings of a model's indexers, as one value that is checked when it is made."""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._docs import fill_in
from .._ranges import INT32_MAX
from ..nn._config import HELP, LARGEST_BLOCK, MOST_KEPT, SelectionConfig, described, setting
from ..nn._indexer import MOST_CHANNELS, MOST_HEADS, LightningIndexer, check_quantization, quantized

MOST_WIDTH = 65536  # heads times channels
FEWEST_BLOCKS = 256  # that a query selects; with fewer it misses the key that it would copy
LONGEST_CONTEXT = 32768  # that the recommended settings aim at


def topk_for(context: int) -> int:
    """With a tail, the last query of a long context attends to an eighth of its keys."""
    return min(max(context // 16, 128), 2048)


@dataclass(frozen=True, kw_only=True)
class IndexerConfig(SelectionConfig):
    """The settings of a model's indexers, as one frozen value. Start from `recommended`.

    A setting that is None follows the others, also when you change those later. Each has a flag of
    `fulmen convert`, such as `--block-size`.

    Args:
        {settings}

    Raises:
        ValueError: If a setting is of the wrong type or out of range.

    Example:
        >>> fulmen.hf.IndexerConfig(num_heads=4, head_dim=64, topk=1024).resolved().keep_last
        256
    """

    OWNER: ClassVar[str] = "fulmen.hf"

    # A `fixed` setting shapes the weights. `v1` is its value in format version 1, if another.
    num_heads: int = setting(
        int,
        within=(1, MOST_HEADS),
        fixed=True,
        help="The number of an indexer's heads. Times head_dim, it may not exceed 65,536.",
    )
    head_dim: int = setting(
        int, within=(1, MOST_CHANNELS), fixed=True, help="The channels of an indexer's head."
    )
    block_size: int | None = setting(  # type: ignore[assignment]
        int,
        None,
        (1, LARGEST_BLOCK),
        v1=1,
        help=HELP["block_size"] + " By default it is 4, or 2 below top-1024, or 1 below top-512.",
    )
    keep_first: int | None = setting(  # type: ignore[assignment]
        int,
        None,
        (0, MOST_KEPT),
        v1=0,
        help=HELP["keep_first"] + " By default it is 8, or less for a top-k below 64.",
    )
    keep_last: int | None = setting(  # type: ignore[assignment]
        int,
        None,
        (0, MOST_KEPT),
        v1=0,
        help=HELP["keep_last"] + " By default it is a quarter of the top-k.",
    )
    tail: int | None = setting(  # type: ignore[assignment]
        int,
        0,
        (0, MOST_KEPT),
        may_follow=True,
        help=HELP["tail"] + " None follows the top-k, and is the default of convert.",
    )
    rope_dim: int = setting(
        int,
        0,
        (0, MOST_CHANNELS),
        fixed=True,
        help="How many of a head's channels rotate by position. They tell near keys from far "
        "ones, but only at distances that the warm-up showed.",
    )
    rope_base: float = setting(
        float, 10000.0, (1, 1e15), fixed=True, help="The base of the rotation's frequencies."
    )
    normalize_input: bool = setting(
        bool, True, fixed=True, v1=False, help="Divides an indexer's input by its root mean square."
    )
    share_every: int = setting(
        int,
        1,
        (1, 4096),
        fixed=True,
        help="One indexer serves so many layers, which reuse its selection. They must have the"
        " same window.",
    )
    distill_shared: bool | None = setting(
        bool,
        None,
        v1=False,
        help="An indexer learns from every layer that it serves, and not only from its own. By"
        " default it is on with share_every.",
    )
    quantize: str | None = setting(
        str,
        None,
        help="fp8 or fp4 rounds the indexers' queries and keys, as a serving engine does.",
    )
    hadamard: bool = setting(
        bool,
        False,
        help="Applies the Hadamard transform to the indexers' queries and keys before any "
        "rounding.",
    )
    loss_weight: float = setting(
        float,
        1.0,
        (0, 1e15),
        help="The factor of the indexers' loss, where fulmen adds it to the model's.",
    )
    loss_skips_last: int | None = setting(
        int,
        None,
        (0, MOST_KEPT),
        v1=0,
        help="The loss leaves out so many latest keys, and the keep_first first ones, since "
        "they are selected anyway. A query then weighs as much as its attention to the "
        "other keys. A short row loses no more than its last half and its first quarter. "
        "By default it is 32, within keep_last, and 0 gives the plain loss.",
    )
    position_jump: int = setting(
        int,
        LONGEST_CONTEXT,
        (0, INT32_MAX),
        v1=0,
        help="In a warm-up on a frozen model, and in convert's tuning, positions jump by up to so "
        "many tokens, which shows long distances. 0 turns that off.",
    )
    repeats: int = setting(
        int,
        8,
        (0, 16),
        v1=0,
        help="In those stages, so many short passages in each 512 tokens appear twice, which"
        " teaches the indexers to find a distant key. 0 turns that off.",
    )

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
        """The settings that `attach` and `convert` use for a model.

        The heads have up to 64 channels, and together take at most an eighth of the width of
        attention's keys and values for all of its heads.

        Args:
            model_config: The model's transformers config.
            topk: The default is a sixteenth of the context, from 128 to 2048.
            context: The length that you will use the model at. Giving it says that the warm-up will
                be `prepare`'s on a frozen model, whose jumps show every distance. The indexers then
                get a tail as large as the top-k. Half of their channels also rotate, over the
                model's own frequencies, unless it has no rotation or scales it linearly.
            **changes: Any other settings.

        Returns:
            The config.
        """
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
        topk = topk_for(context or limit) if topk is None else topk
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


fill_in(IndexerConfig, settings=described(IndexerConfig))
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
