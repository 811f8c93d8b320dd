"""Indexers whose keys stand for pools of tokens: Qwen4's and GLM-5-Next's."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ..._ranges import block_keys, explicit_ranges
from ...nn._candidates import Candidates, Mask
from ...nn._config import SelectionConfig
from ...nn._step import Index, Operands
from .._inputs.call import LayerCall
from .native import Native, head_weights, with_stored


class Pools(Candidates):
    """Runs of `size` tokens, from a sequence's first real one. A query sees the whole pools before
    it, and `with_tail` it also attends to the tokens after the last of those."""

    can_be_dense = False

    def __init__(
        self, config: SelectionConfig, operands: Operands, size: int, pool: str, with_tail: bool
    ) -> None:
        keys = operands.k.shape[1]
        # [B,Sq,1]; a sequence has one start
        self.start, self.end = (
            explicit_ranges(operands.key_range, operands.q, keys).int().split(1, -1)
        )
        whole = (self.end - self.start) // size
        super().__init__(config, -(-keys // size) * size, torch.cat([0 * whole, whole], -1))
        self.pool_size, self.pool, self.with_tail = size, pool, with_tail

    def attended(self, selected: Tensor) -> Mask:
        size, length = self.pool_size, self.end - self.start
        pools = torch.cat([selected, length // size], -1) if self.with_tail else selected
        keys = block_keys(
            pools, size, self.keys + size, key_range=torch.cat([0 * length, length], -1)
        )
        return Mask(indices=torch.where(keys < 0, -1, keys + self.start))

    def teacher_keys(self, attn_k: Tensor) -> Tensor:
        """Without the left padding, so that pool s begins at token s · size."""
        tokens = self.start[:, 0] + torch.arange(self.keys, device=attn_k.device)
        entries = torch.arange(len(attn_k), device=attn_k.device)[:, None]
        return attn_k.detach()[entries, tokens.clamp(max=attn_k.shape[1] - 1)]

    def of_rows(self, rows: slice, q: Tensor, keys: int) -> Candidates:
        part = cast(Pools, super().of_rows(rows, q, keys))
        part.start, part.end = self.start[:, rows], self.end[:, rows]
        return part


class Pooled(Native):
    takes_packing = False
    POOL_SIZE: str  # in the model's config
    POOL: str

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.topk_unit = getattr(self.config, self.POOL_SIZE)

    def candidates(
        self, layer: LayerCall, operands: Operands, selection: SelectionConfig
    ) -> Candidates:
        with_tail = getattr(self.config, "index_kpool_always_select_tail", True)
        return Pools(selection, operands, self.topk_unit, self.POOL, with_tail)

    def pooled(self, states: Tensor, layer: LayerCall, pool: Callable[[Tensor], Tensor]) -> Tensor:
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

    def run_indexer(
        self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall
    ) -> Index:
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

    def run_indexer(
        self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall
    ) -> Index:
        q = indexer.wq_b(q_input).unflatten(-1, (indexer.n_heads, -1))
        gates = torch.nn.functional.linear(x, indexer.index_kpool_compress_gate)

        def pool(groups: Tensor) -> Tensor:
            keys, gates = groups.chunk(2, -1)
            shares = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(2)
            return (shares.to(keys.dtype) * keys).sum(2)

        states = torch.cat([indexer.k_norm(indexer.wk(x)), gates], -1)
        return q, self.pooled(states, layer, pool), head_weights(indexer.weights_proj, x, q)
