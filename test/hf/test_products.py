"""A sparse model's linear layers run on fulmen's products, where those are faster."""

import copy
import pickle
import platform
from pathlib import Path

import peft
import pytest
import torch
from fulmen import hf
from fulmen.hf import _products
from support import error
from tiny_models import random_tokens, tiny
from torch.profiler import profile

SLOW_HERE = _products.SLOW_DTYPES


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(_products, "SLOW_DTYPES", (torch.float16, torch.bfloat16))


def sparse(dtype=torch.bfloat16):
    model = tiny("qwen2").to(dtype)  # which has biases
    hf.attach(model, topk=5, stage="sparse")
    return model


@torch.no_grad()
def left_to_torch(model):
    with profile() as run:
        model(random_tokens(1, 9))
    return sum(event.name == "aten::linear" for event in run.events())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_they_follow_the_dtype_and_end_with_detach(dtype):
    model = sparse(torch.float32)
    assert left_to_torch(model) == 15
    assert left_to_torch(model.to(dtype)) == 0
    hf.detach(model)
    assert left_to_torch(model) == 15
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_the_logits_are_as_close_to_fp32_as_the_stock_layers(dtype, monkeypatch):
    model, ids = sparse(dtype), random_tokens(2, 60)
    wide = copy.deepcopy(model).float()
    with hf.indexers_of(wide).record() as selections:
        exact = wide(ids).logits.double()
    with hf.indexers_of(model).replay(selections):
        ours = model(ids).logits
        monkeypatch.setattr(_products, "SLOW_DTYPES", ())
        stock = model(ids).logits
    assert 0 < error(ours, exact) <= 2 * error(stock, exact)


def test_on_amd_with_avx512_every_dtype_takes_them(monkeypatch):
    monkeypatch.setattr(_products, "SLOW_DTYPES", SLOW_HERE)
    is_amd = platform.machine() == "x86_64" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    is_ours = is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert left_to_torch(sparse(torch.float32)) == (0 if is_ours else 15)
    assert not is_ours or left_to_torch(sparse(torch.bfloat16)) == 0


def test_in_fp32_the_logits_and_gradients_are_the_stock_layers(monkeypatch):
    model, ids, found = sparse(torch.float32), random_tokens(2, 60), []
    for dtypes in [(torch.float32,), ()]:
        monkeypatch.setattr(_products, "SLOW_DTYPES", dtypes)
        output = model.train()(ids, labels=ids)
        found.append([output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_uses_its_own_weights(clone):
    layer, x = sparse().lm_head, torch.ones(32, dtype=torch.bfloat16)
    copied = clone(layer)
    copied.weight.zero_()
    assert layer(x).any() and not copied(x).any()


@pytest.mark.parametrize("is_attached_first", [True, False])
def test_lora_trains_on_top_of_them(is_attached_first, monkeypatch):
    monkeypatch.setattr(_products, "SLOW_DTYPES", (torch.bfloat16, torch.float32))
    model = sparse() if is_attached_first else tiny("qwen2").bfloat16()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    if not is_attached_first:
        hf.attach(model, topk=5, stage="sparse")
    assert left_to_torch(model) == 2 * 4  # the adapters' own
    hf.indexers_of(model).track_loss, ids = False, random_tokens(1, 9)
    model(ids, labels=ids).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
