"""The hooks on a model instance, in the order in which a forward pass meets them.

After `begin_layer` the layer's own forward updates its cache, and then calls forward_pass.py.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._tracing import is_exporting
from ..nn._compiled_gradients import when_compiled
from ..nn._data_parallel import show_to_running_fsdp
from . import _compat
from ._errors import refusal
from ._families import IMPLEMENTATION, refuse_offloading
from ._forward.forward_pass import ForwardPass
from ._forward.fused_step import fused_step_for
from ._forward.layer_losses import LayerLosses
from ._forward.total_loss import CountedOnce, share_of_labels
from ._indexers import Indexers
from ._inputs.cache import IS_LATENT, sparse_layer
from ._inputs.call import CALL, LAYER, LayerCall, argument_names, cache_among

OUTER_INPUTS = "fulmen_outer_inputs"
Arguments = tuple[Any, ...]
Options = dict[str, Any]


class Hooks:
    def __init__(self, indexers: Indexers) -> None:
        self.indexers, self.family = indexers, indexers.family
        self.model_names = argument_names(self.family.model)
        self.outer_names = argument_names(self.family.model.base_model)
        self.decoder_names = argument_names(self.family.decoder)
        self.layer_names = {n: argument_names(layer) for n, layer in self.family.layers.items()}

    def register(self) -> list[RemovableHandle]:
        model, decoder = self.family.model, self.family.decoder
        before: list[Any] = [(decoder, self.begin)]
        before += [(layer, self.begin_layer) for layer in self.family.layers.values()]
        if self.family.entrance is not decoder:
            before.append((model.base_model, self.pass_inputs_down))
        return [
            *(module.register_forward_pre_hook(hook, with_kwargs=True) for module, hook in before),
            # Before FSDP's own, so that it still sees the loss.
            decoder.register_forward_hook(self.end, with_kwargs=True, prepend=True),
            model.register_forward_hook(self.add_to_output, with_kwargs=True),
        ]

    def pass_inputs_down(self, model: Any, args: Arguments, options: Options) -> Any:
        """A vision-language model gives its language model embeddings, and masks of its own."""
        given = dict(zip(self.outer_names, args, strict=False)) | options
        return args, options | {OUTER_INPUTS: (given.get("input_ids"), given.get("attention_mask"))}

    def begin(self, decoder: Any, args: Arguments, options: Options) -> Any:
        indexers, family, thread = self.indexers, self.family, self.indexers.thread
        given = dict(zip(self.decoder_names, args, strict=False)) | options
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        thread.loss = thread.automatic_loss = None
        if tokens is None:
            return None  # the model says so itself
        self._check(tokens)
        input_ids, outer_mask = given.get(OUTER_INPUTS, (given.get("input_ids"), None))
        if OUTER_INPUTS in given and isinstance(given.get("attention_mask"), dict):
            given["attention_mask"] = outer_mask

        forward = ForwardPass(tokens, given, indexers.settings, indexers.stage, list(family.layers))
        family.check_batch(forward.padding)
        forward.family, forward.selection, forward.shared = family, indexers.selection, {}
        forward.reference = None if indexers.reference is None else indexers.reference()
        forward.observers = thread.observers
        if forward.observers is not None:
            forward.observers.begin(forward, input_ids)
        elif family.makes_indexers and not family.shared_owners:
            forward.fused_step = fused_step_for(forward, indexers.selection, tokens.device)
        if self._wants_loss(forward):
            if not torch.compiler.is_compiling():
                indexers.training_check.check(is_final=False)
            forward.losses = LayerLosses(forward, family.shared_owners, thread.dense_loss)
        return args, options | {CALL: forward}

    def _check(self, tokens: Tensor) -> None:
        if tokens.dim() < 2:
            raise refusal("input without a batch dimension")
        if torch.jit.is_tracing():  # a trace of a short input would stay dense
            raise refusal("torch.jit.trace, rather than torch.export,")
        if (implementation := _compat.attention_of(self.family.config)) != IMPLEMENTATION:
            raise ValueError(
                f"fulmen.hf: the model's attention was set to {implementation!r}, which would "
                f"ignore its indexers. Set it to {IMPLEMENTATION!r}, or call fulmen.hf.detach."
            )
        is_prompt = not torch.compiler.is_compiling() and tokens.shape[1] > 1
        if is_prompt and _compat.is_hooked(self.family.model):
            refuse_offloading(self.family.decoder)

    def _wants_loss(self, forward: ForwardPass) -> bool:
        track = self.indexers.track_loss
        if forward.stage == "dense" or forward.reference is not None or track is False:
            return False
        if torch.is_grad_enabled():
            return bool(track) or not is_exporting()
        return not forward.has_cache and bool(track or self.indexers.thread.is_evaluation)

    def begin_layer(self, module: Any, args: Arguments, options: Options) -> Any:
        if CALL not in options:
            raise refusal("calling an attention layer on its own, or without the model's **kwargs,")
        forward: ForwardPass = options[CALL]
        family, number = forward.family, module.layer_idx
        if family.layers.get(number) is not module:
            raise refusal("renumbering or copying layers after attach()")
        given = dict(zip(self.layer_names[number], args, strict=False)) | options
        x, cache = args[0] if args else options["hidden_states"], cache_among(given)
        held = None if cache is None else sparse_layer(cache, number, forward.padding.is_packed)
        layer = LayerCall(forward, module, number, x, given, cache, held)
        own = {LAYER: layer, IS_LATENT: family.absorbs(module)}
        return args, family.layer_options(layer, options | own)

    def end(self, decoder: Any, args: Arguments, options: Options, output: Any) -> None:
        forward: ForwardPass = options[CALL]
        if forward.observers is not None:  # a recomputed layer is not recorded again
            forward.observers = forward.observers._replace(recording=None)
        if forward.losses is None:
            return
        losses, forward.losses = forward.losses, None
        loss, check, thread = losses.mean(), self.indexers.training_check, self.indexers.thread
        if loss.requires_grad:
            show_to_running_fsdp(loss)
        if torch.is_grad_enabled() and forward.config.loss_weight != 0:
            loss = check.watch(output[0], loss, has_optimizer=thread.collected is not None)
            trained = [p for own in losses.parameters.values() for p in own]
            thread.loss_parameters = when_compiled([*trained, check.probe])
        thread.loss, automatic = CountedOnce.apply(loss, torch.compiler.is_compiling())
        if thread.collected is None:
            thread.automatic_loss = automatic
        else:
            thread.collected.append(automatic)

    def add_to_output(self, model: Any, args: Arguments, options: Options, output: Any) -> Any:
        automatic = self.indexers.thread.automatic_loss
        if automatic is None or not model.training:
            return None
        own = output[0] if isinstance(output, tuple) else output.get("loss")
        if own is None or own.dim() > 0:
            return None
        given = dict(zip(self.model_names, args, strict=False)) | options
        share = torch.as_tensor(share_of_labels(model, given, given.get("num_items_in_batch")))
        total = own + self.indexers.settings.loss_weight * automatic.to(own.device) * share.to(own)
        if isinstance(output, tuple):
            return total, *output[1:]
        output["loss"] = total
        return output
