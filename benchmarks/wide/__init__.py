"""Calls of every public operator and module, drawn by a seed, beside the fastest plain PyTorch.

SEED picks the calls, and KINDS, a regular expression, keeps some of them. OMP_NUM_THREADS sets the
threads, as for any PyTorch program.
"""

import os
import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from measure import Job, Report, now, time_in_turn
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import attention, indexer, layers, products, tables
from .draw import Call, Draw, Function, TooLarge

KINDS: dict[str, tuple[Callable[[Draw], Call], int]] = {
    **products.KINDS,
    **attention.KINDS,
    **indexer.KINDS,
    **layers.KINDS,
    **tables.KINDS,
}
GRACE = 2e-6  # seconds that a call through torch.ops may take beyond PyTorch's own


@dataclass
class Timed:
    kind: str
    label: str
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def ratio_with_grace(self) -> float:
        return (self.theirs + GRACE) / self.ours

    @property
    def is_slower(self) -> bool:
        return self.ours > max(1.05 * self.theirs, self.theirs + GRACE)


def drawn_calls(seed: str, pattern: str) -> Iterator[tuple[str, str, Draw, Call]]:
    """A call depends only on the seed, its kind and its number."""
    for kind, (make, count) in KINDS.items():
        for number in range(count):
            if not re.search(pattern, f"{kind} #{number}:"):
                continue
            draw, call = Draw(f"{seed} {kind} {number}"), None
            while call is None:
                with suppress(TooLarge):
                    call = make(draw)
            draw.backward &= bool(call.differentiable or call.parameters)
            yield kind, f"{kind} #{number}:", draw, call


def as_job(function: Function, draw: Draw, call: Call) -> Job:
    """It returns the results, and in both passes the gradients too."""
    inputs = [x.detach() for x in call.inputs]
    if draw.interface == "compiled":
        function = torch.compile(function, fullgraph=True, dynamic=False)
    if not draw.backward:
        return lambda: function(*inputs)
    leaves = [*(x.requires_grad_() for x in inputs[: call.differentiable]), *call.parameters]
    torch.manual_seed(0)
    upstream = [torch.randn(x.shape).to(x.dtype) for x in tree_leaves(function(*inputs))]

    def both_passes() -> Any:
        results = function(*inputs)
        return results, torch.autograd.grad(results, leaves, upstream)

    return both_passes


def check_agreement(label: str, ours: Any, theirs: Any, tolerance: float) -> None:
    """A rival that computes something else would make the ratio meaningless."""
    for own, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if tolerance == float("inf"):
            return
        own, other = (Tensor.nan_to_num(x.double(), None, 0, 0) for x in (own, other))
        if own.shape != other.shape or (own - other).norm() > tolerance * own.norm() + 1e-3:
            print(f"  a rival disagrees on {label}", flush=True)
            return


def time_call(label: str, draw: Draw, call: Call) -> dict[str, float]:
    """Seconds for `fulmen`, and for each rival that comes near the fastest."""
    torch.compiler.reset()
    functions = {"fulmen": call.ours} | call.rivals
    jobs = {name: as_job(function, draw, call) for name, function in functions.items()}
    tolerance = max(call.tolerance, 0.2 if draw.dtype.itemsize == 2 else 0.01)
    ours, once = jobs["fulmen"](), {}
    for name in reversed(call.rivals):  # those that widen come first, as the others may crawl
        check_agreement(f"{label} {name}", ours, jobs[name](), tolerance)
        start = now()
        jobs[name]()
        once[name] = now() - start
    near = [name for name in once if once[name] < 2 * min(once.values()) + 1e-3]
    rounds = 5 if min(once.values()) > 0.03 else 15
    return time_in_turn({name: jobs[name] for name in ["fulmen", *near]}, rounds, turn=0.004)


def wide(report: Report) -> None:
    seed, results = os.environ.get("SEED", "0"), []
    report.begin(f"PyTorch's time over fulmen's, the worst first (seed {seed})")
    for kind, name, draw, call in drawn_calls(seed, os.environ.get("KINDS", "")):
        passes = "both passes" if draw.backward else "forward"
        dtype = str(draw.dtype).removeprefix("torch.")
        label = f"{name} {call.label}, {dtype}, {passes}, {draw.interface}"
        with torch.set_grad_enabled(draw.backward):
            seconds = time_call(label, draw, call)
        ours, rival = seconds.pop("fulmen"), min(seconds, key=seconds.__getitem__)
        label += f" ({ours * 1e6:.1f} us; {rival} {seconds[rival] * 1e6:.1f})"
        results.append(Timed(kind, label, ours, seconds[rival]))
    for result in sorted(results, key=lambda result: result.ratio):
        report.add(result.label, result.ratio, "slower" if result.is_slower else "")
    summarize(report, results)


def summarize(report: Report, results: list[Timed]) -> None:
    report.begin("Geometric means")
    for kind in KINDS:
        if ratios := [result.ratio for result in results if result.kind == kind]:
            report.add(f"{kind}, {len(ratios)} calls", statistics.geometric_mean(ratios))
    report.begin(f"All {len(results)} calls")
    slower = statistics.fmean(result.is_slower for result in results)
    report.add("slower by more than 5% and 2 us", 100 * slower, "%", at_most=3)
    worst = min(result.ratio_with_grace for result in results)
    report.add("the worst, with 2 us of grace", worst, at_least=0.8)
    report.add("geometric mean", statistics.geometric_mean(r.ratio for r in results), at_least=1.6)


BENCHMARKS = {"wide": wide}
