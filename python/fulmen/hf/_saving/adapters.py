"""Puts the indexers into every folder that a PEFT adapter is saved to."""

import copy
import json
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _peft
from . import files

ADAPTER_CONFIG = "adapter_config.json"
# PEFT's own loaders would leave the indexers out. They fail on an unknown type, and quote it.
TYPE_SUFFIX = " with fulmen's indexers: open it with fulmen.hf.from_pretrained"


class AdapterSaving:
    """PEFT may wrap the model at any time. It reads the state dict before it saves a config."""

    def __init__(self, indexers: Any) -> None:
        self.indexers = indexers
        self.base: Any = None  # what the base model's folder gives by itself
        self.gathered: Any = None

    def register(self) -> list[Any]:
        return [self.indexers.family.decoder.register_state_dict_pre_hook(self.before_saving)]

    def note_base(self) -> None:
        self.base = self._fingerprint()

    def follow(self, outer: Any) -> None:
        """Makes a PEFT model load the indexers with its adapter, as a Trainer's resuming does."""
        for module in outer.modules():
            if _peft.is_peft_model(module):
                self.indexers.family.replace(module, "load_adapter", _LoadAdapter(module))

    def before_saving(self, *_: Any) -> None:
        configs = getattr(self.indexers.family.model, "peft_config", {}).values()
        for config in configs:
            vars(config)["save_pretrained"] = _SaveAdapter(config, self)
        # Every rank takes part in gathering sharded weights, and only one saves.
        if configs and any(isinstance(p, DTensor) for p in self.indexers.parameters()):
            self.gathered = _peft.weights_in_effect(self.indexers)

    def save(self, folder: Path) -> None:
        indexers, model = self.indexers, self.indexers.family.model
        weights, self.gathered = self.gathered or _peft.weights_in_effect(indexers), None
        files.write(folder, indexers.saved_form(), weights)
        if self.base is not None and self.base == self._fingerprint():
            return
        fields = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        fields["peft_type"] += TYPE_SUFFIX
        (folder / ADAPTER_CONFIG).write_text(json.dumps(fields, indent=2), "utf-8")
        if not has_model_weights(folder):  # this leads the Auto classes to fulmen
            config = copy.copy(model.config)
            config.architectures = [type(model).__name__]
            config.fulmen = model.config.fulmen | {"opens_plainly": False}
            config.to_json_file(folder / "config.json")

    @torch.no_grad()
    def _fingerprint(self) -> Any:
        indexers = self.indexers
        if any(isinstance(p, DTensor) or p.is_meta for p in indexers.parameters()):
            return None
        weights = _peft.weights_in_effect(indexers).values()
        return indexers.saved_form(), [files.digest(_bytes(t)) for t in weights]


def _bytes(weight: torch.Tensor) -> Any:
    """In fp32, so that widening a model's own indexers is no change."""
    return weight.detach().to("cpu", torch.float32).contiguous().numpy()


def has_model_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


class _SaveAdapter:
    """Stands in for one PEFT config's save_pretrained. A copy of the config does without it."""

    def __init__(self, config: Any, saving: AdapterSaving | None = None) -> None:
        self.config, self.saving = config, saving and weakref.ref(saving)

    def __reduce__(self) -> Any:
        return _SaveAdapter, (self.config,)

    def __call__(self, save_directory: str, **options: Any) -> None:
        type(self.config).save_pretrained(self.config, save_directory, **options)
        saving = self.saving and self.saving()
        if saving and saving.indexers.family.is_installed:
            saving.save(Path(save_directory))


class _LoadAdapter:
    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, model_id: str, adapter_name: str, *args: Any, **options: Any) -> Any:
        from .._attach import load  # which attaches, and so imports this file

        result = type(self.model).load_adapter(self.model, model_id, adapter_name, *args, **options)
        if adapter_name in self.model.active_adapters and Path(model_id, files.SETTINGS).exists():
            load(self.model, model_id)
        return result


def read_adapter_config(path: str) -> Any:
    import peft

    fields = json.loads(Path(path).read_bytes())
    fields["peft_type"] = fields["peft_type"].removesuffix(TYPE_SUFFIX)
    return peft.PeftConfig.from_peft_type(**fields)
