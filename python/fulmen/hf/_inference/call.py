"""One forward pass of a model: what its layers need to know, worked out once."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from ..._tracing import is_exporting
from ...nn._rotation import angles_at
from .. import _compat
from .._errors import refusal, refuse_where
from .._peft import in_effect
from .cache import sparse_layer
from .layer import IMPLEMENTATION, LAYER, LayerCall, run_layer
from .masks import Padding, describe_batch, padding_mask_for_generate
from .step import plain_step_sizes

# The names under which these travel down the model's **kwargs.
CALL, OUTER_INPUTS = "fulmen_call", "fulmen_outer_inputs"


class Call:
    """A layer that is recomputed later gets the same Call again, and so the same selections.

    It is no dataclass, because FSDP would hand each layer a copy of one.
    """

    def __init__(self, indexers: Any, tokens: Tensor, given: dict[str, Any]) -> None:
        self.family, self.settings, self.stage = indexers.family, indexers.settings, indexers.stage
        self.observers = indexers.observers
        self.run_layer = run_layer  # which training wraps
        self.shared: dict[int, Any] = {}  # selections, by the number of the layer that made each
        reference = indexers.reference
        self.reference = reference.indexers if reference is not None and reference.runs() else None
        self.batch, self.length = tokens.shape[:2]
        self._read_cache(cache_among(given))

        positions = given.get("position_ids")
        if positions is not None and positions.dim() == 3:  # an image's axes, after the text's own
            positions = positions[0] if len(positions) == 4 else None
        self.positions = positions
        self._angles: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}
        mask, offsets = given.get("attention_mask"), given.get("cu_seq_lens_q")
        self.padding: Padding = describe_batch(
            tokens, self.past, self.is_static, mask, positions, offsets
        )
        self.family.check_batch(self.padding)
        self.step_sizes = plain_step_sizes(self, tokens)

    def _read_cache(self, cache: Any) -> None:
        self.has_cache, self.is_static = cache is not None, isinstance(cache, StaticCache)
        self.past: Any = 0
        self._offsets: dict[int, int] = {}
        if cache is None:
            return
        if not isinstance(cache, DynamicCache | StaticCache):
            raise refusal(f"a {type(cache).__name__}, rather than a DynamicCache or a StaticCache,")
        if cache.offloading:
            raise refusal("an offloaded cache")
        if is_exporting():  # the program would not hold the indexers' keys
            raise refusal("exporting a model with a cache")
        first = self.family.first_layer
        # Of a static cache this is a tensor, which the cache goes on to change in place.
        self.past = cache.get_seq_length(first) + 0
        is_packed = getattr(cache.layers[first], "is_packed", None) if len(cache) > first else None
        if is_packed is not None:
            refuse_where(is_packed, "going on from a cache of packed documents")
        if self.is_static:
            self._offsets = {
                number: cache.layers[number].get_mask_sizes(self.length)[1]
                for number in self.family.layers
                if hasattr(cache.layers[number], "max_cache_len")
            }

    def dropped(self, layer: int, keys: int) -> int:
        """How many early keys a window has dropped, where a layer is given `keys` keys."""
        return self._offsets.get(layer, 0) if self.is_static else self.past + self.length - keys

    def angles(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The cos and sin of new indexers' rotation, which is the same in every layer."""
        if (found := self._angles.get((like.device, like.dtype))) is None:
            positions, settings = self.positions, self.settings
            if positions is None:
                positions = self.past + torch.arange(self.length, device=like.device)
            dtype, pairs = torch.promote_types(like.dtype, torch.float32), settings.rope_dim // 2
            found = angles_at(positions.to(like.device), pairs, settings.rope_base, dtype)
            if not torch.compiler.is_compiling():  # a checkpointed layer may change nothing there
                self._angles[like.device, like.dtype] = found
        return found

    def indexer(self, layer: int) -> Any:
        if self.reference is not None:
            return self.reference[layer]
        return in_effect(self.family.holder(layer).indexer)  # PEFT may have put a copy there


def cache_among(arguments: dict[str, Any]) -> Any:
    """By its type, as each family has its own name for it."""
    for value in arguments.values():
        if isinstance(value, Cache):
            return value
    return None


class CallHooks:
    """They make a Call for each forward pass, and a LayerCall for each attention layer in it."""

    def __init__(self, indexers: Any) -> None:
        self.indexers, self.family = indexers, indexers.family
        self.outer_names = _argument_names(self.family.model.base_model)
        self.decoder_names = _argument_names(self.family.decoder)
        self.layer_names = {n: _argument_names(layer) for n, layer in self.family.layers.items()}

    def register(self) -> list[Any]:
        model, decoder = self.family.model, self.family.decoder
        self.family.replace(model, "create_masks_for_generate", padding_mask_for_generate)
        before: list[Any] = [(decoder, self.begin)]
        before += [(layer, self.begin_layer) for layer in self.family.layers.values()]
        if self.family.entrance is not decoder:
            before.append((model.base_model, self.pass_inputs_down))
        hooks = [module.register_forward_pre_hook(f, with_kwargs=True) for module, f in before]
        return [*hooks, decoder.register_forward_hook(self.end, with_kwargs=True)]

    def pass_inputs_down(self, model: Any, args: Any, options: dict[str, Any]) -> Any:
        """A vision-language model gives its language model embeddings, and masks of its own."""
        given = dict(zip(self.outer_names, args, strict=False)) | options
        return args, options | {OUTER_INPUTS: (given.get("input_ids"), given.get("attention_mask"))}

    def begin(self, decoder: Any, args: Any, options: dict[str, Any]) -> Any:
        given = dict(zip(self.decoder_names, args, strict=False)) | options
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if tokens is None:
            return None  # the model says so itself
        if tokens.dim() < 2:
            raise refusal("input without a batch dimension")
        if (implementation := _compat.attention_of(decoder.config)) != IMPLEMENTATION:
            raise ValueError(
                f"fulmen.hf: the model's attention was set to {implementation!r}, which would "
                f"ignore its indexers. Set it to {IMPLEMENTATION!r}, or call fulmen.hf.detach."
            )
        is_prompt = not torch.compiler.is_compiling() and tokens.shape[1] > 1
        if is_prompt and _compat.is_hooked(self.family.model):
            refuse_offloading(decoder)
        input_ids, outer_mask = given.get(OUTER_INPUTS, (given.get("input_ids"), None))
        if OUTER_INPUTS in given and isinstance(given.get("attention_mask"), dict):
            given["attention_mask"] = outer_mask
        call = Call(self.indexers, tokens, given)
        if call.observers is not None:
            call.observers.begin(call, input_ids)
        return args, options | {CALL: call}

    def begin_layer(self, module: Any, args: Any, options: dict[str, Any]) -> Any:
        if CALL not in options:
            raise refusal("calling an attention layer on its own, or without the model's **kwargs,")
        call, number = options[CALL], module.layer_idx
        given = dict(zip(self.layer_names[number], args, strict=False)) | options
        x = args[0] if args else options["hidden_states"]
        layer = LayerCall(call, module, number, x, given, cache_among(given))
        if layer.cache is not None:
            layer.cache_layer = sparse_layer(layer.cache, number, call.padding.is_packed)
        return args, self.family.layer_options(layer, options | {LAYER: layer})

    def end(self, decoder: Any, args: Any, options: dict[str, Any], output: Any) -> None:
        call = options[CALL]
        if call.observers is not None:  # a recomputed layer is not recorded again
            call.observers = call.observers._replace(recording=None)


def refuse_offloading(model: Any) -> None:
    """accelerate keeps such weights on the meta device, outside the call of their own module."""
    if any(_compat.is_offloaded(module) for module in model.modules()):
        raise refusal("a device_map that offloads weights to the CPU or the disk")


def _argument_names(module: Any) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]
