"""The model's own loss under each kind of attention."""

from typing import Any

import torch
from torch import Tensor

from .kinds import KINDS, Batch, attention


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


def perplexity_with(model: Any, kind: str, inputs: list[Batch]) -> float:
    total, count = 0.0, 0
    with attention(model, kind):
        for batch in inputs:
            labels = _labels(batch)
            total += model(
                **batch | {"labels": labels}, use_cache=False, num_items_in_batch=1
            ).loss.item()
            count += int((labels != -100).sum())
    return torch.tensor(total / max(count, 1), dtype=torch.float64).exp().item()  # may be inf


def perplexity(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    return {"perplexity": {kind: perplexity_with(model, kind, inputs) for kind in KINDS}}
