"""Lets a state dict of format version 1 bring its own form of indexer."""

from dataclasses import asdict
from typing import Any

from .._config import FIXED, IndexerConfig, has_version_1_weights, version_1_settings

VERSION_1 = ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias", "weights_proj.weight")
BIAS = "weights_proj.bias"  # which every other form has


class StateDictVersions:
    def __init__(self, indexers: Any) -> None:
        self.indexers = indexers

    def register(self) -> list[Any]:
        layers = self.indexers.layers.values() if self.indexers.family.makes_indexers else ()
        return [
            indexer.register_load_state_dict_pre_hook(self.before_loading) for indexer in layers
        ]

    def before_loading(self, indexer: Any, state_dict: Any, prefix: str, *_: Any) -> None:
        indexers, config = self.indexers, self.indexers.config
        if prefix + BIAS in state_dict:
            if has_version_1_weights(config):
                raise ValueError(
                    "fulmen.hf: these indexers are of format version 1, and the state dict's are "
                    "newer. Load it into a model that has the IndexerConfig it was trained with."
                )
            return
        if not all(prefix + name in state_dict for name in VERSION_1):
            return
        head_dim = len(state_dict[prefix + "wk.weight"])
        values: Any = asdict(config) | {"head_dim": head_dim}
        values["num_heads"] = len(state_dict[prefix + "weights_proj.weight"])
        if has_version_1_weights(config) and values == asdict(config):
            return
        # A state dict has no settings, so those that the program chose stay.
        defaults = asdict(IndexerConfig(num_heads=1, head_dim=1, topk=1))
        for name, value in version_1_settings(head_dim).items():
            if name != "distill_shared" and (name in FIXED or values[name] == defaults[name]):
                values[name] = value
        old = IndexerConfig(**values)
        indexers.family.reshape(indexers.layers, old)
        indexers.configure(old, indexers.stage)
