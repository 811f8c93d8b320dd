"""MiniMax-M3: each key head selects its own blocks of keys, so the heads fold into the batch."""

from typing import Any

import torch
from torch import Tensor, nn

from ...nn._candidates import Blocks
from ...nn._inference import Index
from .._errors import refusal
from .._inference.layer import LayerCall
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
        self.tokens_per_topk = self.config.index_block_size
        self.keep_last = self.config.index_local_blocks

    def stand_ins(self, indexers: Any) -> list[tuple[nn.Module, str, Any]]:
        return [(indexer, "forward", select_no_blocks) for indexer in indexers.values()]

    def head_group(self, layer: int, q: Tensor) -> None:
        """attend() has refused sharded heads."""

    def attend(self, layer: LayerCall) -> Tensor:
        number, groups = layer.number, self.config.index_n_heads
        if number not in self.owners:
            return super().attend(layer)
        if super().head_group(number, layer.qkv[0]) is not None:
            raise refusal("a tensor-parallel plan that shards MiniMax-M3's heads")
        qkv, ranges = [fold(t, groups) for t in layer.qkv], layer.visible(None)
        ranges = None if ranges is None else ranges.repeat_interleave(groups, 0)
        padding, start = layer.call.padding, None
        # The blocks of a row's first document begin at key 0, under padding too.
        if padding.is_packed is not None and ranges is not None:
            start = ranges[..., 0]
            start = start.where(start > start[:, :1], 0)
        size, keys = self.tokens_per_topk, qkv[1].shape[1]
        longest = padding.max_keys if start is None else None
        blocks = Blocks(ranges, longest, keys, size, start=start, relu=False)
        out = self.run(layer, qkv, ranges, blocks)
        return out.unflatten(0, (-1, groups)).transpose(1, 2).flatten(2, 3)

    def run_indexer(self, indexer: Any, x: Tensor, q_input: Any, layer: LayerCall) -> Index:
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
