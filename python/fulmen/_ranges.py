"""Key ranges for packed documents, sliding windows and compressed keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._groups import replicated_like
from ._library import ops
from ._packing import document_bounds

INT32_MAX = 2**31 - 1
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
    """The keys start <= s < end that each query sees, as int32 [seqlen_q, 2].

    In a document of Lq queries and Lk keys (default: Lq // compress_ratio), causal query i sees the
    first (query_offset + i + 1) // compress_ratio keys, and of those the last `window`.
    `query_offset`, one value or one per document, defaults to Lk - Lq without compression and to 0
    with it. Rows outside every document are empty. Nothing here waits for a device.

    `position_ids` or `document_ids`, [B,S], give [B,S,2] for a batch of packed rows. A document
    starts where the position is 0 or falls, or where the number changes. A negative one is padding.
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
        bounds = document_bounds(position_ids, document_ids)
        return _ranges_in_rows(*bounds, ids >= 0, causal, window, compress_ratio).to(device)
    if seqlen_q is None:
        raise TypeError("fulmen.key_ranges: seqlen_q, position_ids or document_ids should be given")
    if cu_seqlens_k is not None and cu_seqlens_q is None:
        raise ValueError("fulmen.key_ranges: cu_seqlens_k should come with cu_seqlens_q, got None")
    offset_is_unknown = causal and compress_ratio > 1 and query_offset is None
    if offset_is_unknown and seqlen_k is not None and seqlen_k > seqlen_q // compress_ratio:
        raise ValueError(
            f"fulmen.key_ranges: query_offset should be given, as {seqlen_q} queries at ratio "
            f"{compress_ratio} cannot have produced {seqlen_k} keys, got None"
        )

    if device is None:
        given = [t for t in (cu_seqlens_q, query_offset) if isinstance(t, Tensor)]
        device = given[0].device if given else None
    row = torch.arange(seqlen_q, device=device)
    q_offsets, k_offsets = _offsets(
        seqlen_q, seqlen_k, cu_seqlens_q, cu_seqlens_k, compress_ratio, row.device
    )
    documents = q_offsets.shape[0] - 1
    if documents == 0:
        return row.new_zeros((seqlen_q, 2), dtype=torch.int32)

    document = (torch.searchsorted(q_offsets, row, right=True) - 1).clamp(0, documents - 1)
    i, first_key = row - q_offsets[document], k_offsets[document]
    lq, lk = q_offsets.diff()[document], k_offsets.diff()[document]
    count = lk
    if causal:
        offset: Tensor | int = lk - lq if compress_ratio == 1 else 0
        if query_offset is not None:
            offset = _per_document(query_offset, documents, row.device)[document]
        count = ((offset + i + 1) // compress_ratio).clamp_min(0).minimum(lk)
    return _last_keys(first_key, torch.where((i >= 0) & (i < lq), count, 0), window)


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


def _ranges_in_rows(
    start: Tensor, end: Tensor, is_real: Tensor, causal: bool, window: int | None, ratio: int
) -> Tensor:
    token, keys = torch.arange(start.shape[-1], device=start.device), (end - start) // ratio
    first_key = keys.where(token == start, 0).cumsum(-1) - keys
    count = (token - start + 1) // ratio if causal else keys
    return _last_keys(first_key, count.where(is_real, 0), window)


def _last_keys(first_key: Tensor, count: Tensor, window: int | None) -> Tensor:
    start = first_key if window is None else first_key + (count - window).clamp_min(0)
    return torch.stack([start, first_key + count], dim=-1).to(torch.int32)


def stated_ranges(
    who: str, q: Tensor, keys: int, key_range: Tensor | None, causal: bool | None = None
) -> Tensor:
    """The ranges that an operator would give q [B,Sq,...], under the same rules."""
    if key_range is not None and causal is not None:
        raise ValueError(
            f"fulmen.{who}: only one of key_range and causal should be given, got both"
        )
    if key_range is not None:
        return key_range
    if causal is None and q.shape[1] > keys:
        raise ValueError(
            f"fulmen.{who}: key_range or causal should be given for {q.shape[1]} queries on "
            f"{keys} keys, as the causal default would leave the first queries without a key"
        )
    return key_ranges(q.shape[1], keys, causal=causal is not False, device=q.device)


def explicit_ranges(key_range: Tensor | None, q: Tensor, keys: int) -> Tensor:
    """[B,Sq,2], also where they are causal."""
    ranges = key_ranges(q.shape[1], keys, device=q.device) if key_range is None else key_range
    return ranges.expand(*q.shape[:2], 2)


def block_keys(
    blocks: Tensor,
    block_size: int,
    seqlen_k: int,
    *,
    key_range: Tensor | None = None,
    causal: bool | None = None,
    block_start: Tensor | None = None,
) -> Tensor:
    """The keys of the selected `blocks` [B,Sq,K], as int32 [B,Sq,K·block_size]; -1 where unseen.

    Block b is the keys from `block_start` ([Sq] or [B,Sq]; default 0) + b · block_size on.
    """
    problem = None
    if blocks.dim() != 3 or blocks.dtype not in (torch.int32, torch.int64):
        problem = f"blocks should be int32 or int64 [B,Sq,K], got {blocks.dtype} {[*blocks.shape]}"
    elif block_size < 1 or seqlen_k < 0 or seqlen_k > INT32_MAX:
        problem = f"expected block_size >= 1 and 0 <= seqlen_k < 2^31, got {block_size}, {seqlen_k}"
    elif max(blocks.shape[2], 1) * block_size > seqlen_k + SPARE_SLOTS:
        problem = (
            f"K·block_size should be at most {SPARE_SLOTS} more than the {seqlen_k} keys, "
            f"got {blocks.shape[2]}·{block_size}"
        )
    elif key_range is not None and key_range.shape not in (
        (blocks.shape[1], 2),
        (*blocks.shape[:2], 2),
    ):
        problem = f"key_range should have shape [Sq,2] or [B,Sq,2], got {[*key_range.shape]}"
    elif block_start is not None and (
        block_start.is_floating_point()
        or block_start.shape not in (blocks.shape[1:2], blocks.shape[:2])
    ):
        got = f"{block_start.dtype} {[*block_start.shape]}"
        problem = f"block_start should be integers [Sq] or [B,Sq], got {got}"
    if problem:
        raise ValueError(f"fulmen.block_keys: {problem}")
    key_range = replicated_like(
        blocks, stated_ranges("block_keys", blocks, seqlen_k, key_range, causal)
    )
    start, end = key_range.long().clamp(0, seqlen_k)[..., None, :].unbind(-1)
    first = blocks.long().clamp(-1, 2**62 // block_size) * block_size
    if block_start is not None:
        origin = replicated_like(blocks, block_start).long().clamp(seqlen_k - INT32_MAX, seqlen_k)
        first = torch.where(blocks < 0, seqlen_k, first + origin[..., None])
    # Only the last steps have the result's size, and they are in int32.
    low, high = ((bound - first).clamp(0, block_size).int()[..., None] for bound in (start, end))
    offset = replicated_like(blocks, torch.arange(block_size, device=blocks.device).int())
    keys = first.int()[..., None] + offset
    return keys.masked_fill_((offset < low) | (offset >= high), -1).flatten(2)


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


def _offsets(
    seqlen_q: int,
    seqlen_k: int | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    ratio: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Where each document's queries and keys begin, and where the last one's end."""
    if cu_seqlens_q is None:
        ends = torch.arange(2, device=device)
        return ends * seqlen_q, ends * (seqlen_q // ratio if seqlen_k is None else seqlen_k)

    q_offsets = ops._document_offsets(cu_seqlens_q, seqlen_q, "cu_seqlens_q")
    key_limit = INT32_MAX if seqlen_k is None else seqlen_k
    if cu_seqlens_k is None:
        lengths = q_offsets.diff(prepend=q_offsets.new_zeros(1))
        k_offsets = (lengths // ratio).cumsum(0)
        name = "cu_seqlens_k (derived from cu_seqlens_q)"
    else:
        k_offsets, name = cu_seqlens_k, "cu_seqlens_k"
        if k_offsets.shape != q_offsets.shape:
            raise ValueError(
                f"fulmen.key_ranges: cu_seqlens_k should have cu_seqlens_q's shape, "
                f"{list(q_offsets.shape)}, got {list(k_offsets.shape)}"
            )
    k_offsets = ops._document_offsets(k_offsets, key_limit, name)
    return _move(q_offsets, device), _move(k_offsets, device)


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=tensor.is_cpu)


def _per_document(
    offset: int | Sequence[int] | Tensor, documents: int, device: torch.device
) -> Tensor:
    # Filling, unlike a copy from the host, can be captured in a CUDA graph.
    if isinstance(offset, int | torch.SymInt):
        values = torch.full((), offset, dtype=torch.int64, device=device)
    elif isinstance(offset, Sequence) and len(offset) > 0:
        values = torch.stack([torch.full((), each, device=device) for each in offset])
    else:
        values = _move(torch.as_tensor(offset), device)
    if values.is_floating_point() or (values.dim() > 0 and values.shape != (documents,)):
        raise ValueError(
            f"fulmen.key_ranges: query_offset should be one integer or {documents}, "
            f"got {values.dtype} of shape {list(values.shape)}"
        )
    return values.long().clamp(-(2**62), 2**62).expand(documents)
