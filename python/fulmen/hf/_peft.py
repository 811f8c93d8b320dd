"""Keeps the indexers out of PEFT's adapters: they are small, and train in full.

Nothing here imports peft, which is an extra.
"""

import copy
import re
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

INDEXER_PATTERN = r".*\.indexer\..*"


def is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def in_effect(module: Any) -> Any:
    """For a module that is in `modules_to_save`, the copy that runs."""
    copies = module._modules.get("modules_to_save")
    if copies is None:
        return module
    active = [] if module.disable_adapters else [n for n in module.active_adapters if n in copies]
    return copies[active[0]] if active else module.original_module


def _merge_adapters(indexer: nn.Module) -> None:
    for name, child in indexer.named_children():
        child = in_effect(child)
        if hasattr(child, "get_base_layer"):
            # A new LoRA adapter adds nothing, and PEFT could not add it to a sharded weight.
            is_new = not any(b.weight.any() for b in getattr(child, "lora_B", {}).values())
            is_new &= hasattr(child, "lora_B") and isinstance(child.weight, DTensor)
            if not child.merged and not child.disable_adapters and not is_new:
                child.merge()
            child = child.get_base_layer()
        _merge_adapters(child)
        setattr(indexer, name, child)


def as_plain(indexer: nn.Module) -> nn.Module:
    indexer = in_effect(indexer)
    if not any(type(m).__module__.startswith("peft.") for m in indexer.modules()):
        return indexer
    plain = copy_of(indexer)
    _merge_adapters(plain)
    return plain


def copy_of(indexer: nn.Module) -> nn.Module:
    """Without the hooks, which lead to the whole model."""
    hooks = (module._load_state_dict_pre_hooks for module in indexer.modules())
    return copy.deepcopy(indexer, {id(each): type(each)() for each in hooks})


def without_adapters(indexer: nn.Module) -> nn.Module:
    """Folds into it what PEFT has added."""
    indexer = in_effect(indexer)
    _merge_adapters(indexer)
    return indexer


def exclude_indexers(model: Any) -> None:
    """From the configs of its adapters."""
    inside = [name for name, _ in model.named_modules() if "indexer" in name.split(".")]
    for config in getattr(model, "peft_config", {}).values():
        if getattr(config, "modules_to_save", None):
            kept = [
                n for n in config.modules_to_save if not any(x.endswith(f".{n}") for x in inside)
            ]
            config.modules_to_save = kept or None
        excluded = getattr(config, "exclude_modules", "")
        if excluded is None or not isinstance(excluded, str):
            excluded = "|".join(rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded or ()))
        if hasattr(config, "exclude_modules") and INDEXER_PATTERN not in excluded:
            config.exclude_modules = "|".join(filter(None, [excluded, INDEXER_PATTERN]))
