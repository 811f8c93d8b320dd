"""Which keys a drawn call's queries see, as fulmen takes it and as its rivals do."""

from dataclasses import dataclass, field
from typing import Any

import fulmen
import torch
from torch import Tensor

from .draw import Draw


@dataclass
class Visible:
    """A rival gets its table for free, as a model builds one for all its layers."""

    name: str
    batch: int
    queries: int
    keys: int
    options: dict[str, Any] = field(default_factory=dict)
    seen: Tensor | None = None  # [Sq,Sk], unless every key is
    documents: list[int] = field(default_factory=list)  # their lengths


def visible_keys(draw: Draw, flops_per_pair: int, heads: int, longest: int = 2048) -> Visible:
    kind = draw.weighted({"causal": 4, "all": 2, "step": 3, "window": 1, "packed": 2})
    batch = 1 if kind == "packed" or draw.chance(0.4) else draw.size(2, 256)
    queries = keys = draw.size(8, longest)
    if kind == "all":
        queries = draw.size(4, longest)
    if kind == "step":
        queries, keys = 1, draw.size(64, 16 * longest)
    draw.limit(flops_per_pair * batch * queries * keys, batch * queries * keys * heads)
    draw.limit(0, flops_per_pair * batch * keys / 8)  # roughly the keys' own size
    visible = Visible(kind, batch, queries, keys)
    if kind in ("all", "step"):
        visible.options = {"causal": False} if kind == "all" else {}
        return visible

    ranges = fulmen.key_ranges(
        queries, window=draw.size(4, keys // 2) if kind == "window" else None
    )
    if kind == "packed":
        length, is_even = draw.size(4, keys // 2), draw.chance(0.5)
        while (left := keys - sum(visible.documents)) > 0:
            own = length if is_even else draw.random.randint(1, 2 * length)
            visible.documents.append(min(own, left))
        offsets = torch.tensor([0, *visible.documents]).cumsum(0)
        ranges = fulmen.key_ranges(queries, cu_seqlens_q=offsets)
        visible.name = f"{len(visible.documents)} documents"
    visible.options = {} if kind == "causal" else {"key_range": ranges}
    key = torch.arange(keys)
    visible.seen = (key >= ranges[:, :1]) & (key < ranges[:, 1:])
    return visible


def selection(draw: Draw, flops_per_pair: int, width: int) -> tuple[Tensor, int]:
    """Each query's causal keys as top-k lists them, and the number of keys. A key has `width`
    channels."""
    batch = 1 if draw.chance(0.5) else draw.size(2, 64)
    queries = keys = draw.size(16, 2048)
    if draw.chance(0.3):
        queries, keys = 1, draw.size(128, 32768)
    topk = draw.size(max(4, keys // 32), keys // 2)
    draw.limit(flops_per_pair * batch * queries * topk, batch * queries * topk * width / 4)
    draw.limit(0, batch * keys * max(queries, width))
    operands = torch.randn(batch, queries, 1, 16), torch.randn(batch, keys, 16)
    return fulmen.indexer_topk(*operands, torch.ones(batch, queries, 1), topk, relu=False), keys


def gathered(x: Tensor, indices: Tensor) -> Tensor:
    """The rows `indices` [B,Sq,K] of x [B,Sk,...]."""
    first = torch.arange(0, len(x) * x.shape[1], x.shape[1])[:, None, None]
    rows = (indices.clamp_min(0) + first).flatten()
    return x.flatten(0, 1).index_select(0, rows).unflatten(0, indices.shape)


def listed(indices: Tensor, keys: int) -> Tensor:
    """Whether each key is listed, [B,Sq,Sk]."""
    table = torch.zeros(*indices.shape[:2], keys + 1, dtype=torch.bool)
    return table.scatter_(2, indices + 1, True)[..., 1:]
