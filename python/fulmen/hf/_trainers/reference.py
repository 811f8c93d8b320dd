"""Gives a trainer's reference model the policy's sparse attention, as it was at the start."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..._format.config import FIXED
from .. import _compat
from .._attach import restore
from .._indexers import Indexers, attached_to, indexers_of, inner_model
from .._peft import copy_of, is_peft_model


class OwnReference:
    """Under PEFT the reference is the policy itself, without its adapter or with TRL's "ref"."""

    def __init__(self, peft_model: Any, indexers: Indexers) -> None:
        self.peft_model = peft_model
        self.indexers = {
            int(number): copy_of(indexer).requires_grad_(False)
            for number, indexer in indexers.layers.items()
        }

    def __call__(self) -> dict[int, nn.Module] | None:
        model = self.peft_model
        runs = _compat.are_adapters_disabled(model) or model.active_adapter == "ref"
        return self.indexers if runs else None


def prepare_reference(trainer: Any) -> None:
    indexers, reference = indexers_of(trainer.model), getattr(trainer, "ref_model", None)
    if reference is None:
        if hasattr(trainer, "ref_model") and is_peft_model(trainer.model):
            indexers.reference = OwnReference(trainer.model, indexers)
        return
    twin = attached_to(reference)
    # TRL opens the policy's folder again, whose indexers may be older.
    if twin is None or inner_model(reference).name_or_path == indexers.family.model.name_or_path:
        twin = restore(reference, indexers.saved_form(), indexers.weights_in_effect(), "the policy")
    twin.requires_grad_(False).track_loss = False


def match_reference(trainer: Any, indexers: Indexers) -> None:
    """The policy's stage and top-k may change between steps."""
    twin = attached_to(getattr(trainer, "ref_model", None))
    if twin is not None:
        config = replace(indexers.config, **{name: getattr(twin.config, name) for name in FIXED})
        if (twin.config, twin.stage) != (config, indexers.stage):
            twin.configure(config, indexers.stage)
