"""DeepSeek-V4: compressed keys beside a window, which share one softmax with a sink."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._ranges import explicit_ranges
from ...nn._candidates import Candidates, Mask
from ...nn._config import SelectionConfig
from ...nn._step import Index, Operands, attend
from .._inputs.call import LAYER, LayerCall
from .base import Finish
from .native import Native, head_weights, with_stored


def compress_nothing(hidden_states: Tensor, q_residual: Tensor, *_: Any, **options: Any) -> Any:
    options[LAYER].q_input = q_residual
    empty = hidden_states[..., :0].detach()
    return empty.flatten(), empty.bool()  # torch.cat passes over the first


class DeepseekV4(Native):
    takes_packing = False
    INDEXED = "compressed_sparse_attention"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.tokens_per_topk = self.config.compress_rates[self.INDEXED]

    def holder(self, layer: int) -> Any:
        return self.layers[layer].compressor

    def stand_ins(self, indexers: nn.ModuleDict) -> list[tuple[nn.Module, str, Any]]:
        compressors = (layer.compressor for layer in self.layers.values())
        return [(each, "forward", compress_nothing) for each in compressors if each is not None]

    def layer_options(self, layer: LayerCall, options: dict[str, Any]) -> dict[str, Any]:
        no_mask = layer.x[:, None, :, :0].detach()  # the layer appends to it
        masks = options["attention_mask"] | {"sliding_attention": no_mask}
        return options | {"attention_mask": masks}

    def candidates(
        self, layer: LayerCall, operands: Operands, selection: SelectionConfig
    ) -> Candidates:
        return Candidates(selection, operands.k.shape[1], operands.key_range)

    def operands(self, layer: LayerCall) -> tuple[Operands, Finish]:
        window = self.visible(layer, layer.arguments["attention_mask"]["sliding_attention"])
        q, compressor = layer.operands.q, layer.module.compressor
        near = layer.operands._replace(v=layer.operands.k, key_range=window)
        if compressor is None:
            return near, None

        far, pooling = self.compress(compressor, layer.x, layer, "compressor")
        if layer.cache is not None:
            counts = layer.arguments["attention_mask"]["compression"]
            far = layer.cache.update_compressed_states(
                far,
                layer.number,
                counts,
                q.shape[1],
                compressor.compress_rate,
                "compressor",
                **pooling,
            )
        far, tokens = far[:, :, None].to(q.dtype), layer.call.padding.key_range
        if tokens is None:
            tokens = explicit_ranges(None, q, layer.call.past + q.shape[1])  # type: ignore[arg-type]
        whole = tokens.to(q.device).diff() // compressor.compress_rate
        ranges = torch.cat([torch.zeros_like(whole), whole], -1)
        beside = attend(near, Mask(window))
        return near._replace(k=far, v=far, key_range=ranges, sink=None, window=beside), None

    def compress(self, module: Any, x: Tensor, layer: LayerCall, name: str) -> tuple[Tensor, Any]:
        """The new keys of a compressor or an indexer, and what its cache keeps beside them."""
        cache, counts = layer.cache, layer.arguments["attention_mask"]["compression"]
        kv, positions, tail, groups = self.source.compress_kv(
            module.kv_proj(x),
            module.gate_proj(x),
            module.position_bias,
            counts,
            tail=None if cache is None else cache.get_compression_tail(module.layer_idx, name=name),
            overlap_groups=getattr(module, "overlap_groups", 1),
        )
        kv = self.rotated(module, module.kv_norm(kv)[:, :, None], positions)[:, :, 0]
        return kv, {"tail": tail, "groups": groups}

    def rotated(self, module: Any, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = module.rotary_emb(x, position_ids=positions, layer_type="compress")
        return self.source.apply_rotary_pos_emb(x, cos, sin, unsqueeze_dim=2)

    def run_indexer(
        self, indexer: Any, x: Tensor, q_input: Tensor | None, layer: LayerCall
    ) -> Index:
        counts = layer.arguments["attention_mask"]["compression"]
        q = indexer.q_b_proj(q_input).unflatten(-1, (indexer.num_heads, -1))
        q = self.rotated(indexer, q, layer.arguments["position_ids"])
        k, pooling = self.compress(indexer, x, layer, "indexer")
        k = with_stored(k, counts, layer, indexer.compress_rate, **pooling)
        return q, k, head_weights(indexer.scorer.weights_proj, x, q)
