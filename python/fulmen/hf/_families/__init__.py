"""Finds a model's family, which alone knows that kind of model, or refuses the model by name."""

from typing import Any

from transformers import PreTrainedModel

from .. import _compat
from .._errors import refusal
from .._parallel import refuse_other_plans
from .base import IMPLEMENTATION, Family, LayerPlan, attention_layers, language_model
from .blocks import MiniMax
from .compressed import DeepseekV4
from .pools import Glm5Next, Qwen4
from .refused import REFUSED
from .retrofit import Retrofit
from .tokens import Deepseek, Hunyuan, InterleavedDeepseek, MistralLarge4

VARIANTS = {"softcap": "a soft cap on the logits (softcap)", "position_bias": "a position bias"}
# Those with indexers of their own, by the language model's model_type without its "_text".
FAMILIES: dict[str, type[Family]] = {
    "deepseek_v32": Deepseek,
    "axk2": Deepseek,
    "dots3_note": InterleavedDeepseek,
    "glm_moe_dsa": InterleavedDeepseek,
    "hy_v4": Hunyuan,
    "hy_v4_vl": Hunyuan,
    "mistral_large4": MistralLarge4,
    "deepseek_v4": DeepseekV4,
    "qwen4": Qwen4,
    "qwen4_moe": Qwen4,
    "qwen4_exp": Qwen4,
    "glm5_next": Glm5Next,
    "minimax_m3_vl": MiniMax,
}


def family_of(model: Any) -> Family:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"fulmen.hf: model should be a PreTrainedModel, got {type(model).__name__}")
    decoder = language_model(model)
    kind = FAMILIES.get(decoder.config.model_type.removesuffix("_text"), Retrofit)
    if reason := _obstacle(model, decoder, kind is Retrofit):
        raise refusal(f"{type(model).__name__}, which has {reason},")
    refuse_offloading(model)
    refuse_other_plans(model)
    return kind(model)


def refuse_offloading(model: Any) -> None:
    """accelerate keeps such weights on the meta device, outside the call of their own module."""
    if any(_compat.is_offloaded(module) for module in model.modules()):
        raise refusal("a device_map that offloads weights to the CPU or the disk")


def _obstacle(model: Any, decoder: Any, needs_indexers: bool) -> str | None:
    layers, config = attention_layers(decoder), decoder.config
    if not layers or not _compat.uses_attention_interface(decoder):
        return "no attention that goes through AttentionInterface"
    if not all(layer.is_causal for layer in layers):
        return "attention that is not causal"
    if getattr(config, "attn_logit_softcapping", None):
        return VARIANTS["softcap"]
    if not needs_indexers:
        return None
    for path, module in model.named_modules():
        if "indexer" in f"{path} {type(module).__name__}".lower():
            return f"its own kind of indexer ({config.model_type}: {path})"
    if any(hasattr(layer, "indexer") for layer in layers):
        return "its own kind of indexer"
    if len({getattr(layer, "layer_idx", None) for layer in layers} - {None}) != len(layers):
        return "attention layers with no layer_idx of their own"
    if "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        return "layers that share their keys"
    return REFUSED.get(config.model_type.removesuffix("_text"))


__all__ = ["IMPLEMENTATION", "Family", "LayerPlan"]
