"""Key ranges for packed documents, sliding windows and compressed keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._docs import fill_in
from ._groups import replicated_like
from ._library import ops

INT32_MAX = 2**31 - 1
FAR = 2**62 - 1  # a query_offset beyond it changes nothing
SPARE_SLOTS = 1 << 16  # that a selection may have beyond the number of keys


def key_ranges(
    seqlen_q: int | None = None,
    seqlen_k: int | None = None,
    *,
    causal: bool = True,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    window: int | None = None,
    compress_ratio: int = 1,
    query_offset: int | Sequence[int] | Tensor | None = None,
    device: torch.device | str | None = None,
    position_ids: Tensor | None = None,
    document_ids: Tensor | None = None,
) -> Tensor:
    """Builds the `key_range` of packed documents, sliding windows and compressed keys.

    In a document of `Lq` queries and `Lk` keys, causal query `i` sees the first
    `(query_offset + i + 1) // compress_ratio` keys, and of those the last `window`. A row outside
    every document sees nothing. The call never waits for a device.

    Args:
        seqlen_q: The number of queries.
        seqlen_k: The number of keys, below 2^31. By default a document has `Lq // compress_ratio`.
        causal: If false, a query sees its whole document, and there can be no `window`.
        cu_seqlens_q: Where each document starts and the last one ends, for one packed row. On the
            CPU, offsets that decrease or pass the length are an error. On a GPU they are clamped,
            and a decrease is an empty document.
        cu_seqlens_k: The same for the keys.
        window: The most keys that a query sees.
        compress_ratio: How many tokens one key stands for.
        query_offset: The first query's position, as an int or one for each document. The default is
            `Lk - Lq` without compression, and else 0. With compression it is required when there
            are more keys than the queries can have produced, as in decoding.
        device: The result's device, which by default is that of `cu_seqlens_q`. Inside a CUDA graph
            the tensors must be there already.
        position_ids: `[B, S]`, in place of the lengths and offsets. A document starts where the
            position is 0 or falls. A negative position is padding.
        document_ids: The same, but a document starts where the number changes.

    Returns:
        int32 `[seqlen_q, 2]`, or `[B, S, 2]` from ids: each query's first key, and its last plus 1.

    Raises:
        ValueError: If a size is out of range, or the arguments contradict each other.

    Example:
        >>> fulmen.key_ranges(5, cu_seqlens_q=torch.tensor([0, 2, 5]), window=2).tolist()
        [[0, 1], [0, 2], [2, 3], [2, 4], [3, 5]]
    """
    _check_size("seqlen_q", seqlen_q, 0)
    _check_size("seqlen_k", seqlen_k, 0)
    _check_size("window", window, 0)
    _check_size("compress_ratio", compress_ratio, 1)
    for name, offsets in [("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)]:
        if offsets is not None and not isinstance(offsets, Tensor):
            kind = type(offsets).__name__
            raise TypeError(f"fulmen.key_ranges: {name} should be a tensor, got {kind}")
    if window is not None and not causal:
        raise ValueError("fulmen.key_ranges: window should come with causal=True, got False")
    if position_ids is not None or document_ids is not None:
        others = (cu_seqlens_q, cu_seqlens_k, seqlen_k, query_offset)
        ids = _checked_ids(position_ids, document_ids, seqlen_q, others)
        rows = ids if ids.dim() == 2 else ids[None]
        rows = rows if rows.dtype in (torch.int32, torch.int64) else rows.long()
        rest = causal, window, compress_ratio, None, None, None, None
        ranges = ops._key_ranges.default(rows, position_ids is not None, rows.shape[1], None, *rest)
        return _moved(ranges if ids.dim() == 2 else ranges[0], device)
    if seqlen_q is None:
        raise TypeError("fulmen.key_ranges: seqlen_q, position_ids or document_ids should be given")
    offset_is_unknown = causal and compress_ratio > 1 and query_offset is None
    if offset_is_unknown and seqlen_k is not None and seqlen_k > seqlen_q // compress_ratio:
        raise ValueError(
            f"fulmen.key_ranges: query_offset should be given, as {seqlen_q} queries at ratio "
            f"{compress_ratio} cannot have produced {seqlen_k} keys, got None"
        )

    # The table is built where the offsets are, so that on the CPU they are checked.
    like = query_offset if cu_seqlens_q is None else cu_seqlens_q
    like = like if isinstance(like, Tensor) else torch.empty(0, device=device)
    offset, offsets = None, None
    if isinstance(query_offset, int | torch.SymInt):
        offset = (
            query_offset if torch.compiler.is_compiling() else min(max(query_offset, -FAR), FAR)
        )
    elif query_offset is not None:
        documents = 1 if cu_seqlens_q is None else cu_seqlens_q.numel() - 1
        offsets = _per_document(query_offset, documents, like.device)
    packing = cu_seqlens_q, None if cu_seqlens_k is None else _moved(cu_seqlens_k, like.device)
    options = causal, window, compress_ratio, offset, offsets
    ranges = ops._key_ranges.default(like, None, seqlen_q, seqlen_k, *options, *packing)
    return _moved(ranges[0], device)


def _checked_ids(
    position_ids: Tensor | None,
    document_ids: Tensor | None,
    seqlen_q: int | None,
    others: Sequence[object],
) -> Tensor:
    name = "document_ids" if position_ids is None else "position_ids"
    ids = document_ids if position_ids is None else position_ids
    if sum(x is not None for x in (position_ids, document_ids, *others)) > 1:
        raise ValueError(
            f"fulmen.key_ranges: {name} should come without the other kind of ids, cu_seqlens, "
            "seqlen_k and query_offset"
        )
    if not isinstance(ids, Tensor):
        raise TypeError(f"fulmen.key_ranges: {name} should be a tensor, got {type(ids).__name__}")
    is_integer = not ids.is_floating_point() and ids.dtype != torch.bool
    if not is_integer or ids.dim() not in (1, 2) or seqlen_q not in (None, ids.shape[-1]):
        length = "S" if seqlen_q is None else seqlen_q
        raise ValueError(
            f"fulmen.key_ranges: {name} should be integers of shape [B, {length}] or [{length}], "
            f"got {ids.dtype} {list(ids.shape)}"
        )
    return ids


def stated_ranges(
    who: str, q: Tensor, keys: int, key_range: Tensor | None, causal: bool | None = None
) -> Tensor:
    """The ranges that an operator would give q [B,Sq,...], under the same rules."""
    _check_mask(who, q, keys, key_range, causal)
    if key_range is not None:
        return key_range
    return key_ranges(q.shape[1], keys, causal=causal is not False, device=q.device)


def _check_mask(
    who: str, q: Tensor, keys: int, key_range: Tensor | None, causal: bool | None
) -> None:
    if key_range is not None and causal is not None:
        raise ValueError(
            f"fulmen.{who}: only one of key_range and causal should be given, got both"
        )
    if key_range is None and causal is None and q.shape[1] > keys:
        raise ValueError(
            f"fulmen.{who}: key_range or causal should be given for {q.shape[1]} queries on "
            f"{keys} keys, as the causal default would leave the first queries without a key"
        )


def explicit_ranges(key_range: Tensor | None, q: Tensor, keys: int) -> Tensor:
    """[B,Sq,2], also where they are causal."""
    ranges = key_ranges(q.shape[1], keys, device=q.device) if key_range is None else key_range
    return ranges.expand(*q.shape[:2], 2)


@fill_in
def block_keys(
    blocks: Tensor,
    block_size: int,
    seqlen_k: int,
    *,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    block_start: Tensor | None = None,
) -> Tensor:
    """Turns selected blocks into their keys.

    Args:
        blocks: The selection, int32 or int64 `[B, Sq, K]`.
        block_size: How many keys a block has. `K * block_size` may exceed the number of keys by at
            most 65,536.
        seqlen_k: The number of keys.
        {ranges}
        block_start: Where each query's first block begins, `[Sq]` or `[B, Sq]`. The default is 0.

    Returns:
        int32 `[B, Sq, K * block_size]`, with -1 where a key is unseen.

    Example:
        >>> fulmen.block_keys(torch.tensor([[[0, 2]]]), 2, 5).tolist()
        [[[0, 1, 4, -1]]]
    """
    if blocks.dim() != 3 or blocks.dtype not in (torch.int32, torch.int64):
        got = f"{blocks.dtype} {[*blocks.shape]}"
        raise ValueError(f"fulmen.block_keys: blocks should be int32 or int64 [B,Sq,K], got {got}")
    _check_mask("block_keys", blocks, seqlen_k, key_range, causal)
    is_causal = key_range is None and causal is not False
    return ops._block_keys.default(blocks, block_size, seqlen_k, key_range, is_causal, block_start)


def count_nonempty_rows(
    q: Tensor,
    keys: int,
    indices: Tensor | None = None,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    block_size: int = 1,
    block_start: Tensor | None = None,
    row_weight: Tensor | None = None,
) -> Tensor:
    """What a "mean" loss divides by, on q's device."""
    if indices is None and key_range is None and causal is None and row_weight is None:
        return torch.full((), q.shape[0] * q.shape[1], device=q.device)  # or the loss refuses
    if key_range is None:
        causal = indices is None if causal is None else causal
        key_range = key_ranges(q.shape[1], keys, causal=causal, device=q.device)
    start, end = key_range.long().clamp(0, keys).split(1, -1)
    sees = (start < end).expand(*q.shape[:2], 1)
    if indices is not None:
        origin = 0 if block_start is None else block_start[..., None]
        bounds = (
            ((start - origin) // block_size).clamp_min(0),
            (end - origin - 1) // block_size,
            sees,
        )
        first, last, sees = (replicated_like(indices, bound) for bound in bounds)
        sees = sees & (indices >= first) & (indices <= last)
    return sees.any(-1).sum() if row_weight is None else row_weight.where(sees.any(-1), 0).sum()


def divided_by_rows(total: Tensor, rows: Tensor) -> Tensor:
    """A mean over no rows is 0."""
    return (total / rows.where(rows != 0, 1)).to(total.dtype)


def _check_size(name: str, value: int | None, lowest: int) -> None:
    if value is None:
        return
    if not isinstance(value, int | torch.SymInt):
        raise TypeError(f"fulmen.key_ranges: {name} should be an int, got {type(value).__name__}")
    # An upper bound on a traced length would narrow the range that the graph accepts.
    if value < lowest or (not torch.compiler.is_compiling() and value > INT32_MAX):
        raise ValueError(f"fulmen.key_ranges: {name} should lie in [{lowest}, 2^31), got {value}")


def _moved(tensor: Tensor, device: torch.device | str | None) -> Tensor:
    return tensor if device is None else tensor.to(device, non_blocking=tensor.is_cpu)


def _per_document(offset: Sequence[int] | Tensor, documents: int, device: torch.device) -> Tensor:
    # Filling, unlike a copy from the host, can be captured in a CUDA graph.
    if isinstance(offset, Sequence) and len(offset) > 0:
        values = torch.stack([torch.full((), each, device=device) for each in offset])
    else:
        values = _moved(torch.as_tensor(offset), device)
    if values.is_floating_point() or (values.dim() > 0 and values.shape != (documents,)):
        raise ValueError(
            f"fulmen.key_ranges: query_offset should be one integer or {documents}, "
            f"got {values.dtype} of shape {list(values.shape)}"
        )
    return values.long().expand(documents)
