"""A layer's indexer in the engine, with the paged cache of its keys."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec, SparseCacheRole

from .._format.config import IndexerConfig, rounded
from .._library import ops
from ..nn._indexer import LightningIndexer
from ..nn._projection import Rope, projection_arguments
from ..nn._rotation import angles_at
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

    def hand_over(self, attention: Any, args: object, inputs: dict[str, Tensor]) -> None:
        """Runs before the attention module, whose back end is not given these inputs."""
        project = partial(self._project, attention.indexer, inputs["hidden_states"])
        self.handover.indexing = Indexing(project, is_wanted=True, always_selects=True)
        self.handover.positions = inputs["positions"]

    def _project(self, indexer: LightningIndexer, x: Tensor, keys_only: bool) -> Index:
        """It appends the new keys itself, and gives the whole pool."""
        batch: Batch = get_forward_context().attn_metadata[self.name]
        x, pool, config = x[None, : batch.tokens], self.kv_cache[:, 0], self.config
        rope = self.handover.shared("angles", lambda: self._angles(batch))
        arguments = projection_arguments(indexer, x, None, rope, may_widen=True)
        if arguments is not None and not config.quantize and not config.hadamard:
            q, w = ops._project_into_cache.default(*arguments, pool, batch.slots[: batch.tokens])
            return q, pool, w
        q, k, w = indexer(x.float(), rope=rope)
        pool[batch.places(pool.shape[1])] = rounded(k, x.dtype, config)[0]
        return rounded(q, x.dtype, config), pool, w

    def _angles(self, batch: Batch) -> Rope | None:
        positions, pairs = self.handover.positions[: batch.tokens], self.config.rope_dim // 2
        return angles_at(positions, pairs, self.config.rope_base, torch.float32) if pairs else None


def sparse_attention_like(dense: Any, handover: Handover, vllm_config: Any) -> Any:
    """Takes the place of vLLM's attention layer."""
    del vllm_config.compilation_config.static_forward_context[dense.layer_name]
    # With no cache_config it has no window, so that its pages live as long as the indexer's.
    sizes = dense.num_heads, dense.head_size, dense.impl.scale, dense.num_kv_heads
    layer = Attention(*sizes, prefix=dense.layer_name, attn_backend=SparseBackend)
    layer.impl.handover, layer.impl.window = handover, dense.sliding_window
    return layer
