"""Loads weights into attached indexers, and watches state dicts. Weights bring their own form."""

import struct
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.hooks import RemovableHandle

from ..._format import entry
from ..._format.config import (
    FIXED,
    ROTATION,
    IndexerConfig,
    has_version_1_weights,
    version_1_settings,
)
from ...nn._config import check_stage
from .._families import Family
from .._indexers import Indexers

VERSION_1 = ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias", "weights_proj.weight")
BIAS = "weights_proj.bias"  # which every later form has


def checked_settings(
    family: Family,
    attached: Indexers | None,
    saved: dict[str, Any],
    tensors: dict[str, Tensor] | None,
    source: str,
) -> tuple[IndexerConfig, str]:
    """The saved config and stage, if they and the `tensors` are for this model."""
    config, stage = entry.read(saved, source, makes_indexers=family.makes_indexers)
    check_stage("fulmen.hf", stage)
    other = f"fulmen.hf: the indexers in {source} are for another model:"
    expected = family.description | ({"share_every": attached.share_every} if attached else {})
    found = saved.get("model", family.description) | {"share_every": config.share_every}
    for key, value in expected.items():
        if found.get(key) != value:
            raise ValueError(
                f"{other} its {key} was {found.get(key)!r:.40}, and this one's is {value!r}"
            )
    family.selection(config)
    if tensors is not None:
        shapes, given = family.weight_shapes(config), {n: list(t.shape) for n, t in tensors.items()}
        for name in sorted({*given, *shapes}):
            if given.get(name) != shapes.get(name):
                raise ValueError(
                    f"{other} {name} should have shape {shapes.get(name)}, got {given.get(name)}"
                )
    return config, stage


def load_into(
    indexers: Indexers, config: IndexerConfig, stage: str, tensors: dict[str, Tensor] | None
) -> None:
    indexers.take_out_of_peft()
    indexers.family.reshape(indexers.layers, config)
    indexers.configure(config, stage)
    if tensors is not None:
        placed = {n: _placed_as(t, indexers.get_parameter(n)) for n, t in tensors.items()}
        indexers.load_state_dict(placed, strict=False)  # the config has given the rotation


def _placed_as(whole: Tensor, parameter: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor) or isinstance(whole, DTensor):
        return whole
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


class StateDictHooks:
    def __init__(self, indexers: Indexers) -> None:
        self.indexers = indexers

    def register(self) -> list[RemovableHandle]:
        family = self.indexers.family
        layers = self.indexers.layers.values() if family.makes_indexers else ()
        hooks = [layer.register_load_state_dict_pre_hook(self.before_loading) for layer in layers]
        return [*hooks, family.decoder.register_state_dict_pre_hook(self.before_saving)]

    def before_saving(self, *_: object) -> None:
        self.indexers.training_check.check(is_final=False)

    def before_loading(
        self, indexer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
    ) -> None:
        indexers, config = self.indexers, self.indexers.config
        if prefix + BIAS in state_dict and has_version_1_weights(config):
            raise ValueError(
                "fulmen.hf: these indexers are of format version 1, and the state dict's are "
                "newer. Load it into a model that has the IndexerConfig it was trained with."
            )
        if prefix + ROTATION in state_dict:
            stated = bytes(round(byte) for byte in state_dict[prefix + ROTATION].tolist())
            rope_dim, rope_base = struct.unpack("<2d", stated)
            config = replace(config, rope_dim=int(rope_dim), rope_base=rope_base)
        elif prefix + BIAS not in state_dict and all(prefix + n in state_dict for n in VERSION_1):
            heads, dim = (len(state_dict[f"{prefix}{n}.weight"]) for n in ("weights_proj", "wk"))
            config = _as_version_1(config, heads, dim)
        if config != indexers.config:
            indexers.family.reshape(indexers.layers, config)
            indexers.configure(config, indexers.stage)
        if (own := getattr(indexer, ROTATION)) is not None:  # format version 2 does not state it
            state_dict.setdefault(prefix + ROTATION, own)


def _as_version_1(config: IndexerConfig, num_heads: int, head_dim: int) -> IndexerConfig:
    """A state dict has no settings, so those that the program chose stay."""
    if has_version_1_weights(config) and (config.num_heads, config.head_dim) == (
        num_heads,
        head_dim,
    ):
        return config
    values: dict[str, Any] = asdict(config) | {"num_heads": num_heads, "head_dim": head_dim}
    defaults = asdict(IndexerConfig(num_heads=1, head_dim=1, topk=1))
    for name, value in version_1_settings(head_dim).items():
        if name != "distill_shared" and (name in FIXED or values[name] == defaults[name]):
            values[name] = value
    return IndexerConfig(**values)
