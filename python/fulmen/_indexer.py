"""The indexer's operators. fulmen.reference spells them out in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ._docs import fill_in
from ._groups import Group, name_of
from ._library import ops


@fill_in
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
    """The KL loss of an indexer against a model's attention, in memory linear in the length.

    The index score of key `s` for query `t` is `sum_h w[t, h] * relu(q[t, h] . k[s])`. The
    *teacher* is the attention of `attn_q` on `attn_k`, summed over its heads and normalised. Each
    query's loss is `KL(teacher || softmax(scores))` over the keys that it sees, with no epsilon and
    no clipping. Gradients reach `q`, `k` and `w`, and never the teacher. There is no second
    derivative.

    A query that sees no key has loss 0 and zero gradients. Unseen positions may hold anything,
    even NaN, while a NaN that a query sees shows in its result.

    Args:
        {index}
        attn_q: The model's queries, `[B, Sq, Ha, Da]`, in any float dtype.
        attn_k: The model's keys, `[B, Sk, Hkv, Da]`, in the same dtype. `Hkv` divides `Ha`.
        attn_scale: The factor of `attn_q . attn_k`. It has no default, because `Da ** -0.5` is
            wrong for absorbed MLA and for YaRN.
        attn_lse: Each head's log-sum-exp, `[B, Ha, Sq]` in fp32 or fp64, as FlashAttention returns
            it. It saves a pass, and lets a window or a sink into the denominator. Without it, each
            head is normalised over the keys that the query sees. A head whose lse is infinite adds
            nothing, and a query with no teacher mass has loss 0. An offset that all of a query's
            heads share changes nothing, however large it is.
        {indices}
        {ranges}
        {reduction}
        head_group: A process group whose ranks each pass some of the teacher's heads, and the same
            `q`, `k` and `w`.
        {relu}
        {max_keys}
        pool_size: Key `s` of `k` stands for this many of `attn_k`'s keys, from `pool_size * s` on.
            Later ones are ignored. The mask must be given, and counts `k`'s keys. With `indices`,
            the pools hold at most 2^30 keys.
        pool: Whether a pool's teacher is the `"sum"` or the `"max"` of its keys, after the sum over
            the heads.
        {blocks}

    Returns:
        The loss, in fp32, or in fp64 if `q` is.

    Raises:
        RuntimeError: If a shape, a dtype or the mask does not fit. The message names the argument.

    Example:
        >>> q, k, w = torch.randn(1, 6, 4, 16), torch.randn(1, 6, 16), torch.rand(1, 6, 4)
        >>> attn_q, attn_k = torch.randn(2, 1, 6, 8, 64)
        >>> loss = fulmen.indexer_kl_loss(q.requires_grad_(), k, w, attn_q, attn_k, attn_scale=0.1)
        >>> loss.backward()
        >>> q.grad.shape
        torch.Size([1, 6, 4, 16])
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


@fill_in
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
    """The loss of `indexer_kl_loss`, against a teacher that you have computed yourself.

    It has a second derivative, which takes the memory of a few copies of the target.

    Args:
        {index}
        target: The teacher, `[B, Sq, Sk]`, or `[B, Sq, K]` with `indices`. It is not normalised
            again, is ignored where a key is unseen, and gets no gradient.
        {indices}
        {ranges}
        {reduction}
        {relu}
        {blocks}

    Returns:
        The loss, in fp32, or in fp64 if `q` is.

    Example:
        >>> q, k, w = torch.randn(1, 6, 4, 16), torch.randn(1, 6, 16), torch.rand(1, 6, 4)
        >>> target = fulmen.indexer_scores(q, k, w).softmax(-1)
        >>> bool(fulmen.indexer_kl_loss_from_target(q, k, w, target).abs() < 1e-5)
        True
    """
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


@fill_in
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
    """The index scores, `sum_h w * relu(q . k)`, as a table. They are differentiable once.

    Args:
        {index}
        {indices}
        {ranges}
        {relu}
        {blocks}

    Returns:
        `[B, Sq, Sk]`, or with `indices` a column for each listed key. It is fp32, or fp64 if `q`
            is, and -inf where a key is unseen.

    Example:
        >>> q, k, w = torch.randn(1, 6, 4, 16), torch.randn(1, 6, 16), torch.rand(1, 6, 4)
        >>> fulmen.indexer_scores(q, k, w)[0, 1].isfinite().tolist()
        [True, True, False, False, False, False]
    """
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


@fill_in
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
    """The log-sum-exp of each query's index scores, without their table. It is differentiable once.

    Args:
        {index}
        {indices}
        {ranges}
        {relu}
        {blocks}

    Returns:
        `[B, Sq]` in fp32, or in fp64 if `q` is. It is -inf for a query that sees no key.

    Example:
        >>> q, k, w = torch.randn(1, 6, 4, 16), torch.randn(1, 6, 16), torch.rand(1, 6, 4)
        >>> expected = fulmen.indexer_scores(q, k, w).logsumexp(-1)
        >>> torch.allclose(fulmen.indexer_lse(q, k, w), expected)
        True
    """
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


@fill_in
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
    """Selects each query's keys with the highest index scores, without the table of scores.

    The selection is exact. Ties go to the lower key, and NaN ranks highest. With a `block_size` the
    candidates are blocks, and each scores as its best visible key. There are fewer than 2^31 keys.
    To give each group of heads its own selection, fold the groups into the batch.

    Args:
        {index}
        {keep}
        {ranges}
        {relu}
        {max_keys}
        {blocks}
        {pages}

    Returns:
        int32 `[B, Sq, topk]`: the selected keys or blocks in ascending order, and then -1 where a
            query sees too few.

    Example:
        >>> q, k, w = torch.randn(1, 6, 4, 16), torch.randn(1, 6, 16), torch.rand(1, 6, 4)
        >>> fulmen.indexer_topk(q, k, w, 3)[0, :3].tolist()
        [[0, -1, -1], [0, 1, -1], [0, 1, 2]]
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


@fill_in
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
    """`indexer_topk`, and the score of each key or block that it selects. It takes no pages.

    Args:
        {index}
        {keep}
        {ranges}
        {relu}
        {max_keys}
        {blocks}

    Returns:
        selected: What `indexer_topk` returns.
        scores: `[B, Sq, topk]` in fp32, or in fp64 if `q` is, with -inf in an empty slot. They are
            differentiable once.

    Example:
        >>> q, k, w = torch.randn(1, 6, 4, 16), torch.randn(1, 6, 16), torch.rand(1, 6, 4)
        >>> selected, scores = fulmen.indexer_topk_with_scores(q, k, w, 3)
        >>> torch.equal(scores.isinf(), selected < 0)
        True
    """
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
    """The call of Ascend CANN's operator of this name, so that scripts written for it run.

    New code should call `indexer_kl_loss`, which needs no `S1 x S2` matrix. With the index scores
    `I`, the target `p` and `y = exp(I - softmax_lse)`, the scores' gradient is `y * sum(p) - p`.
    That is what CANN's kernel computes, though its page says `y - p`. Every element that no query
    touches is 0. The operator is differentiable once in all five tensors, through plain PyTorch.

    Args:
        q: `[B, S1, H, D]`, or `[T1, H, D]` in the layout `"TND"`.
        k: `[B, S2, 1, D]`, or `[T2, 1, D]`.
        w: `[B, S1, H]`, or `[T1, H]`.
        attn_softmax_l1_norm: The target, `[B, S1, 1, S2]`, or `[T1, 1, max S2]` with columns that
            count within the document.
        softmax_lse: The log-sum-exp of the index scores, `[B, 1, S1]` or `[1, T1]`.
        cu_seqlens_q: For `"TND"`, the documents' offsets `[B + 1]`, from 0.
        cu_seqlens_k: The same for the keys.
        seqused_q: Shortens each sequence to so many queries, `[B]`.
        seqused_k: The same for the keys.
        cmp_residual_k: How many tokens follow each sequence's last compressed key, `[B]`.
        metadata: Unused, as fulmen needs no plan.
        layout_q: `"BSND"` or `"TND"`.
        layout_k: The same as `layout_q`.
        mask_mode: 0 is no mask. With 3, query `i` of `Lq` sees its first
            `(Lk * cmp_ratio + cmp_residual_k[b] - Lq + i + 1) // cmp_ratio` keys.
        cmp_ratio: How many tokens a key stands for, from 1 to 2^31 - 1.

    Returns:
        dq: The gradient of `q`.
        dk: The gradient of `k`.
        dw: The gradient of `w`.
        softmax_out: `y`, in the target's shape.

    Example:
        >>> q, k, w = torch.randn(1, 8, 4, 16), torch.randn(1, 8, 1, 16), torch.randn(1, 8, 4)
        >>> target, lse = torch.rand(1, 8, 1, 8), fulmen.indexer_lse(q, k[:, :, 0], w)[:, None]
        >>> results = fulmen.dense_lightning_indexer_kl_loss_grad(q, k, w, target, lse, mask_mode=3)
        >>> results[3].shape
        torch.Size([1, 8, 1, 8])
    """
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
    """Returns 64 int32 zeros, so that a script written for CANN runs. fulmen needs no such plan.

    Args:
        num_heads_q: Unused.
        num_heads_k: Unused.
        head_dim: Unused.
        **options: Unused.

    Example:
        >>> fulmen.dense_lightning_indexer_kl_loss_grad_metadata(4, 1, 16).shape
        torch.Size([64])
    """
    return torch.zeros(64, dtype=torch.int32)
