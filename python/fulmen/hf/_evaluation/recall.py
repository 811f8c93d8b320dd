"""The share of the model's attention that falls on the selected keys."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ..._indexer import indexer_kl_loss
from .._forward.observers import LayerInputs
from .._indexers import Indexers, indexers_of
from .kinds import Batch, as_candidates, ranges_of, window_keys, without_logits

SAMPLED_QUERIES = 512  # of a sequence


@contextmanager
def _untrained(indexers: Indexers) -> Iterator[None]:
    weights = {name: t.clone() for name, t in indexers.state_dict().items()}
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for module in indexers.modules():
                getattr(module, "reset_parameters", lambda: None)()
        yield
    finally:
        indexers.load_state_dict(weights)


def _teacher(x: LayerInputs, b: int, rows: Tensor, ranges: Tensor) -> Tensor:
    """The attention on each candidate."""
    tokens = x.loss_options.get("pool_size", 1)
    options: Any = {"attn_scale": x.attn_scale, "key_range": ranges, "pool_size": tokens}
    p = reference.teacher(x.attn_q[b, rows][None], x.attn_k[b, None], **options)
    size = x.topk_options.get("block_size", 1)
    return torch.nn.functional.pad(p, (0, -p.shape[-1] % size)).unflatten(-1, (-1, size)).sum(-1)


def _layers(model: Any, inputs: list[Batch]) -> list[dict[str, Any]]:
    """Under dense attention. Recall is the share of attention on the selected keys, over the
    queries that see more keys than are selected. Without such `rows` it is None."""
    indexers = indexers_of(model)
    totals: dict[int, Tensor] = defaultdict(lambda: torch.zeros(6, dtype=torch.float64))

    def measure(x: LayerInputs) -> None:
        ranges, topk, selected = ranges_of(x), x.topk, x.selection()
        options = {"key_range": ranges, "reduction": "sum", **x.loss_options}
        kl = indexer_kl_loss(*x[1:6], attn_scale=x.attn_scale, **options)
        totals[x.layer][:2] += torch.stack([kl.double(), (ranges.diff() > 0).sum()]).cpu()
        for b, lengths in enumerate(as_candidates(x, ranges).diff()[..., 0]):
            rows = (lengths > topk).nonzero()[:, 0]
            rows = rows[:: max(-(-len(rows) // SAMPLED_QUERIES), 1)]
            for part in rows.split(64) if len(rows) else ():
                seen, chosen = ranges[b, part][None], selected[b, part][None]
                p = _teacher(x, b, part, seen)
                choices = (
                    chosen.long(),
                    window_keys(as_candidates(x, seen), topk),
                    p.topk(topk).indices,
                )
                shares = [(p.gather(2, at.clamp_min(0)) * (at >= 0)).sum().item() for at in choices]
                totals[x.layer][2:] += torch.tensor([*shares, len(part)])

    indexers.stage = "warmup"
    with indexers.intercept(measure):
        for batch in inputs:
            without_logits(model, batch)
    layers = []
    for layer, sums in sorted(totals.items()):
        kl, tokens, *shares, rows = sums.tolist()
        recalls = dict(
            zip(
                ("recall", "window", "oracle"),
                (s / rows if rows else None for s in shares),
                strict=True,
            )
        )
        layers.append({"layer": layer, "kl": kl / max(tokens, 1), "rows": int(rows), **recalls})
    return layers


def recall(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    layers = _layers(model, inputs)
    with _untrained(indexers_of(model)):
        untrained = _layers(model, inputs)

    def mean(layers: list[dict[str, Any]], key: str) -> float | None:
        measured = [layer[key] for layer in layers if layer["rows"]]
        return fmean(measured) if measured else None

    shares = {
        "untrained": mean(untrained, "recall"),
        "window": mean(layers, "window"),
        "trained": mean(layers, "recall"),
        "oracle": mean(layers, "oracle"),
    }
    return {"recall": shares, "layers": layers}
