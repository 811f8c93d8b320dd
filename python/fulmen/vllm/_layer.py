"""A layer's indexer in the engine, with the paged cache of its keys."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec, SparseCacheRole

from .._format.config import IndexerConfig, rounded
from ..nn._step import Index, Indexing
from ._backend import Batch, Handover, SparseBackend


class IndexerPages(nn.Module, AttentionLayerBase):
    """The cache of one indexer's keys, which is declared as DeepSeek's is."""

    def __init__(
        self, name: str, config: IndexerConfig, handover: Handover, vllm_config: Any
    ) -> None:
        super().__init__()
        self.name, self.config, self.handover = name, config, handover
        self.kv_cache = torch.tensor([])
        vllm_config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[SparseBackend]:
        return SparseBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,  # each rank has the whole indexer
            head_size=self.config.head_dim,
            dtype=vllm_config.model_config.dtype,
            cache_role=SparseCacheRole.INDEXER,
        )
        return FullAttentionManager.layer_config(spec)

    def _batch(self) -> Batch:
        return get_forward_context().attn_metadata[self.name]

    def append_index_keys(self, k: Tensor) -> Tensor:
        self._batch().write(pool := self.kv_cache[:, 0], k[0])
        return pool

    def hand_over(self, attention: Any, args: object, inputs: dict[str, Tensor]) -> None:
        """Runs before the attention module, whose back end is not given these inputs."""
        x, positions, config = inputs["hidden_states"], inputs["positions"], self.config

        def project(keys_only: bool) -> Index:
            real = slice(self._batch().tokens)
            q, k, w = attention.indexer(x[None, real].float(), positions=positions[real])
            return rounded(q, x.dtype, config), rounded(k, x.dtype, config), w

        self.handover.indexing = Indexing(project, self, is_wanted=True, always_selects=True)
        self.handover.positions = positions


def sparse_attention_like(dense: Any, handover: Handover, vllm_config: Any) -> Any:
    """Takes the place of vLLM's attention layer."""
    del vllm_config.compilation_config.static_forward_context[dense.layer_name]
    # With no cache_config it has no window, so that its pages live as long as the indexer's.
    sizes = dense.num_heads, dense.head_size, dense.impl.scale, dense.num_kv_heads
    layer = Attention(*sizes, prefix=dense.layer_name, attn_backend=SparseBackend)
    layer.impl.handover, layer.impl.window = handover, dense.sliding_window
    return layer
