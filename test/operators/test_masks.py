"""One mask for every operator: a range, a list, or the keys in both. And merged results."""

import fulmen
import pytest
import torch
from fulmen import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_same_bits,
    indexer_inputs,
    message_of,
    run_with_gradients,
    seeds,
    teacher_inputs,
)


def calls(batch, queries, keys, slots, dtype=torch.float64, heads=(4, 2), dim=8):
    """Each operator that takes a list: its name, arguments and options."""
    index = indexer_inputs(batch, queries, keys, 3, 8, dtype)
    q, k = teacher_inputs(batch, queries, keys, *heads, dim, dtype)
    yield "sparse_attention", [q, k, k.flip(-1)], {"scale": 0.3}
    yield "indexer_kl_loss", [*index, q, k], {"attn_scale": 0.3}
    yield "indexer_kl_loss_from_target", [*index, torch.rand(batch, queries, slots)], {}
    yield "indexer_scores", index, {}
    yield "indexer_lse", index, {}


def assert_masks_the_list(call, indices, mask, ranges):
    name, arguments, options = call
    in_both = indices.where((indices >= ranges[..., :1]) & (indices < ranges[..., 1:]), -1)
    results = [
        run_with_gradients(getattr(module, name), arguments, options | own, 3)
        for module, own in [
            (fulmen, {"indices": indices, **mask}),
            (fulmen, {"indices": in_both}),
            (reference, {"indices": indices, **mask}),
        ]
    ]
    assert_same_bits(results[0], results[1])
    if arguments[0].dtype == torch.float64:
        torch.testing.assert_close(results[0], results[2])


@pytest.mark.kernels
@pytest.mark.usefixtures("backend", "poisoned_memory")
@settings(max_examples=12)
@given(seeds, st.integers(1, 9), st.integers(1, 40), st.sampled_from(["causal", "shared", "own"]))
def test_a_list_beside_a_range_is_the_keys_in_both(seed, queries, keys, kind):
    torch.manual_seed(seed)
    indices = torch.randint(-2, keys + 2, (2, queries, 7))
    ranges = torch.randint(-2, keys + 3, (2, queries, 2) if kind == "own" else (queries, 2))
    mask = {"causal": True} if kind == "causal" else {"key_range": ranges}
    ranges = fulmen.key_ranges(queries, keys) if kind == "causal" else ranges
    for call in calls(2, queries, keys, 7):
        assert_masks_the_list(call, indices, mask, ranges)


@pytest.mark.kernels
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("queries", "dim", "dtype"), [(3, 64, torch.bfloat16), (260, 8, torch.float32)]
)
def test_the_kernels_for_special_sizes_mask_the_list_too(queries, dim, dtype):
    indices = torch.rand(1, queries, 150).topk(70).indices.sort().values.int()
    ranges = torch.randint(60, (queries, 2)) + torch.tensor([0, 90])
    in_both = indices.where((indices >= ranges[:, :1]) & (indices < ranges[:, 1:]), -1)
    masks = {"indices": indices, "key_range": ranges}, {"indices": in_both}
    for name, arguments, options in list(calls(1, queries, 150, 70, dtype, (2, 1), dim))[:2]:
        function = getattr(fulmen, name)
        assert_close(*(run_with_gradients(function, arguments, options | m, 3) for m in masks))


def test_fewer_keys_than_queries_need_a_stated_mask():
    index, (q, k) = indexer_inputs(1, 64, 16, 2, 4), teacher_inputs(1, 64, 16, 2, 2, 4)
    blocks = torch.zeros(1, 64, 1).int()
    for function, arguments, options in [
        (fulmen.indexer_kl_loss, [*index, q, k], {"attn_scale": 1}),
        (fulmen.indexer_kl_loss_from_target, [*index, torch.rand(1, 64, 16)], {}),
        (fulmen.indexer_scores, index, {}),
        (fulmen.indexer_lse, index, {}),
        (fulmen.indexer_topk, [*index, 4], {}),
        (fulmen.attention, [q, k, k], {"scale": 1}),
        (fulmen.block_keys, [blocks, 2, 16], {}),
    ]:
        message = message_of(function, *arguments, **options)
        assert "key_range or causal should be given for 64 queries on 16 keys" in message
        function(*arguments, **options, causal=True)


def test_a_window_and_selected_keys_merge_into_one_softmax():
    """The first document's first rows have no far key, and the last rows no key at all."""
    q, k = teacher_inputs(2, 30, 30, 4, 2, 8, torch.float64)
    documents = {"cu_seqlens_q": torch.tensor([0, 12, 27])}
    whole, window = fulmen.key_ranges(30, **documents), fulmen.key_ranges(30, window=4, **documents)
    far = torch.stack([whole[:, 0], window[:, 0]], 1)
    indices = torch.rand(2, 30, 30).topk(9).indices

    def merged(q, k, v):
        near = fulmen.attention(q, k, v, scale=0.3, key_range=window)
        chosen = fulmen.sparse_attention(q, k, v, indices, scale=0.3, key_range=far)
        return fulmen.merge_attention(*near, *chosen)

    def at_once(q, k, v):
        near = (window[:, :1] + torch.arange(4)).expand(2, -1, -1)
        union = torch.cat([near, indices.where(indices < window[:, :1], -1)], 2)
        return reference.sparse_attention(q, k, v, union, scale=0.3, key_range=whole)

    actual, expected = (run_with_gradients(f, [q, k, k.flip(-1)], {}, 3) for f in (merged, at_once))
    assert_close(actual, expected)
    assert not actual[0][:, 27:].any() and not actual[2][:, 27:].any()


def test_merging_ignores_what_an_empty_row_holds_and_shows_a_nan():
    out, lse = (
        torch.full((1, 3, 1, 2), torch.nan),
        torch.tensor([[[-torch.inf, torch.inf, torch.nan]]]),
    )
    other = torch.ones(1, 3, 1, 2), torch.zeros(1, 1, 3)
    for module in (fulmen, reference):
        merged = module.merge_attention(out, lse, *other)
        assert_same_bits(merged[0][0, :, 0, 0], torch.tensor([1, 1, torch.nan]))
        assert_same_bits(merged[1][0, 0], torch.tensor([0, 0, torch.nan]))
    assert message_of(fulmen.merge_attention, out, lse.mT, *other) == (
        "fulmen.merge_attention: lse_a should have shape [B,Ha,Sq] = [1, 1, 3], got [1, 3, 1]"
    )
