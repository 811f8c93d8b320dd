"""Runs a transformers model's weights in llama.cpp, which `pip install llama-cpp-python gguf`
builds for this machine. The model gets no vocabulary, as it is given token ids."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as lib
import torch
from torch import Tensor

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}
BATCH = 2048  # its default
QUIET = lib.llama_log_callback(lambda *_: None)


def write(model: Any, path: Path, form: str) -> None:
    """`form` is the matrices', such as "F16" or "Q8_0". Indexers are left out."""
    config, kind = model.config, gguf.GGMLQuantizationType[form]
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if ".indexer." in name:
            continue
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # It rotates neighbouring channels, where transformers pairs a head's halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        own = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quants.quantize(weight.detach().float().numpy(), own)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Engine:
    """One sequence, with room for so many tokens."""

    def __init__(self, path: Path, tokens: int, flash_attention: bool) -> None:
        lib.llama_log_set(QUIET, None)
        self.model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        options = lib.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = tokens, int(flash_attention)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self.context = lib.llama_init_from_model(self.model, options)

    def read(self, ids: list[int]) -> Tensor:
        """Returns the logits after the last."""
        for first in range(0, len(ids), BATCH):
            part = ids[first : first + BATCH]
            tokens = (lib.llama_token * len(part))(*part)
            if status := lib.llama_decode(self.context, lib.llama_batch_get_one(tokens, len(part))):
                raise RuntimeError(f"llama_decode gave {status}")
        size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self.model))
        start = ctypes.addressof(lib.llama_get_logits_ith(self.context, -1).contents)
        return torch.frombuffer((ctypes.c_float * size).from_address(start), dtype=torch.float)

    def __del__(self) -> None:
        lib.llama_free(self.context)
        lib.llama_model_free(self.model)
