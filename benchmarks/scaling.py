"""Time and memory of the dense loss against the length, beside PyTorch and Megatron-Core."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from indexer import Sizes, fused_loss, plain_loss
from measure import DTYPE_NAMES, Job, Report, peak_mib, time_in_turn

SIZES = Sizes(0, 64, 128, 32, 192)
LENGTHS = (512, 1024, 2048, 4096, 8192)
Curves = dict[str, dict[int, float]]


def megatron_loss(sizes: Sizes) -> Job:
    """Its top-k cannot be left out, so it is asked for one key."""
    from megatron.core.transformer.experimental_attention_variant.dsa import FusedDSAIndexerLoss

    q, k, w, attn_q, attn_k = (t.transpose(0, 1) for t in sizes.inputs())
    mask = torch.full((sizes.tokens, sizes.tokens), -math.inf).triu(1)
    alone = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
    arguments = q, w, k, attn_q, attn_k, sizes.attn_dim**-0.5, 1, 1.0, mask, False, alone
    return lambda: torch.autograd.grad(FusedDSAIndexerLoss.apply(*arguments)[1], (q, k, w))


def whole_formula(sizes: Sizes) -> Job:
    return plain_loss(sizes, sizes.tokens, compiled=False)


# Each with its longest input: memory grows fourfold with each step for those that stop early.
PEERS: dict[str, tuple[Callable[[Sizes], Job], int]] = {
    "fulmen": (fused_loss, LENGTHS[-1]),
    "PyTorch, 64 rows at a time": (partial(plain_loss, step=64, compiled=False), LENGTHS[-1]),
    "PyTorch, the formula": (whole_formula, 2048),
}
if find_spec("megatron"):
    PEERS["Megatron-Core"] = megatron_loss, 2048


def draw(path: Path, seconds: Curves, memory: Curves) -> None:
    from matplotlib.figure import Figure  # a GPU's machine may lack it

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(
        f"Dense loss with gradients: indexer 64×128, teacher 32×192, {DTYPE_NAMES[SIZES.dtype]}"
    )
    for axes, curves, unit in zip(
        figure.subplots(1, 2), (seconds, memory), ("seconds", "MiB beyond the inputs"), strict=True
    ):
        for name, curve in curves.items():
            axes.loglog(list(curve), list(curve.values()), "o-", label=name)
        axes.set_xticks(LENGTHS, [str(tokens) for tokens in LENGTHS])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="tokens", ylabel=unit)
        axes.grid(alpha=0.3)
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=len(seconds))
    figure.savefig(path, dpi=100)


def scaling(report: Report) -> None:
    seconds: Curves = {name: {} for name in PEERS}
    memory: Curves = {name: {} for name in PEERS}
    for tokens in LENGTHS:
        sizes = SIZES._replace(tokens=tokens)
        report.begin(f"Loss with gradients, eager: {sizes}")
        makers = {name: make for name, (make, longest) in PEERS.items() if tokens <= longest}
        times = time_in_turn({name: make(sizes) for name, make in makers.items()}, rounds=3)
        report.times(times)
        for name, make in makers.items():
            seconds[name][tokens], memory[name][tokens] = times[name], peak_mib(make, sizes)
            report.add(name, memory[name][tokens], "MiB")
    draw(report.folder / "scaling.png", seconds, memory)


BENCHMARKS = {"scaling": scaling}
