"""What converting and evaluating both settle: the tokenizer, the lengths and the top-k."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from ..._format.config import LONGEST_CONTEXT, IndexerConfig, size_of, topk_for
from ..._format.folders import refuse_unfinished
from .._evaluation import SHORTEST
from .._indexers import Indexers
from .options import SharedOptions

DEFAULT_TOKENS = 512


def hub_options(options: SharedOptions) -> dict[str, Any]:
    chosen = {"revision": options.revision} if options.revision else {}
    return chosen | {"trust_remote_code": options.trust_remote_code}


def open_tokenizer(options: SharedOptions) -> Any:
    if options.model.startswith(("/", ".")) and not Path(options.model).is_dir():
        raise ValueError("no such folder")
    refuse_unfinished(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, **hub_options(options))
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise ValueError("it has no tokenizer")
    return tokenizer


def lengths_for(config: Any, tokens: int | None, context: int | None) -> tuple[int, int]:
    """--tokens and --context, with their defaults."""
    limit = size_of(config, "max_position_embeddings")
    for name, value in {"--tokens": tokens, "--context": context}.items():
        if value is not None and not SHORTEST <= value <= (limit or value):
            raise ValueError(f"it takes {SHORTEST} to {limit} tokens, and {name} is {value}")
    context = context or max(min(limit or LONGEST_CONTEXT, LONGEST_CONTEXT), tokens or 0)
    tokens = tokens or min(DEFAULT_TOKENS, context)
    if tokens > context:
        raise ValueError(f"--tokens should be at most --context, {context}, got {tokens}")
    return tokens, context


def default_topk(context: int) -> int:
    """A short context too is left something to select from."""
    return min(topk_for(context), context // 8)


def for_short_sequences(indexers: Indexers, tokens: int) -> IndexerConfig:
    """A top-k that suits the context would leave little to select in a training sequence."""
    config, family = indexers.config, indexers.family
    if 4 * indexers.topk_tokens <= tokens:
        return config
    unit = family.topk_unit
    topk = min(max(tokens // 8 // family.tokens_per_topk // unit, 1) * unit, config.topk)
    given = {name: getattr(config, name) for name in ("keep_first", "keep_last")}
    kept = {name: -(-value * topk // config.topk) for name, value in given.items() if value}
    skips = None if config.loss_skips_last else config.loss_skips_last
    return replace(config, topk=max(topk, sum(kept.values())), loss_skips_last=skips, **kept)
