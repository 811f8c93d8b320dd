"""Attaches indexers to one model instance, and takes them off again."""

import copy
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._format import files
from .._format.config import IndexerConfig
from ..nn._config import check_stage
from . import _compat
from ._families import Family, family_of
from ._hooks import Hooks
from ._indexers import ATTRIBUTE, Indexers, attached_to, indexers_of, inner_model
from ._inputs.masks import padding_mask_for_generate
from ._long_prompts import ChunkedPrefill
from ._model_config import SparseConfig
from ._parallel import agree_on, is_sharded
from ._peft import is_peft_model
from ._products import LinearForward, plain_linears
from ._saving.adapters import fingerprint
from ._saving.methods import Methods, extend_peft_model
from ._saving.weights import StateDictHooks, checked_settings, load_into


def attach(
    model: nn.Module,
    config: IndexerConfig | None = None,
    *,
    stage: str | None = None,
    **changes: Any,
) -> Indexers:
    """Gives each attention layer of a transformers model an indexer.

    It changes only this instance. The model keeps its windows, sinks and recurrent layers, and in
    a vision-language model only the language model gets indexers. New indexers are in fp32 at
    least. A model that has its own indexers keeps them and its top-k.

    Args:
        model: A causal model, alone or inside PEFT's wrapper.
        config: The indexers' settings. The default is `IndexerConfig.recommended`.
        stage: The stage to start in. The default is `"warmup"` for new indexers, and `"sparse"` for
            a model's own.
        **changes: Settings that replace the config's, and `recommended`'s `context`.

    Returns:
        All of the indexers, as one module.

    Raises:
        ValueError: If the model has indexers attached already, or is of a type that fulmen refuses.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> indexers = fulmen.hf.attach(model, topk=16)
        >>> indexers.stage, indexers.topk
        ('warmup', 16)
    """
    if attached_to(model) is not None:
        raise ValueError("fulmen.hf: the model has indexers already; detach() removes them")
    inner = inner_model(model)
    family = family_of(inner)
    was_saved = hasattr(inner.config, "fulmen") and not isinstance(inner.config, SparseConfig)
    if family.makes_indexers and was_saved:
        raise ValueError(
            "fulmen.hf: this model was saved with indexers, which attach() would replace with "
            "random ones. Open its folder with fulmen.hf.from_pretrained."
        )
    config = family.config_with(config, {k: v for k, v in changes.items() if v is not None})
    indexers = _new_indexers(family, config, family.first_stage if stage is None else stage)
    if family.makes_indexers and is_sharded(inner):
        agree_on(indexers)
    _install(model, indexers)
    is_sparse = indexers.stage == "sparse"
    if not family.makes_indexers and is_sparse and config == family.config_with(None, {}):
        indexers.base_fingerprint = fingerprint(indexers)
    return indexers


def _new_indexers(family: Family, config: IndexerConfig, stage: str) -> Indexers:
    check_stage("fulmen.hf", stage)
    family.selection(config)  # before a model's own indexers are touched
    return Indexers(family, family.make_indexers(config), config, stage)


def _install(outer: nn.Module, indexers: Indexers) -> None:
    family, model = indexers.family, indexers.family.model
    _give_own_config(model)
    indexers.take_out_of_peft()
    family.install(indexers.layers)
    family.publish(indexers.config, indexers.stage)
    family.replace(model, "save_pretrained", Methods(model).save_pretrained)
    for part in dict.fromkeys([model, model.base_model]):  # PEFT may wrap either
        family.replace(part, "modules", Methods(part).modules)
    family.replace(model, "create_masks_for_generate", padding_mask_for_generate)
    if family.makes_indexers:
        family.replace(model, _compat.PREFILL, ChunkedPrefill(model))
    for layer in plain_linears(model):
        family.replace(layer, "forward", LinearForward(layer))
    indexers.hooks = [*Hooks(indexers).register(), *StateDictHooks(indexers).register()]
    vars(model.base_model)[ATTRIBUTE] = indexers
    for module in filter(is_peft_model, outer.modules()):
        extend_peft_model(module)


def detach(model: nn.Module) -> None:
    """Undoes `attach`, so that the model runs and saves as the plain one.

    A model's own indexers stay, with what they have learnt.

    Args:
        model: A model with indexers attached.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> indexers = fulmen.hf.attach(model)
        >>> fulmen.hf.detach(model)
        >>> any("indexer" in name for name in model.state_dict())
        False
    """
    indexers = indexers_of(model)
    inner = indexers.family.model
    for hook in indexers.hooks:
        hook.remove()
    indexers.family.remove()
    del vars(inner.base_model)[ATTRIBUTE]
    if indexers.was_opened_sparse:  # so an adapter must not name that folder as its base
        inner.name_or_path = ""
        for adapter in getattr(model, "peft_config", {}).values():
            adapter.base_model_name_or_path = None


def load(model: nn.Module, folder: str | os.PathLike[str]) -> Indexers:
    """Attaches the indexers that `Indexers.save` wrote, or loads them into the attached ones.

    The saved settings come with the weights.

    Args:
        model: A model of the shape that they were trained on.
        folder: Where they were saved.

    Returns:
        The model's indexers.

    Raises:
        ValueError: If the files are damaged, for another model, or in a newer format. The model is
            then left as it was.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> fulmen.hf.attach(model, topk=16).save("my-indexers")
        >>> fulmen.hf.detach(model)
        >>> fulmen.hf.load(model, "my-indexers").topk
        16
    """
    return restore(model, *files.read(Path(folder)), source=str(folder))


def restore(
    model: nn.Module, saved: dict[str, Any], tensors: dict[str, Tensor] | None, source: str
) -> Indexers:
    """`saved` is as Indexers.saved_form gives it. No `tensors` keep a model's own indexers."""
    attached = attached_to(model)
    family = attached.family if attached else family_of(inner_model(model))
    config, stage = checked_settings(family, attached, saved, tensors, source)
    indexers = attached or _new_indexers(family, config, stage)
    load_into(indexers, config, stage, tensors)
    if not attached:
        _install(model, indexers)
    return indexers


def _give_own_config(model: Any) -> None:
    """Models built from one config share it, and would share what fulmen writes there."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]
