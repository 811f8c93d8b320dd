"""fulmen.megatron.use, and the manual's stand-in for Megatron-Core's loss."""

import importlib
import math
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import fulmen.megatron
import pytest
import torch
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron_layers import OURS, THEIRS, dsa, spec_of
from support import assert_close, indexer_inputs, teacher_inputs
from test_docs import ROOT, script_of


@pytest.mark.parametrize("sparse", [False, True])
def test_the_stand_in_matches(sparse):
    names = {}
    exec(script_of(ROOT / "docs" / "megatron.md"), names)
    q, k, w = indexer_inputs(2, 40, 40, 16, 8, torch.float32)
    index = [t.transpose(0, 1).detach().requires_grad_() for t in (q, w, k)]
    teacher = [t.transpose(0, 1) for t in teacher_inputs(2, 40, 40, 3, 3, 8, torch.float32)]
    mask, alone = torch.full((40, 40), -math.inf).triu(1), SimpleNamespace(size=lambda: 1)

    shared = *index, *teacher, 0.3, 8, 0.5
    indices, loss = names["indexer_loss"](*shared, sparse)
    theirs = dsa.FusedDSAIndexerLoss.apply(*shared, mask, sparse, SimpleNamespace(tp=alone))
    assert indices.sort().values.tolist() == theirs[0].sort().values.tolist()
    assert_close(loss, theirs[1])
    assert_close(torch.autograd.grad(loss, index), torch.autograd.grad(theirs[1], index))


def test_use_switches_a_copy_of_megatrons_own_spec():
    def core_of(spec):
        return spec.submodules.dsa_layer.submodules.self_attention.submodules.core_attention

    switched = fulmen.megatron.use(hybrid_stack_spec)
    assert (core_of(switched).module, core_of(hybrid_stack_spec).module) == (OURS, THEIRS)
    assert core_of(switched).submodules is core_of(hybrid_stack_spec).submodules
    assert switched.submodules.mlp_layer is hybrid_stack_spec.submodules.mlp_layer
    assert fulmen.megatron.use(switched) == switched


def test_use_finds_the_layer_however_it_is_given():
    def block_of(kind, name):
        attentions = spec_of(kind), kind, ModuleSpec(name), ModuleSpec(dict, {"core": kind})
        layers = [TransformerLayerSubmodules(self_attention=each) for each in attentions]
        return TransformerBlockSubmodules([ModuleSpec(TransformerLayer, {}, s) for s in layers])

    block = block_of(THEIRS, (dsa.__name__, "DSAttention"))
    assert fulmen.megatron.use(block) == block_of(OURS, OURS)
    builder = fulmen.megatron.use(partial(THEIRS, 1, submodules=spec_of(THEIRS)))
    assert (builder.func, builder.args) == (OURS, (1,))
    assert builder.keywords == {"submodules": spec_of(OURS)}


def test_use_refuses_to_do_nothing_or_to_drop_a_subclass():
    with pytest.raises(ValueError, match="should hold a DSAttention"):
        fulmen.megatron.use(ModuleSpec(TransformerLayer))
    with pytest.raises(NotImplementedError, match="Custom, a subclass"):
        fulmen.megatron.use(ModuleSpec(type("Custom", (THEIRS,), {})))


def test_another_version_of_megatron_is_refused(monkeypatch):
    monkeypatch.setattr("megatron.core.__version__", "0.20.0")
    with pytest.raises(ImportError, match="needs Megatron-Core 0.19, got 0.20.0"):
        importlib.reload(fulmen.megatron)


def test_fulmen_imports_without_megatron():
    script = "import sys; sys.modules['megatron'] = None; import fulmen, fulmen.nn"
    assert subprocess.call([sys.executable, "-c", script]) == 0
