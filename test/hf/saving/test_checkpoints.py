"""Checkpoints that carry their indexers."""

import hashlib
import json
import pickle
import shutil
import sys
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

VERSION_1 = Path(__file__).parents[2] / "checkpoint_v1"  # never regenerated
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


def test_a_model_and_saved_indexers_never_share_a_folder(tmp_path):
    model = tiny("llama")
    saves = hf.attach(model).save, model.save_pretrained
    for name, (first, second) in {"a": saves, "b": saves[::-1]}.items():
        first(tmp_path / name)
        before = sorted((tmp_path / name).iterdir())
        with pytest.raises(ValueError, match="both a whole model and saved indexers"):
            second(tmp_path / name)
        assert sorted((tmp_path / name).iterdir()) == before


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
@pytest.mark.parametrize("later", ["model", "indexers"])
def test_such_a_folder_of_format_2_opens_with_the_later(tmp_path, family, later):
    model, ids, logits = tiny(family), random_tokens(), {}
    indexers = hf.attach(model, topk=4, stage="sparse")
    for name, save in [("model", model.save_pretrained), ("indexers", indexers.save)]:
        torch.nn.init.normal_(indexers.layers["0"].wk.weight)
        save(tmp_path / name)
        logits[name] = model(ids).logits
    folder = shutil.copytree(tmp_path / "indexers", tmp_path / "model", dirs_exist_ok=True)
    if later == "model":
        config = json.loads((folder / "config.json").read_text())
        digest = hashlib.sha256((folder / "indexers.json").read_bytes()).hexdigest()
        config["fulmen"]["older_indexers"] = digest[:16]
        (folder / "config.json").write_text(json.dumps(config))
    assert_same_bits(hf.from_pretrained(folder)(ids).logits, logits[later])


@pytest.mark.parametrize("variant", [None, "new"])
def test_a_save_replaces_one_that_was_sharded_otherwise(tmp_path, variant):
    model, ids = tiny("llama"), random_tokens()
    indexers = hf.attach(model, topk=4, stage="sparse")
    for size in ("1GB", "20KB", "1GB"):
        torch.nn.init.normal_(indexers.layers["0"].wk.weight)
        model.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
        reopened = hf.from_pretrained(tmp_path, variant=variant)
        assert_same_bits(reopened(ids).logits, model(ids).logits)


def test_a_single_file_is_kept_beside_shards_that_transformers_leaves(tmp_path):
    (tmp_path / "model-00001-of-000002.safetensors").touch()
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    hf.attach(model := tiny("llama"))
    model.save_pretrained(tmp_path)
    assert_same_bits(dict(hf.from_pretrained(tmp_path).state_dict()), dict(model.state_dict()))


def test_a_named_adapter_goes_by_its_own_folder(tmp_path):
    for folder in ("beside", "into/a"):
        tiny("llama").save_pretrained(tmp_path / folder)
    hf.attach(model := tiny("llama"))
    model, config = peft.get_peft_model(model, lora(), "a"), tmp_path / "into/a/config.json"
    model.save_pretrained(tmp_path / "beside")
    assert (tmp_path / "beside/a/indexers.json").exists()
    with pytest.raises(ValueError, match="both a whole model and an adapter"):
        model.save_pretrained(tmp_path / "into")
    assert "fulmen" not in config.read_text()


def test_an_adapter_around_the_base_model_has_the_indexers_too(tmp_path):
    hf.attach(model := tiny("llama"))
    config = peft.LoraConfig(target_modules=["o_proj"])
    peft.get_peft_model(model.model, config).save_pretrained(tmp_path)
    assert "fulmen" in (tmp_path / "adapter_config.json").read_text()


@pytest.mark.parametrize("earlier", [None, "dense", "sparse"])
@pytest.mark.parametrize("how", ["get_peft_model", "add_adapter"])
@torch.no_grad()
def test_a_killed_save_of_an_adapter_opens_old_or_new_or_not_at_all(tmp_path, earlier, how):
    tiny("llama").save_pretrained(tmp_path / "base")
    ids, whole, folder, states = random_tokens(), [], tmp_path / "adapter", []

    def adapted(topk):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        hf.attach(model, topk=topk, stage="sparse") if topk else None
        if how == "add_adapter":
            model.add_adapter(lora())
        model = model if how == "add_adapter" else peft.get_peft_model(model, lora())
        whole.append(model(ids).logits)
        return model

    def keep_a_copy(frame, event, function):
        """Of the folder as it is after each call that may change it."""
        if event == "c_return" and function.__name__ in ("replace", "unlink", "close", "__exit__"):
            state = {p.name: p.read_bytes() for p in folder.glob("[!.]*") if p.is_file()}
            states.extend([state] if state not in states else [])

    if earlier:
        adapted(5 if earlier == "sparse" else None).save_pretrained(folder)
    model = adapted(3)
    sys.setprofile(keep_a_copy)
    try:
        model.save_pretrained(folder)
    finally:
        sys.setprofile(None)
    opened = 0
    for number, state in enumerate(states):
        (killed := tmp_path / str(number)).mkdir()
        for name, content in state.items():
            (killed / name).write_bytes(content)
        for opener in (hf, AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
            try:
                logits = opener.from_pretrained(killed)(ids).logits
            except (KeyError, OSError, ValueError):
                continue
            assert any(torch.equal(logits, each) for each in whole)
            opened += torch.equal(logits, whole[-1])
    assert len(states) > 4 and opened >= 2


@pytest.mark.parametrize("order", ["detach first", "peft first"])
def test_after_detach_an_adapter_does_not_name_the_sparse_folder(tmp_path, order):
    model = tiny("llama")
    hf.attach(model, topk=3, stage="sparse")
    model.save_pretrained(tmp_path / "base")
    model = hf.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(model, lora()) if order == "peft first" else model
    hf.detach(model)
    model = model if order == "peft first" else peft.get_peft_model(model, lora())
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="does not name its base model"):
        hf.from_pretrained(tmp_path / "adapter")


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
    hf.attach(model, topk=3, stage="sparse").save(tmp_path / "other")
    if "dense" in base:  # as format 2 allowed
        shutil.copytree(tmp_path / "other", tmp_path / "base", dirs_exist_ok=True)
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
        ({"format_version": 4}, "upgrade fulmen"),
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
