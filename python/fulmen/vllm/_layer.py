"""A layer's selection in the engine: project, append to the indexer's pages, select."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec, SparseCacheRole

from ..hf import IndexerConfig
from ..nn._candidates import tokens_or_blocks
from ..nn._indexer import as_served
from ..nn._inference import select
from ..nn._mask import Mask
from ._backend import SparseBackend

WORKSPACE_KIB = 768 * 1024  # as in csrc/cuda/workspace.h


class LatestSelection:
    """One for a model, as its layers run in turn. vLLM would not count one kept for each layer."""

    mask = Mask()


class Selector(nn.Module, AttentionLayerBase):
    """It owns the paged cache of one indexer's keys, which is declared as DeepSeek's is."""

    def __init__(
        self,
        name: str,
        settings: IndexerConfig,
        window: int | None,
        latest: LatestSelection,
        vllm_config: Any,
    ) -> None:
        super().__init__()
        self.name, self.settings, self.window, self.latest = name, settings, window, latest
        self.kv_cache = torch.tensor([])
        vllm_config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[SparseBackend]:
        return SparseBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,  # each rank has the whole indexer
            head_size=self.settings.head_dim,
            dtype=vllm_config.model_config.dtype,
            cache_role=SparseCacheRole.INDEXER,
        )
        return FullAttentionManager.layer_config(spec)

    def select(self, attention: Any, args: Any, inputs: dict[str, Tensor]) -> None:
        """Runs before the attention module, for each layer that it serves."""
        steps, settings, x = (
            get_forward_context().attn_metadata,
            self.settings,
            inputs["hidden_states"],
        )
        if steps is None:  # vLLM measures the memory, and should count the operators' workspace
            if x.is_cuda:
                kib = int(os.environ.get("FULMEN_CUDA_WORKSPACE_KIB", WORKSPACE_KIB))
                x.new_empty(kib * 1024, dtype=torch.uint8)
            return
        step = steps[self.name]
        positions = inputs["positions"][: step.tokens]
        q, k, w = attention.indexer(x[None, : step.tokens].float(), positions=positions)
        q, k = (as_served(t.to(x.dtype), settings.quantize, settings.hadamard) for t in (q, k))
        pool, ranges = self.kv_cache[:, 0], None
        step.write(pool, k[0])
        if self.window is not None:
            ranges = torch.stack([(positions + 1 - self.window).clamp_min(0), positions + 1], -1)
        among, topk = tokens_or_blocks(settings, ranges, self.window, step.longest)
        selected = select((q, pool, w), among, topk, pages=step.pages, keys=step.longest)
        self.latest.mask = among.attended(selected)


def sparse_attention_like(dense: Any, latest: LatestSelection, vllm_config: Any) -> Any:
    """Takes the place of vLLM's attention layer."""
    del vllm_config.compilation_config.static_forward_context[dense.layer_name]
    # With no cache_config it has no window, so that its pages live as long as the indexer's.
    sizes = dense.num_heads, dense.head_size, dense.impl.scale, dense.num_kv_heads
    layer = Attention(*sizes, prefix=dense.layer_name, attn_backend=SparseBackend)
    layer.impl.latest = latest
    return layer
