"""Times on this machine. The kinds take turns, and each keeps its best, as other work disturbs."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._inputs.call import cache_among
from .kinds import Batch, attention, without_logits

DECODING_STEPS = 24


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


class Generation(NamedTuple):
    logits: Tensor  # [count,vocabulary], that predict the last tokens
    seconds_to_first_token: float
    seconds_per_step: float


def _clock(result: Tensor) -> float:
    result.flatten()[-1].item()  # waits for the device
    return time.perf_counter()


def timed_generation(model: Any, ids: Tensor, count: int) -> Generation:
    """Runs the tokens as a prompt and then a few decoding steps, so that one pass gives both the
    logits of the last `count` and the times. The prompt's time ends at the output layer, which
    `generate` would run on one token only."""
    steps, ends = min(DECODING_STEPS, count - 1), []
    prompt, *following = torch.arange(len(ids) - 1, device=ids.device)[None].split(
        [len(ids) - 1 - steps] + [1] * steps, 1
    )
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: ends.append(_clock(inputs[0]))):
        start = _clock(ids)
        output = model(ids[prompt], use_cache=True, logits_to_keep=count - steps)
    logits, cache = [output.logits[0, steps - count :]], cache_among(output)
    times = [_clock(logits[0])]
    for place in following:
        logits.append(model(ids[place], position_ids=place, cache=cache, use_cache=True).logits[0])
        times.append(_clock(logits[-1]))
    step = min(after - before for before, after in pairwise(times))
    return Generation(torch.cat(logits), min([*ends, times[0]]) - start, step)
