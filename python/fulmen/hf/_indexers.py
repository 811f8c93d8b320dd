"""A model's indexers as one module, with the calls that users make on them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..nn._settings import STAGES
from ._config import FIXED, SETTINGS, IndexerConfig
from ._families import Family
from ._inference.observers import Interceptor, Observers
from ._inference.selections import Selections
from ._peft import weights_in_effect
from ._saving import entry, files
from ._training.loss import IndexerLoss


class Indexers(nn.Module):
    """A model's indexers, from attach() or from_pretrained(). Its parameters are the model's too.

    `stage` is "dense" (the indexers are idle), "warmup" (dense attention, and the loss over every
    visible key) or "sparse". Each setting of `config` is an attribute too, and those that leave the
    weights' form alone may be set between calls. `track_loss` says whether the teacher runs; None
    follows the gradient mode.
    """

    topk: int
    loss_weight: float

    def __init__(
        self, family: Family, layers: dict[int, nn.Module], config: IndexerConfig, stage: str
    ) -> None:
        super().__init__()
        self.family = family
        self.layers = nn.ModuleDict({str(layer): indexer for layer, indexer in layers.items()})
        self.track_loss: bool | None = None
        self.observers: Observers | None = None
        self.objective = IndexerLoss(self)
        self.reference: Any = None  # from prepare(), where a PEFT model is its own reference
        self.configure(config, stage)

    def configure(self, config: IndexerConfig, stage: str) -> None:
        """The weights must fit `config` already."""
        check_stage(stage)
        self.family.check(config)
        self._config, self.settings, self._stage = config, config.resolved(), stage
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
    def loss(self) -> Tensor | None:
        """Of this thread's last call: the KL loss, averaged over layers and real tokens."""
        return self.objective.value()

    @property
    def topk_tokens(self) -> int:
        """How many tokens a selection covers."""
        return self._config.topk * self.family.tokens_per_topk

    def is_trained(self) -> bool:
        """False while new indexers are as attach() made them."""
        return self.family.is_trained()

    def intercept(self, function: Interceptor) -> AbstractContextManager[Any]:
        """Calls `function` with each indexer's LayerInputs. In the sparse stage, indices that it
        returns replace the selection."""
        return self._observing("interceptor", function)

    def record(self) -> AbstractContextManager[Selections]:
        """Collects each layer's selection, over a forward pass or all the steps of a `generate`."""
        return self._observing("recording", Selections())

    def replay(self, selections: Selections) -> AbstractContextManager[Selections]:
        """A forward pass over the recorded tokens uses these selections, whatever the indexers
        would choose by now."""
        return self._observing("replaying", selections)

    @contextmanager
    def _observing(self, name: str, observer: Any) -> Iterator[Any]:
        outer = self.observers
        self.observers = (outer or Observers())._replace(**{name: observer})
        try:
            yield observer
        finally:
            self.observers = outer

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the indexers alone. If that is interrupted, the folder's last save stays whole."""
        files.write(Path(folder), self.saved_form(), weights_in_effect(self))

    def saved_form(self) -> dict[str, Any]:
        return entry.written(self._config, self._stage) | {"model": self.family.description}


def check_stage(stage: str) -> None:
    if stage not in STAGES:
        raise ValueError(f"fulmen.hf: stage should be one of {STAGES}, got {stage!r:.40}")


def _setting(name: str) -> property:
    def change(indexers: Indexers, value: Any) -> None:
        indexers.config = replace(indexers.config, **{name: value})

    return property(lambda indexers: getattr(indexers.settings, name), change)


for _name in SETTINGS:
    setattr(Indexers, _name, _setting(_name))
