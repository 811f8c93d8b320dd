"""Checkpoints that carry their indexers."""

import json
import pickle
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from fulmen import hf
from support import assert_close, assert_same_bits
from tiny_models import NATIVE, random_tokens, tiny
from transformers import AutoModelForCausalLM

VERSION_1 = Path(__file__).parents[1] / "checkpoint_v1"  # never regenerated
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_oss", "glm_moe_dsa"])
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_round_trip(tmp_path, family, shard):
    model, ids = tiny(family), random_tokens()
    indexers = hf.attach(model)
    indexers.stage, indexers.topk, indexers.loss_weight = "sparse", 4, 0.5
    model.save_pretrained(tmp_path, max_shard_size=shard)
    reopened = hf.from_pretrained(tmp_path)
    assert_same_bits(reopened(ids).logits, model(ids).logits)
    assert hf.indexers_of(reopened).loss_weight == 0.5


def test_after_detach_it_saves_as_the_dense_model(tmp_path):
    model, ids = tiny("llama"), random_tokens()
    model.save_pretrained(tmp_path / "before")
    dense = model(ids).logits
    hf.attach(model, topk=4, stage="sparse")
    model.save_pretrained(tmp_path / "sparse")
    hf.detach(model := hf.from_pretrained(tmp_path / "sparse"))
    model.save_pretrained(tmp_path / "after")
    assert_same_bits(type(model).from_pretrained(tmp_path / "after")(ids).logits, dense)
    assert len({(tmp_path / name / "config.json").read_text() for name in ("before", "after")}) == 1


def test_version_1_that_plain_transformers_opened(tmp_path):
    plain = AutoModelForCausalLM.from_pretrained(VERSION_1)
    with pytest.raises(ValueError, match="Open its folder with fulmen.hf.from_pretrained"):
        hf.attach(plain)
    plain.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="settings but not their weights"):
        hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("change", [{"keep_last": 2}, {"quantize": "fp4"}, {"stage": "warmup"}])
def test_a_models_own_indexers_under_other_settings_never_open_plainly(tmp_path, change):
    model, ids = tiny("deepseek_v32"), random_tokens()
    hf.attach(model, **change)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Open it with fulmen.hf.from_pretrained"):
        type(model).from_pretrained(tmp_path)
    assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa"])
def test_a_top_k_of_the_users(tmp_path, family):
    model = tiny(family)
    hf.attach(model, topk=6, stage="sparse")
    model.save_pretrained(tmp_path)
    for option in ["topk", "index_topk"][: 1 + (family in NATIVE)]:
        assert hf.indexers_of(hf.from_pretrained(tmp_path, **{option: 20})).topk == 20


@pytest.mark.parametrize(
    "options", [{"variant": "new"}, {"use_safetensors": False}, {"subfolder": "new"}]
)
def test_the_indexers_come_from_the_file_that_the_options_pick(tmp_path, options):
    model, ids = tiny("llama"), random_tokens()
    indexers = hf.attach(model, topk=4, stage="sparse")
    model.save_pretrained(tmp_path)
    torch.nn.init.normal_(indexers.layers["0"].wk.weight)
    model.save_pretrained(tmp_path, variant="new")
    model.save_pretrained(tmp_path / "new")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_bits(hf.from_pretrained(tmp_path, **options)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_the_later_of_a_model_and_indexers_in_one_folder(tmp_path, family):
    model, ids = tiny(family), random_tokens()
    indexers = hf.attach(model, topk=4, stage="sparse")
    for save in (model.save_pretrained, indexers.save) * 2:
        torch.nn.init.normal_(indexers.layers["0"].wk.weight)
        save(tmp_path)
        transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
        assert_same_bits(hf.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_an_adapter_with_its_bases_indexers_stays_a_plain_one(tmp_path):
    model, ids = tiny("llama"), random_tokens()
    hf.attach(model, topk=4, stage="sparse")
    model.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(hf.from_pretrained(tmp_path / "base"), lora())
    for topk in (4, 12, 4):
        hf.indexers_of(model).topk = topk
        model.save_pretrained(tmp_path / "adapter")
        with pytest.raises(KeyError, match="fulmen") if topk == 12 else nullcontext():
            reopened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
            assert_same_bits(reopened(ids).logits, model(ids).logits)
        for way in (hf, AutoModelForCausalLM):
            reopened = way.from_pretrained(tmp_path / "adapter", output_loading_info=True)[0]
            assert_same_bits(reopened(ids).logits, model(ids).logits)


def lora():
    return peft.LoraConfig(
        target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )


@pytest.mark.parametrize("base", ["version 1", "dense beside indexers", "own, at another top-k"])
def test_an_adapter_is_no_plain_one_if_peft_would_open_another_base(tmp_path, base):
    model = tiny("deepseek_v32" if "own" in base else "llama")
    model.save_pretrained(tmp_path / "base")
    hf.attach(model, topk=3, stage="sparse").save(
        tmp_path / ("base" if "dense" in base else "other")
    )
    if "own" not in base:
        model = hf.from_pretrained(VERSION_1 if base == "version 1" else tmp_path / "base")
    peft.get_peft_model(model, lora()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(KeyError, match="fulmen"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize(
    "config", [lora, partial(peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=2)]
)
def test_an_adapters_folder_follows_the_model_that_was_saved(tmp_path, config):
    tiny("llama").save_pretrained(tmp_path / "base")
    (model, other), config = (
        (AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in "ab"),
        config(),
    )
    hf.attach(model, topk=3, stage="sparse")
    model, other, ids = (
        peft.get_peft_model(model, config),
        peft.get_peft_model(other, config),
        random_tokens(),
    )
    model.save_pretrained(tmp_path / "sparse")
    assert_same_bits(hf.from_pretrained(tmp_path / "sparse")(ids).logits, model(ids).logits)
    with pytest.raises(ValueError, match="both a whole model and an adapter"):
        model.save_pretrained(tmp_path / "base")
    other.save_pretrained(tmp_path / "dense")
    hf.detach(model)
    model.save_pretrained(tmp_path / "sparse")
    for name in ("dense", "sparse"):
        assert not {"config.json", "indexers.json"} & {
            path.name for path in (tmp_path / name).iterdir()
        }


def test_a_merged_model_is_not_saved_into_its_adapters_folder(tmp_path):
    model = tiny("llama")
    hf.attach(model)
    (model := peft.get_peft_model(model, lora())).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="both a whole model and an adapter"):
        model.merge_and_unload().save_pretrained(tmp_path)


def test_other_heads_and_the_loading_report(tmp_path):
    model, ids = tiny("llama"), random_tokens()
    hf.attach(model, topk=4, stage="sparse")
    model.save_pretrained(tmp_path)
    bare = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same_bits(bare(ids)[0], model.model(ids)[0])
    scorer, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, num_labels=3, output_loading_info=True, topk=7
    )
    assert scorer(ids).logits.shape == (2, 3) and hf.indexers_of(scorer).topk == 7
    assert (report["missing_keys"], report["unexpected_keys"]) == (
        {"score.weight"},
        {"lm_head.weight"},
    )
    bare.save_pretrained(tmp_path / "bare")
    assert_same_bits(hf.from_pretrained(tmp_path / "bare")(ids)[0], bare(ids)[0])


def test_a_sparse_model_and_its_config_can_be_pickled(tmp_path):
    model, ids = tiny("llama"), random_tokens()
    hf.attach(model, topk=4, stage="sparse")
    twin = pickle.loads(pickle.dumps(model))
    assert_same_bits(twin(ids).logits, model(ids).logits)
    twin.save_pretrained(tmp_path)
    saved = (tmp_path / "config.json").read_text()
    pickle.loads(pickle.dumps(transformers.AutoConfig.from_pretrained(tmp_path))).save_pretrained(
        tmp_path
    )
    assert (tmp_path / "config.json").read_text() == saved


@pytest.mark.parametrize("family", NATIVE)
def test_a_models_own_indexers_keep_their_top_k(tmp_path, family):
    model, ids = tiny(family), random_tokens()
    hf.attach(model, topk=12)
    model.save_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert plain.config.index_topk == 12
    assert_close(plain(ids).logits, model(ids).logits, **CLOSE)


def test_a_model_saved_without_indexers(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="was saved without indexers"):
        hf.from_pretrained(tmp_path / "dense")
    tiny("deepseek_v32").save_pretrained(tmp_path / "own")
    assert hf.indexers_of(hf.from_pretrained(tmp_path / "own")).topk == 6


def test_options_go_to_transformers():
    assert hf.from_pretrained(VERSION_1, dtype=torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "upgrade fulmen"),
        ({"topk": "5"}, "topk should be of type int, got '5'"),
        ({"head_dim": 8}, "should have shape"),
    ],
)
def test_other_settings_are_refused(tmp_path, change, message):
    path = shutil.copytree(VERSION_1, tmp_path / "saved") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"fulmen": config["fulmen"] | change}))
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(path.parent)
