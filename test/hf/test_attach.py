"""attach() changes one instance and nothing else, and refuses a model that it could not follow."""

import gc
import subprocess
import sys
import threading
import weakref

import peft
import pytest
import torch
from fulmen import hf
from tiny_models import random_tokens, tiny


def sparse(family="llama", **sizes):
    model = tiny(family, **sizes)
    return model, hf.attach(model, topk=5, stage="sparse")


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
@pytest.mark.parametrize("how", ["plain", "checkpointed", "LoRA", "no backward pass"])
def test_a_trained_model_is_collected(family, how):
    model, ids = sparse(family)[0].train(), random_tokens()
    alive = [weakref.ref(each) for each in (model, *model.parameters())]
    if how == "checkpointed":
        model.activation_checkpointing_enable()
    if how == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    loss = model(ids, labels=ids).loss
    if how != "no backward pass":
        loss.backward()
        torch.optim.AdamW(model.parameters()).step()
    del model, loss
    gc.collect(), gc.collect()  # a graph's nodes let go of the weights in the first
    assert not any(each() is not None for each in alive)


@pytest.mark.slow
def test_other_models_are_not_affected():
    script = """
import torch, transformers
from torch.nn.modules import module
from torch.optim import optimizer

def global_hooks():
    tables = (t for each in (module, optimizer) for n, t in vars(each).items() if "_global_" in n)
    return [len(table) for table in tables if isinstance(table, dict)]

before = global_hooks()
import fulmen.hf
config = transformers.LlamaConfig(hidden_size=64, intermediate_size=8, num_hidden_layers=1)
model, ids = transformers.LlamaForCausalLM(config), torch.ones(1, 9, dtype=torch.long)
fulmen.hf.attach(model)
model(ids, labels=ids).loss.backward()
torch.optim.SGD(model.parameters()).step()
assert global_hooks() == before

linear, torch._dynamo.config.compiled_autograd = torch.nn.Linear(3, 1), True
torch.compile(lambda x: linear(x).sum().backward(), backend="aot_eager")(torch.ones(3))
assert (linear.weight.grad == 1).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("attach_first", [False, True])
def test_replicated_layers_are_refused(attach_first):
    model = sparse()[0] if attach_first else tiny("llama")
    config = peft.LoraConfig(target_modules=["o_proj"], layer_replication=[[0, 2], [1, 2]])
    model = peft.get_peft_model(model, config)
    with pytest.raises(ValueError, match="copying layers" if attach_first else "layer_replication"):
        model(random_tokens()) if attach_first else hf.attach(model, stage="sparse")
    if not attach_first:
        assert model.config._attn_implementation == "sdpa" and "indexer" not in repr(model)


def test_renumbered_layers_are_refused():
    model, _ = sparse(num_hidden_layers=3)
    del model.model.layers[1]
    model.model.layers[1].self_attn.layer_idx = 1
    with pytest.raises(ValueError, match="renumbering or copying layers"):
        model(random_tokens())


@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_is_refused():
    model = sparse()[0].requires_grad_(False)
    with pytest.raises(ValueError, match="torch.jit.trace"):
        torch.jit.trace(lambda ids: model(ids, use_cache=False).logits, random_tokens(1, 3))


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_dynamic_quantisation_keeps_the_model_sparse():
    (model, _), ids = sparse(initializer_range=0.05), random_tokens()
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    with hf.indexers_of(model).record() as selections:
        tokens = model.generate(ids, max_new_tokens=2)
    assert tokens.shape == (2, 22) and selections.layers[1].shape == (2, 21, 5)


def test_prefix_tuning_is_refused_by_name():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prefix tuning"):
        peft.get_peft_model(sparse()[0], config)(random_tokens())


def test_each_thread_has_its_own_observers():
    (model, indexers), ids = sparse(), random_tokens()
    entered, left, seen = threading.Event(), threading.Event(), {"main": [], "other": []}

    def other():
        with indexers.intercept(seen["other"].append):
            entered.set()
            left.wait(30)
            model(ids[:, :7])

    with indexers.intercept(seen["main"].append):
        (thread := threading.Thread(target=other)).start()
        entered.wait(30)
        model(ids)
    left.set()
    thread.join()
    model(ids[:, :3])
    assert [[x.q.shape[1] for x in calls] for calls in seen.values()] == [[20, 20], [7, 7]]
