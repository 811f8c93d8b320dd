"""The indexer's operators. docs/indexer.md defines them; fulmen.reference spells them out.

Shapes: q [B,Sq,H,D], k [B,Sk,D], w [B,Sq,H]. A query sees the keys start <= s < end of its row of
`key_range` ([Sq,2] or [B,Sq,2]), or the `causal` ones (aligned bottom-right), or its `indices`
([B,Sq,K]; a value outside [0,Sk) is an empty slot), or those of its indices that are in its range.
With none of these the mask is causal. With indices, a target or the scores have a column for each
slot: [B,Sq,K]. With a `block_size`, an index b stands for that many keys from `block_start` ([Sq]
or [B,Sq]) + b · block_size on, and each has a slot. `relu=False` leaves the ReLU out of the scores.
`max_keys` promises that no `key_range` is longer, which saves packed input many launches on CUDA.
"""

from typing import Any

import torch
from torch import Tensor

from ._groups import Group, name_of
from ._library import ops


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
    """KL(teacher ‖ softmax of the index scores), in memory linear in the length.

    The teacher is the attention of attn_q [B,Sq,Ha,Da] on attn_k [B,Sk,Hkv,Da], summed over heads
    and normalised. `attn_lse` [B,Ha,Sq] replaces each head's own denominator. Gradients reach q, k
    and w only. `reduction` is "mean" (over the rows that see a key), "sum" or "none" ([B,Sq]).
    With `head_group`, each rank passes some of the teacher's heads, and the same q, k and w.
    With `pool_size`, a key of k stands for so many of attn_k's, and takes their "sum" or "max".
    `row_weight` [B,Sq] weighs each row's loss, and a mean then divides by the weights.
    """
    return ops.indexer_kl_loss.default(
        q,
        k,
        w,
        attn_q,
        attn_k,
        attn_scale=attn_scale,
        attn_lse=attn_lse,
        indices=indices,
        key_range=key_range,
        causal=causal,
        reduction=reduction,
        head_group=name_of(head_group, "head_group"),
        relu=relu,
        max_keys=max_keys,
        pool_size=pool_size,
        pool=pool,
        block_size=block_size,
        block_start=block_start,
        row_weight=row_weight,
    )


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
    """The same loss against `target` [B,Sq,Sk], taken as given and ignored where unseen."""
    return ops.indexer_kl_loss_from_target.default(
        q,
        k,
        w,
        target,
        indices=indices,
        key_range=key_range,
        causal=causal,
        reduction=reduction,
        relu=relu,
        block_size=block_size,
        block_start=block_start,
        row_weight=row_weight,
    )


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
    """Σ_h w · relu(q·k) as [B,Sq,Sk], with -inf where a key is unseen."""
    return ops.indexer_scores.default(
        q,
        k,
        w,
        indices=indices,
        key_range=key_range,
        causal=causal,
        relu=relu,
        block_size=block_size,
        block_start=block_start,
    )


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
    """The log-sum-exp of each row of scores, [B,Sq]; -inf for a query that sees no key."""
    return ops.indexer_lse.default(
        q,
        k,
        w,
        indices=indices,
        key_range=key_range,
        causal=causal,
        relu=relu,
        block_size=block_size,
        block_start=block_start,
    )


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
    """Each query's best keys as int32 [B,Sq,topk]: ascending, then -1. Ties go to the lower key.

    With `block_size` it lists blocks of keys, each of which scores its best visible key. A row's
    `keep_first` first and `keep_last` last candidates are always among them. `page_table`,
    `seqused_k` and `cu_seqlens_q` are sparse_attention's.
    """
    return ops.indexer_topk.default(
        q,
        k,
        w,
        topk,
        key_range=key_range,
        causal=causal,
        relu=relu,
        max_keys=max_keys,
        block_size=block_size,
        keep_first=keep_first,
        keep_last=keep_last,
        block_start=block_start,
        page_table=page_table,
        seqused_k=seqused_k,
        cu_seqlens_q=cu_seqlens_q,
    )


def indexer_topk_with_scores(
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
) -> tuple[Tensor, Tensor]:
    """X"""
    return ops.indexer_topk_with_scores.default(
        q,
        k,
        w,
        topk,
        key_range=key_range,
        causal=causal,
        relu=relu,
        max_keys=max_keys,
        block_size=block_size,
        keep_first=keep_first,
        keep_last=keep_last,
        block_start=block_start,
    )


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
    """The call of Ascend CANN's operator: (dq, dk, dw, softmax_out). See docs/cann.md."""
    return ops.dense_lightning_indexer_kl_loss_grad.default(
        q,
        k,
        w,
        attn_softmax_l1_norm,
        softmax_lse,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        cmp_residual_k=cmp_residual_k,
        metadata=metadata,
        layout_q=layout_q,
        layout_k=layout_k,
        mask_mode=mask_mode,
        cmp_ratio=cmp_ratio,
    )


def dense_lightning_indexer_kl_loss_grad_metadata(
    num_heads_q: int, num_heads_k: int, head_dim: int, **options: Any
) -> Tensor:
    """64 int32 zeros, so that a script written for CANN runs. fulmen needs no such plan."""
    return torch.zeros(64, dtype=torch.int32)
