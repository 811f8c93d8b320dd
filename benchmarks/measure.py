"""Timing, peak memory, and the table that they end up in."""

import json
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

# Tiny sizes on the CPU and one call each, which only tries the GPU's scripts.
REHEARSAL = "FULMEN_REHEARSAL" in os.environ
Job = Callable[[], object]
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
# Without a bf16 instruction, PyTorch's bf16 products are too slow to be a yardstick.
NATIVE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
NATIVE_AND_FP32 = tuple(dict.fromkeys([NATIVE, torch.float32]))


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_in_turn(jobs: Mapping[str, Job], rounds: int = 5, turn: float = 0.3) -> dict[str, float]:
    """Median seconds per call. The jobs take turns of about `turn` seconds, so that a change of
    clock speed hits them alike."""

    def run(job: Job, calls: int) -> float:
        start = now()
        for _ in range(calls):
            job()
        return (now() - start) / calls

    if REHEARSAL:
        return {name: run(job, 1) for name, job in jobs.items()}
    for job in jobs.values():
        job()  # compiles, where there is something to compile
    calls = {name: max(1, round(turn / run(job, 1))) for name, job in jobs.items()}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(run(job, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


MM_FLOPS = 2 * 2048**3


def mm_job(dtype: torch.dtype) -> Job:
    """The yardstick: torch.mm at 2048³."""
    a, b, out = torch.randn(3, 2048, 2048).to(dtype)
    return lambda: torch.mm(a, b, out=out)


def status_kib(key: str, file: str = "self/status") -> int:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc", file).read_text())[0])


def peak_mib(make_job: Callable[..., Job], *arguments: Any) -> float:
    """How far one call raises a new process's resident memory above what its inputs take."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peak_mib, (make_job, arguments))


def _peak_mib(make_job: Callable[..., Job], arguments: tuple[Any, ...]) -> float:
    job = make_job(*arguments)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_kib("VmRSS")
    job()
    return (status_kib("VmHWM") - before) / 1024


@dataclass
class Report:
    """Prints each figure as it comes, and rewrites the JSON file with it."""

    path: Path
    setup: dict[str, Any]
    rows: list[dict[str, Any]] = field(default_factory=list)
    section: str = ""

    @property
    def folder(self) -> Path:
        return self.path.parent

    def begin(self, section: str) -> None:
        self.section = section
        print(f"\n{section}", flush=True)

    def times(self, seconds: Mapping[str, float]) -> None:
        for name, value in seconds.items():
            self.add(name, value * 1e3, "ms")

    def add(
        self,
        name: str,
        value: float,
        unit: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        row = {"section": self.section, "name": name, "value": value, "unit": unit}
        verdict = ""
        if at_least is not None or at_most is not None:
            target = f">= {at_least}" if at_most is None else f"<= {at_most}"
            met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
            row |= {"target": target, "met": met}
            verdict = f"target {target}: {'met' if met else 'MISSED'}"
        self.rows.append(row)
        self.path.write_text(json.dumps({**self.setup, "figures": self.rows}, indent=1))
        print(f"  {name:<52}{value:>10.4g} {unit:<8}{verdict}", flush=True)
