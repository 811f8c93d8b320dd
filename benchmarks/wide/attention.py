"""Attention over ranges and over lists of keys. The rivals need not give the lse."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from .draw import Call, Draw, Function, shape_of
from .masks import Visible, gathered, listed, selection, visible_keys


def attention_heads(draw: Draw) -> tuple[int, int, int]:
    """Those of the queries and of the keys, and their size."""
    kv_heads = draw.choice(1, 2, 4, 8, 12)
    return kv_heads * draw.choice(1, 1, 2, 4, 16 // kv_heads), kv_heads, draw.head_size()


def attention_inputs(
    draw: Draw, batch: int, queries: int, keys: int, heads: tuple[int, int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    q = draw.tensor(batch, queries, heads[0], heads[2], swap=(1, 2))
    k = draw.tensor(batch, keys, *heads[1:], swap=(1, 2))
    return q, k, torch.randn_like(k)


def sdpa(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, causal: bool = False) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = scaled_dot_product_attention(q, k, v, seen, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def logits_of(q: Tensor, k: Tensor, seen: Tensor | None) -> Tensor:
    """[B,Hkv,group,Sq,Sk]."""
    q = q.unflatten(2, (k.shape[2], -1)) * q.shape[-1] ** -0.5
    logits = torch.einsum("btngd,bsnd->bngts", q, k)
    return logits if seen is None else logits.masked_fill(~seen, -math.inf)


def einsum_attention(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None) -> Tensor:
    return torch.einsum("bngts,bsnd->btngd", logits_of(q, k, seen).softmax(-1), v).flatten(2, 3)


def by_document(q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
    """Those of equal length go as one batch."""
    if len(set(lengths[:-1])) > 1:
        parts = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([sdpa(q, k, v, None, True) for q, k, v in parts], 1)
    whole = q.shape[1] // lengths[0] * lengths[0]
    qs, ks, vs = (x[0, :whole].unflatten(0, (-1, lengths[0])) for x in (q, k, v))
    out = sdpa(qs, ks, vs, None, True).flatten(0, 1)[None]
    if whole == q.shape[1]:
        return out
    return torch.cat([out, sdpa(q[:, whole:], k[:, whole:], v[:, whole:], None, True)], 1)


def flex(visible: Visible) -> Function:
    start, end = (x.contiguous() for x in visible.options["key_range"].unbind(1))
    blocks = create_block_mask(
        lambda b, h, t, s: (s >= start[t]) & (s < end[t]),
        None,
        None,
        len(end),
        len(end),
        device="cpu",
    )

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)
        assert isinstance(out, Tensor)
        return out.transpose(1, 2)

    return run


def attention(draw: Draw) -> Call:
    heads = attention_heads(draw)
    visible = visible_keys(draw, 4 * heads[0] * heads[2], heads[0])
    q, k, v = attention_inputs(draw, visible.batch, visible.queries, visible.keys, heads)
    causal, options = visible.name == "causal", visible.options | {"scale": heads[2] ** -0.5}
    rivals: dict[str, Function] = {
        "SDPA": partial(sdpa, seen=None if causal else visible.seen, causal=causal),
        "einsum": partial(einsum_attention, seen=visible.seen),
    }
    if 0 < len(visible.documents) <= 32 or len(set(visible.documents[:-1])) == 1:
        rivals["SDPA by document"] = partial(by_document, lengths=visible.documents)
    rivals = draw.and_widened(**rivals)
    # On the CPU it has no backward pass, no fp64, and no fast eager form.
    flexes = draw.interface == "compiled" and not draw.backward and draw.dtype != torch.float64
    if flexes and "key_range" in options:
        rivals["FlexAttention"] = flex(visible)
    label = f"{shape_of(q, k)}, {visible.name}"
    return Call(label, (q, k, v), lambda *x: draw.api.attention(*x, **options)[0], rivals, 3)


def gathered_logits(q: Tensor, k: Tensor, indices: Tensor) -> Tensor:
    """[B,Sq,Hkv,group,K]."""
    q = q.unflatten(2, (k.shape[2], -1)) * q.shape[-1] ** -0.5
    logits = q @ gathered(k, indices).permute(0, 1, 3, 4, 2)
    return logits.masked_fill(indices[:, :, None, None] < 0, -math.inf)


def gathered_attention(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Tensor:
    values = gathered(v, indices).transpose(2, 3)
    return (gathered_logits(q, k, indices).softmax(-1) @ values).flatten(2, 3)


def gathered_sdpa(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Tensor:
    """A query's heads on one key head are SDPA's queries."""
    rows = q.flatten(0, 1).unflatten(1, (k.shape[2], -1))
    k, v = (gathered(x, indices).flatten(0, 1).transpose(1, 2) for x in (k, v))
    seen = indices.flatten(0, 1)[:, None, None] >= 0
    return scaled_dot_product_attention(rows, k, v, seen).reshape(q.shape)


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Tensor:
    return sdpa(q, k, v, listed(indices, k.shape[1])[:, None])


def sparse_attention(draw: Draw) -> Call:
    heads = attention_heads(draw)
    indices, keys = selection(draw, 4 * heads[0] * heads[2], heads[1] * heads[2])
    q, k, v = attention_inputs(draw, indices.shape[0], indices.shape[1], keys, heads)
    scale = heads[2] ** -0.5
    return Call(
        f"{shape_of(q, k)}, top-{indices.shape[2]}",
        (q, k, v, indices),
        lambda *x: draw.api.sparse_attention(*x, scale=scale)[0],
        draw.and_widened(gather=gathered_attention, SDPA=gathered_sdpa, masked=masked_sdpa),
        3,
    )


def merge_attention(draw: Draw) -> Call:
    batch, queries, heads = draw.size(1, 16), draw.size(1, 4096), draw.size(1, 32)
    shape = batch, queries, heads, draw.head_size()
    draw.limit(0, 4 * math.prod(shape))
    outs = [draw.tensor(*shape, swap=(1, 2)) for _ in range(2)]
    lse_a, lse_b = (torch.randn(batch, heads, queries, dtype=draw.wide) for _ in range(2))

    def lerp(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        share = (lse_b - lse_a).sigmoid().mT[..., None].to(out_a.dtype)
        return out_a.lerp(out_b, share), lse_a.logaddexp(lse_b)

    inputs = outs[0], lse_a, outs[1], lse_b
    return Call(shape_of(*outs), inputs, draw.api.merge_attention, {"lerp": lerp}, 4)


KINDS = {
    "attention": (attention, 32),
    "sparse_attention": (sparse_attention, 22),
    "merge_attention": (merge_attention, 6),
}
