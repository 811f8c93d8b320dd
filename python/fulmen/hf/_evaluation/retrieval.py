"""The loss on a passage that repeats an earlier one, by its distance."""

from typing import Any

import torch
from torch import Tensor

from .._indexers import indexers_of
from .kinds import KINDS, Batch, attention, gap_closed

PASSAGE_TOKENS, PASSAGES = 128, 4  # at each distance


def joined(inputs: list[Batch]) -> tuple[Tensor, int]:
    """The real tokens end to end, and the batches' length."""
    real = [
        x["input_ids"][x.get("attention_mask", torch.ones_like(x["input_ids"])).bool()]
        for x in inputs
    ]
    tokens = torch.cat(real)
    return tokens, min(max(x["input_ids"].shape[1] for x in inputs), len(tokens))


def _distances(length: int, topk: int) -> tuple[int, list[int]]:
    """The repeated passage's length, and how far back it stands: beyond a window, if possible."""
    passage = max(min(PASSAGE_TOKENS, length // 4), min(2, length - 1))
    farthest = length - passage
    nearest = min(max(passage, topk), farthest)
    return passage, sorted({nearest + (farthest - nearest) * i // 8 for i in (1, 3, 5, 7)})


def retrieval(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    tokens, length = joined(inputs)
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    passage, distances = _distances(length, indexers_of(model).topk_tokens)
    result: dict[str, Any] = {"distances": distances, "dense": [], "window": [], "sparse": []}
    for i, distance in enumerate(distances):
        probes = rows.roll(-i * PASSAGES, 0)[:PASSAGES, None].clone()
        end = length - distance
        probes[..., -passage:] = probes[..., end - passage : end].clone()
        # Nothing announces the repeat's first token.
        targets = probes[:, 0, length - passage + 1 :].flatten()
        for kind in KINDS:
            with attention(model, kind):
                outputs = (model(x, use_cache=False, logits_to_keep=passage) for x in probes)
                logits = torch.cat([output.logits[0, -passage:-1] for output in outputs])
            result[kind].append(torch.nn.functional.cross_entropy(logits.float(), targets).item())
    result["gap_closed"] = gap_closed({kind: sum(result[kind]) for kind in KINDS})
    return {"retrieval": result}
