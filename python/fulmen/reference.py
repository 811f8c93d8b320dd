"""Every operator in plain PyTorch: the definitions, and what the tests compare against.

These take the same arguments as the operators, check nothing, and need Sq × Sk × heads of memory.
The indexer's products run in the inputs' own dtype.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ._groups import Group, all_reduced, name_of


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _sum_over_ranks(x: Tensor, group: Group) -> Tensor:
    """Each rank's gradient stays its own."""
    return all_reduced(x, name_of(group, "group")) + (x - x.detach())


def _max_over_ranks(x: Tensor, group: Group) -> Tensor:
    return all_reduced(x, name_of(group, "group"), "max")


def _seen(
    q: Tensor, k: Tensor, indices: Tensor | None, key_range: Tensor | None, causal: bool | None
) -> Tensor:
    """Whether a query sees a column: [B,Sq,Sk], or [B,Sq,K] with indices."""
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    key = torch.arange(keys, device=q.device) if indices is None else indices
    seen = (key >= 0) & (key < keys)
    if key_range is not None:
        seen = seen & (key >= key_range[..., :1]) & (key < key_range[..., 1:])
    elif causal or (causal is None and indices is None):
        seen = seen & (key <= torch.arange(queries, device=q.device)[:, None] + keys - queries)
    return seen.expand(batch, queries, key.shape[-1])


def _tokens(
    indices: Tensor | None, keys: int, block_size: int, block_start: Tensor | None
) -> Tensor | None:
    """Listed blocks as their keys."""
    if indices is None or (block_size == 1 and block_start is None):
        return indices
    start = (
        0 if block_start is None else block_start.long().clamp(keys - 2**31 + 1, keys)[..., None]
    )
    first = torch.where(indices < 0, keys, indices.long().clamp(0, 2**31) * block_size + start)
    return (first[..., None] + torch.arange(block_size, device=indices.device)).flatten(2)


def _sequences(
    queries: Tensor,
    k: Tensor,
    page_table: Tensor | None,
    seqused_k: Tensor | None,
    cu_seqlens_q: Tensor | None,
    key_range: Tensor | None,
    causal: bool,
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """For q as [B·Sq,1,...]: what gives each query its sequence's keys, and which it sees."""
    (batch, length), device = queries.shape[:2], queries.device
    row, keys = torch.arange(batch * length, device=device), k.shape[1]
    ends = torch.arange(batch + 1, device=device) * length if cu_seqlens_q is None else cu_seqlens_q
    number = (torch.searchsorted(ends, row, right=True) - 1).clamp(0, len(ends) - 2)
    is_real = ((row >= ends[0]) & (row < ends[-1]))[:, None]
    pages = number[:, None] if page_table is None else page_table[number].long()
    seen = (is_real & (pages >= 0) & (pages < len(k))).repeat_interleave(keys, 1)
    key = torch.arange(seen.shape[1], device=device)
    used = len(key) if seqused_k is None else seqused_k[number, None].clamp(0, len(key))
    seen = seen & (key < used + causal * (row + 1 - ends[number + 1])[:, None])
    if key_range is not None:
        start, end = key_range.expand(batch, length, 2).flatten(0, 1).split(1, 1)
        seen = seen & (key >= start) & (key < end)
    return lambda x: x[pages.clamp(0, len(x) - 1)].flatten(1, 2), seen[:, None]


def _logsumexp(x: Tensor, seen: Tensor) -> Tensor:
    """Over the seen entries; -inf, with a gradient of 0, where there are none."""
    any_seen = seen.any(-1, keepdim=True)
    lse = torch.where(any_seen, x.masked_fill(~seen, -math.inf), 0).logsumexp(-1)
    return torch.where(any_seen[..., 0], lse, -math.inf)


def _products(q: Tensor, k: Tensor, indices: Tensor | None) -> Tensor:
    """[B,Sq,heads,columns], for k [B,Sk,kv_heads,D]."""
    if indices is None:
        return _wide(torch.einsum("bthd,bshd->bths", q, _for_each_head(k, q)))
    products = torch.einsum("btngd,btsnd->btngs", _in_groups(q, k), _gather(k, indices))
    return _wide(products.flatten(2, 3))


def _in_groups(x: Tensor, k: Tensor) -> Tensor:
    """[B,Sq,heads,n] as [B,Sq,kv_heads,group,n]."""
    return x.unflatten(2, (k.shape[2], x.shape[2] // max(k.shape[2], 1)))


def _for_each_head(k: Tensor, q: Tensor) -> Tensor:
    if k.shape[-2] == 1:
        return k
    return k.repeat_interleave(q.shape[2] // max(k.shape[-2], 1), dim=-2)


def _gather(k: Tensor, indices: Tensor) -> Tensor:
    """[B,Sq,K,kv_heads,D], with zeros in the empty slots."""
    padded = torch.nn.functional.pad(k, (0, 0, 0, 0, 0, 1))
    rows = torch.where((indices >= 0) & (indices < k.shape[1]), indices, k.shape[1])
    # Wide, so that a key's gradient is summed over its slots before it is rounded.
    return _wide(padded)[torch.arange(len(k), device=k.device)[:, None, None], rows].to(k.dtype)


def _scores(q: Tensor, k: Tensor, w: Tensor, indices: Tensor | None, relu: bool) -> Tensor:
    products = _products(q, k[:, :, None], indices)
    return (_wide(w)[..., None] * (products.relu() if relu else products)).sum(2)


def indexer_scores(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    *,
    indices: Tensor | None = None,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    relu: bool = True,
    block_size: int = 1,
    block_start: Tensor | None = None,
) -> Tensor:
    indices = _tokens(indices, k.shape[1], block_size, block_start)
    seen = _seen(q, k, indices, key_range, causal)
    return _scores(q, k, w, indices, relu).masked_fill(~seen, -math.inf)


def indexer_lse(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    *,
    indices: Tensor | None = None,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    relu: bool = True,
    block_size: int = 1,
    block_start: Tensor | None = None,
) -> Tensor:
    indices = _tokens(indices, k.shape[1], block_size, block_start)
    return _logsumexp(_scores(q, k, w, indices, relu), _seen(q, k, indices, key_range, causal))


def indexer_topk(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    topk: int,
    *,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    relu: bool = True,
    max_keys: int | None = None,
    block_size: int = 1,
    keep_first: int = 0,
    keep_last: int = 0,
    block_start: Tensor | None = None,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    if page_table is None and seqused_k is None:
        scores, seen = _scores(q, k, w, None, relu), _seen(q, k, None, key_range, causal)
    else:
        is_causal = key_range is None and causal is not False
        own, seen = _sequences(q, k, page_table, seqused_k, cu_seqlens_q, key_range, is_causal)
        scores = _scores(q.flatten(0, 1)[:, None], own(k), w.flatten(0, 1)[:, None], None, relu)
        scores, seen = (t[:, 0].unflatten(0, q.shape[:2]) for t in (scores, seen))
    start = (
        torch.zeros(1, dtype=torch.long, device=q.device) if block_start is None else block_start
    )
    block = (
        (torch.arange(seen.shape[2], device=q.device) - start[..., None]) // block_size
    ).expand_as(seen)
    seen, block = seen & (block >= 0), block.clamp_min(0)
    keys = (
        int(block.max()) + 1
        if block_start is not None and block.numel()
        else -(-seen.shape[2] // block_size)
    )

    def best_of_block(x: Tensor, unseen: float) -> Tensor:
        blocks = x.new_full((*x.shape[:2], keys), unseen)
        return blocks.scatter_reduce(2, block, x.masked_fill(~seen, unseen), "amax")

    scores, seen = best_of_block(scores, -math.inf), best_of_block(seen.int(), 0).bool()
    place = seen.cumsum(-1)
    kept = (place <= keep_first) | (place > place[..., -1:] - keep_last)
    order = scores.argsort(dim=-1, descending=True, stable=True)
    order = order.gather(-1, kept.gather(-1, order).argsort(dim=-1, descending=True, stable=True))
    seen = seen.gather(-1, order)
    chosen = torch.where(seen & (seen.cumsum(-1) <= topk), order, keys)
    chosen = torch.nn.functional.pad(chosen, (0, topk), value=keys).sort(-1).values[..., :topk]
    return chosen.masked_fill(chosen == keys, -1).int()


def indexer_topk_with_scores(
    q: Tensor, k: Tensor, w: Tensor, topk: int, **options: Any
) -> tuple[Tensor, Tensor]:
    selected = indexer_topk(q, k, w, topk, **options)
    for name in ("max_keys", "keep_first", "keep_last"):
        options.pop(name, None)
    if options.get("key_range") is None and options.get("causal") is None:
        options["causal"] = True
    scores = indexer_scores(q, k, w, indices=selected, **options)
    return selected, scores.unflatten(2, (topk, options.get("block_size", 1))).amax(3)


def teacher(
    attn_q: Tensor,
    attn_k: Tensor,
    *,
    attn_scale: float,
    attn_lse: Tensor | None = None,
    indices: Tensor | None = None,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    head_group: Group = None,
    pool_size: int = 1,
    pool: str = "sum",
) -> Tensor:
    """p: attention, summed over heads, pooled and normalised. The mask counts pools."""
    pools = attn_k[:, pool_size - 1 :: pool_size]
    attn_k = attn_k[:, : pools.shape[1] * pool_size]
    seen = _seen(attn_q, pools, indices, key_range, causal)
    columns, seen = seen.shape[-1], seen.repeat_interleave(pool_size, -1)[:, :, None]
    if indices is not None:
        first = indices.long().clamp(-1, pools.shape[1])[..., None] * pool_size
        indices = (first + torch.arange(pool_size, device=first.device)).flatten(-2)
    logits = attn_scale * _products(attn_q, attn_k, indices)
    lse = (_logsumexp(logits, seen) if attn_lse is None else attn_lse.mT)[..., None]
    log_mass = torch.where(seen & ~lse.isinf(), logits - lse, -math.inf)
    if attn_lse is not None:  # it may lie so far from the logits that exp leaves its range
        level = log_mass.detach().flatten(2).logsumexp(-1)
        level = level if head_group is None else _max_over_ranks(level, head_group)
        log_mass = log_mass - level.nan_to_num(0, 0, 0)[..., None, None]
    mass = log_mass.exp().sum(2)
    if head_group is not None:
        mass = _sum_over_ranks(mass, head_group)
    mass = mass.unflatten(-1, (columns, pool_size))
    mass = mass.amax(-1) if pool == "max" else mass.sum(-1)
    total = mass.sum(-1, keepdim=True)
    return (mass / torch.where(total == 0, 1, total)).detach()


def indexer_kl_loss_from_target(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    target: Tensor,
    *,
    indices: Tensor | None = None,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    reduction: str = "mean",
    relu: bool = True,
    block_size: int = 1,
    block_start: Tensor | None = None,
    row_weight: Tensor | None = None,
) -> Tensor:
    indices = _tokens(indices, k.shape[1], block_size, block_start)
    seen = _seen(q, k, indices, key_range, causal)
    scores = _scores(q, k, w, indices, relu)
    log_y = torch.where(seen, scores - _logsumexp(scores, seen)[..., None], 0)
    p = torch.where(seen, target.detach().to(scores.dtype), 0)
    weight = torch.where(seen.any(-1), 1 if row_weight is None else row_weight.detach(), 0).to(
        p.dtype
    )
    loss = weight * (torch.xlogy(p, p) - p * log_y).sum(-1)
    if reduction == "none":
        return loss
    return loss.sum() / (weight.sum().where(weight.sum() != 0, 1) if reduction == "mean" else 1)


def indexer_kl_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    attn_q: Tensor,
    attn_k: Tensor,
    *,
    attn_scale: float,
    attn_lse: Tensor | None = None,
    indices: Tensor | None = None,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    reduction: str = "mean",
    head_group: Group = None,
    relu: bool = True,
    max_keys: int | None = None,
    pool_size: int = 1,
    pool: str = "sum",
    block_size: int = 1,
    block_start: Tensor | None = None,
    row_weight: Tensor | None = None,
) -> Tensor:
    indices = _tokens(indices, k.shape[1], block_size, block_start)
    p = teacher(
        attn_q,
        attn_k[:, : k.shape[1] * pool_size],
        attn_scale=attn_scale,
        attn_lse=attn_lse,
        indices=indices,
        key_range=key_range,
        causal=causal,
        head_group=head_group,
        pool_size=pool_size,
        pool=pool,
    )
    return indexer_kl_loss_from_target(
        q,
        k,
        w,
        p,
        indices=indices,
        key_range=key_range,
        causal=causal,
        reduction=reduction,
        relu=relu,
        row_weight=row_weight,
    )


def fake_quantize(x: Tensor, format: str) -> Tensor:
    size, largest, least_amax = {"fp8": (128, 448, 1e-4), "fp4": (32, 6, 6 * 2.0**-126)}[format]
    mantissa_bits, lowest_exponent = {"fp8": (3, -6), "fp4": (1, 0)}[format]
    padded = torch.nn.functional.pad(x.detach().double(), (0, -x.shape[-1] % size))
    blocks = padded.unflatten(-1, (padded.shape[-1] // size, size))
    amax = blocks.abs().amax(-1, keepdim=True).clamp_min(least_amax)
    scale = _power_below(amax / largest)
    scale = torch.where(amax > scale * largest, 2 * scale, scale)
    step = _power_below((blocks / scale).abs().clamp_min(2.0**lowest_exponent))
    step = step * scale / 2**mantissa_bits
    rounded = ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]]
    return rounded.to(x.dtype) - (x.detach() - x)


def _power_below(x: Tensor) -> Tensor:
    """The largest power of 2 that is at most x. On CUDA, log2 is not exact even for these."""
    return x / (2 * x.frexp().mantissa)


def _softmax(logits: Tensor, seen: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attention's weights [B,Sq,Ha,columns], and its lse [B,Ha,Sq]."""
    seen = seen[:, :, None]
    if sink is None:
        lse = _logsumexp(logits, seen)
    else:
        sinks = sink.to(logits.dtype)[:, None].expand(*logits.shape[:3], 1)
        lse = torch.cat([logits.masked_fill(~seen, -math.inf), sinks], -1).logsumexp(-1)
    return torch.where(seen, logits - lse[..., None], -math.inf).exp(), lse.mT


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    sink: Tensor | None = None,
    value_dim: int | None = None,
    seqused_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    seen = _seen(q, k, None, key_range, causal)
    if seqused_k is not None:
        is_causal = key_range is None and causal is not False
        seen = _sequences(q, k, None, seqused_k, None, key_range, is_causal)[1].view(seen.shape)
    p, lse = _softmax(scale * _products(q, k, None), seen, sink)
    values = _for_each_head(v[..., :value_dim], q)
    return torch.einsum("bths,bshd->bthd", p.to(v.dtype), values), lse


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    scale: float,
    sink: Tensor | None = None,
    value_dim: int | None = None,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    block_size: int = 1,
    block_start: Tensor | None = None,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    keys = k.shape[1] * (1 if page_table is None else page_table.shape[1])
    indices = cast(Tensor, _tokens(indices, keys, block_size, block_start))
    if page_table is not None or seqused_k is not None:
        own, seen = _sequences(q, k, page_table, seqused_k, cu_seqlens_q, key_range, bool(causal))
        listed = indices.flatten(0, 1)[:, None].long()
        listed = listed.where(seen.gather(2, listed.clamp(0, keys - 1)), -1)
        alone = q.flatten(0, 1)[:, None], own(k), own(v), listed
        out, lse = sparse_attention(*alone, scale=scale, sink=sink, value_dim=value_dim)
        return out[:, 0].unflatten(0, q.shape[:2]), lse[..., 0].unflatten(0, q.shape[:2]).mT
    seen = _seen(q, k, indices, key_range, causal)
    indices = indices.where(seen, -1)
    p, lse = _softmax(scale * _products(q, k, indices), seen, sink)
    weights, values = _in_groups(p.to(v.dtype), v), _gather(v[..., :value_dim], indices)
    return torch.einsum("btngs,btsnd->btngd", weights, values).flatten(2, 3), lse


def attention_with_tail(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    scale: float,
    tail: int,
    seed: int = 0,
    key_range: Tensor | None = None,
) -> Tensor:
    """A sparse layer's output under the setting `tail`. Without a `key_range` it is causal."""
    seen = _seen(q, k, None, key_range, None)
    place, keys = seen.cumsum(2) - 1, torch.arange(k.shape[1], device=q.device)
    bits = (seen.sum(2, keepdim=True) > tail << torch.arange(32, device=q.device)).sum(2, True)
    mixed = ((place >> bits) + seed * 0x85EBCA6B) % 2**32 * 0x9E3779B1 % 2**32
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D % 2**32
    is_sampled = place % 2**bits == mixed >> 32 - bits
    is_selected = (indices[..., None] == keys).any(2)
    logits = scale * _products(q, k, None) + (bits * math.log(2) * ~is_selected)[:, :, None]
    p, _ = _softmax(logits, seen & (is_selected | is_sampled), None)
    return torch.einsum("bths,bshd->bthd", p.to(v.dtype), _for_each_head(v, q))


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    both, outs = torch.stack([lse_a, lse_b], -1), torch.stack([out_a, out_b], -1)
    lse = _logsumexp(both, ~both.isinf())
    shares = torch.where(both.isinf(), -math.inf, both - lse[..., None]).exp()
    outs = torch.where(both.isinf().transpose(1, 2)[..., None, :], 0, outs)
    return (outs * shares.transpose(1, 2)[..., None, :]).sum(-1).to(out_a.dtype), lse


def dense_lightning_indexer_kl_loss_grad(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    attn_softmax_l1_norm: Tensor,
    softmax_lse: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    metadata: Tensor | None = None,
    layout_q: str = "BSND",
    layout_k: str = "BSND",
    mask_mode: int = 0,
    cmp_ratio: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    target, lse = attn_softmax_l1_norm, softmax_lse.transpose(-1, -2)
    dq, dk, dw = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(w)
    softmax = _wide(q).new_zeros(target.shape)

    def sequence(x: Tensor, b: int, cu_seqlens: Tensor | None, used: Tensor | None) -> Tensor:
        rows = x[b] if cu_seqlens is None else x[int(cu_seqlens[b]) : int(cu_seqlens[b + 1])]
        return rows if used is None else rows[: max(int(used[b]), 0)]

    for b in range(len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1):
        qb, wb, pb, lse_b = (sequence(x, b, cu_seqlens_q, seqused_q) for x in (q, w, target, lse))
        kb = sequence(k, b, cu_seqlens_k, seqused_k)[:, 0]
        lq, lk = len(qb), len(kb)
        residual = 0 if cmp_residual_k is None else int(cmp_residual_k[b])
        i = torch.arange(lq, device=q.device)[:, None]
        count = (lk * cmp_ratio + residual - lq + i + 1) // cmp_ratio if mask_mode == 3 else lk
        seen = torch.arange(lk, device=q.device) < count

        relu = _wide(torch.einsum("thd,sd->ths", qb, kb).relu())
        y = torch.where(seen, (_wide(wb)[..., None] * relu).sum(1) - lse_b, -math.inf).exp()
        p = torch.where(seen, pb[:, 0, :lk], 0).to(y.dtype)
        d_scores = (y * p.sum(-1, keepdim=True) - p)[:, None]
        d_products = (d_scores * wb[..., None] * (relu > 0)).to(q.dtype)

        sequence(dq, b, cu_seqlens_q, seqused_q).copy_(d_products @ kb)
        sequence(dw, b, cu_seqlens_q, seqused_q).copy_((d_scores * relu).sum(-1))
        sequence(dk, b, cu_seqlens_k, seqused_k)[:, 0] = torch.einsum("ths,thd->sd", d_products, qb)
        sequence(softmax, b, cu_seqlens_q, seqused_q)[:, 0, :lk] = y
    return dq, dk, dw, softmax


def matmul(a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    return (_wide(a) @ _wide(b)).to(out_dtype or a.dtype)


def addmm(
    input: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    result = alpha * (_wide(a) @ _wide(b))
    if beta != 0:
        result = result + beta * _wide(input)
    return result.to(out_dtype or a.dtype)


def matmul_all_reduce(
    x1: Tensor,
    x2: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    group: Group = None,
    reduce_dtype: torch.dtype | None = None,
) -> Tensor:
    own = _wide(x1) @ _wide(x2) + sum(_wide(t) for t in (bias, residual) if t is not None)
    return _sum_over_ranks(own.to(reduce_dtype or x1.dtype), group).to(x1.dtype)


def feeds_repeat(feeds: Tensor, feeds_repeat_times: Tensor, output_feeds_size: int) -> Tensor:
    ends = feeds_repeat_times.flatten().long().clamp(0, output_feeds_size).cumsum(0)
    row = torch.arange(output_feeds_size, device=feeds.device)
    padded = torch.cat([feeds, feeds.new_zeros(1, *feeds.shape[1:])])
    return padded[torch.searchsorted(ends, row, right=True)]
