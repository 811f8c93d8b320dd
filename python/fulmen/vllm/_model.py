"""vLLM's own models, with an indexer and sparse attention in each layer."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload.lifecycle import weight_update_active
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.mistral import MistralForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM, use_qwen2_attention

from .._format import entry
from .._format.config import new_indexer, selection_of
from ._backend import Handover
from ._layer import IndexerPages, sparse_attention_like


class WithIndexers:
    model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        if config.model_type == "qwen2":
            use_qwen2_attention(config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        settings = entry.read(config.fulmen, "config.json")[0].resolved()
        handover = Handover(selection_of(settings))
        for number in range(self.model.start_layer, self.model.end_layer):
            attention = self.model.layers[number].self_attn
            if number % settings.share_every == 0:
                name = f"{attention.attn.layer_name}.index_keys"
                attention.indexer = new_indexer(settings, config.hidden_size, None, torch.float32)
                attention.index_keys = pages = IndexerPages(name, settings, handover, vllm_config)
                attention.register_forward_pre_hook(pages.hand_over, with_kwargs=True)
            attention.attn = sparse_attention_like(attention.attn, handover, vllm_config)
            attention.attn.impl.number = number
            attention.attn.impl.is_first = number == self.model.start_layer

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        own, loaded = dict(self.named_parameters()), set()  # type: ignore[attr-defined]

        def the_rest() -> Iterator[tuple[str, Tensor]]:
            """vLLM would take an indexer's `wk` for the attention's, in Mistral's naming."""
            for name, weight in weights:
                if ".indexer." in name and name in own:  # or else it is another pipeline stage's
                    getattr(own[name], "weight_loader", default_weight_loader)(own[name], weight)
                    loaded.add(name)
                elif ".indexer." not in name and not name.startswith("layers."):  # saved indexers
                    yield name, weight

        names = super().load_weights(the_rest())  # type: ignore[misc]
        # vLLM does not check a quantised model's. An update may bring some weights at a time.
        missing = sorted(name for name in own if ".indexer." in name and name not in loaded)
        if missing and not weight_update_active():
            raise ValueError(f"fulmen.vllm: the model's files lack {missing[0]}")
        return names | loaded


class SparseLlama(WithIndexers, LlamaForCausalLM):
    pass


class SparseMistral(WithIndexers, MistralForCausalLM):
    pass


class SparseQwen(WithIndexers, Qwen3ForCausalLM):
    pass


class FulmenForCausalLM(LlamaForCausalLM):
    """The one architecture that saved models name. It gives the base's own kind of model."""

    def __new__(cls, *, vllm_config: Any, prefix: str = "") -> Any:
        kinds = {"llama": SparseLlama, "mistral": SparseMistral}
        kind = kinds.get(vllm_config.model_config.hf_config.model_type, SparseQwen)
        return kind(vllm_config=vllm_config, prefix=prefix)
