"""Gives indexers to a model that has none."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...nn import LightningIndexer
from .._config import IndexerConfig, has_version_1_weights
from .._errors import refusal, refuse_where
from .._inference.layer import attend_with_new_indexers, project_with_new_indexer
from .._inference.masks import Padding
from .._peft import in_effect
from .base import Family
from .recurrent import ByDocument, recurrent_layers


def new_indexer(config: IndexerConfig, hidden_size: int, device: Any, dtype: Any) -> Any:
    return LightningIndexer(
        hidden_size,
        config.num_heads,
        config.head_dim,
        rope_dim=config.rope_dim,
        rope_base=config.rope_base,
        normalize_input=config.normalize_input,
        weights_bias=not has_version_1_weights(config),
        device=device,
        dtype=dtype,
    )


class Retrofit(Family):
    first_stage, makes_indexers = "warmup", True
    attend = staticmethod(attend_with_new_indexers)
    project = staticmethod(project_with_new_indexer)

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.recurrent = recurrent_layers(self.decoder)

    def config_with(self, config: IndexerConfig | None, changes: dict[str, Any]) -> IndexerConfig:
        if config is None:
            return IndexerConfig.recommended(self.config, **changes)
        return replace(config, **changes)

    def check(self, config: IndexerConfig) -> None:
        kinds, owners = getattr(self.config, "layer_types", None), self._owners(config)
        if kinds and any(kinds[layer] != kinds[owner] for layer, owner in owners.items()):
            raise refusal("share_every over layers that have different windows")

    def check_batch(self, padding: Padding) -> None:
        if self.recurrent and padding.is_packed is not None and torch.compiler.is_compiling():
            refuse_where(padding.is_packed, "packed input to compiled recurrent layers")

    def _owners(self, config: IndexerConfig) -> dict[int, int]:
        numbers = list(self.layers)
        return {n: numbers[i - i % config.share_every] for i, n in enumerate(numbers)}

    def _new_indexer(self, config: IndexerConfig, device: Any, dtype: Any = None) -> Any:
        return new_indexer(config, self.description["hidden_size"], device, dtype)

    def make_indexers(self, config: IndexerConfig) -> dict[int, Any]:
        self.check(config)
        self.set_owners(self._owners(config))
        dtype = torch.promote_types(self.model.dtype, torch.float32)  # small steps vanish in bf16
        return {
            n: self._new_indexer(config, "cpu", dtype).to(next(self.layers[n].parameters()).device)
            for n in dict.fromkeys(self.owners.values())
        }

    def weight_shapes(self, config: IndexerConfig) -> dict[str, list[int]]:
        weights = self._new_indexer(config, "meta").state_dict().items()
        numbers = set(self._owners(config).values())
        return {f"layers.{n}.{name}": list(t.shape) for n in numbers for name, t in weights}

    def reshape(self, indexers: Any, config: IndexerConfig) -> None:
        """Each parameter stays the same object, since an optimizer may hold it."""
        for indexer in indexers.values():
            like = indexer.wk.weight
            with torch.random.fork_rng([]):
                form = self._new_indexer(config, "cpu", like.dtype).to(like.device)
            form.requires_grad_(like.requires_grad).train(indexer.training)
            for name, part in form.named_children():
                old = getattr(indexer, name)
                if _shapes(old) != _shapes(part):
                    for key, new in list(part.named_parameters()):
                        if (kept := getattr(old, key)) is not None:
                            kept.data = kept.data if kept.shape == new.shape else new.data
                            kept.grad = None
                            setattr(part, key, kept)
                    setattr(indexer, name, part)
            for name in ("num_heads", "head_dim", "rope_dim", "rope_base", "normalize_input"):
                setattr(indexer, name, getattr(form, name))

    def is_trained(self) -> bool:
        """A bias starts as ones, and version 1 has none."""
        projections = (in_effect(self.layers[n].indexer).weights_proj for n in self.owners.values())
        return any(each.bias is None or bool((each.bias != 1).any()) for each in projections)

    def install(self, indexers: Any) -> None:
        super().install(indexers)
        for number, indexer in indexers.items():
            self.layers[int(number)].indexer = indexer.train(self.layers[int(number)].training)
        for module in self.recurrent:
            self.replace(module, "forward", ByDocument(module))

    def remove(self) -> None:
        super().remove()
        for number in set(self.owners.values()):
            del self.layers[number].indexer


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}
