"""A model's indexers as one module, with the calls that users make on them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from .._format import entry, files
from .._format.config import FIXED, ROTATION, SETTINGS, IndexerConfig
from .._format.folders import has_model_weights, mixed_folder
from ..nn._compiled_gradients import LossParameters, without_zero_gradients
from ..nn._config import check_stage
from . import _peft
from ._families import Family
from ._forward.observers import Interceptor, Observers
from ._forward.selections import Selections
from ._forward.training_check import TrainingCheck

ATTRIBUTE = "_fulmen_indexers"  # of the base model. It is no submodule: each layer holds its own.


class ThreadState:
    observers: Observers | None = None
    loss: Tensor | None = None  # for users
    loss_parameters: LossParameters | None = None
    automatic_loss: Tensor | None = None  # the same, for the model's output
    collected: list[Tensor] | None = None  # takes those instead, while a trainer adds them itself
    is_evaluation = False  # that trainer's
    dense_loss: IndexerConfig | None = None  # in any stage, the loss of a warm-up for that config


class PerThread:
    """The compiler would lose what is written to a subclass of threading.local."""

    def __init__(self) -> None:
        self.local = threading.local()
        self.local.state = ThreadState()

    def get(self) -> ThreadState:
        if not hasattr(self.local, "state"):
            self.local.state = ThreadState()
        return self.local.state

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerThread, ()


class Indexers(nn.Module):
    """All of a model's indexers, as one module. Its parameters are the model's too.

    Get it from `attach` or `indexers_of`. Each setting of its config is an attribute too, such as
    `indexers.topk`. You may set those between calls, unless they shape the weights.

    Attributes:
        stage: `"dense"` leaves the indexers idle. `"warmup"` attends densely, and computes the loss
            over every visible key. `"sparse"` attends to the selected keys.
        config: The `IndexerConfig` in effect.
        layers: The indexers, by layer number.
        loss: The KL loss of this thread's last call, averaged over layers and real tokens, whatever
            the labels are.
        track_loss: Whether the loss is computed. The default, None, follows the gradient mode. It
            is never computed in the dense stage or while generating.
    """

    topk: int
    tail: int
    share_every: int
    loss_weight: float

    def __init__(
        self, family: Family, layers: dict[int, nn.Module], config: IndexerConfig, stage: str
    ) -> None:
        super().__init__()
        self.family = family
        self.layers = nn.ModuleDict({str(layer): indexer for layer, indexer in layers.items()})
        self.track_loss: bool | None = None
        self._threads, self.training_check = PerThread(), TrainingCheck(family)
        self.hooks: list[RemovableHandle] = []
        self.base_fingerprint: object = None  # of what the model's folder gives, whoever opens it
        self.was_opened_sparse = False
        # Where a PEFT model is its own reference, this gives other indexers while that one runs.
        self.reference: Callable[[], dict[int, nn.Module] | None] | None = None
        self.configure(config, stage)

    def configure(self, config: IndexerConfig, stage: str) -> None:
        """The weights must fit `config` already."""
        self._stage, self.selection = check_stage("fulmen.hf", stage), self.family.selection(config)
        self._config, self.settings = config, config.resolved()
        if self.family.is_installed:  # whoever saves the model then saves what is in effect
            self.family.publish(config, stage)

    @property
    def config(self) -> IndexerConfig:
        return self._config

    @config.setter
    def config(self, config: IndexerConfig) -> None:
        for name in FIXED:
            if getattr(config, name) != getattr(self._config, name):
                raise ValueError(f"fulmen.hf: {name} shapes the weights, so only attach() sets it")
        self.configure(config, self._stage)

    @property
    def stage(self) -> str:
        return self._stage

    @stage.setter
    def stage(self, stage: str) -> None:
        self.configure(self._config, stage)

    @property
    def thread(self) -> ThreadState:
        return self._threads.get()

    @property
    def loss(self) -> Tensor | None:
        """Of this thread's last call: the KL loss, averaged over layers and real tokens."""
        loss = self.thread.loss
        return None if loss is None else without_zero_gradients(loss, self.thread.loss_parameters)

    @property
    def topk_tokens(self) -> int:
        """How many tokens a selection covers."""
        return self._config.topk * self.family.tokens_per_topk

    def is_trained(self) -> bool:
        """False while new indexers are as attach() made them."""
        return self.family.is_trained()

    def intercept(self, function: Interceptor) -> AbstractContextManager[Any]:
        """Shows each indexer's inputs to a function, inside a `with` block on this thread.

        Args:
            function: It is called with each layer's `LayerInputs`. In the sparse stage, indices
                that it returns replace the selection.
        """
        return self._observing("interceptor", function)

    def record(self) -> AbstractContextManager[Selections]:
        """Collects each layer's selection, inside a `with` block on this thread.

        It needs the sparse stage, and covers a forward pass or all the steps of a `generate`.
        Record sampling or greedy search, since beam search reorders its sequences.

        Returns:
            A context manager that gives the `Selections`.
        """
        return self._observing("recording", Selections())

    def replay(self, selections: Selections) -> AbstractContextManager[Selections]:
        """Makes forward passes use recorded selections, inside a `with` block on this thread.

        The tokens and their left padding must be the recorded ones, or it is an error. With
        padding, pass the rollout's `attention_mask`, and the positions that `generate` uses:
        `position_ids=(mask.cumsum(1) - 1).clamp(min=0)`.

        Args:
            selections: What `record` collected, or some rows of it.
        """
        return self._observing("replaying", selections)

    @contextmanager
    def _observing(self, name: str, observer: Any) -> Iterator[Any]:
        outer = self.thread.observers
        self.thread.observers = (outer or Observers())._replace(**{name: observer})
        try:
            yield observer
        finally:
            self.thread.observers = outer

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the indexers alone, under their plain names whatever PEFT has wrapped.

        If the save is interrupted, the folder's last save stays whole.

        Args:
            folder: Any folder but one that holds a model.
        """
        if has_model_weights(Path(folder)):
            raise mixed_folder(Path(folder), "saved indexers")
        files.write(Path(folder), self.saved_form(), self.weights_in_effect())

    def saved_form(self) -> dict[str, Any]:
        return entry.written(self._config, self._stage) | {"model": self.family.description}

    def weights_in_effect(self) -> dict[str, Tensor]:
        """Whole and under their plain names, whatever PEFT has wrapped."""
        weights: dict[str, Tensor] = {}
        for number, indexer in self.layers.items():
            if self.family.is_installed:
                indexer = self.family.holder(int(number)).indexer
            weights |= _peft.as_plain(indexer).state_dict(prefix=f"layers.{number}.")
            weights.pop(f"layers.{number}.{ROTATION}", None)  # the saved form has it
        return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in weights.items()}

    def take_out_of_peft(self) -> None:
        """They are small, and train in full."""
        for number, own in self.layers.items():
            holder = self.family.holder(int(number))
            self.layers[number] = _peft.without_adapters(getattr(holder, "indexer", own))
            if hasattr(holder, "indexer"):
                holder.indexer = self.layers[number]
        _peft.exclude_indexers(self.family.model)


def _setting(name: str) -> property:
    def change(indexers: Indexers, value: Any) -> None:
        indexers.config = replace(indexers.config, **{name: value})

    return property(lambda indexers: getattr(indexers.settings, name), change)


for _name in SETTINGS:
    setattr(Indexers, _name, _setting(_name))


def inner_model(model: Any) -> Any:
    """The transformers model under PEFT, DDP and compile wrappers."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return next((module for _, module in modules if isinstance(module, PreTrainedModel)), model)


def attached_to(model: object) -> Indexers | None:
    inner = inner_model(model)
    return getattr(getattr(inner, "base_model", inner), "__dict__", {}).get(ATTRIBUTE)


def indexers_of(model: nn.Module) -> Indexers:
    """Finds a model's indexers, through the wrappers of PEFT, DDP and `torch.compile`.

    Args:
        model: A model with indexers attached.

    Returns:
        Its indexers.

    Raises:
        ValueError: If it has none.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> fulmen.hf.attach(model) is fulmen.hf.indexers_of(model)
        True
    """
    indexers = attached_to(model)
    if indexers is None:
        raise ValueError("fulmen.hf: the model has no indexers attached")
    return indexers
