"""The three kinds of attention that a report compares."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._ranges import explicit_ranges
from .._forward.observers import LayerInputs
from .._indexers import indexers_of

Batch = dict[str, Tensor]
KINDS = ("dense", "window", "sparse")
SINK_KEYS = 4  # the first keys, which the window keeps too


@contextmanager
def measuring(model: Any) -> Iterator[None]:
    indexers, modes = indexers_of(model), {module: module.training for module in model.modules()}
    before = indexers.stage, indexers.track_loss
    model.eval()
    indexers.track_loss = False
    try:
        yield
    finally:
        indexers.stage, indexers.track_loss = before
        for module, training in modes.items():
            module.training = training


def ranges_of(x: LayerInputs) -> Tensor:
    return explicit_ranges(x.key_range, x.q, x.k.shape[1]).long()


def as_candidates(x: LayerInputs, ranges: Tensor) -> Tensor:
    """Ranges of the indexer's keys, as ranges of what it selects among."""
    size, (start, end) = x.topk_options.get("block_size", 1), ranges.unbind(-1)
    return torch.stack(
        [start // size, torch.where(end > start, -(-end // size), start // size)], -1
    )


def window_keys(ranges: Tensor, topk: int) -> Tensor:
    """The selection to beat: the first few visible keys, and the most recent ones."""
    start, end = ranges.split(1, -1)
    slot = torch.arange(min(topk, int(end.max())), device=ranges.device, dtype=ranges.dtype)
    keys = torch.where(slot < min(SINK_KEYS, topk // 2), start, start.maximum(end - topk)) + slot
    return keys.where(keys < end, -1)


@contextmanager
def attention(model: Any, kind: str) -> Iterator[None]:
    def window(x: LayerInputs) -> Tensor:
        return window_keys(as_candidates(x, ranges_of(x)).int(), x.topk)

    indexers = indexers_of(model)
    config, indexers.stage = indexers.config, "dense" if kind == "dense" else "sparse"
    try:
        indexers.config = replace(config, tail=0) if kind == "window" else config
        with indexers.intercept(window) if kind == "window" else nullcontext():
            yield
    finally:
        indexers.config = config


def without_logits(model: Any, batch: Batch) -> None:
    """Through the whole model's call, which FSDP must see. It waits for the device."""
    inputs = {key: t for key, t in batch.items() if key != "labels"}
    model(**inputs, use_cache=False, logits_to_keep=1)[0][0, 0, 0].item()


def gap_closed(losses: dict[str, Any], least_gap: float = 0) -> float | None:
    """0 for a window and 1 for dense attention. None where the two hardly differ."""
    dense, window, sparse = (losses[kind] for kind in KINDS)
    return (window - sparse) / (window - dense) if window - dense > least_gap else None


def divergence(original: Tensor, logits: Tensor) -> Tensor:
    """The mean KL from the original's next-token distribution, given its logits."""
    wanted, found = (x.flatten(0, -2).float().log_softmax(1) for x in (original, logits))
    return torch.nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
