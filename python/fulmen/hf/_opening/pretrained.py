"""Opens a checkpoint with its indexers."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..._format import entry
from ..._format.folders import (
    ADAPTER_CONFIG,
    is_adapter,
    newer_indexers,
    optional_file,
    refuse_unfinished,
    saved_indexers,
)
from .. import _compat
from .._attach import attach, load
from .._families import IMPLEMENTATION, family_of
from .._indexers import attached_to, indexers_of, inner_model
from .._model_config import MODEL_TYPE, plain_copy
from .._saving.adapters import TYPE_SUFFIX, fingerprint
from .stored_indexers import restore_from_weights

HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# A config has these too, but they are the loader's to apply.
LOADER_OPTIONS = ("dtype", "torch_dtype", "quantization_config", "distributed_config")


def from_pretrained(
    folder: str | os.PathLike[str], *, topk: int | None = None, **options: Any
) -> Any:
    """Opens a sparse model with its indexers attached.

    Args:
        folder: A folder or a hub name, as written by `save_pretrained`, a Trainer, PEFT or
            `fulmen convert`.
        topk: Replaces the saved top-k.
        **options: They go to transformers. For an adapter, `is_trainable` goes to PEFT, and
            `base_model` is a folder or a loaded model to use in place of the one that it names.

    Returns:
        The model, which for an adapter is a `PeftModel`.

    Raises:
        ValueError: If the model was saved without indexers, and has none of its own.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> indexers = fulmen.hf.attach(model, topk=16, stage="sparse")
        >>> model.save_pretrained("my-model")
        >>> fulmen.hf.indexers_of(fulmen.hf.from_pretrained("my-model", topk=32)).topk
        32
    """
    result = open_model(os.fspath(folder), **options)
    model = result[0] if isinstance(result, tuple) else result
    if attached_to(model) is None:
        if family_of(inner_model(model)).makes_indexers:
            raise ValueError(
                f"fulmen.hf: {folder} was saved without indexers. fulmen.hf.attach gives a model "
                "new ones, and `fulmen convert` trains them."
            )
        attach(model)
    return _with_topk(result, topk)


def open_model(name: str, kind: Any = None, **options: Any) -> Any:
    """With the indexers that it was saved with, if any. `kind` defaults to its saved class."""
    refuse_unfinished(name)
    hub = _hub_options(options)
    if is_adapter(name, hub):
        return _open_adapter(name, kind, options)
    rest = {key: options.pop(key) for key in LOADER_OPTIONS if key in options}
    rest |= {key: options[key] for key in ("trust_remote_code", "gguf_file") if key in options}
    config = options.pop("config", None)
    if config is None:
        config, options = _read_config(name, hub, options)
    saved: Any = getattr(config, "fulmen", None)
    is_named = isinstance(saved, dict) and "base_architectures" in saved
    names = (saved["base_architectures"] if is_named else config.architectures) or [""]
    kind = kind or getattr(transformers, str(names[0]), transformers.AutoModelForCausalLM)
    return _open_weights(kind, name, config, **options | rest | hub)


def open_with_config(
    auto_class: Any, name: Any, config: Any, *args: Any, topk: int | None = None, **options: Any
) -> Any:
    """For an Auto class, which has read the config and applied its options to it."""
    name = os.fspath(name)
    options.pop(_compat.FROM_AUTO, None)  # the Auto class is called again, and adds it again
    adapter = (options.pop("adapter_kwargs", None) or {}).get(_compat.ADAPTER_PATH)
    if adapter is not None and os.fspath(adapter) != name:  # `name` is its base, as is the config
        wants_report = options.pop("output_loading_info", False)
        base = _open_weights(auto_class, name, config, *args, **options)
        options = {"base_model": base, "output_loading_info": wants_report} | _hub_options(options)
        options.pop("revision", None)
        return _with_topk(_open_adapter(os.fspath(adapter), auto_class, options), topk)
    if config is not None and not is_adapter(name, _hub_options(options)):
        return _with_topk(_open_weights(auto_class, name, config, *args, **options), topk)
    if config is not None:  # of an adapter's folder, so the base model needs its options again
        saved = vars(transformers.AutoConfig.from_pretrained(name, **_hub_options(options)))
        changed = {k: v for k, v in vars(config).items() if k[0] != "_" and saved.get(k) != v}
        options = changed | options
    return _with_topk(open_model(name, auto_class, **options), topk)


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}


def _with_topk(result: Any, topk: int | None) -> Any:
    if topk is not None:
        indexers_of(result[0] if isinstance(result, tuple) else result).topk = topk
    return result


def _read_config(name: str, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """And the options that are not the config's."""
    fields = transformers.PreTrainedConfig.get_config_dict(name, **hub)[0]
    saved = fields["fulmen"] if fields.get("model_type") == MODEL_TYPE else {}
    code = (saved.get("base_auto_map") or {}).get("AutoConfig")
    if not (code and options.get("trust_remote_code")):
        return transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **options)
    kind: Any = get_class_from_dynamic_module(code, name, **hub)
    kind.register_for_auto_class()
    fields["model_type"] = saved["base_type"]
    return kind.from_dict(fields, return_unused_kwargs=True, name_or_path=name, **options)


def _open_weights(kind: Any, name: str, config: Any, *args: Any, **options: Any) -> Any:
    hub, saved = _hub_options(options), getattr(config, "fulmen", None)
    source = f"the fulmen entry in {name}'s config.json"
    if saved is not None:
        entry.read(saved, source)  # before the weights are read
    config, wants_report = plain_copy(config), options.pop("output_loading_info", False)
    if _compat.attention_of(config) == IMPLEMENTATION:  # as TRL asks for its reference model
        _compat.set_attention_of(config, None)

    verbosity = transformers.logging.get_verbosity()
    if saved is not None:  # its report would list the indexers' tensors as unexpected
        transformers.logging.set_verbosity_error()
    try:
        model, report = kind.from_pretrained(
            name, *args, config=config, output_loading_info=True, **options
        )
    finally:
        transformers.logging.set_verbosity(verbosity)

    if newer := newer_indexers(name, saved, hub):
        indexers = load(model, newer)
        if saved is not None and not indexers.family.makes_indexers:
            own_topk = indexers.family.config_with(None, {}).topk
            indexers.topk = indexers.topk if own_topk == saved["topk"] else own_topk
    elif saved is not None:
        restore_from_weights(model, name, saved, source, options, hub)
    if saved is not None:
        report["unexpected_keys"] = {k for k in report["unexpected_keys"] if ".indexer." not in k}
        for key in ("missing_keys", "unexpected_keys"):
            if report[key]:
                transformers.logging.get_logger("transformers.modeling_utils").warning(
                    f"{name} has {key.replace('_', ' ')}: {sorted(report[key])}"
                )
    if attached := attached_to(model):
        attached.was_opened_sparse = not attached.family.opens_plainly(
            attached.config, attached.stage
        )
        if saved and saved["format_version"] > 1 and not newer and attached.topk == saved["topk"]:
            attached.base_fingerprint = fingerprint(attached)
    return (model, report) if wants_report else model


def _open_adapter(name: str, kind: Any, options: dict[str, Any]) -> Any:
    import peft

    hub = _hub_options(options)
    fields = json.loads(Path(str(optional_file(name, ADAPTER_CONFIG, hub))).read_bytes())
    fields["peft_type"] = fields["peft_type"].removesuffix(TYPE_SUFFIX)
    config = peft.PeftConfig.from_peft_type(**fields)
    base = options.pop("base_model", None) or config.base_model_name_or_path
    if not base:
        raise ValueError(
            f"fulmen.hf: the adapter in {name} does not name its base model. Pass base_model=, "
            "with a folder or a model."
        )
    wants_report = options.pop("output_loading_info", False)
    is_trainable, folder = options.pop("is_trainable", False), saved_indexers(name, hub)
    options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    if not isinstance(base, torch.nn.Module):
        base = open_model(os.fspath(base), kind, **options, revision=config.revision)
    if folder:  # first too, since the adapter may have weights for them
        load(base, folder)
    model = peft.PeftModel.from_pretrained(
        base, name, config=config, is_trainable=is_trainable, **hub
    )
    if folder:
        load(model, folder).requires_grad_(is_trainable)
    report: Any = {"missing_keys": set(), "unexpected_keys": set()}  # PEFT has reported its own
    return (model, report) if wants_report else model
