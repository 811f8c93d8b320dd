"""The indexer's speed and memory targets."""

from typing import NamedTuple

import fulmen
import indexer_baselines as baselines
import torch
from measure import (
    DTYPE_NAMES,
    MM_FLOPS,
    NATIVE,
    NATIVE_AND_FP32,
    Job,
    Report,
    mm_job,
    peak_mib,
    time_in_turn,
)
from torch import Tensor


class Sizes(NamedTuple):
    tokens: int
    heads: int
    dim: int
    attn_heads: int
    attn_dim: int
    dtype: torch.dtype = NATIVE
    batch: int = 1

    def __str__(self) -> str:
        return (
            f"{self.tokens} tokens, indexer {self.heads}x{self.dim}, "
            f"teacher {self.attn_heads}x{self.attn_dim}, {DTYPE_NAMES[self.dtype]}"
        )

    @property
    def pairs(self) -> int:
        return self.batch * self.tokens * (self.tokens + 1) // 2

    @property
    def loss_flops(self) -> int:
        return self.pairs * (2 * self.attn_heads * self.attn_dim + 6 * self.heads * self.dim)

    def inputs(self, device: str = "cpu") -> tuple[Tensor, ...]:
        def draw(*shape: int) -> Tensor:
            return torch.randn(self.batch, self.tokens, *shape, dtype=self.dtype, device=device)

        q, k = draw(self.heads, self.dim), draw(self.dim)
        w = draw(self.heads).float() * (self.heads * self.dim) ** -0.5
        teacher = (draw(self.attn_heads, self.attn_dim) for _ in range(2))
        return q.requires_grad_(), k.requires_grad_(), w.requires_grad_(), *teacher


def loss_on(inputs: tuple[Tensor, ...], key_range: Tensor | None = None) -> Job:
    def job() -> object:
        scale = inputs[3].shape[-1] ** -0.5
        loss = fulmen.indexer_kl_loss(*inputs, attn_scale=scale, key_range=key_range)
        return torch.autograd.grad(loss, inputs[:3])

    return job


def fused_loss(sizes: Sizes, key_range: Tensor | None = None) -> Job:
    return loss_on(sizes.inputs(), key_range)


def plain_loss(sizes: Sizes, step: int, compiled: bool) -> Job:
    inputs, loss = sizes.inputs(), baselines.loss_of_last_rows
    if compiled:
        loss = torch.compile(loss, dynamic=None if step < sizes.tokens else False)
    return lambda: baselines.loss_with_gradients(loss, step, inputs)


def compare_losses(report: Report, sizes: Sizes, more: dict[str, Job]) -> dict[str, float]:
    report.begin(f"Loss with gradients: {sizes}")
    torch.compiler.reset()
    jobs = {
        "fulmen": fused_loss(sizes),
        "PyTorch, 64 rows at a time, compiled": plain_loss(sizes, 64, compiled=True),
        "PyTorch, the formula, compiled": plain_loss(sizes, sizes.tokens, compiled=True),
        "torch.mm": mm_job(sizes.dtype),
    }
    seconds = time_in_turn(jobs | more)
    report.times(seconds)
    report.add("useful rate", sizes.loss_flops / seconds["fulmen"] / 1e9, "GFLOP/s")
    report.add("torch.mm's rate", MM_FLOPS / seconds["torch.mm"] / 1e9, "GFLOP/s")
    return seconds


def share_of_mm(flops: int, seconds: dict[str, float], name: str = "fulmen") -> float:
    return flops / seconds[name] / (MM_FLOPS / seconds["torch.mm"])


def speed_up(seconds: dict[str, float]) -> float:
    return min(t for name, t in seconds.items() if name.startswith("PyTorch")) / seconds["fulmen"]


def loss(report: Report) -> None:
    short = Sizes(2048, 64, 128, 32, 192)
    eager = {"PyTorch, the formula, eager": plain_loss(short, short.tokens, compiled=False)}
    report.add("speed-up over the best baseline", speed_up(compare_losses(report, short, eager)))

    for dtype in NATIVE_AND_FP32:
        sizes = short._replace(tokens=4096, dtype=dtype)
        seconds = compare_losses(report, sizes, {})
        report.add("speed-up over the best baseline", speed_up(seconds))
        report.add("share of torch.mm's rate", share_of_mm(sizes.loss_flops, seconds), at_least=0.8)


def fp16_loss(report: Report) -> None:
    """Both run the same products, so telling them apart takes many rounds."""
    report.begin("Loss with gradients in fp16 and fp32: 4096 tokens, 64x128, teacher 32x192")
    jobs = {
        DTYPE_NAMES[t]: fused_loss(Sizes(4096, 64, 128, 32, 192, t))
        for t in (torch.half, torch.float)
    }
    seconds = time_in_turn(jobs, rounds=15)
    report.times(seconds)
    report.add("fp16 time / fp32 time", seconds["fp16"] / seconds["fp32"], at_most=1)


def small_loss(report: Report) -> None:
    for dtype in NATIVE_AND_FP32:
        seconds = compare_losses(report, Sizes(4096, 4, 32, 12, 64, dtype), {})
        report.add("speed-up over the best baseline", speed_up(seconds), at_least=2)


def topk(report: Report) -> None:
    sizes, count = Sizes(8192, 64, 128, 0, 0), 2048
    report.begin(f"Top-{count}: {sizes.tokens} tokens, indexer 64x128, {DTYPE_NAMES[NATIVE]}")
    q, k, w = (t.detach() for t in sizes.inputs()[:3])
    plain = "PyTorch, 16 rows at a time"
    seconds = time_in_turn(
        {
            "fulmen": lambda: fulmen.indexer_topk(q, k, w, count),
            plain: lambda: baselines.topk(q, k, w, count, 16),
            "torch.mm": mm_job(sizes.dtype),
        }
    )
    report.times(seconds)
    per_pair = 2 * sizes.heads * sizes.dim
    report.add("PyTorch's share of torch.mm", share_of_mm(sizes.pairs * per_pair, seconds, plain))
    # fulmen does not score the queries that keep all their keys, so it gets no credit for them.
    scored = sizes.pairs - sizes._replace(tokens=count).pairs
    report.add("share of torch.mm's rate", share_of_mm(scored * per_pair, seconds), at_least=0.75)


def length(report: Report) -> None:
    sizes = Sizes(32768, 4, 32, 4, 64, torch.bfloat16)
    report.begin(f"Memory beyond the inputs: {sizes}")
    tenth = peak_mib(fused_loss, sizes._replace(tokens=sizes.tokens // 10))
    whole = peak_mib(fused_loss, sizes)
    report.add("a tenth of the length", tenth, "MiB")
    report.add("the whole length", whole, "MiB", at_most=256)
    report.add("ratio", whole / tenth, at_most=10)
    report.add("in fp32", peak_mib(fused_loss, sizes._replace(dtype=torch.float32)), "MiB")

    report.begin(f"Packing: {sizes}")
    ranges = fulmen.key_ranges(sizes.tokens, cu_seqlens_q=torch.arange(9) * sizes.tokens // 8)
    seconds = time_in_turn({"one": fused_loss(sizes), "eight": fused_loss(sizes, ranges)})
    report.times({"one document": seconds["one"], "eight documents": seconds["eight"]})
    report.add("eight / one (about 0.125)", seconds["eight"] / seconds["one"])

    sizes = Sizes(4096, 64, 128, 32, 192)
    report.begin(f"Memory beyond the inputs: {sizes}")
    report.add("fulmen", peak_mib(fused_loss, sizes), "MiB")
    report.add("PyTorch, 64 rows at a time, eager", peak_mib(plain_loss, sizes, 64, False), "MiB")


BENCHMARKS = {
    "loss": loss,
    "fp16-loss": fp16_loss,
    "small-loss": small_loss,
    "topk": topk,
    "length": length,
}
