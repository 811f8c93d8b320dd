"""Makes `generate` read a long prompt in chunks on a CPU, through transformers' own option.

A whole prompt's activations are fresh memory in every operator, and faulting that in takes up to a
third of a sparse model's time. A chunk's memory is reused.
"""

import copy
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from . import _compat
from ._indexers import indexers_of
from ._inputs.cache import RESERVED
from ._parallel import is_sharded

# Of a chunk's hidden states. An MLP's tensors then stay under the 32 MiB that glibc will reuse.
CHUNK_VALUES = 2304 * 1024
CHUNK_TOKENS, SHORTEST_CHUNK = 2048, 256  # at least so many in all rows together, and in each
# Any other argument may be about the whole prompt, as images and output_hidden_states are.
PLAIN_ARGUMENTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}


class ChunkedPrefill:
    """Stands in for the method of one instance."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, ids: Tensor, config: Any, given: dict[str, Any], **options: Any) -> Any:
        width = indexers_of(self.model).family.description["hidden_size"]
        size = max(max(CHUNK_VALUES // width, CHUNK_TOKENS) // len(ids), SHORTEST_CHUNK)
        is_long = ids.is_cpu and ids.shape[1] > size and config.prefill_chunk_size is None
        if is_long and self._has_same_result(given):
            config = copy.copy(config)
            config.prefill_chunk_size = size
            setattr(given["cache"], RESERVED, ids.shape[1])
        return getattr(type(self.model), _compat.PREFILL)(self.model, ids, config, given, **options)

    def _has_same_result(self, given: dict[str, Any]) -> bool:
        model, cache, indexers = self.model, given.get("cache"), indexers_of(self.model)
        ropes = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
        return (
            given.keys() <= PLAIN_ARGUMENTS
            and isinstance(cache, DynamicCache)
            and cache.get_seq_length() == 0
            and indexers.family.entrance is indexers.family.decoder
            and indexers.thread.observers is None
            and not ("dynamic" in ropes or "longrope" in ropes)  # they follow a call's length
            and not hasattr(model, "peft_config")  # aLoRA counts from a call's end
            and not is_sharded(model)  # its ranks must make equally many calls
        )
