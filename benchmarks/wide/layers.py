"""The indexer's module, and the sparse layer around it."""

import math
from functools import partial

import fulmen
import torch
from torch import Tensor

from .attention import (
    attention_heads,
    attention_inputs,
    gathered_attention,
    gathered_logits,
    logits_of,
    masked_sdpa,
    sdpa,
)
from .draw import Call, Draw, shape_of
from .indexer import indexer_heads, scores_of, summed_kl
from .masks import listed


class PlainIndexer(torch.nn.Module):
    """On the same parameters, with a table of angles that is computed once."""

    def __init__(self, own: fulmen.nn.LightningIndexer, length: int, widens: bool) -> None:
        super().__init__()
        self.own, self.widens, self.pairs = own, widens, own.rope_dim // 2
        wide = torch.promote_types(own.wk.weight.dtype, torch.float32)
        frequencies = own.rope_base ** -(torch.arange(self.pairs, dtype=wide) / self.pairs)
        angles = torch.arange(length)[:, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b, rest = x.split([self.pairs, self.pairs, x.shape[-1] - 2 * self.pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, layers = self.own, (self.own.wq_b, self.own.wk, self.own.weights_proj)
        if self.widens:
            q, k, w = ((x.float() @ layer.weight.float().T).to(x.dtype) for layer in layers)
        else:
            q, k, w = (layer(x) for layer in layers)
        q = self.rotated(q.unflatten(2, (own.num_heads, -1)), self.cos[:, None], self.sin[:, None])
        k = self.rotated(own.k_norm(k), self.cos, self.sin)
        return q, k, w.to(self.cos.dtype) * (own.num_heads * own.head_dim) ** -0.5


def lightning_indexer(draw: Draw) -> Call:
    (heads, dim), hidden = indexer_heads(draw), draw.size(64, 2048)
    batch, length = draw.size(1, 8), 1 if draw.chance(0.3) else draw.size(2, 2048)
    draw.limit(2 * batch * length * hidden * (heads + 1) * dim, hidden * heads * dim)
    ours = fulmen.nn.LightningIndexer(hidden, heads, dim, dtype=draw.dtype)
    rivals = {"modules": PlainIndexer(ours, length, False)}
    if draw.dtype.itemsize == 2:
        rivals["modules in fp32"] = PlainIndexer(ours, length, True)
    x = draw.tensor(batch, length, hidden)
    label = f"{shape_of(x)} to {heads}x{dim}"
    return Call(label, (x,), ours, dict(rivals), 0, list(ours.parameters()))


def sparse_layer(draw: Draw) -> Call:
    heads, hidden, dim = attention_heads(draw), draw.size(64, 1024), draw.head_size()
    batch, length, index_heads = draw.size(1, 8), draw.size(16, 1024), draw.choice(2, 4, 8)
    topk, stage = draw.size(4, length // 2), draw.choice("warmup", "sparse", "sparse")
    pairs = batch * length**2
    draw.limit(pairs * (4 * heads[0] * heads[2] + 2 * index_heads * dim), pairs * heads[0])
    indexer = fulmen.nn.LightningIndexer(hidden, index_heads, dim, dtype=draw.dtype)
    layer = fulmen.nn.SparseAttention(indexer, topk, stage=stage)
    project = PlainIndexer(indexer, length, draw.dtype.itemsize == 2)
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    learns = draw.backward or stage == "warmup"

    def ours(q: Tensor, k: Tensor, v: Tensor, x: Tensor) -> tuple[Tensor | None, ...]:
        result = layer(x, q, k, v, scale=heads[2] ** -0.5, with_loss=learns)
        return (result.out, result.loss) if learns else (result.out,)

    def plain(q: Tensor, k: Tensor, v: Tensor, x: Tensor, gathers: bool) -> tuple[Tensor, ...]:
        index_q, index_k, w = project(x.to(draw.dtype))
        scores, seen = scores_of(index_q.to(q.dtype), index_k.to(q.dtype), w, causal), causal
        if stage == "warmup":
            out = sdpa(q, k, v, None, True)
        else:
            best, indices = scores.topk(topk, sorted=False)
            indices = indices.masked_fill(best == -math.inf, -1)
            out = (gathered_attention if gathers else masked_sdpa)(q, k, v, indices)
        if not learns:
            return (out,)
        if gathers:
            scores, seen = best, indices >= 0
            target = gathered_logits(q.detach(), k.detach(), indices).softmax(-1).mean((2, 3))
        else:
            if stage == "sparse":
                seen = listed(indices, length)
                scores = scores.masked_fill(~seen, -math.inf)
            logits = logits_of(q.detach(), k.detach(), seen[..., None, None, :, :])
            target = logits.softmax(-1).mean((1, 2))
        return out, summed_kl(scores, target, seen) / (batch * length)

    rivals = {"masked": partial(plain, gathers=False)}
    if stage == "sparse" and batch * length * topk * heads[1] * heads[2] < 5e7:
        rivals["gather"] = partial(plain, gathers=True)
    inputs = (
        *attention_inputs(draw, batch, length, length, heads),
        draw.tensor(batch, length, hidden),
    )
    label = f"{shape_of(*inputs[:2])}, {index_heads}x{dim}, top-{topk}, {stage}"
    parameters = list(layer.parameters())
    return Call(label, inputs, ours, draw.and_widened(**rivals), 3, parameters, tolerance=0.7)


KINDS = {"nn.LightningIndexer": (lightning_indexer, 8), "nn.SparseAttention": (sparse_layer, 6)}
