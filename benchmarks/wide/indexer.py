"""The indexer's scores, top-k and losses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .attention import attention_heads, attention_inputs, gathered_logits, logits_of
from .draw import Call, Draw, Function, shape_of
from .masks import gathered, selection, visible_keys

ROWS_AT_ONCE = 128


@dataclass
class Indexer:
    """The operands, and what their queries see."""

    operands: tuple[Tensor, Tensor, Tensor]
    label: str
    options: dict[str, Any]
    seen: Tensor | None  # [Sq,Sk], or [B,Sq,K] with indices

    @property
    def indices(self) -> Tensor | None:
        return self.options.get("indices")

    def rivals(self, draw: Draw, formula: Function, join: Callable[..., Tensor]) -> dict[str, Any]:
        """formula(q, k, w, *others, rows, keys) whole, and in blocks on the keys that each sees."""
        everything = slice(None)
        rivals: dict[str, Function] = {"einsum": partial(formula, rows=everything, keys=everything)}
        queries = self.operands[0].shape[1]
        if self.indices is None and queries >= 2 * ROWS_AT_ONCE and draw.interface != "compiled":
            blocks = []
            for first in range(0, queries, ROWS_AT_ONCE):
                rows, keys = slice(first, first + ROWS_AT_ONCE), everything
                if self.seen is not None:
                    used = self.seen[rows].any(0).nonzero()
                    keys = slice(int(used[0]), int(used[-1]) + 1)
                blocks.append({"rows": rows, "keys": keys})
            rivals["blocks"] = lambda *x: join([formula(*x, **block) for block in blocks])
        return draw.and_widened(**rivals)

    def seen_in(self, rows: slice, keys: slice) -> Tensor | None:
        return self.seen if self.seen is None or rows.start is None else self.seen[rows, keys]

    def scores(self, q: Tensor, k: Tensor, w: Tensor, rows: slice, keys: slice) -> Tensor:
        if rows.start is not None:
            q, k, w = q[:, rows], k[:, keys], w[:, rows]
        return scores_of(q, k, w, self.seen_in(rows, keys), self.indices)


def scores_of(
    q: Tensor, k: Tensor, w: Tensor, seen: Tensor | None, indices: Tensor | None = None
) -> Tensor:
    if indices is None:
        products = (q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3])
    else:
        products = q @ gathered(k, indices).mT
    if torch.compiler.is_compiling():  # the compiler fuses this form
        scores = (products.relu() * w[..., None]).sum(2)
    else:
        scores = (w[:, :, None].to(q.dtype) @ products.relu()).squeeze(2).to(w.dtype)
    return scores if seen is None else scores.masked_fill(~seen, -math.inf)


def summed_kl(scores: Tensor, target: Tensor, seen: Tensor | None) -> Tensor:
    log_y = scores.log_softmax(-1)
    log_y = log_y if seen is None else log_y.masked_fill(~seen, 0)
    return torch.nn.functional.kl_div(log_y, target.to(scores.dtype), reduction="sum")


def indexer_heads(draw: Draw) -> tuple[int, int]:
    return draw.choice(1, 2, 4, 4, 8, 16, 64), draw.head_size()


def draw_indexer(
    draw: Draw, teacher: tuple[int, int, int] = (0, 0, 0), may_list: bool = True
) -> Indexer:
    heads, dim = indexer_heads(draw)
    flops = 2 * (heads * dim + teacher[0] * teacher[2])
    seen: Tensor | None
    if may_list and draw.chance(0.3):
        indices, keys = selection(draw, flops, dim + teacher[1] * teacher[2])
        (batch, queries, topk), seen = indices.shape, indices >= 0
        name, options = f"top-{topk}", {"indices": indices}
    else:
        visible = visible_keys(draw, flops, max(heads, teacher[0]))
        batch, queries, keys, seen = visible.batch, visible.queries, visible.keys, visible.seen
        name, options = visible.name, visible.options
    q, k = draw.tensor(batch, queries, heads, dim), draw.tensor(batch, keys, dim)
    w = torch.randn(batch, queries, heads, dtype=draw.wide) * (heads * dim) ** -0.5
    return Indexer((q, k, w), f"{shape_of(q, k)}, {name}", options, seen)


def scores(draw: Draw) -> Call:
    own = draw_indexer(draw)
    rivals = draw.and_widened(einsum=partial(scores_of, seen=own.seen, indices=own.indices))
    ours = partial(draw.api.indexer_scores, **own.options)
    return Call(own.label, own.operands, ours, rivals, 3)


def lse(draw: Draw) -> Call:
    own = draw_indexer(draw)
    rivals = own.rivals(
        draw, lambda *x, **block: own.scores(*x, **block).logsumexp(-1), partial(torch.cat, dim=1)
    )
    return Call(own.label, own.operands, partial(draw.api.indexer_lse, **own.options), rivals, 3)


def topk(draw: Draw) -> Call:
    """The rivals need not sort their keys, nor mark those that are unseen."""
    own = draw_indexer(draw, may_list=False)
    keys = own.operands[1].shape[1]
    count = draw.size(max(2, keys // 32), keys // 2)

    def best(q: Tensor, k: Tensor, w: Tensor, rows: slice, keys: slice) -> Tensor:
        scores = own.scores(q, k, w, rows, keys)
        return scores.topk(min(count, scores.shape[2]), sorted=False).indices

    def ours(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        return draw.api.indexer_topk(q, k, w, count, **own.options)

    rivals = own.rivals(draw, best, lambda parts: parts[-1])
    return Call(f"{own.label}, top-{count}", own.operands, ours, rivals, tolerance=math.inf)


def loss(draw: Draw) -> Call:
    heads = attention_heads(draw)
    own = draw_indexer(draw, heads)
    (batch, queries), keys = own.operands[0].shape[:2], own.operands[1].shape[1]
    teacher = attention_inputs(draw, batch, queries, keys, heads)[:2]

    def formula(*x: Tensor, rows: slice, keys: slice) -> Tensor:
        (q, k, w, attn_q, attn_k), seen = x, own.seen_in(rows, keys)
        if own.indices is None:
            target = logits_of(attn_q[:, rows], attn_k[:, keys], seen).softmax(-1).mean((1, 2))
        else:
            target = gathered_logits(attn_q, attn_k, own.indices).softmax(-1).mean((2, 3))
        return summed_kl(own.scores(q, k, w, rows, keys), target, seen) / (batch * queries)

    ours = partial(draw.api.indexer_kl_loss, attn_scale=heads[2] ** -0.5, **own.options)
    label = f"{own.label}, teacher {'x'.join(map(str, heads))}"
    return Call(label, (*own.operands, *teacher), ours, own.rivals(draw, formula, sum), 3)


def loss_from_target(draw: Draw) -> Call:
    own = draw_indexer(draw)
    (batch, queries), keys = own.operands[0].shape[:2], own.operands[1].shape[1]
    logits = torch.randn(batch, queries, keys if own.indices is None else own.indices.shape[2])
    target = logits if own.seen is None else logits.masked_fill(~own.seen, -math.inf)

    def formula(*x: Tensor, rows: slice, keys: slice) -> Tensor:
        scores = own.scores(x[0], x[1], x[2], rows, keys)
        return summed_kl(scores, x[3][:, rows, keys], own.seen_in(rows, keys)) / (batch * queries)

    ours = partial(draw.api.indexer_kl_loss_from_target, **own.options)
    inputs = *own.operands, target.softmax(-1).to(draw.wide)
    return Call(own.label, inputs, ours, own.rivals(draw, formula, sum), 3)


def cann_gradients(draw: Draw) -> Call:
    (heads, dim), batch, length = indexer_heads(draw), draw.size(1, 8), draw.size(8, 1024)
    draw.limit(6 * heads * dim * batch * length**2, heads * batch * length**2)
    q, k = draw.tensor(batch, length, heads, dim), draw.tensor(batch, length, 1, dim)
    w = torch.randn(batch, length, heads, dtype=draw.wide) * (heads * dim) ** -0.5
    seen = torch.ones(length, length, dtype=torch.bool).tril()
    target = torch.rand(batch, length, length, dtype=draw.wide).tril()[:, :, None]
    lse = scores_of(q.to(w.dtype), k[:, :, 0].to(w.dtype), w, seen).logsumexp(-1)[:, None]

    def formula(q: Tensor, k: Tensor, w: Tensor, target: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        rows, k = q.flatten(1, 2), k[:, :, 0]
        relu = (rows @ k.mT).relu_().unflatten(1, (length, heads))
        scores = (w[:, :, None].to(q.dtype) @ relu).masked_fill(~seen[:, None], -math.inf)
        y = (scores - lse.mT[..., None]).exp()
        d_scores = (y * target.sum(-1, keepdim=True) - target).to(q.dtype)
        d_products = (relu.sign() * d_scores * w[..., None].to(q.dtype)).flatten(1, 2)
        dq, dk = (d_products @ k).view(q.shape), (d_products.mT @ rows)[:, :, None]
        return dq, dk, (relu @ d_scores.mT)[..., 0], y

    ours = partial(draw.api.dense_lightning_indexer_kl_loss_grad, mask_mode=3)
    return Call(shape_of(q, k), (q, k, w, target, lse), ours, draw.and_widened(einsum=formula))


KINDS = {
    "indexer_kl_loss": (loss, 18),
    "indexer_topk": (topk, 12),
    "indexer_scores": (scores, 8),
    "indexer_kl_loss_from_target": (loss_from_target, 6),
    "indexer_lse": (lse, 5),
    "dense_lightning_indexer_kl_loss_grad": (cann_gradients, 3),
}
