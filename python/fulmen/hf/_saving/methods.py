"""Stand-ins for the methods that save and resume a model instance, or its PEFT wrapper."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .. import _compat, _peft
from .._errors import refusal
from .._parallel import is_sharded
from . import files
from .adapters import has_sparse_adapter, mixed_folder, save_adapters


class Methods:
    def __init__(self, model: Any) -> None:
        self.model = model

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        from .._attach import attachment_of, inner_model  # which installs these

        model, attachment = self.model, attachment_of(self.model)
        method = type(model).save_pretrained
        given = inspect.signature(method).bind(model, *args, **options).arguments
        save, folder = partial(method, model, *args, **options), Path(given["save_directory"])
        is_writer = given.get("is_main_process", True)
        is_writer = is_writer and not (is_sharded(inner_model(model)) and dist.get_rank() > 0)
        if attachment is not None:
            attachment.indexers.objective.check_optimizer()

        if _peft.is_peft_model(model):
            names = given.get("selected_adapters") or model.peft_config
            folders = [folder if name == "default" else folder / name for name in names]
            return save_adapters(attachment, folders, is_writer, save)
        if _compat.has_injected_adapters(model):
            if given.get("push_to_hub"):  # it would upload before the indexers are added
                raise refusal("push_to_hub=True for an adapter, rather than model.push_to_hub,")
            return save_adapters(attachment, [folder], is_writer, save)
        if has_sparse_adapter(folder):
            raise mixed_folder(folder)
        # So that from_pretrained knows that the weights are newer than the indexers beside them.
        if (folder / files.SETTINGS).exists():
            older = files.digest((folder / files.SETTINGS).read_bytes())
            model.config.fulmen = model.config.fulmen | {"older_indexers": older}
        try:
            save()
        finally:
            model.config.fulmen.pop("older_indexers", None)

    def load_adapter(self, model_id: str, adapter_name: str, *args: Any, **options: Any) -> Any:
        """As a Trainer's resuming calls it."""
        from .._attach import load

        result = type(self.model).load_adapter(self.model, model_id, adapter_name, *args, **options)
        folder = Path(model_id, options.get("subfolder") or "")
        if adapter_name in self.model.active_adapters and (folder / files.SETTINGS).exists():
            load(self.model, folder)
        return result


def follow(peft_model: Any) -> None:
    methods = Methods(peft_model)
    vars(peft_model).update(
        save_pretrained=methods.save_pretrained, load_adapter=methods.load_adapter
    )
