"""matmul_all_reduce beside a product followed by an all-reduce: two processes over gloo."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable

import fulmen
import torch
import torch.distributed as dist
from measure import DTYPE_NAMES, NATIVE_AND_FP32, Job, Report
from torch import Tensor

RANKS = 2
SHAPES = [(16, 1024, 1024), (512, 1024, 1024), (4096, 1024, 1024), (4096, 2048, 2048)]
CASES = [(dtype, *shape) for dtype in NATIVE_AND_FP32 for shape in SHAPES]


def time_together(jobs: dict[str, Job], budget: float = 6) -> dict[str, float]:
    """As time_in_turn, but every rank must make the same number of calls."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    spent, rounds = torch.zeros(()), 0
    while spent < budget or rounds < 32:
        for name, job in jobs.items():
            dist.barrier()
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
        spent, rounds = torch.tensor(sum(map(sum, times.values()))), rounds + 1
        dist.broadcast(spent, 0)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def time_case(dtype: torch.dtype, m: int, k: int, n: int) -> dict[str, float]:
    x, weight = torch.randn(m, k, dtype=dtype), torch.randn(n, k, dtype=dtype).T
    zeros = torch.zeros(m, n, dtype=dtype)

    def in_sequence(matmul: Callable[[Tensor, Tensor], Tensor]) -> Job:
        return lambda: dist.all_reduce(matmul(x, weight))

    return time_together(
        {
            "matmul_all_reduce": lambda: fulmen.matmul_all_reduce(x, weight),
            "torch.matmul, then all_reduce": in_sequence(torch.matmul),
            "fulmen.matmul, then all_reduce": in_sequence(fulmen.matmul),
            "all_reduce alone": lambda: dist.all_reduce(zeros),
        }
    )


def time_cases(rank: int, folder: str) -> list[dict[str, float]]:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    seconds = [time_case(*case) for case in CASES]
    dist.destroy_process_group()
    return seconds


def all_reduce(report: Report) -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, spawn.Pool(RANKS) as pool:
        results = pool.starmap(time_cases, [(rank, folder) for rank in range(RANKS)])[0]
    for (dtype, m, k, n), seconds in zip(CASES, results, strict=True):
        report.begin(f"{m}x{k} @ {k}x{n} on each of {RANKS} ranks, {DTYPE_NAMES[dtype]}")
        report.times(seconds)
        for name in ("torch", "fulmen"):
            ratio = seconds[f"{name}.matmul, then all_reduce"] / seconds["matmul_all_reduce"]
            report.add(f"speed-up over {name}.matmul, then all_reduce", ratio, at_least=0.95)


BENCHMARKS = {"all-reduce": all_reduce}
