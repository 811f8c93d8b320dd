"""Saved indexers."""

import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from fulmen import hf
from support import assert_same_bits
from tiny_models import random_tokens, tiny

VERSION_1 = Path(__file__).parents[2] / "indexers_v1"


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "saved"))


@pytest.mark.parametrize("family", ["gpt2", "llama", "glm_moe_dsa"])
def test_round_trip(tmp_path, family):
    model, fresh, ids = tiny(family), tiny(family), random_tokens()
    indexers = hf.attach(model, topk=4, stage="sparse")
    for parameter in indexers.parameters():
        torch.nn.init.normal_(parameter)
    indexers.save(tmp_path / "new" / "folder")
    loaded = hf.load(fresh, str(tmp_path / "new" / "folder"))
    assert (loaded.topk, loaded.stage) == (4, "sparse")
    assert_same_bits(fresh(ids).logits, model(ids).logits)
    assert hf.load(fresh, tmp_path / "new" / "folder") is loaded


@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (Path, "replace")])
@pytest.mark.parametrize("nth", [0, 1])
def test_an_interrupted_save_leaves_the_last_one_whole(saved, monkeypatch, owner, step, nth):
    indexers = hf.load(tiny("llama"), saved)
    before = {name: t.clone() for name, t in indexers.state_dict().items()}
    torch.nn.init.zeros_(indexers.layers["0"].wk.weight)
    calls, real = itertools.count(), getattr(owner, step)

    def interrupt(*arguments):
        if next(calls) == nth:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, interrupt)
        indexers.save(saved)
    assert_same_bits(dict(hf.load(tiny("llama"), saved).state_dict()), before)

    (saved / "notes.txt").write_text("the user's")
    indexers.save(saved)
    assert sorted(path.suffix for path in saved.glob("[!.]*")) == [".json", ".safetensors", ".txt"]
    assert not hf.load(tiny("llama"), saved).layers["0"].wk.weight.any()


def assert_refused(model, folder, message):
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        hf.load(model, folder)
    assert repr(model) == before


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {}, "model_type was 'llama', and this one's is 'qwen2'"),
        ("deepseek_v32", {}, "model_type was 'llama'"),
        ("llama", {"num_hidden_layers": 3}, "num_hidden_layers was 2, and this one's is 3"),
    ],
)
def test_another_models_file(family, changes, message):
    assert_refused(tiny(family, **changes), VERSION_1, f"for another model: its {message}")


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_truncated_file(saved, pattern):
    (path,) = saved.glob(pattern)
    path.write_bytes(path.read_bytes()[:-20])
    assert_refused(tiny("llama"), saved, f"{path.name} is truncated or damaged")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, "format version 4, and this fulmen reads up to 3"),
        ({"format_version": None}, "should have a format_version"),
        ({"weights": "../other.safetensors"}, "is damaged: its weights"),
        ({"loss_weight": "1"}, "is damaged: loss_weight should be"),
        ({"loss_weight": float("nan")}, "is damaged: loss_weight should be"),
        ({"head_dim": 2 * 10**6}, "head_dim should be at most 8192"),
        ({"num_heads": 10**9}, "num_heads should be at most 1024"),
        ({"stage": "fast"}, "stage should be one of"),
        ({"topk": 0}, "damaged"),
        ({"head_dim": 8}, "should have shape"),
    ],
)
def test_bad_settings(saved, changes, message):
    path = saved / "indexers.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_refused(tiny("llama"), saved, message)


def test_deeply_nested_settings(saved):
    (saved / "indexers.json").write_text("[" * 10**5)
    assert_refused(tiny("llama"), saved, "indexers.json is truncated or damaged")


def test_the_loss_weight_is_saved(tmp_path):
    indexers = hf.attach(tiny("llama"))
    indexers.loss_weight = 0.1
    indexers.save(tmp_path)
    assert hf.load(tiny("llama"), tmp_path).loss_weight == 0.1
    assert hf.load(tiny("llama"), VERSION_1).loss_weight == 1


@pytest.mark.ranks(4)
@pytest.mark.slow
def test_ranks_that_save_to_one_folder_leave_a_whole_save(group):
    model, folder = tiny("llama"), [tempfile.mkdtemp() if group.rank() == 0 else None]
    torch.distributed.broadcast_object_list(folder, 0, group)
    indexers, reader = hf.attach(model), tiny("llama")
    for turn in range(30):
        indexers.topk = mark = 1 + turn * group.size() + group.rank()
        torch.nn.init.constant_(indexers.layers["0"].wk.weight, mark)
        indexers.save(folder[0])
        loaded = hf.load(reader, folder[0])  # while the others may still be saving
        assert (loaded.layers["0"].wk.weight == loaded.topk).all()
    torch.distributed.barrier(group)
    if group.rank() == 0:
        assert len(list(Path(folder[0]).glob("[!.]*"))) == 2
        shutil.rmtree(folder[0])
