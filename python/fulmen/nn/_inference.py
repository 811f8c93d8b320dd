"""A sparse layer's forward pass after its projections: select, then attend. No loss is near it.

nn.SparseAttention, fulmen.hf, fulmen.megatron and fulmen.vllm all run these.
"""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from .._attention import attention, sparse_attention
from .._indexer import indexer_topk
from .._ranges import explicit_ranges
from .._rows import RowSplit
from .._tracing import is_exporting
from ._candidates import Candidates
from ._mask import Mask

Index = tuple[Tensor, Tensor, Tensor]  # the indexer's q, k and w
Pages = dict[str, Any] | None  # page_table, seqused_k and cu_seqlens_q


def select(
    index: Index,
    among: Candidates,
    topk: int,
    *,
    ranks: ProcessGroup | None = None,
    pages: Pages = None,
    keys: int | None = None,
) -> Tensor:
    """The best `topk` candidates of each query, in no more slots than there are candidates. `ranks`
    that all hold this `index` share the work.

    With `pages`, k is a pool, and `keys` is the most that a sequence has."""
    (q, k, w), ranges = index, among.key_range
    kept = among.topk_options.get("keep_first", 0) + among.topk_options.get("keep_last", 0)
    if is_exporting():  # a size that may be 1 would limit the lengths
        kept = max(kept, 2)
    slots = min(topk, max(among.most_seen(k.shape[1] if keys is None else keys), kept))
    split = None if ranks is None else RowSplit(ranks, q.shape[1])
    if split is not None:
        ranges = explicit_ranges(ranges, q, k.shape[1])
        q, w, ranges = split.take(q.detach()), split.take(w.detach()), split.take(ranges)
    options = {"key_range": ranges, "max_keys": among.max_keys, **among.topk_options}
    selected = indexer_topk(q, k, w, slots, **options, **pages or {})
    return selected if split is None else split.join(selected)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    *,
    scale: float,
    sink: Tensor | None = None,
    value_dim: int | None = None,
    pages: Pages = None,
) -> tuple[Tensor, Tensor]:
    """out and lse."""
    if mask.indices is not None:
        arguments = mask.arguments() | (pages or {})
        return sparse_attention(q, k, v, scale=scale, sink=sink, value_dim=value_dim, **arguments)
    v = v if value_dim is None else v[..., :value_dim]
    return attention(q, k, v, scale=scale, sink=sink, **mask.arguments())
