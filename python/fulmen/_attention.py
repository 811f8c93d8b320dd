from torch import Tensor

from ._library import ops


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
    """Attention of each query on its `indices` [B,Sq,K], which all its heads share.

    q [B,Sq,Ha,Da], k [B,Sk,Hkv,Da] and v [B,Sk,Hkv,Dv] give out [B,Sq,Ha,Dv] and lse [B,Ha,Sq],
    both differentiable. An index is an empty slot if it lies outside [0,Sk), or outside a
    `key_range` or the `causal` keys where one is given. `sink` [Ha] is one more logit in each
    head's denominator, and in the lse. `value_dim` takes only so many of v's first channels: for
    absorbed MLA, passing k as v too lets the backward pass sum both gradients in one place.

    With a `block_size`, an index b stands for that many keys from `block_start` + b · block_size.
    Sequence b has `seqused_k[b]` keys. With a `page_table` [B,P], for inference, k and v are pools
    [pages, page_size, Hkv, dim], and `cu_seqlens_q` [B+1] may pack their queries in one row.
    """
    return ops.sparse_attention.default(
        q,
        k,
        v,
        indices,
        scale=scale,
        sink=sink,
        value_dim=value_dim,
        key_range=key_range,
        causal=causal,
        block_size=block_size,
        block_start=block_start,
        page_table=page_table,
        seqused_k=seqused_k,
        cu_seqlens_q=cu_seqlens_q,
    )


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
    """sparse_attention over every key that a query sees: its `key_range`, or the `causal` ones.

    Time follows the visible pairs, and memory is linear in the length.
    """
    return ops.attention.default(
        q,
        k,
        v,
        scale=scale,
        key_range=key_range,
        causal=causal,
        sink=sink,
        value_dim=value_dim,
        seqused_k=seqused_k,
    )


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """The (out, lse) of one softmax over two disjoint sets of keys, from that of each.

    A row that is empty in both gives 0, an lse of -inf, and zero gradients.
    """
    return ops.merge_attention.default(out_a, lse_a, out_b, lse_b)
