"""What each released format stored opens whole, with the logits that it had.

The fixtures are never regenerated. saved_logits.json holds what the code of their time gave.
"""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from fulmen import hf
from support import assert_close, assert_same_bits
from tiny_models import tiny

FIXTURES = Path(__file__).parents[2]
IDS = (torch.arange(40)[None] ** 2 + torch.arange(40) // 3) % 15 + 1


@torch.no_grad()
def base_model():
    """With weights that depend on no random generator."""
    model = tiny("llama")
    for number, weight in enumerate(model.parameters()):
        weight.copy_((torch.arange(weight.numel()) ** 2 % 97 + number).sin().view_as(weight) / 3)
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits[0, -12:, :8]


def assert_has_the_logits_of(name, model):
    expected = json.loads((FIXTURES / "saved_logits.json").read_text())[name]
    assert_close(logits(model), torch.tensor(expected), rtol=1e-4, atol=1e-5)


def weights_in(name):
    (path,) = (FIXTURES / name).glob("*.safetensors")
    return safetensors.torch.load_file(path)


@pytest.mark.parametrize("name", ["checkpoint_v1", "checkpoint_v2", "checkpoint_v3"])
def test_a_checkpoint(name, tmp_path):
    model = hf.from_pretrained(FIXTURES / name)
    assert_same_bits(dict(model.state_dict()), weights_in(name))
    assert_has_the_logits_of(name, model)
    assert hf.indexers_of(model).loss_weight == 0.5
    model.save_pretrained(tmp_path)
    assert_has_the_logits_of(name, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_version_2s_own_code_finds_its_classes():
    found = {}
    exec((FIXTURES / "checkpoint_v2" / "modeling_fulmen.py").read_text(), found)
    auto_map = json.loads((FIXTURES / "checkpoint_v2" / "config.json").read_text())["auto_map"]
    assert {name.partition(".")[2] for name in auto_map.values()} <= set(found)


def test_an_adapter():
    base = hf.from_pretrained(FIXTURES / "checkpoint_v2")
    assert_has_the_logits_of(
        "adapter_v2", hf.from_pretrained(FIXTURES / "adapter_v2", base_model=base)
    )


@pytest.mark.parametrize("name", ["indexers_v1", "indexers_v2", "indexers_v3"])
@pytest.mark.parametrize("into", [None, {}, {"num_heads": 3, "head_dim": 6, "rope_dim": 2}])
def test_saved_indexers(name, into):
    model = base_model()
    if into is not None:
        hf.attach(model, **into)
    assert_same_bits(dict(hf.load(model, FIXTURES / name).state_dict()), weights_in(name))
    assert_has_the_logits_of(name, model)


def with_new_indexers(**sizes):
    config = transformers.AutoConfig.from_pretrained(FIXTURES / "checkpoint_v1")
    del config.fulmen
    model = transformers.AutoModelForCausalLM.from_config(config)
    hf.attach(model, topk=5, stage="sparse", **sizes)
    return model


def test_a_version_1_state_dict_brings_its_form():
    model = with_new_indexers()
    newer, held = model.state_dict(), set(model.parameters())
    model.load_state_dict(weights_in("checkpoint_v1"))
    assert_has_the_logits_of("checkpoint_v1", model)
    assert set(model.parameters()) <= held  # as an optimizer holds them
    with pytest.raises(ValueError, match="of format version 1, and the state dict's are newer"):
        model.load_state_dict(newer, strict=False)


def test_a_state_dict_brings_its_rotation():
    saved, model = base_model(), base_model()
    hf.attach(saved, topk=5, stage="sparse", rope_dim=2, rope_base=123.456)
    hf.attach(model, topk=5, stage="sparse")
    model.load_state_dict(saved.state_dict())
    assert hf.indexers_of(model).config == hf.indexers_of(saved).config
    assert_same_bits(logits(model), logits(saved))
    in_version_2 = {name: t for name, t in saved.state_dict().items() if "rotation" not in name}
    model.load_state_dict(in_version_2)
    assert_same_bits(logits(model), logits(saved))


@pytest.mark.parametrize("name", ["checkpoint_v1", "checkpoint_v3"])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_trainer_resumes_from_another_form(tmp_path, prepared, name):
    checkpoint = shutil.copytree(FIXTURES / name, tmp_path / "checkpoint-0")
    state = transformers.TrainerState(
        train_batch_size=8, stateful_callbacks=[transformers.TrainerControl()]
    )
    state.save_to_json(checkpoint / "trainer_state.json")
    sizes = {"num_heads": 4, "head_dim": 4} if name == "checkpoint_v3" else {}
    model, data = with_new_indexers(**sizes), [{"input_ids": IDS[0], "labels": IDS[0]}]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, learning_rate=0, use_cpu=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    (hf.prepare(trainer) if prepared else trainer).train(str(checkpoint))
    assert_has_the_logits_of(name, hf.from_pretrained(tmp_path / "checkpoint-1"))
