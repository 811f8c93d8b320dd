"""The sparse stage's speed targets."""

from collections.abc import Callable
from typing import NamedTuple

import fulmen
import torch
from indexer import Sizes, share_of_mm
from measure import DTYPE_NAMES, NATIVE, Job, Report, mm_job, time_in_turn
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Mla(NamedTuple):
    """Absorbed MLA: one KV head, whose first 512 channels are the values."""

    queries: int
    keys: int
    topk: int
    heads: int
    device: str = "cpu"
    dtype: torch.dtype = torch.bfloat16

    @property
    def forward_flops(self) -> int:
        return 2 * self.queries * self.topk * self.heads * (576 + 512)

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(1, *shape, dtype=self.dtype, device=self.device).requires_grad_()

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each query picks its keys at random, which is the worst case for the caches."""
        chosen = torch.rand(1, self.queries, self.keys, device=self.device).topk(self.topk).indices
        q, latent = self.draw(self.queries, self.heads, 576), self.draw(self.keys, 1, 576)
        return q, latent, chosen.sort().values.int()


def fused_attention(q: Tensor, latent: Tensor, indices: Tensor) -> Tensor:
    return fulmen.sparse_attention(q, latent, latent, indices, scale=192**-0.5, value_dim=512)[0]


def gathered_attention(q: Tensor, latent: Tensor, indices: Tensor) -> Tensor:
    keys = torch.nn.functional.embedding(indices[0], latent[0, :, 0])
    weights = ((q[0] @ keys.mT).float() * 192**-0.5).softmax(-1)
    return (weights.to(q.dtype) @ keys[..., :512])[None]


def both_passes(attention: Callable[..., Tensor], step: int, *inputs: Tensor) -> Job:
    q, latent, indices = inputs
    grad = torch.randn_like(q[..., :512])

    def job() -> None:
        latent.grad = None
        for first in range(0, q.shape[1], step):
            rows = slice(first, first + step)
            part = q[:, rows].detach().requires_grad_()
            attention(part, latent, indices[:, rows]).backward(grad[:, rows])

    return job


def mla(report: Report) -> None:
    sizes = Mla(1024, 8192, 512, 64, dtype=NATIVE)
    report.begin(
        f"1024 queries, 8192 keys, top-512, 64 heads on one of 576/512, {DTYPE_NAMES[NATIVE]}"
    )
    q, latent, indices = inputs = sizes.inputs()
    index = sizes.draw(1024, 64, 128), sizes.draw(8192, 128), (sizes.draw(1024, 64).float() / 90)

    def loss() -> object:
        value = fulmen.indexer_kl_loss(*index, q, latent, attn_scale=192**-0.5, indices=indices)
        return torch.autograd.grad(value, index)

    plain = "PyTorch, gathering 32 rows at a time"
    seconds = time_in_turn(
        {
            "attention, forward": lambda: fused_attention(*inputs),
            "attention, both passes": both_passes(fused_attention, sizes.queries, *inputs),
            plain: both_passes(gathered_attention, 32, *inputs),
            "loss with gradients": loss,
            "torch.mm": mm_job(NATIVE),
        },
        rounds=11,
    )
    report.times(seconds)
    flops, loss_flops = 3 * sizes.forward_flops, indices.numel() * (2 * 64 * 576 + 6 * 64 * 128)
    report.add("PyTorch's share of torch.mm's rate", share_of_mm(flops, seconds, plain))
    report.add(
        "attention's share", share_of_mm(flops, seconds, "attention, both passes"), at_least=0.68
    )
    report.add(
        "the loss's share", share_of_mm(loss_flops, seconds, "loss with gradients"), at_least=0.55
    )


def dense_and_sparse(tokens: int) -> dict[str, float]:
    *index, q, k = (t.detach() for t in Sizes(tokens, 4, 32, 12, 64).inputs())
    v = torch.randn_like(k)
    dense_q, dense_k, dense_v = (t.transpose(1, 2).contiguous() for t in (q, k, v))

    def sparse() -> object:
        indices = fulmen.indexer_topk(index[0], index[1], index[2], 256)
        return fulmen.sparse_attention(q, k, v, indices, scale=0.125)

    return time_in_turn(
        {
            "dense": lambda: scaled_dot_product_attention(
                dense_q, dense_k, dense_v, is_causal=True
            ),
            "sparse": sparse,
        },
        rounds=3,
    )


def crossover(report: Report) -> None:
    report.begin(
        f"Top-256 and sparse attention against dense: 12x64, {DTYPE_NAMES[NATIVE]}, forward"
    )
    seconds = {tokens: dense_and_sparse(tokens) for tokens in (1024, 2048, 4096, 8192, 16384)}
    for tokens, pair in seconds.items():
        label = f"speed-up at {tokens} tokens ({pair['sparse'] * 1e3:.0f} ms)"
        report.add(label, pair["dense"] / pair["sparse"], at_least=1 if tokens >= 16384 else None)

    from matplotlib.figure import Figure  # a GPU's machine may lack it

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    labels = {"dense": "scaled_dot_product_attention", "sparse": "indexer_topk + sparse_attention"}
    for name, label in labels.items():
        axes.loglog(list(seconds), [pair[name] for pair in seconds.values()], "o-", label=label)
    axes.set_xticks(list(seconds), [str(tokens) for tokens in seconds])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens", ylabel="seconds", title="12 heads of 64, top-256, forward")
    axes.legend()
    figure.savefig(report.folder / "crossover.png", dpi=110)


BENCHMARKS = {"sparse": mla, "crossover": crossover}
