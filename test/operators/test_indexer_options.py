"""The options of the other published indexers: pools, blocks and kept keys."""

import math

import fulmen
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    assert_as_accurate,
    assert_close,
    assert_same_bits,
    grid,
    indexer_inputs,
    message_of,
    run_with_gradients,
    seeds,
    teacher_inputs,
    wide,
)

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]


@given(st.data(), seeds, st.sampled_from(FLOATS))
def test_pools_against_the_reference(data, seed, dtype):
    torch.manual_seed(seed)

    def draw(*values):
        return data.draw(st.sampled_from(values))

    batch, queries, keys, size = draw(1, 2), draw(9, 50), draw(7, 70, 1, 0), draw(4, 3)
    teacher = teacher_inputs(batch, queries, keys * size + draw(0, 5), 4, 2, 8, dtype)
    options = draw(
        {"key_range": torch.randint(-2, keys + 2, (batch, queries, 2)).sort().values},
        # No key twice: a row of one repeated key has a gradient that is only rounding.
        {"indices": torch.rand(batch, queries, keys + 4).argsort()[..., : draw(5, 37)] - 2},
        {"causal": True},
    )
    options |= {"attn_scale": 0.4, "pool_size": size, "pool": draw("max", "sum")}
    if draw(False, True):
        options["attn_lse"] = torch.randn(batch, 4, queries, dtype=wide(dtype)) + draw(3, 30)
    arguments = [*indexer_inputs(batch, queries, keys, 3, 8, dtype), *teacher]
    assert_as_accurate("indexer_kl_loss", arguments, options, roundings=16)


@pytest.mark.parametrize(("pool", "target"), [("sum", [5, 3]), ("max", [3, 3])])
def test_the_maximum_is_taken_after_the_sum_over_heads(pool, target):
    shares = torch.tensor([[3, 0, 1, 0], [0, 2, 2, 0]]).clamp_min(1e-30).log()
    attn_q, attn_k = torch.eye(2)[None, None], shares.T[None, :, None]
    inputs, p = indexer_inputs(1, 1, 2, 2, 4), torch.tensor([[target]]) / sum(target)
    options = {"attn_scale": 1.0, "causal": False, "pool_size": 2, "pool": pool}
    expected = fulmen.indexer_kl_loss_from_target(*inputs, p, causal=False)
    for function in (fulmen.indexer_kl_loss, fulmen.reference.indexer_kl_loss):
        assert_close(function(*inputs, attn_q, attn_k, **options), expected)
    attn_k[0, 3] = math.nan
    assert fulmen.indexer_kl_loss(*inputs, attn_q, attn_k, **options).isnan()


@pytest.mark.parametrize("size", [2, 3])
def test_pools_of_packed_documents(size):
    arguments = [*indexer_inputs(1, 9, 700, 2, 8), *teacher_inputs(1, 9, 700 * size, 2, 1, 8)]
    ranges = torch.arange(9)[:, None] * 70 + torch.tensor([0, 90])
    options = {"attn_scale": 0.3, "key_range": ranges, "pool_size": size, "max_keys": 90}
    assert_as_accurate("indexer_kl_loss", arguments, options, roundings=4)


@given(st.data(), seeds, st.sampled_from(FLOATS))
def test_blocks_and_kept_keys_against_the_reference(data, seed, dtype):
    torch.manual_seed(seed)

    def draw(*values):
        return data.draw(st.sampled_from(values))

    queries, keys, topk = draw(19, 1), draw(150, 9, 0), draw(5, 3, 40)
    q, k, _ = indexer_inputs(2, queries, keys, 2, 4, dtype)
    w = grid(2, queries, 2).round()
    k[:, 7:8, 0] = draw(0, math.nan)
    options = draw(
        {"causal": True}, {"key_range": torch.randint(-2, keys + 2, (2, queries, 2)).sort().values}
    )
    options |= {"block_size": draw(1, 4, 37), "keep_first": draw(0, 1), "keep_last": draw(0, 2)}
    options["relu"] = draw(True, False)
    expected = fulmen.reference.indexer_topk(q.double(), k.double(), w.double(), topk, **options)
    assert_same_bits(fulmen.indexer_topk(q, k, w, topk, **options), expected)


def test_blocks_by_hand():
    q, w = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1)
    k = torch.tensor([9.0, 1, 2, 2, 0, 5, 3, 3, 0, 9])[None, :, None]
    ranges = torch.tensor([[1, 9]])
    for module in (fulmen, fulmen.reference):

        def best(topk, module=module, **kept):
            return module.indexer_topk(q, k, w, topk, key_range=ranges, block_size=2, **kept)

        assert best(2).tolist() == [[[2, 3]]]
        assert best(3, keep_first=1, keep_last=1).tolist() == [[[0, 2, 4]]]
    keys = fulmen.block_keys(torch.tensor([[[0, 2, 4, -1, 2**62]]]), 2, 10, key_range=ranges)
    assert keys.dtype == torch.int32 and keys.tolist() == [[[-1, 1, 4, 5, 8, *[-1] * 5]]]
    assert fulmen.block_keys(torch.tensor([[[1], [1]]]), 2, 4).tolist() == [[[2, -1], [2, 3]]]


@pytest.mark.backends("cpu")
def test_bad_options():
    inputs, teacher = indexer_inputs(1, 2, 3, 1, 1), teacher_inputs(1, 2, 7, 1, 1, 1)

    def loss(**options):
        return message_of(fulmen.indexer_kl_loss, *inputs, *teacher, attn_scale=1.0, **options)

    assert "one of indices, key_range and causal should be given" in loss(pool_size=2)
    assert "9 in all, got 7" in loss(pool_size=3, causal=False)
    assert "between 1 and 65536, got 0" in loss(pool_size=0, causal=False)
    assert "'sum' or 'max', got 'mean'" in loss(pool_size=2, pool="mean", causal=False)
    for options, message in [
        ({"keep_first": 2, "keep_last": 1}, "at most topk, 2, got 2 + 1"),
        ({"keep_last": -1}, "at least 0, got 0 and -1"),
        ({"block_size": 0}, "block_size should lie between"),
    ]:
        assert message in message_of(fulmen.indexer_topk, *inputs, 2, **options)
    with pytest.raises(ValueError, match="blocks should be int32 or int64"):
        fulmen.block_keys(inputs[1], 2, 4)


@pytest.mark.backends("cpu", "emulated")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("listed", [False, True])
def test_ranks_are_summed_before_the_maximum(group, listed):
    torch.manual_seed(0)
    inputs, teacher = indexer_inputs(1, 5, 6, 2, 4), teacher_inputs(1, 5, 12, 2, 2, 4)
    options = {"indices": torch.randint(6, (1, 5, 3))} if listed else {"causal": False}
    options |= {"attn_scale": 1.0, "pool_size": 2, "pool": "max"}
    own = [t[:, :, group.rank(), None] for t in teacher]
    assert_close(
        run_with_gradients(
            fulmen.indexer_kl_loss, [*inputs, *own], options | {"head_group": group}, 3
        ),
        run_with_gradients(fulmen.indexer_kl_loss, [*inputs, *teacher], options, 3),
    )
