"""MiniMax-M3: each key head selects its own blocks of keys, so the heads fold into the batch."""

from typing import Any

import torch
from torch import Tensor, nn

from ...nn._candidates import Candidates
from ...nn._config import SelectionConfig
from ...nn._step import Index, Operands
from .._errors import refusal
from .._inputs.call import LayerCall
from .base import Finish
from .native import Native, with_stored


def select_no_blocks(*_: Any, **__: Any) -> tuple[None, None]:
    return None, None


def fold(x: Tensor, groups: int) -> Tensor:
    """[B,S,heads,D] as [B·groups,S,heads/groups,D]."""
    return x.unflatten(2, (groups, -1)).transpose(1, 2).flatten(0, 1)


class MiniMax(Native):
    TOPK = "index_topk_blocks"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.tokens_per_topk = self.block_size = self.config.index_block_size
        self.keep_last = self.config.index_local_blocks

    def stand_ins(self, indexers: nn.ModuleDict) -> list[tuple[nn.Module, str, Any]]:
        return [(indexer, "forward", select_no_blocks) for indexer in indexers.values()]

    def head_group(self, layer: int, q: Tensor) -> None:
        """operands() has refused sharded heads."""

    def operands(self, layer: LayerCall) -> tuple[Operands, Finish]:
        (operands, _), groups = super().operands(layer), self.config.index_n_heads
        if layer.number not in self.owners:
            return operands, None
        if super().head_group(layer.number, operands.q) is not None:
            raise refusal("a tensor-parallel plan that shards MiniMax-M3's heads")
        q, k, v = (fold(t, groups) for t in operands[:3])
        ranges = operands.key_range
        ranges = None if ranges is None else ranges.repeat_interleave(groups, 0)
        folded = operands._replace(q=q, k=k, v=v, key_range=ranges)
        return folded, lambda out: out.unflatten(0, (-1, groups)).transpose(1, 2).flatten(2, 3)

    def candidates(
        self, layer: LayerCall, operands: Operands, selection: SelectionConfig
    ) -> Candidates:
        blocks = Candidates(selection, operands.k.shape[1], operands.key_range, relu=False)
        # The blocks of a row's first document begin at key 0, under padding too.
        if (start := blocks.block_start) is not None:
            is_packed = layer.call.padding.is_packed is not None
            blocks.block_start = start.where(start > start[:, :1], 0) if is_packed else None
        return blocks

    def run_indexer(
        self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall
    ) -> Index:
        dim, groups = indexer.head_dim, indexer.num_heads
        q = indexer.q_norm(indexer.q_proj(x).unflatten(-1, (groups, dim)))
        k = indexer.k_norm(indexer.k_proj(x)[:, :, None])
        angles = (t[..., :dim] for t in layer.arguments["position_embeddings"])
        q, k = self.source.apply_rotary_pos_emb(q, k, *angles, unsqueeze_dim=2)
        # Its cache has a place for padding too.
        counts = layer.arguments["attention_mask"]
        places = counts[:, :1] + torch.arange(counts.shape[1], device=counts.device)
        k = with_stored(k[:, :, 0], places, layer)
        q = fold(q, groups)
        # The selection needs no scale, but the loss's softmax does.
        w = q.new_full(q.shape[:3], dim**-0.5, dtype=torch.float32)
        return q, k[:, None].expand(-1, groups, -1, -1).flatten(0, 1), w
