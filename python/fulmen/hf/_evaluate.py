"""Measures whether a model's indexers work, on held-out text."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._indexer import indexer_kl_loss
from .._ranges import explicit_ranges
from ._attach import indexers_of, inner_model
from ._compat import tensor_parallel_size
from ._errors import refusal
from ._inference.observers import LayerInputs

Batch = dict[str, Tensor]
PARTS = ("recall", "perplexity", "retrieval", "speed")
KINDS = ("dense", "window", "sparse")  # of attention
SINK_KEYS = 4  # the first keys, which the window keeps too
SAMPLED_QUERIES = 512  # of a sequence, for recall
PASSAGE_TOKENS, PASSAGES = 128, 4  # for retrieval, at each distance


@torch.no_grad()
def evaluate(
    model: Any, batches: Iterable[Tensor | Mapping[str, Tensor]], *, parts: Collection[str] = PARTS
) -> dict[str, Any]:
    """The report of `fulmen convert`, or some `parts` of it; "recall" brings "layers" with it.

    A batch is token ids [B,S], or the model's inputs by name. The model is left as it was.
    """
    if not set(parts) <= set(PARTS):
        raise ValueError(f"fulmen.hf: parts should be among {PARTS}, got {parts!r}")
    if "recall" in parts and tensor_parallel_size(inner_model(model)) > 1:
        raise refusal("measuring recall under tensor parallelism")
    inputs = _as_inputs(model, batches)
    report: dict[str, Any] = {}
    with _measuring(model):
        for part, measure in zip(PARTS, (_recall, _perplexity, _retrieval, _speed), strict=True):
            report |= measure(model, inputs) if part in parts else {}
    return report


def _as_inputs(model: Any, batches: Iterable[Any]) -> list[Batch]:
    named = [{"input_ids": x} if isinstance(x, Tensor) else x for x in batches]
    if not named or any(x["input_ids"].dim() != 2 or x["input_ids"].shape[1] < 2 for x in named):
        raise ValueError(
            "fulmen.hf: batches should hold token ids [B, S] with S >= 2, and be at least one"
        )
    return [{key: t.to(inner_model(model).device) for key, t in x.items()} for x in named]


@contextmanager
def _measuring(model: Any) -> Iterator[None]:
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


@contextmanager
def _untrained(indexers: Any) -> Iterator[None]:
    weights = {name: t.clone() for name, t in indexers.state_dict().items()}
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for module in indexers.modules():
                getattr(module, "reset_parameters", lambda: None)()
        yield
    finally:
        indexers.load_state_dict(weights)


def _ranges(x: LayerInputs) -> Tensor:
    return explicit_ranges(x.key_range, x.q, x.k.shape[1]).long()


def _candidates(x: LayerInputs, ranges: Tensor) -> Tensor:
    """Ranges of the indexer's keys, as ranges of what it selects among."""
    size, (start, end) = x.topk_options.get("block_size", 1), ranges.unbind(-1)
    return torch.stack(
        [start // size, torch.where(end > start, -(-end // size), start // size)], -1
    )


def _teacher(x: LayerInputs, b: int, rows: Tensor, ranges: Tensor) -> Tensor:
    """The attention on each candidate."""
    tokens = x.loss_options.get("pool_size", 1)
    options: Any = {"attn_scale": x.attn_scale, "key_range": ranges, "pool_size": tokens}
    p = reference.teacher(x.attn_q[b, rows][None], x.attn_k[b, None], **options)
    size = x.topk_options.get("block_size", 1)
    return torch.nn.functional.pad(p, (0, -p.shape[-1] % size)).unflatten(-1, (-1, size)).sum(-1)


def window_keys(ranges: Tensor, topk: int) -> Tensor:
    """The selection to beat: the first few visible keys, and the most recent ones."""
    start, end = ranges.split(1, -1)
    slot = torch.arange(min(topk, int(end.max())), device=ranges.device)
    keys = torch.where(slot < min(SINK_KEYS, topk // 2), start, start.maximum(end - topk)) + slot
    return keys.where(keys < end, -1)


def _attention(model: Any, kind: str) -> Any:
    indexers = indexers_of(model)
    indexers.stage = "dense" if kind == "dense" else "sparse"
    if kind != "window":
        return nullcontext()
    return indexers.intercept(lambda x: window_keys(_candidates(x, _ranges(x)), x.topk).int())


def _without_logits(model: Any, batch: Batch) -> None:
    """Through the whole model's call, which FSDP must see. It waits for the device."""
    model(**batch, use_cache=False, logits_to_keep=1)[0][0, 0, 0].item()


def _layers(model: Any, inputs: list[Batch]) -> list[dict[str, Any]]:
    """Under dense attention. Recall is the share of attention on the selected keys, over the
    queries that see more keys than are selected. Without such `rows` it is None."""
    indexers = indexers_of(model)
    totals: dict[int, Tensor] = defaultdict(lambda: torch.zeros(6, dtype=torch.float64))

    def measure(x: LayerInputs) -> None:
        ranges, topk, selected = _ranges(x), x.topk, x.selection()
        options = {"key_range": ranges, "reduction": "sum", **x.loss_options}
        kl = indexer_kl_loss(*x[1:6], attn_scale=x.attn_scale, **options)
        totals[x.layer][:2] += torch.stack([kl.double(), (ranges.diff() > 0).sum()]).cpu()
        for b, lengths in enumerate(_candidates(x, ranges).diff()[..., 0]):
            rows = (lengths > topk).nonzero()[:, 0]
            rows = rows[:: max(-(-len(rows) // SAMPLED_QUERIES), 1)]
            for part in rows.split(64) if len(rows) else ():
                seen, chosen = ranges[b, part][None], selected[b, part][None]
                p = _teacher(x, b, part, seen)
                choices = (
                    chosen.long(),
                    window_keys(_candidates(x, seen), topk),
                    p.topk(topk).indices,
                )
                shares = [
                    (p.gather(2, keys.clamp_min(0)) * (keys >= 0)).sum().item() for keys in choices
                ]
                totals[x.layer][2:] += torch.tensor([*shares, len(part)])

    indexers.stage = "warmup"
    with indexers.intercept(measure):
        for batch in inputs:
            unlabelled = {key: t for key, t in batch.items() if key != "labels"}
            _without_logits(model, unlabelled)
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


def _recall(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    layers = _layers(model, inputs)
    with _untrained(indexers_of(model)):
        untrained = _layers(model, inputs)

    def mean(layers: list[dict[str, Any]], key: str) -> float | None:
        measured = [layer[key] for layer in layers if layer["rows"]]
        return fmean(measured) if measured else None

    recall = {
        "untrained": mean(untrained, "recall"),
        "window": mean(layers, "window"),
        "trained": mean(layers, "recall"),
        "oracle": mean(layers, "oracle"),
    }
    return {"recall": recall, "layers": layers}


def _labels(batch: Batch) -> Tensor:
    """Neither padding nor a document's first token is predicted."""
    labels = batch.get("labels", batch["input_ids"]).clone()
    if "attention_mask" in batch:
        real = batch["attention_mask"].bool()
        labels[~(real & real.roll(1, 1))] = -100
    if "position_ids" in batch:
        labels[:, 1:].masked_fill_(batch["position_ids"].diff() <= 0, -100)
    labels[:, 0] = -100
    return labels


def _mean_loss(model: Any, kind: str, inputs: list[Batch]) -> float:
    total, count = 0.0, 0
    with _attention(model, kind):
        for batch in inputs:
            labels = _labels(batch)
            total += model(
                **batch | {"labels": labels}, use_cache=False, num_items_in_batch=1
            ).loss.item()
            count += int((labels != -100).sum())
    return total / max(count, 1)


def _perplexity(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    losses = {kind: torch.tensor(_mean_loss(model, kind, inputs)) for kind in KINDS}
    return {"perplexity": {kind: loss.double().exp().item() for kind, loss in losses.items()}}


def probe_distances(length: int, topk: int) -> tuple[int, list[int]]:
    """The repeated passage's length, and how far back it stands: beyond a window, if possible."""
    passage = max(min(PASSAGE_TOKENS, length // 4), min(2, length - 1))
    farthest = length - passage
    nearest = min(max(passage, topk), farthest)
    return passage, sorted({nearest + (farthest - nearest) * i // 8 for i in (1, 3, 5, 7)})


def _retrieval(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    """The held-out tokens, read as one document whose end repeats an earlier passage."""
    real = [
        x["input_ids"][x.get("attention_mask", torch.ones_like(x["input_ids"])).bool()]
        for x in inputs
    ]
    tokens = torch.cat(real)
    length = min(max(x["input_ids"].shape[1] for x in inputs), len(tokens))
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    passage, distances = probe_distances(length, indexers_of(model).topk_tokens)
    result: dict[str, Any] = {"distances": distances, "dense": [], "window": [], "sparse": []}
    for i, distance in enumerate(distances):
        probes = rows.roll(-i * PASSAGES, 0)[:PASSAGES, None].clone()
        probes[..., -passage:] = probes[
            ..., length - passage - distance : length - distance
        ].clone()
        for kind in KINDS:
            with _attention(model, kind):
                logits = [
                    model(x, use_cache=False, logits_to_keep=passage).logits[0, -passage:-1]
                    for x in probes
                ]
            # Nothing announces the repeat's first token.
            targets = probes[:, 0, length - passage + 1 :].flatten()
            result[kind].append(
                torch.nn.functional.cross_entropy(torch.cat(logits).float(), targets).item()
            )
    dense, window, sparse = (sum(result[kind]) for kind in KINDS)
    result["gap_closed"] = (window - sparse) / (window - dense) if window > dense else None
    return {"retrieval": result}


def _speed(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    """Seconds for a forward pass of one batch without the output layer: the best of three."""
    seconds = defaultdict(list)
    unlabelled = {key: t for key, t in inputs[0].items() if key != "labels"}
    for kind in ("dense", "sparse") * 3:
        with _attention(model, kind):
            start = time.perf_counter()
            _without_logits(model, unlabelled)
            seconds[kind].append(time.perf_counter() - start)
    best = {kind: min(times) for kind, times in seconds.items()}
    return {"speed": {"tokens": inputs[0]["input_ids"].numel(), **best}}
