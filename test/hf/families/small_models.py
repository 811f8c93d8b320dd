"""Builds any causal model type of transformers small, by the names of its config's sizes."""

import dataclasses

import torch
import transformers
from tiny_models import CONFIGS, tiny

SIZES = {
    256: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings n_positions max_seq_len",
    64: "hidden_size d_model n_embd",
    32: "intermediate_size ffn_dim n_inner ffn_hidden_size dense_intermediate_size "
    "decoder_ffn_dim intermediate_size_mlp prefix_dense_intermediate_size",
    16: "head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "q_lora_rank kv_lora_rank v_head_dim expert_ffn_hidden_size hidden_size_per_layer_input "
    "moe_shared_expert_intermediate_size swa_head_dim global_head_dim",
    9: "sliding_window attention_chunk_size",
    8: "qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size rotary_dim "
    "n_mamba_heads mamba_n_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head "
    "n_heads decoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads "
    "linear_num_value_heads linear_num_heads swa_num_key_value_heads max_window_layers "
    "attn_layer_period layer_group_size",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups n_shared_experts "
    "attn_layer_offset",
    0.2: "initializer_range init_std",
    0: "pad_token_id bos_token_id eos_token_id",
}
BY_NAME = {name: value for value, names in SIZES.items() for name in names.split()}
MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["full_attention"] * 4},
    "gemma4_assistant": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MIXED,
    "kimi_linear": MIXED,
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED,
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "zamba": {"num_hidden_layers": 8},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
TOWER = {"num_hidden_layers": 1, "encoder_layers": 1}  # of images or sound, which no test feeds


def small_config(kind, changes=None):
    names = {field.name for field in dataclasses.fields(kind)}
    sizes = {name: value for name, value in BY_NAME.items() if name in names}
    if "kv_lora_rank" in names:  # MLA has a key head for each head, and derives its head size
        sizes = {k: v for k, v in sizes.items() if k != "head_dim"} | {"num_key_value_heads": 4}
    return kind(**sizes | (changes or CHANGES.get(kind.model_type, {})))


def small(model_type, device="cpu"):
    """A vision-language type gives its language model."""
    own = next((name for name in (model_type, f"{model_type}_text") if name in CONFIGS), None)
    if own and "index" in str(CONFIGS[own]):
        with torch.device(device):
            return tiny(own)
    # Gemma 3n's vision tower needs timm.
    kind = transformers.CONFIG_MAPPING["gemma3n_text" if model_type == "gemma3n" else model_type]
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    torch.manual_seed(0)
    with torch.device(device):
        if model_type == "gemma4_assistant":  # which has no default language model
            text = small_config(transformers.Gemma4TextConfig, CHANGES[model_type])
            return model_class(kind(text_config=text)).eval()
        if "text_config" not in model_class.config_class.sub_configs:
            return model_class(small_config(model_class.config_class)).eval()
        parts = {name: getattr(kind(), name) for name in kind.sub_configs}
        parts = {name: part for name, part in parts.items() if part is not None}
        text = small_config(type(parts.pop("text_config")), CHANGES.get(model_type, {}))
        for part in parts.values():
            part.update({name: size for name, size in TOWER.items() if hasattr(part, name)})
        return model_class(kind(text_config=text, **parts)).eval()
