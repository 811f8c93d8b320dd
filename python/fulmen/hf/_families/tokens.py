"""Indexers with one key for each token: DeepSeek-V3.2's, and those that follow it."""

from typing import Any

import torch
from torch import Tensor

from ...nn._step import Index
from .._inputs.call import LayerCall
from .native import Native, head_weights, rounded_for, with_stored


class Deepseek(Native):
    ROTATION, ROTATES_LAST = "apply_rotary_pos_emb", False

    def queries(self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall) -> Tensor:
        return indexer.wq_b(q_input).unflatten(-1, (indexer.n_heads, -1))

    def run_indexer(
        self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall
    ) -> Index:
        q = self.queries(indexer, x, q_input, layer)
        k = indexer.k_norm(indexer.wk(x).to(indexer.k_norm.weight.dtype)).to(q.dtype)[:, :, None]
        if getattr(indexer, "use_rope", True):
            q, k = self.rotated(indexer, q, k, layer.arguments["position_embeddings"])
        w = head_weights(indexer.weights_proj, x, q)
        return q, self.all_keys(k[:, :, 0], layer), w

    def rotated(self, indexer: Any, q: Tensor, k: Tensor, angles: Any) -> tuple[Tensor, ...]:
        first = indexer.head_dim - indexer.qk_rope_head_dim if self.ROTATES_LAST else 0
        end, rotate = first + indexer.qk_rope_head_dim, getattr(self.source, self.ROTATION)
        turned = rotate(q[..., first:end], k[..., first:end], *angles, unsqueeze_dim=2)
        return tuple(
            torch.cat([x[..., :first], part.to(x.dtype), x[..., end:]], -1)
            for x, part in zip((q, k), turned, strict=True)
        )

    def all_keys(self, k: Tensor, layer: LayerCall) -> Tensor:
        """The cache holds them without the left padding, and attention's keys with it."""
        counts, padding = layer.arguments["attention_mask"], layer.call.padding.left
        if layer.cache is None or counts.dim() == 1:  # packed, which has no next step
            return rounded_for(layer, k)
        compact = self.source.prepare_indexer_keys(k, counts)
        known = with_stored(compact, counts, layer)
        if padding is None or (not torch.compiler.is_compiling() and not padding.any()):
            return known
        places = torch.arange(known.shape[1], device=k.device) - padding.to(k.device)
        return known.gather(1, places.clamp_min(0)[..., None].expand_as(known))


class InterleavedDeepseek(Deepseek):
    ROTATION = "apply_rotary_pos_emb_interleave"


class Hunyuan(InterleavedDeepseek):
    ROTATES_LAST = True


class MistralLarge4(InterleavedDeepseek):
    def queries(self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall) -> Tensor:
        q = indexer.wq_b(indexer.q_input_norm(x)).unflatten(-1, (indexer.n_heads, -1))
        return indexer.softmax_scaling(q, layer.arguments["position_ids"], head_dim_first=False)
