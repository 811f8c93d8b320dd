"""Times on this machine. The kinds take turns, and each keeps its best, as other work disturbs."""

import time
from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import Tensor

from .kinds import KINDS, Batch, attention, without_logits

DECODING_STEPS = 8


def speed(model: Any, inputs: list[Batch]) -> dict[str, Any]:
    """Seconds for a forward pass of one batch without the output layer."""
    seconds = defaultdict(list)
    for kind in ("dense", "sparse") * 3:
        with attention(model, kind):
            start = time.perf_counter()
            without_logits(model, inputs[0])
            seconds[kind].append(time.perf_counter() - start)
    best = {kind: min(times) for kind, times in seconds.items()}
    return {"speed": {"tokens": inputs[0]["input_ids"].numel(), **best}}


class _Clock(transformers.StoppingCriteria):
    """Notes when each token arrives."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        input_ids[0, -1].item()  # waits for the device
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def generation_speed(model: Any, tokens: Tensor) -> dict[str, dict[str, float]]:
    """Of `generate`, from a prompt to as many tokens as these."""
    count = min(DECODING_STEPS + 1, len(tokens) - 1)
    prompt = tokens[None, :-count]
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "num_beams": 1}
    first, steps = defaultdict(list), defaultdict(list)
    for kind in KINDS * 2:
        with attention(model, kind):
            clock = _Clock()
            mask = torch.ones_like(prompt)
            model.generate(
                prompt, attention_mask=mask, stopping_criteria=[clock], use_cache=True, **options
            )
        seconds = torch.tensor(clock.times, dtype=torch.float64).diff()
        first[kind].append(seconds[0].item())
        steps[kind].append(seconds[1:].median().item())
    return {
        "seconds_to_first_token": {kind: min(first[kind]) for kind in KINDS},
        "tokens_per_second": {kind: 1 / min(steps[kind]) for kind in KINDS},
    }
