"""An attention back end that reads vLLM's pages in place."""

import copy
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..nn._candidates import Candidates
from ..nn._config import SelectionConfig
from ..nn._step import Indexing, Operands, Selection, sparse_step

WORKSPACE_KIB = 768 * 1024  # as in csrc/cuda/workspace.h
T = TypeVar("T")


@dataclass
class Batch:
    """One batch of prompts and decoding steps, as one cache holds it."""

    tokens: int  # any after these are padding
    longest: int
    slots: Tensor
    page_table: Tensor
    seqused_k: Tensor
    cu_seqlens_q: Tensor

    def places(self, page_size: int) -> tuple[Tensor, Tensor]:
        """Of the new tokens. Padding has slot -1, and page 0 belongs to no request."""
        slots = self.slots[: self.tokens].clamp_min(0)
        return slots // page_size, slots % page_size


@dataclass
class Handover:
    """One for a model, as its layers run in turn. vLLM would not count one kept for each layer."""

    config: SelectionConfig
    indexing: Indexing | None = None  # of the layer that is about to attend, if it has an indexer
    positions: Tensor = field(init=False)
    selection: Selection | None = None  # the latest, for the layers that share it
    # What the layers of one step share. The first computes it, and so inside any CUDA graph.
    tables: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, name: Hashable, compute: Callable[[], T]) -> T:
        if name not in self.tables:
            self.tables[name] = compute()
        return self.tables[name]


class BatchBuilder(AttentionMetadataBuilder[Batch]):
    _cudagraph_support = AttentionCGSupport.ALWAYS  # the operators read every length on the device

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Batch:
        batch = common_attn_metadata
        # Top-k's workspace follows the table's width. A graph is captured at the model's limit.
        width = -(-max(batch.max_seq_len, 1) // self.kv_cache_spec.block_size)
        return Batch(
            batch.num_actual_tokens,
            batch.max_seq_len,
            batch.slot_mapping,
            batch.block_table_tensor[: batch.num_reqs, :width],
            batch.seq_lens[: batch.num_reqs],
            batch.query_start_loc[: batch.num_reqs + 1],
        )


class SparseAttentionImpl(AttentionImpl[Batch]):
    handover: Handover
    window: int | None
    number: int  # of the layer
    is_first: bool  # of this rank

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, "auto"

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        batch, handover = attn_metadata, self.handover
        indexing, handover.indexing = handover.indexing, None
        if batch is None:  # vLLM measures the memory, and should count the operators' workspace
            kib = int(os.environ.get("FULMEN_CUDA_WORKSPACE_KIB", WORKSPACE_KIB))
            query.new_empty(kib * 1024 * query.is_cuda, dtype=torch.uint8)
            return output.zero_()
        if self.is_first:
            handover.tables.clear()
        k, v = kv_cache.transpose(1, 2).split(self.head_size, -1)
        places = handover.shared(id(batch), lambda: batch.places(k.shape[1]))
        k[places], v[places] = key[: batch.tokens], value[: batch.tokens]
        candidates = copy.copy(handover.shared(("keys", self.window), lambda: self._seen(batch)))
        candidates.seed = self.number
        operands = Operands(query[None, : batch.tokens], k, v, self.scale, candidates.key_range)
        operands = operands._replace(
            page_table=batch.page_table, seqused_k=batch.seqused_k, cu_seqlens_q=batch.cu_seqlens_q
        )
        shared = handover.selection if indexing is None else None
        step = sparse_step(operands, candidates, indexing, shared)
        handover.selection = step.selection
        output[: batch.tokens], output[batch.tokens :] = step.out[0], 0
        return output

    def _seen(self, batch: Batch) -> Candidates:
        config, ranges = self.handover.config, None
        if self.window is not None or config.tail:  # which reads no page's length
            ends = self.handover.positions[: batch.tokens] + 1
            ranges = torch.stack([(ends - (self.window or batch.longest)).clamp_min(0), ends], -1)
        return Candidates(config, batch.longest, ranges, self.window)


class SparseBackend(AttentionBackend):
    """Of attention's cache, and of the indexers'."""

    supported_dtypes = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SparseAttentionImpl]:
        return SparseAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)  # token by token, so that a block of keys is one run
