"""The sample of the keys that a query has not selected."""

import fulmen
import pytest
import torch
from fulmen import reference
from fulmen.nn import LightningIndexer, SparseAttention, SparseCache, _step
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, seeds

pytestmark = pytest.mark.usefixtures("backend")


def layer_and_inputs(length, topk=4, **options):
    layer = SparseAttention(LightningIndexer(8, 2, 8), topk, stage="sparse", **options).double()
    shapes = [(8,), (4, 8), (2, 8), (2, 8)]
    return layer, [torch.randn(2, length, *s, dtype=torch.double).requires_grad_() for s in shapes]


@settings(max_examples=20)
@given(seeds, st.sampled_from([70, 1, 9]), st.sampled_from([3, 1, 8]), st.integers(1, 3), st.data())
def test_the_output_and_its_gradients_are_the_references(seed, length, tail, block_size, data):
    torch.manual_seed(seed)
    layer, inputs = layer_and_inputs(length, tail=tail, block_size=block_size)
    positions = torch.stack([torch.arange(length) - 5, torch.arange(length) % 37])
    masks = [None, fulmen.key_ranges(position_ids=positions), fulmen.key_ranges(length, window=20)]
    options = {"scale": 0.3, "key_range": data.draw(st.sampled_from(masks))}
    result = layer(*inputs, **options)
    expected = reference.attention_with_tail(*inputs[1:], result.indices, tail=tail, **options)
    found = [
        [out, *torch.autograd.grad(out.sin().sum(), inputs[1:])] for out in (result.out, expected)
    ]
    assert_close(*found, rtol=1e-6, atol=1e-6)


def test_a_query_attends_to_a_bounded_number_of_keys_which_stand_for_all():
    layer, (x, q, k, v) = layer_and_inputs(512, tail=16)
    result = layer(x, q * 0, k, v, scale=1.0)  # every key then has the same logit
    (used,) = torch.autograd.grad(result.out[:, -1].sum(), v)
    assert all(16 <= count <= 20 for count in used.flatten(2).any(2).sum(1))
    assert ((result.lse[:, 0, 300:].exp() / torch.arange(301, 513)).mean() - 1).abs() < 0.05


def test_while_the_tail_holds_every_key_attention_is_dense():
    layer, inputs = layer_and_inputs(20, tail=20)
    sink = torch.randn(4).double()
    expected = reference.attention(*inputs[1:], scale=0.3, sink=sink)
    assert_close(list(layer(*inputs, scale=0.3, sink=sink)[:2]), list(expected))


def test_the_sample_meets_every_column_of_a_table_and_differs_by_layer():
    nothing = torch.full((1, 1, 1), -1)
    first, second = (
        torch.ops.fulmen._tail_keys(nothing, None, 1, None, 8192, 512, seed)[0].flatten()
        for seed in (0, 1)
    )
    assert (first // 16).tolist() == [*range(512)] and (first == second).sum() < 64
    for width in (16, 24, 32):
        assert (first % width).bincount(minlength=width).min() > 512 / width / 3


@torch.no_grad()
def test_steps_and_parts_give_what_the_full_pass_gives(monkeypatch):
    (layer, inputs), cache = layer_and_inputs(40, tail=3, block_size=2), SparseCache()
    expected = layer(*inputs, scale=0.3)
    steps = zip(*(t.split([20, 1, 1, 11, 7], 1) for t in inputs), strict=True)
    assert_close(torch.cat([layer(*x, scale=0.3, cache=cache).out for x in steps], 1), expected.out)

    monkeypatch.setattr(_step, "MOST_SLOTS", 70)
    indexing = _step.Indexing(lambda _: layer.indexer(inputs[0]))
    candidates = _step.Candidates(layer._config, 40)
    parts = _step.sparse_step(_step.Operands(*inputs[1:], 0.3), candidates, indexing)
    assert parts.selection is None
    assert_close([parts.out, parts.lse], [expected.out, expected.lse])


@pytest.mark.backends("cpu")
def test_it_compiles_whole():
    layer, inputs = layer_and_inputs(30, tail=3)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(compiled(*inputs, scale=0.3).out, layer(*inputs, scale=0.3).out)


def test_each_side_of_its_limit():
    assert SparseAttention(None, 4, tail=16384).tail == 16384
    with pytest.raises(ValueError, match="tail should be at most 16384"):
        SparseAttention(None, 4, tail=16385)
