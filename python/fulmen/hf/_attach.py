"""Attaches indexers to one model instance, and takes them off again."""

import copy
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from . import _peft
from ._config import IndexerConfig
from ._families import family_of
from ._indexers import Indexers, check_stage
from ._inference.call import CallHooks
from ._parallel import agree_on, is_sharded
from ._saving import entry, files
from ._saving.adapters import fingerprint
from ._saving.methods import Methods, follow
from ._saving.model_config import SparseConfig
from ._saving.state_dicts import StateDictVersions

ATTRIBUTE = "_fulmen_attachment"


class Attachment:
    """Everything that attach() adds to a model, so that detach() can undo it."""

    def __init__(self, outer: Any, indexers: Indexers) -> None:
        family, model = indexers.family, indexers.family.model
        _give_own_config(model)
        _peft.take_out_of(model, indexers)
        family.install(indexers.layers)
        family.publish(indexers.config, indexers.stage)
        family.replace(model, "save_pretrained", Methods(model).save_pretrained)
        self.indexers = indexers
        self.base: Any = None  # the fingerprint of what its folder gives, whoever opens that
        self.hooks = [
            *CallHooks(indexers).register(),
            *indexers.objective.register(),
            *StateDictVersions(indexers).register(),
        ]
        vars(model.base_model)[ATTRIBUTE] = self  # not as a submodule: each layer holds its own
        for module in filter(_peft.is_peft_model, outer.modules()):
            follow(module)

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.indexers.objective.is_due = False
        self.indexers.family.remove()
        del vars(self.indexers.family.model.base_model)[ATTRIBUTE]


def inner_model(model: Any) -> Any:
    """The transformers model under PEFT, DDP and compile wrappers."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), model)


def attachment_of(model: Any) -> Any:
    model = inner_model(model)
    return getattr(getattr(model, "base_model", model), "__dict__", {}).get(ATTRIBUTE)


@register_module_module_registration_hook
def _follow_peft(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT may wrap a sparse model at any time, and nothing in that model leads to its wrapper."""
    if name == "base_model" and _peft.is_peft_model(parent) and attachment_of(child) is not None:
        follow(parent)


def attached_to(model: Any) -> Indexers | None:
    return getattr(attachment_of(model), "indexers", None)


def indexers_of(model: nn.Module) -> Indexers:
    """A model's indexers, through PEFT, DDP and compile wrappers."""
    indexers = attached_to(model)
    if indexers is None:
        raise ValueError("fulmen.hf: the model has no indexers attached")
    return indexers


def attach(
    model: nn.Module,
    config: IndexerConfig | None = None,
    *,
    stage: str | None = None,
    **changes: Any,
) -> Indexers:
    """Gives each attention layer an indexer, in the "warmup" stage unless `stage` says otherwise.

    The keywords change `config`, or else IndexerConfig.recommended. A model with its own indexers
    keeps them and its top-k, and starts in the "sparse" stage.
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
    stage = family.first_stage if stage is None else stage
    check_stage(stage)
    indexers = Indexers(family, family.make_indexers(config), config, stage)
    if family.makes_indexers and is_sharded(inner):
        agree_on(indexers)
    attachment = Attachment(model, indexers)
    if not family.makes_indexers and (config, stage) == (family.config_with(None, {}), "sparse"):
        attachment.base = fingerprint(indexers)
    return indexers


def detach(model: nn.Module) -> None:
    """Undoes attach(), so that the model runs and saves as the plain one. A model's own indexers
    stay, with what they have learnt."""
    indexers_of(model)
    attachment_of(model).remove()


def load(model: nn.Module, folder: str | os.PathLike[str]) -> Indexers:
    """Attaches what Indexers.save() wrote, or loads it into the indexers that are attached.

    The saved settings come with the weights. An error leaves the model as it was.
    """
    return restore(model, *files.read(Path(folder)), source=str(folder))


def restore(model: Any, saved: Any, tensors: dict[str, Tensor] | None, source: str) -> Indexers:
    """`saved` is as Indexers.saved_form gives it. No `tensors` keep a model's own indexers."""
    attached = attached_to(model)
    family = attached.family if attached else family_of(inner_model(model))
    config, stage = entry.read(saved, source, makes_indexers=family.makes_indexers)
    check_stage(stage)
    expected = family.description | ({"share_every": attached.share_every} if attached else {})
    found = saved.get("model", family.description) | {"share_every": config.share_every}
    for key, value in expected.items():
        if found.get(key) != value:
            raise ValueError(
                f"fulmen.hf: the indexers in {source} are for another model: its {key} was "
                f"{found.get(key)!r:.40}, and this one's is {value!r}"
            )
    family.check(config)
    if tensors is not None:
        _check_shapes(tensors, family.weight_shapes(config), source)

    indexers = attached or Indexers(family, family.make_indexers(config), config, stage)
    _peft.take_out_of(family.model, indexers)
    family.reshape(indexers.layers, config)
    indexers.configure(config, stage)
    if tensors is not None:
        placed = {n: _placed_as(t, indexers.get_parameter(n)) for n, t in tensors.items()}
        indexers.load_state_dict(placed)
    if not attached:
        Attachment(model, indexers)
    return indexers


def _check_shapes(tensors: dict[str, Tensor], expected: dict[str, Any], source: str) -> None:
    for name in sorted({*tensors, *expected}):
        shape = list(tensors[name].shape) if name in tensors else None
        if shape != expected.get(name):
            raise ValueError(
                f"fulmen.hf: the indexers in {source} are for another model: {name} should have "
                f"shape {expected.get(name)}, got {shape}"
            )


def _placed_as(whole: Tensor, parameter: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor) or isinstance(whole, DTensor):
        return whole
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _give_own_config(model: Any) -> None:
    """Models built from one config share it, and would share what fulmen writes there."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]
