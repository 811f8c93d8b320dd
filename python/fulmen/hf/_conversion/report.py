"""Measures the report on the held-out tokens, and writes it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._format.config import IndexerConfig
from .._evaluation import MEASURES, evaluate
from .._indexers import indexers_of
from . import picture
from .folder import PICTURE, REPORT, write_json


def schedule(
    tokens: int, context: int, short: IndexerConfig, saved: IndexerConfig, tokens_per_topk: int
) -> list[tuple[int, IndexerConfig]]:
    """--tokens, and then --context and its halves, as far as there is something to select."""
    halves = (context >> i for i in reversed(range(context.bit_length())))
    longer = [n for n in halves if n > max(tokens, saved.topk * tokens_per_topk)]
    if tokens == context and short != saved:
        longer.append(context)
    return [(tokens, short), *((length, saved) for length in longer)]


def batches_of(held_out: np.ndarray, length: int, most: int) -> list[Tensor]:
    rows = held_out[: min(len(held_out) // length, most) * length].reshape(-1, 1, length)
    return list(torch.tensor(rows, dtype=torch.long))


def measure(
    model: Any,
    tokenizer: Any,
    held_out: np.ndarray,
    *,
    tokens: int,
    context: int,
    short: IndexerConfig,
    saved: IndexerConfig,
    most: int,
    known: dict[str, Any],
) -> dict[str, Any]:
    """On at `most` so many sequences of each length, but for the parts that are `known`.
    The model is left with the `saved` config."""
    indexers = indexers_of(model)
    indexers.config = short
    report: dict[str, Any] = {"topk": indexers.topk_tokens, "tokens": tokens, "context": context}
    for part in tqdm(MEASURES, "measuring", leave=False):
        if part not in known:
            report |= evaluate(model, batches_of(held_out, tokens, most), parts=[part])

    report |= {"lengths": [], "skipped_lengths": []}
    lengths = schedule(tokens, context, short, saved, indexers.family.tokens_per_topk)
    for length, config in tqdm(lengths, "measuring by length", leave=False):
        indexers.config = config
        if batches := batches_of(held_out, length, most):
            found = evaluate(model, batches, parts=["lengths"], tokenizer=tokenizer)
            report["lengths"] += found["lengths"]
        else:
            report["skipped_lengths"].append(length)
    indexers.config = saved
    return report | known


def write(folder: Path, report: dict[str, Any]) -> None:
    write_json(folder / REPORT, report)
    picture.draw(folder / PICTURE, report)
