"""Stand-ins for the methods that save and resume a model instance, or its PEFT wrapper."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._format import files
from ..._format.folders import ADAPTER_CONFIG, mixed_folder
from .. import _compat
from .._errors import refusal
from .._indexers import attached_to, inner_model
from .._parallel import is_sharded
from .._peft import is_peft_model
from .adapters import save_adapters
from .weights import checked_settings, load_into


class Methods:
    def __init__(self, model: Any) -> None:
        self.model = model

    def modules(self, *args: Any, **options: Any) -> Iterator[nn.Module]:
        """PEFT may wrap a sparse model at any time, and nothing in that model leads to its wrapper.
        This call is where the model learns of it, with no hook on other models."""
        if not torch.compiler.is_compiling() and (wrapper := _compat.peft_model_in_construction()):
            extend_peft_model(wrapper)
        return type(self.model).modules(self.model, *args, **options)

    def save_pretrained(self, save_directory: str | Path, *args: Any, **options: Any) -> None:
        model, indexers, folder = self.model, attached_to(self.model), Path(save_directory)
        method = type(model).save_pretrained
        given = inspect.signature(method).bind(model, folder, *args, **options).arguments
        is_follower = is_sharded(inner_model(model)) and torch.distributed.get_rank() > 0
        is_writer = given.get("is_main_process", True) and not is_follower
        if indexers is not None:
            indexers.training_check.check(is_final=True)

        def save(path: Path) -> None:
            method(model, str(path), *args, **options)

        if is_peft_model(model) or _compat.has_injected_adapters(model):
            if given.get("push_to_hub"):  # it would upload before the indexers are added
                raise refusal("push_to_hub=True for an adapter, rather than model.push_to_hub,")
            save_adapters(indexers, folder, is_writer, save)
            return
        if (folder / files.SETTINGS).exists():
            is_adapter = (folder / ADAPTER_CONFIG).exists()
            raise mixed_folder(folder, "an adapter's indexers" if is_adapter else "saved indexers")
        # The config writes the format itself (_model_config.py).
        variant = given.get("variant")
        index = folder / ".".join(filter(None, ["model.safetensors.index", variant, "json"]))
        earlier = index.exists() and index.stat().st_mtime_ns
        save(folder)
        # transformers leaves an earlier save's single file beside new shards, and opens that one.
        if is_writer and index.exists() and index.stat().st_mtime_ns != earlier:
            single = ".".join(filter(None, ["model", variant, "safetensors"]))
            (folder / single).unlink(missing_ok=True)

    def load_adapter(self, model_id: str, adapter_name: str, *args: Any, **options: Any) -> Any:
        """As a Trainer's resuming calls it."""
        result = type(self.model).load_adapter(self.model, model_id, adapter_name, *args, **options)
        folder, indexers = Path(model_id, options.get("subfolder") or ""), attached_to(self.model)
        is_active = adapter_name in self.model.active_adapters
        if indexers is not None and is_active and (folder / files.SETTINGS).exists():
            saved, tensors = files.read(folder)
            settings = checked_settings(indexers.family, indexers, saved, tensors, str(folder))
            load_into(indexers, *settings, tensors)
        return result


def extend_peft_model(peft_model: nn.Module) -> None:
    methods = Methods(peft_model)
    vars(peft_model).update(
        save_pretrained=methods.save_pretrained, load_adapter=methods.load_adapter
    )
