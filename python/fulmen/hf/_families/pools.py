"""Indexers whose keys stand for pools of tokens: Qwen4's and GLM-5-Next's."""

from typing import Any

import torch
from torch import Tensor

from ..._ranges import explicit_ranges
from ...nn._candidates import Candidates, Pools
from ...nn._inference import Index
from .._inference.layer import LayerCall
from .native import Native, head_weights, with_stored


class Pooled(Native):
    takes_packing = False
    POOL_SIZE: str  # in the model's config
    POOL: str

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.topk_unit = getattr(self.config, self.POOL_SIZE)

    def candidates(self, ranges: Tensor | None, layer: LayerCall) -> Candidates:
        q, keys = layer.qkv[0], layer.qkv[1].shape[1]
        with_tail = getattr(self.config, "index_kpool_always_select_tail", True)
        tokens, size = explicit_ranges(ranges, q, keys), self.topk_unit
        return Pools(tokens, -(-keys // size), size, self.POOL, with_tail)

    def pooled(self, states: Tensor, layer: LayerCall, pool: Any) -> Tensor:
        """Every key so far. `pool` makes the new ones from their tokens' [B,pools,size,states]."""
        counts, cache = layer.arguments["attention_mask"], layer.cache
        tail = None if cache is None else cache.get_compression_tail(layer.number)
        groups, tail = self.source.prepare_compression_groups(
            states, counts, group_size=self.topk_unit, tail=tail
        )
        return with_stored(pool(groups), counts, layer, self.topk_unit, tail=tail, groups=groups)


class Qwen4(Pooled):
    HEADS, HEAD_DIM, TOPK = "indexer_n_heads", "indexer_head_dim", "indexer_budget"
    POOL_SIZE, POOL = "indexer_compress_ratio", "max"

    def run_indexer(self, indexer: Any, x: Tensor, q_input: Any, layer: LayerCall) -> Index:
        cos, sin = layer.arguments["position_embeddings"]
        dim, rotate = indexer.index_head_dim, self.source.apply_rotary_pos_emb
        q, k = indexer.index_qk_proj(x).split([indexer.index_n_heads * dim, dim], -1)
        q = rotate(
            indexer.q_layernorm(q.unflatten(-1, (-1, dim))), cos=cos, sin=sin, unsqueeze_dim=2
        )

        def pool(groups: Tensor) -> Tensor:  # a pool turns as its first token does
            mean = indexer.k_layernorm(groups[..., :dim].float().mean(2).to(k.dtype))
            cos, sin = groups[:, :, 0, dim:].chunk(2, -1)
            return rotate(mean[:, :, None], cos=cos, sin=sin, unsqueeze_dim=2)[:, :, 0]

        states = torch.cat([k, *(t.expand(len(x), -1, -1) for t in (cos, sin))], -1)
        w = q.new_full(q.shape[:3], dim**-0.5, dtype=torch.float32)
        return q, self.pooled(states, layer, pool), w


class Glm5Next(Pooled):
    POOL_SIZE, POOL = "index_kpool", "sum"

    def run_indexer(self, indexer: Any, x: Tensor, q_input: Any, layer: LayerCall) -> Index:
        q = indexer.wq_b(q_input).unflatten(-1, (indexer.n_heads, -1))
        gates = torch.nn.functional.linear(x, indexer.index_kpool_compress_gate)

        def pool(groups: Tensor) -> Tensor:
            keys, gates = groups.chunk(2, -1)
            shares = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(2)
            return (shares.to(keys.dtype) * keys).sum(2)

        states = torch.cat([indexer.k_norm(indexer.wk(x)), gates], -1)
        return q, self.pooled(states, layer, pool), head_weights(indexer.weights_proj, x, q)
