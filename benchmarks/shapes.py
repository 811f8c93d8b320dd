"""The indexer away from its main benchmark: other sizes, odd sizes, strides, and decoding."""

import fulmen
import indexer_baselines as baselines
import torch
from indexer import Sizes, loss_on, share_of_mm
from measure import DTYPE_NAMES, NATIVE, Report, mm_job, time_in_turn
from sparse import fused_attention, gathered_attention
from torch import Tensor

USUAL = Sizes(4096, 64, 128, 32, 192)
OTHERS = {
    "the main benchmark": USUAL,
    "16,384 tokens": USUAL._replace(tokens=16384),
    "GLM-5's sizes": Sizes(4096, 32, 128, 64, 256),
    "16 sequences of 512": USUAL._replace(tokens=512, batch=16),
    "odd sizes: 61x125, teacher 31x189": Sizes(4093, 61, 125, 31, 189),
    "odd and small: 7x72, teacher 9x80": Sizes(4093, 7, 72, 9, 80),
}


def stored_with(x: Tensor, dim: int, innermost: int) -> Tensor:
    """The same values, with `dim` moved in memory to the place of `innermost`."""
    moved = x.detach().movedim(dim, innermost).contiguous().movedim(innermost, dim)
    return moved.requires_grad_(x.requires_grad)


def sizes_and_strides(report: Report) -> None:
    report.begin(f"Dense loss with gradients in {DTYPE_NAMES[NATIVE]}: share of torch.mm's rate")
    cases = {name: (sizes, sizes.inputs()) for name, sizes in OTHERS.items()}
    for name, place in {"stored head by head": -2, "stored with tokens innermost": -1}.items():
        cases[name] = USUAL, tuple(stored_with(x, 1, place) for x in USUAL.inputs())
    for name, (sizes, inputs) in cases.items():
        jobs = {"fulmen": loss_on(inputs), "torch.mm": mm_job(sizes.dtype)}
        seconds = time_in_turn(jobs, rounds=3 if sizes.tokens > USUAL.tokens else 7)
        label = f"{name} ({seconds['fulmen']:.3g} s)"
        goal = 0.7 if sizes.batch > 1 else None
        report.add(label, share_of_mm(sizes.loss_flops, seconds), at_least=goal)


def decoding(report: Report) -> None:
    report.begin(
        f"One query, 100,000 keys: 64x128, top-2048, 128 heads of 576/512, {DTYPE_NAMES[NATIVE]}"
    )
    q, k, w, attn_q, latent = (
        torch.randn(1, *shape, dtype=NATIVE)
        for shape in ((1, 64, 128), (100_000, 128), (1, 64), (1, 128, 576), (100_000, 1, 576))
    )
    indices = fulmen.indexer_topk(q, k, w, 2048)
    index = [t.clone().requires_grad_() for t in (q, k, w)]

    def plain_loss() -> object:
        scores, _ = baselines.scores_of_last_rows(*(t[0] for t in index))
        p = ((attn_q[0] @ latent[0, :, 0].T).float() * 576**-0.5).softmax(-1).mean(1)
        return torch.autograd.grad((p * (p.log() - scores.log_softmax(-1))).sum(), index)

    pairs = {
        "top-k": (
            lambda: fulmen.indexer_topk(q, k, w, 2048),
            lambda: baselines.scores_of_last_rows(q[0], k[0], w[0])[0].topk(2048, sorted=False),
        ),
        "sparse attention": (
            lambda: fused_attention(attn_q, latent, indices),
            lambda: gathered_attention(attn_q, latent, indices),
        ),
        "dense loss with gradients": (loss_on((*index, attn_q, latent)), plain_loss),
    }
    for name, (ours, theirs) in pairs.items():
        seconds = time_in_turn({"fulmen": ours, "torch": theirs}, rounds=11, turn=0.1)
        label = f"{name} ({seconds['fulmen'] * 1e3:.3g} ms), over PyTorch"
        report.add(label, seconds["torch"] / seconds["fulmen"])


def packed_decoding(report: Report) -> None:
    report.begin("Top-256 for 64 documents of one query and 2048 keys: 64x128, bf16")
    q, k, w = (torch.randn(64, *s).bfloat16() for s in ((1, 64, 128), (2048, 128), (1, 64)))
    packed = [t.flatten(0, 1)[None] for t in (q, k, w)]
    ranges = torch.arange(64)[:, None] * 2048 + torch.tensor([0, 2048])
    seconds = time_in_turn(
        {
            "batch": lambda: fulmen.indexer_topk(q, k, w, 256),
            "packed": lambda: fulmen.indexer_topk(
                packed[0], packed[1], packed[2], 256, key_range=ranges
            ),
        }
    )
    report.add("packed / batch", seconds["packed"] / seconds["batch"], at_most=1.3)


BENCHMARKS = {"packed-decoding": packed_decoding, "shapes": sizes_and_strides, "decoding": decoding}
