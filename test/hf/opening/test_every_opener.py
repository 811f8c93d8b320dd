"""A saved model opens sparse or fails, whoever opens it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from fulmen import hf
from tiny_models import random_tokens, save_with_tokenizer, tiny

FOLDERS = ["converted", "trainer/checkpoint-1", "sharded", "adapter"]
every_folder = pytest.mark.parametrize("name", FOLDERS)
IDS = torch.arange(1, 41)[None] * 5
TEXT = "a sparse model should be scored as it is, and no other way"


@torch.no_grad()
def loss(model, ids=IDS):
    return model.eval()(ids, labels=ids).loss.item()


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """What each way of opening gave, and what each folder should give."""
    root = tmp_path_factory.mktemp("saved")
    save_with_tokenizer(tiny("llama"), root / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        root / "base", eos_token="!", pad_token="!"
    )
    tokenizer.save_pretrained(root / "base")
    (root / "task.jsonl").write_text(json.dumps({"text": TEXT}))
    (root / "text.txt").write_text(" ".join(str(n**3) for n in range(400)))
    sizes = {"tokens": 64, "topk": 8, "warmup_steps": 12, "eval_sequences": 1}
    hf.convert(root / "base", root / "text.txt", root / "converted", **sizes)
    expected = {"converted": loss(hf.from_pretrained(root / "converted"))}

    model = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
    expected["dense"], indexers = loss(model), hf.attach(model, topk=5, stage="sparse")
    data = [{"input_ids": x, "labels": x} for x in random_tokens()]
    arguments = transformers.TrainingArguments(root / "trainer", max_steps=1, use_cpu=True)
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    model.save_pretrained(root / "sharded", max_shard_size="20KB")
    expected["trainer/checkpoint-1"] = expected["sharded"] = loss(model)

    model = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
    indexers = hf.attach(model, topk=5, stage="sparse")
    lora = peft.LoraConfig(
        target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model, indexers.topk = peft.get_peft_model(model, lora), 12
    model.save_pretrained(root / "adapter")
    expected["adapter"] = loss(model)
    for name in ("sharded", "adapter"):
        tokenizer.save_pretrained(root / name)

    script = [sys.executable, Path(__file__).with_name("openers.py"), root, *FOLDERS]
    caches = {"HF_HOME": str(root / "cache"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(script, env=os.environ | caches, stdin=subprocess.DEVNULL, check=True)
    return root, lambda name: json.loads((root / f"{name}.json").read_text()), expected


@every_folder
@pytest.mark.slow
def test_after_importing_fulmen_each_way_gives_the_sparse_model(opened, name):
    _, read, expected = opened
    results = read(f"{name}.user")
    del results["own class"]
    assert results == pytest.approx(dict.fromkeys(results, expected[name]), rel=1e-5)
    assert expected[name] != pytest.approx(expected["dense"], rel=1e-3)


@every_folder
def test_without_fulmen_it_needs_trust_remote_code(opened, name):
    _, read, expected = opened
    results = read(f"{name}.stranger")
    assert "trust_remote_code=True" in results["auto"]
    assert results["trusted"] == pytest.approx(expected[name], rel=1e-5)


@every_folder
@pytest.mark.parametrize("who", ["user", "stranger"])
def test_the_familys_own_class_says_how_to_open_it(opened, name, who):
    assert "Open it with fulmen.hf.from_pretrained" in opened[1](f"{name}.{who}")["own class"]


@pytest.mark.parametrize("way", ["PeftModel", "AutoPeftModel", "load_adapter"])
def test_pefts_own_loaders_name_fulmen(opened, way):
    assert "open it with fulmen.hf.from_pretrained" in opened[1]("adapter.stranger")[way]


def test_lm_eval_reports_the_sparse_models_perplexity(opened):
    root, read, _ = opened
    model = hf.from_pretrained(root / "converted")
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "converted")
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(TEXT)["input_ids"]]])
    reported = torch.tensor(read("converted.harness")).log().item()  # a token is a byte here
    assert reported == pytest.approx(loss(model, ids), rel=1e-5)
    hf.detach(model)
    assert reported != pytest.approx(loss(model, ids), rel=1e-3)
