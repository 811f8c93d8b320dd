"""What transformers' Auto classes find for the model type "fulmen". Each is a factory: it gives
the family's own config or model, with the indexers attached."""

from typing import Any

import transformers

from ..._format import entry
from .. import _compat
from .._attach import attach
from .._errors import refusal
from .._model_config import (
    AUTO_CLASSES,
    FACTORIES,
    MODEL_TYPE,
    factory_name,
    plain_copy,
    sparse_class,
)
from .pretrained import open_with_config


class FulmenConfig(transformers.PreTrainedConfig):
    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        saved: Any = config_dict.get("fulmen")
        entry.version_of(saved, "the fulmen entry in config.json")
        base = str(saved.get("base_type"))
        if base == MODEL_TYPE or base not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"fulmen.hf: transformers does not know the base model's type, {base!r:.40}. If it "
                "has code of its own, call fulmen.hf.from_pretrained with trust_remote_code=True."
            )
        plain_class: Any = transformers.CONFIG_MAPPING[base]
        return sparse_class(plain_class).from_dict(config_dict | {"model_type": base}, **options)


def _factory(suffix: str) -> type:
    auto_class = getattr(transformers, f"AutoModel{suffix}")

    def from_pretrained(name: Any, *args: Any, config: Any = None, **options: Any) -> Any:
        return open_with_config(auto_class, name, config, *args, **options)

    def from_config(config: Any, **options: Any) -> Any:
        """With random weights, the indexers' too."""
        if str(_compat.attention_of(config.get_text_config())).startswith("vllm"):
            raise refusal("vLLM's --model-impl transformers, rather than fulmen's plug-in,")
        model = auto_class.from_config(plain_copy(config), **options)
        settings, stage = entry.read(config.fulmen, "the config")
        attach(model, settings, stage=stage)
        return model

    methods = {
        "from_pretrained": staticmethod(from_pretrained),
        _compat.FROM_CONFIG: staticmethod(from_config),
        "register_for_auto_class": staticmethod(lambda auto_class=None: None),
    }
    return type(factory_name(suffix), (), methods | {"__module__": __name__})


FACTORIES.update({suffix: _factory(suffix) for suffix in AUTO_CLASSES})
transformers.AutoConfig.register(MODEL_TYPE, FulmenConfig, exist_ok=True)


def remote_code() -> dict[str, Any]:
    """The classes of a saved model's modeling_fulmen.py. Saved folders call this by its name."""
    return {kind.__name__: kind for kind in (FulmenConfig, *FACTORIES.values())}
