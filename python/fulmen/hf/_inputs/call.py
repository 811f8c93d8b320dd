"""One call of a model, and of one of its attention layers: what they were given."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache, StaticLayer

from ..._format.config import IndexerConfig
from ..._tracing import is_exporting
from ...nn._rotation import angles_at
from ...nn._step import Operands
from .._errors import refusal, refuse_where
from .cache import SparseLayer
from .masks import describe_batch

# The names under which the two travel down the model's **kwargs.
CALL, LAYER = "fulmen_call", "fulmen_layer"


class ModelCall:
    """It is no dataclass, because FSDP would hand each layer a copy of one."""

    def __init__(
        self,
        tokens: Tensor,
        given: dict[str, Any],
        config: IndexerConfig,
        stage: str,
        layers: list[int],
    ) -> None:
        self.config, self.stage = config, stage
        self.batch, self.length = tokens.shape[:2]
        self._read_cache(cache_among(given), layers)
        positions = given.get("position_ids")
        if positions is not None and positions.dim() == 3:  # an image's axes, after the text's own
            positions = positions[0] if len(positions) == 4 else None
        self.positions: Tensor | None = positions
        self._angles: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}
        mask, offsets = given.get("attention_mask"), given.get("cu_seq_lens_q")
        self.padding = describe_batch(tokens, self.past, self.is_static, mask, positions, offsets)

    def _read_cache(self, cache: Any, layers: list[int]) -> None:
        self.has_cache, self.is_static = cache is not None, isinstance(cache, StaticCache)
        self.past: int | Tensor = 0
        self.room = 0  # for keys, in the largest layer of a static cache
        self._offsets: dict[int, int] = {}
        if cache is None:
            return
        if not isinstance(cache, DynamicCache | StaticCache):
            raise refusal(f"a {type(cache).__name__}, rather than a DynamicCache or a StaticCache,")
        if cache.offloading:
            raise refusal("an offloaded cache")
        if is_exporting():  # the program would not hold the indexers' keys
            raise refusal("exporting a model with a cache")
        first = layers[0]
        # Of a static cache this is a tensor, which the cache goes on to change in place.
        self.past = cache.get_seq_length(first) + 0
        is_packed = getattr(cache.layers[first], "is_packed", None) if len(cache) > first else None
        if is_packed is not None:
            refuse_where(is_packed, "going on from a cache of packed documents")
        for number in layers if self.is_static else ():
            if isinstance(layer := cache.layers[number], StaticLayer):
                self._offsets[number] = layer.get_mask_sizes(self.length)[1]
                self.room = max(self.room, layer.max_cache_len)

    def dropped(self, layer: int, keys: int) -> int | Tensor:
        """How many early keys a window has dropped, where a layer is given `keys` keys."""
        return self._offsets.get(layer, 0) if self.is_static else self.past + self.length - keys

    def angles(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The cos and sin of new indexers' rotation, which is the same in every layer."""
        if (found := self._angles.get((like.device, like.dtype))) is None:
            positions, config = self.positions, self.config
            if positions is None:
                positions = self.past + torch.arange(self.length, device=like.device)
            dtype, pairs = torch.promote_types(like.dtype, torch.float32), config.rope_dim // 2
            found = angles_at(positions.to(like.device), pairs, config.rope_base, dtype)
            if not torch.compiler.is_compiling():  # a checkpointed layer may change nothing there
                self._angles[like.device, like.dtype] = found
        return found


@dataclass
class LayerCall:
    """The attention function is given neither the layer's input nor the cache, so a hook sends this
    down the layer's **kwargs."""

    call: ModelCall
    module: Any
    number: int
    x: Tensor
    arguments: dict[str, Any]
    cache: Any
    cache_layer: SparseLayer | None
    q_input: Tensor | None = None  # the query's latent, which a layer hands to its own indexer
    # What the attention function is given.
    operands: Operands = field(init=False)
    mask: Tensor | None = None

    @property
    def dropped(self) -> int | Tensor:
        return self.call.dropped(self.number, self.operands.k.shape[1])


def argument_names(module: Any) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def cache_among(arguments: dict[str, Any]) -> Any:
    """By its type, as each family has its own name for it."""
    for value in arguments.values():
        if isinstance(value, Cache):
            return value
    return None
