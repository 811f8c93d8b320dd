"""What the plug-in refuses, and what it leaves alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import vllm
from fulmen import hf
from fulmen import vllm as plugin
from fulmen.vllm._backend import Batch
from tiny_models import save_with_tokenizer, tiny
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform


def configured(folder, **options):
    return EngineArgs(str(folder), **options).create_engine_config()


@pytest.mark.parametrize(
    ("options", "graphs"),
    [
        ({}, "FULL_DECODE_ONLY"),
        (
            {"compilation_config": {"mode": 3, "cudagraph_mode": "FULL_AND_PIECEWISE"}},
            "FULL_DECODE_ONLY",
        ),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "NONE"),
        ({"optimization_level": 0}, "NONE"),
        ({"enforce_eager": True}, "NONE"),
    ],
)
def test_only_whole_graphs_are_allowed(saved, tmp_path, monkeypatch, options, graphs):
    saved()
    monkeypatch.setattr(type(current_platform), "support_static_graph_mode", lambda _: True)
    config = configured(tmp_path, **options)
    assert config.compilation_config.cudagraph_mode.name == graphs
    assert config.compilation_config.mode == 0
    assert (
        config.cache_config.enable_prefix_caching and config.scheduler_config.enable_chunked_prefill
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("--runner pooling", {"runner": "pooling"}),
        ("--kv-cache-dtype", {"kv_cache_dtype": "fp8"}),
        (
            "--speculative-config",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        ),
        ("--enable-lora", {"enable_lora": True}),
        ("--kv-offloading-size", {"kv_offloading_size": 1}),
        ("--enable-dbo", {"enable_dbo": True}),
        ("share_every", {"pipeline_parallel_size": 2}),
    ],
)
def test_a_setting_is_refused_by_name(saved, tmp_path, name, options):
    saved(share_every=2)
    with pytest.raises(ValueError, match=f"fulmen.vllm: .*{name}.* is not supported"):
        configured(tmp_path, **options)


@pytest.mark.parametrize("kind", ["gpt_oss", "warmup", "newer", "adapter"])
def test_a_folder_is_refused_by_name(saved, tmp_path, kind):
    model = saved(
        "gpt_oss" if kind == "gpt_oss" else "llama",
        stage="warmup" if kind == "warmup" else "sparse",
    )
    if kind == "newer":
        hf.indexers_of(model).save(tmp_path / "alone")
        shutil.copytree(tmp_path / "alone", tmp_path, dirs_exist_ok=True)  # as format 2 allowed
    if kind == "adapter":
        tmp_path /= "adapter"
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"])).save_pretrained(
            tmp_path
        )
    with pytest.raises(ValueError, match=f"fulmen.vllm: .*{kind}.* is not supported"):
        configured(tmp_path)


@pytest.mark.parametrize("implementation", ["auto", "vllm"])
def test_format_version_1_does_not_open_until_it_is_saved_again(tmp_path, implementation):
    old = Path(__file__).parents[1] / "checkpoint_v1"
    with pytest.raises((KeyError, ValueError), match="indexer"):
        vllm.LLM(str(old), skip_tokenizer_init=True, model_impl=implementation)
    vllm.distributed.cleanup_dist_env_and_memory()
    hf.from_pretrained(old).save_pretrained(tmp_path)
    assert configured(tmp_path).model_config.architecture == "FulmenForCausalLM"


def test_it_is_refused_as_a_draft(saved, tmp_path):
    saved()
    with pytest.raises(ValueError, match="as the draft of --speculative-config is not supported"):
        vllm.config.ModelConfig(str(tmp_path), runner="draft")


def test_another_version_of_vllm_is_named(saved, tmp_path, monkeypatch):
    saved()
    vllm.plugins.load_general_plugins()
    with monkeypatch.context() as patch:
        patch.setattr(plugin, "version", lambda _: "0.37.1")
        plugin.register()
    try:
        with pytest.raises(ValueError, match="needs vLLM 0.36, and this is 0.37.1"):
            configured(tmp_path)
    finally:
        plugin.register()


def test_in_a_new_process(saved, tmp_path):
    """Without the plug-in the folder is refused. With it, another model is as it was."""
    saved()
    save_with_tokenizer(tiny("qwen3", head_dim=32), tmp_path / "dense")
    script = """
import sys, fulmen
assert "vllm" not in sys.modules
import pytest
from vllm.engine.arg_utils import EngineArgs
with pytest.raises(Exception, match="trust_remote_code"):
    EngineArgs(".").create_engine_config()
import fulmen.vllm
fulmen.vllm.register()
other = EngineArgs("dense").create_engine_config()
assert other.model_config.architecture == "Qwen3ForCausalLM" and other.compilation_config.mode != 0
assert "fulmen.hf" not in sys.modules
"""
    only = os.environ | {"VLLM_PLUGINS": "plain_cpu"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=only, stdin=subprocess.DEVNULL, check=True
    )


def test_padding_goes_to_the_page_that_no_request_has():
    pool = torch.zeros(3, 2, 1)
    places = Batch(3, 2, torch.tensor([5, 2, -1, 4]), *[None] * 3).places(page_size=2)
    pool[places] = torch.arange(1.0, 4)[:, None]
    assert pool.flatten().tolist() == [3, 0, 2, 0, 0, 1]
