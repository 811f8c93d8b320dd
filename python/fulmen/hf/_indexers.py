"""A model's indexers as one module, with their settings."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..nn._indexer import check_serving
from ..nn._settings import STAGES
from . import _files, _peft
from ._adapters.base import Adapter, LiveSettings
from ._gradient_watch import GradientWatch
from ._run import Interceptor
from ._selections import Selections

CONFIG_VERSION = 1  # of config.fulmen
SETTINGS = ("num_heads", "head_dim", "topk", "stage", *_files.OPTIONAL)


def description(model: Any) -> dict[str, Any]:
    """Enough to tell that saved indexers are for another model."""
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads")
    # As a dict, because a config refuses to give a size that some layers replace.
    text = model.config.get_text_config()
    values, names = text.to_dict(), text.attribute_map
    found = {k: values.get(names.get(k, k)) or getattr(text, k) for k in sizes}
    return {"model_type": model.config.model_type} | found


class Indexers(nn.Module):
    """A model's indexers, from attach() or load(). Its parameters are the model's too.

    `stage` is "dense" (the indexers are idle), "warmup" (dense attention, and the loss over every
    visible key) or "sparse". It, `topk`, `loss_weight` and `track_loss` may be set between calls.
    After a call of the model, `loss` is the KL loss, averaged over layers and tokens. In training
    mode, `loss_weight` times that is also added to the loss that the model returns. With
    `track_loss = False` no teacher runs, and `loss` is None. With `distill_shared`, an indexer's
    loss is the mean over all the layers that use its selection.
    """

    num_heads: int
    head_dim: int
    topk: int
    stage: str
    loss_weight: float
    share_every: int
    distill_shared: bool
    keep_first: int
    keep_last: int
    quantize: str | None
    hadamard: bool

    def __init__(self, adapter: Adapter, layers: dict[int, nn.Module], **settings: Any) -> None:
        super().__init__()
        self._is_attached = False
        self._adapter, self._model = adapter, description(adapter.model)
        self.layers = nn.ModuleDict({str(layer): indexer for layer, indexer in layers.items()})
        values = _files.OPTIONAL | {"stage": adapter.first_stage} | adapter.defaults | settings
        for name in SETTINGS:
            setattr(self, name, values[name])
        self.track_loss = True
        self.loss: Tensor | None = None
        self._interceptor: Interceptor | None = None
        self._recording: Selections | None = None
        self._replaying: Selections | None = None
        self._calls: Any = None
        self._watch = GradientWatch()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "stage" and value not in STAGES:
            raise ValueError(f"fulmen.hf: stage should be one of {STAGES}, got {value!r}")
        if name == "topk" and not (isinstance(value, int) and value >= 1):
            raise ValueError(f"fulmen.hf: topk should be an int of at least 1, got {value!r}")
        if name in ("keep_first", "keep_last") and not (isinstance(value, int) and value >= 0):
            raise ValueError(f"fulmen.hf: {name} should be an int of at least 0, got {value!r}")
        if name in ("quantize", "hadamard"):
            serving: Any = {"quantize": None, "hadamard": False, name: value}
            check_serving("fulmen.hf", self.head_dim, **serving)
        super().__setattr__(name, value)
        # Whoever saves the model then saves the settings that are in effect.
        if (name in SETTINGS or name == "_is_attached") and self._is_attached:
            live = LiveSettings(format_version=CONFIG_VERSION, **self._settings())
            self._adapter.model.config.fulmen = self._adapter.config.fulmen = live
            self._adapter.record_topk(self.topk)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"loss": None}  # a graph cannot be copied

    def intercept(self, function: Interceptor) -> AbstractContextManager[Any]:
        """Calls `function` with each indexer's LayerInputs. In the sparse stage, indices that it
        returns replace the selection."""
        return self._with("_interceptor", function)

    def record(self) -> AbstractContextManager[Selections]:
        """Collects each layer's selection, over a forward pass or all the steps of a `generate`."""
        return self._with("_recording", Selections())

    def replay(self, selections: Selections) -> AbstractContextManager[Selections]:
        """A forward pass over the recorded tokens uses these selections, whatever the indexers
        would choose by now."""
        return self._with("_replaying", selections)

    @contextmanager
    def _with(self, name: str, value: Any) -> Iterator[Any]:
        outer = getattr(self, name)
        setattr(self, name, value)
        try:
            yield value
        finally:
            setattr(self, name, outer)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the indexers alone. If that is interrupted, the folder's last save stays whole."""
        _files.write(Path(folder), self._settings() | {"model": self._model}, self._weights())

    def _reach(self) -> int:
        """How many tokens a selection covers."""
        return self.topk * self._adapter.tokens_per_topk

    def _settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SETTINGS} | {
            "loss_weight": float(self.loss_weight)
        }

    def _weights(self) -> dict[str, Tensor]:
        """Those that are in effect, whatever PEFT has wrapped, under their plain names."""
        weights: dict[str, Tensor] = {}
        for number, indexer in self.layers.items():
            if self._is_attached:
                indexer = self._adapter.holder(int(number)).indexer
            weights |= _peft.as_plain(indexer).state_dict(prefix=f"layers.{number}.")
        return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in weights.items()}
