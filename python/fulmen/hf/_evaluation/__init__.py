"""Measures whether a model's indexers work, on held-out text."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import tensor_parallel_size
from .._errors import refusal
from .._indexers import inner_model
from .kinds import Batch, measuring
from .lengths import at_length
from .perplexity import perplexity, perplexity_with
from .recall import recall
from .retrieval import joined, retrieval
from .speed import speed

MEASURES = {"recall": recall, "perplexity": perplexity, "retrieval": retrieval, "speed": speed}
PARTS = (*MEASURES, "lengths")
SHORTEST = 8  # tokens in a prompt


@torch.no_grad()
def evaluate(
    model: Any,
    batches: Iterable[Tensor | Mapping[str, Tensor]],
    *,
    parts: Collection[str] = PARTS,
    lengths: Sequence[int] | None = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    """Measures a sparse model beside dense attention and a window. The model is left as it was.

    Args:
        model: A model with indexers attached.
        batches: Token ids `[B, S]`, or the model's inputs by name.
        parts: Which of `"recall"`, `"perplexity"`, `"retrieval"`, `"speed"` and `"lengths"` to
            measure. The first also gives `"layers"`.
        lengths: For the part `"lengths"`, the batches are joined and cut into prompts of each of
            these lengths. The default is the batches' own.
        tokenizer: That part needs it for the codes and the lookups.

    Returns:
        The report, which the guide to converting explains.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> indexers = fulmen.hf.attach(model, topk=8)
        >>> report = fulmen.hf.evaluate(model, [torch.randint(100, (1, 32))], parts=["perplexity"])
        >>> sorted(report["perplexity"])
        ['dense', 'sparse', 'window']
    """
    if not set(parts) <= set(PARTS):
        raise ValueError(f"fulmen.hf: parts should be among {PARTS}, got {parts!r}")
    if "recall" in parts and tensor_parallel_size(inner_model(model)) > 1:
        raise refusal("measuring recall under tensor parallelism")
    inputs = _as_inputs(model, batches)
    tokens, own = joined(inputs)
    if lengths is None:
        lengths = [own] if own >= SHORTEST else []
    if not all(SHORTEST <= length <= len(tokens) for length in lengths):
        raise ValueError(
            f"fulmen.hf: lengths should lie between {SHORTEST} and the batches' {len(tokens)} "
            f"tokens, got {list(lengths)}"
        )
    report: dict[str, Any] = {}
    with measuring(model):
        for part, measure in MEASURES.items():
            report |= measure(model, inputs) if part in parts else {}
        if "lengths" in parts:
            report["lengths"] = [at_length(model, tokens, n, tokenizer) for n in lengths]
    return report


@torch.no_grad()
def sparse_perplexity(model: Any, batches: Iterable[Any]) -> float:
    with measuring(model):
        return perplexity_with(model, "sparse", _as_inputs(model, batches))


def _as_inputs(model: Any, batches: Iterable[Any]) -> list[Batch]:
    named = [{"input_ids": x} if isinstance(x, Tensor) else x for x in batches]
    if not named or any(x["input_ids"].dim() != 2 or x["input_ids"].shape[1] < 2 for x in named):
        raise ValueError(
            "fulmen.hf: batches should hold token ids [B, S] with S >= 2, and be at least one"
        )
    return [{key: t.to(inner_model(model).device) for key, t in x.items()} for x in named]
