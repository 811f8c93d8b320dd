"""The speed and memory targets of matmul, addmm and feeds_repeat."""

import time
from collections.abc import Callable
from itertools import product

import fulmen
import torch
from measure import DTYPE_NAMES, NATIVE_AND_FP32, Job, Report, peak_mib, time_in_turn
from torch import Tensor, nn

Shape = tuple[int, ...]
LONG = 80_000_000


def long_operands(dtype: torch.dtype, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Positive values, small enough for their sums to fit fp16."""
    a, b = (torch.rand(shape, dtype=dtype).div_(32) for shape in ((5, k), (k, 5)))
    return torch.rand(5, 5, dtype=dtype), a, b


def long_job(dtype: torch.dtype) -> Job:
    operands = long_operands(dtype, LONG)
    return lambda: fulmen.addmm(*operands)


def long_inner(report: Report, dtype: torch.dtype) -> None:
    report.begin(f"addmm 5 x {LONG:,} x 5, {DTYPE_NAMES[dtype]}")
    c, a, b = long_operands(dtype, LONG)
    seconds = time_in_turn(
        {
            "fulmen": lambda: fulmen.addmm(c, a, b),
            "torch.addmm": lambda: torch.addmm(c, a, b),
            "torch.sum over the same bytes": lambda: [
                t.view(-1).view(torch.float32).sum() for t in (a, b)
            ],
        }
    )
    for name, value in seconds.items():
        report.add(name, (a.nbytes + b.nbytes) / value / 1e9, "GB/s")
    share = seconds["torch.sum over the same bytes"] / seconds["fulmen"]
    report.add("share of the read rate", share, at_least=0.6 if dtype == torch.float32 else 0.8)

    pieces = zip(a.split(1 << 20, 1), b.split(1 << 20), strict=True)
    exact = sum((x.double() @ y.double() for x, y in pieces), c.double())
    limit = 1e-6 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    errors = [(f(c, a, b) / exact - 1).abs().max().item() for f in (torch.addmm, fulmen.addmm)]
    report.add("torch.addmm's relative error", errors[0])
    report.add("fulmen's relative error", errors[1], at_most=limit)
    report.add("memory beyond the operands", peak_mib(long_job, dtype), "MiB")


def short_inner(report: Report, dtype: torch.dtype) -> None:
    c, a, b = long_operands(dtype, 800)
    jobs = {"fulmen": lambda: fulmen.addmm(c, a, b), "torch": lambda: torch.addmm(c, a, b)}
    seconds = time_in_turn(jobs, rounds=101, turn=0.005)
    report.add("torch.addmm at 5 x 800 x 5", seconds["torch"] * 1e6, "us")
    report.add("speed-up at 5 x 800 x 5", seconds["torch"] / seconds["fulmen"], at_least=1)


def long(report: Report) -> None:
    for dtype in DTYPE_NAMES:
        long_inner(report, dtype)
        short_inner(report, dtype)


def passes(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Job, Job]:
    """The forward pass, and the backward pass alone."""
    leaves = [t.requires_grad_() for t in inputs]
    result = function(*leaves)
    grad = torch.randn_like(result)
    return (
        lambda: function(*leaves),
        lambda: torch.autograd.grad(result, leaves, grad, retain_graph=True),
    )


def compare_passes(
    report: Report, label: str, ours: tuple[Job, Job], theirs: tuple[Job, Job], *targets: float
) -> None:
    for i, name in enumerate(("forward", "backward")):
        seconds = time_in_turn({"fulmen": ours[i], "torch": theirs[i]}, rounds=61, turn=0.01)
        report.add(
            f"{label}, {name} ({seconds['fulmen'] * 1e3:.3g} ms)",
            seconds["torch"] / seconds["fulmen"],
            at_least=targets[i] if targets else None,
        )


def compare_products(
    report: Report, a_shape: Shape, b_shape: Shape, dtype: torch.dtype, *targets: float
) -> None:
    a, b = torch.randn(a_shape, dtype=dtype), torch.randn(b_shape, dtype=dtype)
    label = " @ ".join("x".join(map(str, shape)) for shape in (a_shape, b_shape))
    compare_passes(report, label, passes(fulmen.matmul, a, b), passes(torch.matmul, a, b), *targets)


ORDINARY = [
    ((512, 512), (512, 512)),
    ((1024, 1024), (1024, 1024)),
    ((2048, 768), (768, 3072)),
    ((32, 512, 64), (32, 64, 512)),
    ((64, 128, 512), (1, 512, 512)),
    ((1, 256, 256), (64, 256, 256)),
    ((4, 8, 256, 128), (4, 1, 128, 256)),
]


def broadcast_job(function: Callable[..., Tensor]) -> Job:
    a, b = torch.randn(64, 1024, 16).mT, torch.randn(1, 1024, 1024)
    leaves = a.requires_grad_(), b.requires_grad_()
    return lambda: function(*leaves).sum().backward()


def ordinary(report: Report) -> None:
    report.begin("1024 x 1024 x 1024")
    a, b = torch.randn(2, 1024, 1024)
    a16, b16 = a.half(), b.half()
    seconds = time_in_turn({"fp16": lambda: fulmen.matmul(a16, b16), "fp32": lambda: a @ b})
    report.add("fulmen, fp16", 2 * 1024**3 / seconds["fp16"] / 1e9, "GFLOP/s")
    report.add("share of PyTorch's fp32 rate", seconds["fp32"] / seconds["fp16"], at_least=0.8)

    for dtype in NATIVE_AND_FP32:
        report.begin(f"Speed-up over torch.matmul, {DTYPE_NAMES[dtype]}")
        for shapes in ORDINARY:
            compare_products(report, *shapes, dtype, 0.95, 0.95)
        compare_products(report, (5, 8_000_000), (8_000_000, 5), dtype)
        compare_products(report, (1, 4096), (4096, 4096), dtype)

    report.begin("Memory of 64x16x1024 @ 1x1024x1024 in both passes (a copy per entry: 256 MiB)")
    report.add("torch.matmul", peak_mib(broadcast_job, torch.matmul), "MiB")
    report.add("fulmen", peak_mib(broadcast_job, fulmen.matmul), "MiB", at_most=128)


SMALL = [
    ((100_000, 4, 4), (100_000, 4, 4)),
    ((20_000, 12, 16), (20_000, 16, 12)),
    ((64, 256, 2), (64, 2, 256)),
    ((1, 256, 256), (512, 256, 8)),
]


def small(report: Report) -> None:
    report.begin("Small matrices with both gradients: speed-up over torch.matmul")

    def both(function: Callable[..., Tensor], *inputs: Tensor) -> Job:
        forward, backward = passes(function, *inputs)
        return lambda: (forward(), backward())

    for dtype in NATIVE_AND_FP32:
        for shapes in SMALL:
            inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
            jobs = {"fulmen": both(fulmen.matmul, *inputs), "torch": both(torch.matmul, *inputs)}
            seconds = time_in_turn(jobs, turn=0.05)
            label = " @ ".join("x".join(map(str, shape)) for shape in shapes)
            ratio = seconds["torch"] / seconds["fulmen"]
            report.add(f"{label}, {DTYPE_NAMES[dtype]}", ratio, "x", at_least=0.85)


def repeat_and_pad(feeds: Tensor, counts: Tensor, size: int) -> Tensor:
    repeated = feeds.repeat_interleave(counts, dim=0)[:size]
    return torch.nn.functional.pad(repeated, (0, 0, 0, size - len(repeated)))


def compare_repeats(report: Report, rows: int, width: int) -> None:
    feeds, counts = torch.randn(rows, width).bfloat16(), torch.randint(8, (rows,))
    ours = passes(lambda x: fulmen.feeds_repeat(x, counts, 4 * rows), feeds)
    theirs = passes(lambda x: repeat_and_pad(x, counts, 4 * rows), feeds)
    compare_passes(report, f"{rows}x{width}", ours, theirs, 2.5, 1)


def repeat(report: Report) -> None:
    report.begin("feeds_repeat's speed-up over repeat_interleave and pad, bf16, counts 0 to 7")
    for rows, width in ((4096, 1024), (262_144, 16), (1_000_000, 1)):
        compare_repeats(report, rows, width)

    feeds, counts = torch.randn(1, 1024).bfloat16(), torch.tensor([1 << 18])
    wall, busy = time.perf_counter(), time.process_time()
    for _ in range(10):
        fulmen.feeds_repeat(feeds, counts, 1 << 18)
    threads = (time.process_time() - busy) / (time.perf_counter() - wall)
    report.add("busy threads when one count fills the output", threads)


def recommender_step(users: int, items: int, width: int, ours: bool, compiled: bool) -> Job:
    """A tower encodes each user once, and a second one scores that user's items."""
    linear, hidden = fulmen.nn.Linear if ours else nn.Linear, 2 * width
    tower = nn.Sequential(linear(width, hidden), nn.ReLU(), linear(hidden, hidden))
    scorer = nn.Sequential(
        *(linear(hidden + width, 2 * hidden), nn.ReLU(), linear(2 * hidden, hidden), nn.ReLU()),
        linear(hidden, 1),
    )
    optimizer = torch.optim.SGD([*tower.parameters(), *scorer.parameters()], 1e-3)
    counts = torch.randint(users, (items,)).bincount(minlength=users)
    data = torch.randn(users, width), torch.randn(items, width), torch.rand(items, 1)

    def loss(user: Tensor, item: Tensor, clicks: Tensor) -> Tensor:
        if ours:
            repeated = fulmen.feeds_repeat(tower(user), counts, items)
        else:
            repeated = tower(user).repeat_interleave(counts, 0, output_size=items)
        logits = scorer(torch.cat([repeated, item], 1))
        return nn.functional.binary_cross_entropy_with_logits(logits, clicks)

    run = torch.compile(loss, fullgraph=True, dynamic=False) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        run(*data).backward()
        optimizer.step()

    return step


def recommender(report: Report) -> None:
    report.begin("A recommender's step with nn.Linear and feeds_repeat: speed-up, fp32")
    for sizes, compiled in product([(24, 200, 16), (96, 700, 48), (300, 3000, 64)], [False, True]):
        torch.compiler.reset()
        jobs = {str(ours): recommender_step(*sizes, ours, compiled) for ours in (True, False)}
        seconds = time_in_turn(jobs, rounds=61, turn=0.02)
        label = "{} users, {} items, {} features".format(*sizes) + ", compiled" * compiled
        report.add(label, seconds["False"] / seconds["True"], "x", at_least=1)


BENCHMARKS = {
    "long-matmul": long,
    "matmul": ordinary,
    "small-matmul": small,
    "feeds-repeat": repeat,
    "recommender": recommender,
}
