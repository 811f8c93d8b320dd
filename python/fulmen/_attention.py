from torch import Tensor

from ._docs import fill_in
from ._library import ops


@fill_in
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
    """Attention of each query on its own list of keys, which all of its heads share.

    The time follows `Sq * K`, and the gathered keys are never stored. Both results are
    differentiable once, in `q`, `k`, `v` and `sink`. If you change either in place, the backward
    pass runs the forward pass again. The keys' gradients are summed in fp32. On CUDA that uses
    atomics, unless `torch.use_deterministic_algorithms(True)` is set. On the CPU, indices in
    ascending order, as top-k gives them, are the fastest.

    Args:
        {attention}
        {indices}
        {ranges}
        {blocks}
        {pages}

    Returns:
        {attention_results}

    Example:
        >>> q, k, v = torch.randn(3, 1, 6, 2, 16)
        >>> first_key = torch.zeros(1, 6, 1, dtype=torch.int32)
        >>> out, lse = fulmen.sparse_attention(q, k, v, first_key, scale=0.25)
        >>> torch.allclose(out[0, 5], v[0, 0])
        True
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


@fill_in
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
    """Dense attention over a range of keys for each query, with its log-sum-exp.

    This is the attention of the warm-up, and its `lse` is the teacher's. In both passes the time
    follows the visible pairs, and the memory is linear. `q` and `k` have at most 2^30 positions.
    Unseen positions may hold anything. A value that is not finite makes `out` and `lse` NaN for
    the queries that see it.

    Args:
        {attention}
        {ranges}
        seqused_k: How many keys each sequence has, `[B]`. `causal` aligns to them.

    Returns:
        {attention_results}

    Example:
        >>> q, k, v = torch.randn(3, 1, 6, 2, 16)
        >>> documents = fulmen.key_ranges(6, cu_seqlens_q=torch.tensor([0, 4, 6]))
        >>> out, lse = fulmen.attention(q, k, v, scale=0.25, key_range=documents)
        >>> torch.allclose(out[0, 4], v[0, 4])  # the second document's first token
        True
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
    """Joins attention over two disjoint sets of keys into one softmax over both.

    Give a sink to only one of the two. A query that sees no key in either gets 0, an `lse` of
    -inf, and zero gradients.

    Args:
        out_a: The first result, `[B, Sq, Ha, Dv]`.
        lse_a: Its log-sum-exp, `[B, Ha, Sq]`.
        out_b: The second result.
        lse_b: Its log-sum-exp.

    Returns:
        out: The joint result.
        lse: Its log-sum-exp.

    Example:
        >>> q, k, v = torch.randn(3, 1, 6, 2, 16)
        >>> ranges = torch.tensor([[0, 2], [2, 6], [0, 6]])[:, None].expand(3, 6, 2)
        >>> a, b, both = (fulmen.attention(q, k, v, scale=1, key_range=r) for r in ranges)
        >>> torch.allclose(fulmen.merge_attention(*a, *b)[0], both[0], atol=1e-5)
        True
    """
    return ops.merge_attention.default(out_a, lse_a, out_b, lse_b)
