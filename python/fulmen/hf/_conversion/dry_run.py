"""Times a few steps of each stage, for the time and the memory to expect."""

import resource
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers

from . import stages
from .plan import Plan

STEPS = 3  # of which the first is slower, and is not counted


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def estimates(plan: Plan, scratch: Path) -> list[tuple[str, str]]:
    options, lines = plan.options, []
    for name, train, steps in [
        ("warm-up", stages.warm_up, options.warmup_steps),
        ("tuning", stages.tune, options.tune_steps),
    ]:
        if steps:
            clock = _Clock()
            train(plan, options.arguments(scratch, min(steps, STEPS), save_strategy="no"), clock)
            each = clock.times[-1] - clock.times[-2]
            total = timedelta(seconds=round(each * steps))
            lines.append((name, f"{each:.2f} s a step, so about {total}"))
    if plan.engine.device.type == "cuda":
        peak = torch.cuda.max_memory_reserved()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return [*lines, ("memory", f"{peak / 2**30:.1f} GiB in training, on {plan.engine.device}")]
