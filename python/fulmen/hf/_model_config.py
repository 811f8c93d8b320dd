"""config.json from format version 2 on, which opens sparse or fails.

The model type "fulmen" exists only in that file. In memory a sparse model's config is of a subclass
of its family's own, with the same name, which writes the file so whoever saves it.
"""

import copy
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import transformers

MODEL_TYPE, MODULE = "fulmen", "modeling_fulmen"
# For each of transformers' Auto classes: the end of its name, and its table of configs.
AUTO_CLASSES = {
    "ForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "ForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "ForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "ForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "ForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "ForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "": "MODEL_MAPPING",
}
FACTORIES: dict[str, type] = {}  # by those ends. They make models, so _opening/auto.py adds them.
# A family's own class takes any model type, but fails on this name for its weights, and quotes it.
NOT_A_FILE = (
    "This model has sparse attention, which its base class would ignore. Open it with "
    "fulmen.hf.from_pretrained, or with an Auto class and trust_remote_code=True."
)
REMOTE_CODE = '''"""Opens this model with its sparse attention. It needs the fulmen package."""

from fulmen.hf import remote_code

globals().update(remote_code())
'''


class SparseConfig:
    """`fulmen` holds the indexers' settings, and `opens_plainly` among them whether transformers
    alone would give the same logits."""

    fulmen: dict[str, Any]
    plain_class: Any

    def to_json_string(self, use_diff: bool = True) -> str:
        fields = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        return json.dumps(_on_disk(fields, self.plain_class), indent=2, sort_keys=True) + "\n"

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        path, text = Path(json_file_path), self.to_json_string(use_diff)
        if json.loads(text)["model_type"] == MODEL_TYPE:
            path.with_name(f"{MODULE}.py").write_text(REMOTE_CODE, "utf-8")
        path.write_text(text, "utf-8")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty, (self.plain_class,), vars(self)


def _empty(plain_class: Any) -> Any:
    return object.__new__(sparse_class(plain_class))


@cache
def sparse_class(plain_class: Any) -> Any:
    """transformers finds a config's model and tokenizer by the name of its class."""
    own = {"__module__": plain_class.__module__, "__init__": plain_class.__init__}
    kind = type(plain_class.__name__, (SparseConfig, plain_class), own)
    kind.plain_class = plain_class  # type: ignore[attr-defined]
    for suffix in _auto_classes(plain_class):
        getattr(transformers, f"AutoModel{suffix}").register(kind, FACTORIES[suffix], exist_ok=True)
    return kind


def _auto_classes(plain_class: type) -> dict[str, Any]:
    tables = {suffix: getattr(transformers, name) for suffix, name in AUTO_CLASSES.items()}
    return {suffix: table[plain_class] for suffix, table in tables.items() if plain_class in table}


def make_sparse(config: Any, settings: dict[str, Any]) -> None:
    if not isinstance(config, SparseConfig):
        config.__class__ = sparse_class(config.__class__)
    config.fulmen = settings


def make_plain(config: Any) -> None:
    """As if the model had never had indexers."""
    saved = vars(config).pop("fulmen", None) or {}
    if isinstance(config, SparseConfig):
        config.__class__ = config.plain_class
    if "base_type" in saved:  # it comes from a file
        config.architectures = saved["base_architectures"]
        vars(config).pop("transformers_weights", None)
        vars(config).pop("auto_map", None)
        if saved.get("base_auto_map"):
            config.auto_map = saved["base_auto_map"]


def plain_copy(config: Any) -> Any:
    config = copy.deepcopy(config)
    make_plain(config.get_text_config())
    make_plain(config)
    return config


def _on_disk(fields: dict[str, Any], plain_class: type) -> dict[str, Any]:
    for part in fields.values():
        if isinstance(part, dict):
            part.pop("fulmen", None)  # a language model's copy
    saved = fields.get("fulmen")  # PEFT reads a base model's config through this class too
    if saved is None or saved.pop("opens_plainly", False):
        return fields
    # No key here may be "model_type": a family's own class would take this dict for its config.
    if "base_type" not in saved:
        saved["base_type"] = fields["model_type"]
        saved["base_architectures"] = fields.get("architectures")
        saved["base_auto_map"] = fields.get("auto_map")
    classes, base = _auto_classes(plain_class), saved["base_architectures"] or [None]
    own = (s for s, kind in classes.items() if getattr(kind, "__name__", None) == base[0])
    auto_map = {f"AutoModel{s}": f"{MODULE}.{factory_name(s)}" for s in classes}
    return fields | {
        "model_type": MODEL_TYPE,
        "architectures": [factory_name(next(own, "ForCausalLM"))],
        "auto_map": {"AutoConfig": f"{MODULE}.FulmenConfig"} | auto_map,
        "transformers_weights": NOT_A_FILE,
    }


def factory_name(suffix: str) -> str:
    return f"Fulmen{suffix or 'Model'}"
