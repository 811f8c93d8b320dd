"""Every private name of transformers, PEFT and accelerate that fulmen.hf uses.

test/hf/test_compat.py checks each, and pyproject.toml bounds the versions. The trainers of
_conversion/ also override Trainer's methods for checkpoints, which that test checks too.
"""

import inspect
from typing import Any

from transformers import CompileConfig, modeling_utils

CLIP_GRADIENTS = "_clip_grad_norm"  # Trainer's method
PREFILL = "_prefill"  # the model's method with which `generate` reads the prompt
ADAPTER_PATH = "_adapter_model_path"  # in the adapter_kwargs that an Auto class passes on
FROM_AUTO = "_from_auto"  # an option that an Auto class adds
FROM_CONFIG = "_from_config"  # what an Auto class calls on a model's class


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_of(config: Any, implementation: str | None) -> None:
    config._attn_implementation = implementation


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def allow_on_cpu(config: CompileConfig) -> None:
    config._compile_all_devices = True  # type: ignore[assignment]


def has_injected_adapters(model: Any) -> bool:
    """By transformers' add_adapter or load_adapter."""
    return getattr(model, "_hf_peft_config_loaded", False)


def peft_model_in_construction() -> Any:
    """Among the callers. Its __init__ asks the model whether it checkpoints its activations, and
    the model then calls its own `modules`."""
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        if frame.f_code.co_name == "__init__" and frame.f_globals["__name__"] == "peft.peft_model":
            return frame.f_locals["self"]
    return None


def are_adapters_disabled(peft_model: Any) -> bool:
    return peft_model._adapters_disabled


def is_hooked(module: Any) -> bool:
    """By accelerate, for a device_map."""
    return hasattr(module, "_hf_hook")


def is_offloaded(module: Any) -> bool:
    return getattr(getattr(module, "_hf_hook", None), "offload", False)


def tensor_parallel_size(model: Any) -> int:
    return getattr(model, "_tp_size", None) or 1


def tensor_parallel_group(model: Any) -> Any:
    return model._mesh_manager.get_mesh("tp").get_group()


def clip_sharded_gradients(trainer: Any, module: Any, limit: float) -> Any:
    return trainer._mixed_mesh_grad_norm(module, limit)


def weight_files(name: str, options: dict[str, Any], hub: Any) -> list[str]:
    """Those that from_pretrained reads under these options."""
    picks = (options.get(key) for key in ("variant", "gguf_file", "use_safetensors"))
    resolve: Any = modeling_utils._get_resolved_checkpoint_files
    return resolve(name, *picks, None, False, download_kwargs=hub)[0]
