"""The plug-in that serves a converted model with vLLM. docs/serving.md is the guide.

vLLM calls `register` in each of its processes, whatever it serves, so that imports little.
"""

from importlib.metadata import version
from typing import Any

VLLM_VERSION = "0.36"  # its interfaces change with each minor version


def register() -> None:
    import transformers

    found = version("vllm")
    is_supported = found.startswith(f"{VLLM_VERSION}.")

    class LazyConfig(transformers.PreTrainedConfig):
        model_type = "fulmen"

        @classmethod
        def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
            if not is_supported:
                raise ValueError(f"fulmen.vllm: it needs vLLM {VLLM_VERSION}, and this is {found}")
            from ..hf import remote_code
            from ._settings import check_architecture

            check_architecture(config_dict)
            return remote_code()["FulmenConfig"].from_dict(config_dict, **options)

    transformers.AutoConfig.register(LazyConfig.model_type, LazyConfig, exist_ok=True)
    if is_supported:
        from vllm import ModelRegistry
        from vllm.model_executor.models.config import register_model_config

        from ._settings import ARCHITECTURE, EngineSettings

        ModelRegistry.register_model(ARCHITECTURE, f"{__name__}._model:{ARCHITECTURE}")
        register_model_config(ARCHITECTURE, EngineSettings)
