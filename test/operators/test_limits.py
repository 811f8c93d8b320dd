"""Absurd sizes are refused or clamped before they take memory, and no cache is cast whole."""

import fulmen
import pytest
import torch
from fulmen.nn import LightningIndexer, SparseAttention
from support import assert_close, assert_same_bits, indexer_inputs, message_of


def largest_allocation(function):
    with torch.profiler.profile(profile_memory=True) as run:
        result = function()
    return result, max(event.self_cpu_memory_usage for event in run.events())


def test_slots_beyond_the_keys():
    index, blocks = indexer_inputs(1, 2, 8, 1, 4), torch.zeros(1, 2, 1).int()
    assert fulmen.indexer_topk(*index, 65_544).shape[2] == 65_544
    assert fulmen.block_keys(blocks, 65_544, 8).shape[2] == 65_544
    assert "at most 65536 more than the 8 keys" in message_of(fulmen.indexer_topk, *index, 65_545)
    assert "at most 65536 more than the 8 keys" in message_of(fulmen.block_keys, blocks, 65_545, 8)


@pytest.mark.parametrize("block_size", [1, 3])
def test_a_layer_takes_no_more_slots_than_keys(block_size):
    layer = SparseAttention(LightningIndexer(4, 1, 4), 10**8, stage="sparse", block_size=block_size)
    x = torch.randn(1, 8, 1, 4)
    assert layer(x[:, :, 0], x, x, x, scale=1).indices.shape == (1, 8, 8 if block_size == 1 else 9)


def test_a_layers_settings():
    for name, highest in {
        "topk": 2**31 - 1,
        "keep_first": 16384,
        "keep_last": 16384,
        "block_size": 8192,
    }.items():
        layer = SparseAttention(None, **{"topk": 20000, name: highest})
        with pytest.raises(ValueError, match=f"{name} should be at most {highest}"):
            setattr(layer, name, highest + 1)
    with pytest.raises(ValueError, match="keep_last should be at most 4, got 5"):
        SparseAttention(None, 4, keep_first=2, keep_last=3)
    with pytest.raises(ValueError, match="topk should be of type int, got 4.0"):
        SparseAttention(None, 4.0)


def test_head_sizes():
    def calls(dim):
        wide, narrow = torch.ones(1, 1, 1, dim), torch.ones(1, 1, 1, 1)
        index = narrow, narrow[0], narrow[0]
        yield lambda: fulmen.indexer_lse(wide, wide[0], narrow[0])
        yield lambda: fulmen.indexer_kl_loss(*index, wide, wide, attn_scale=1)
        yield lambda: fulmen.attention(wide, wide, narrow, scale=1)
        yield lambda: fulmen.sparse_attention(narrow, narrow, wide, narrow[0].int(), scale=1)
        yield lambda: LightningIndexer(1, 1, dim)
        yield lambda: LightningIndexer(1, dim - 7168, 1)

    for accepted, refused in zip(calls(8192), calls(8193), strict=True):
        accepted()
        with pytest.raises((RuntimeError, ValueError), match="at most .*8192, got"):
            refused()


def test_the_widest_hadamard_transform_builds_no_large_matrix():
    plain, spread = (LightningIndexer(4, 2, 8192, hadamard=on) for on in (False, True))
    spread.load_state_dict(plain.state_dict())
    x = torch.randn(1, 3, 4)
    (q, k, _), largest = largest_allocation(lambda: spread(x))
    assert largest < 2**20
    assert_close(q @ k.mT[:, None], plain(x)[0] @ plain(x)[1].mT[:, None], rtol=1e-4, atol=1e-2)
    assert_close(k[..., 0], plain(x)[1].sum(-1) * 8192**-0.5, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("first", [0, 100_003])
def test_a_step_under_autocast_casts_only_the_keys_that_it_sees(first):
    cache, q, w = torch.randn(2, 131_072, 1, 16), torch.randn(2, 1, 4, 16), torch.randn(2, 1, 4)
    ranges, indices = (
        torch.tensor([[first, first + 99]]),
        torch.randint(-9, 120, (2, 1, 30)) + first,
    )
    for step in [
        lambda q, k: fulmen.indexer_topk(q, k[:, :, 0], w, 30, key_range=ranges, block_size=4),
        lambda q, k: fulmen.indexer_topk(q, k[:, :, 0], w, 7, key_range=ranges, max_keys=99),
        lambda q, k: fulmen.sparse_attention(q, k, k, indices, scale=1, value_dim=8),
        lambda q, k: fulmen.sparse_attention(q, k, k[..., 8:], indices, scale=1, key_range=ranges),
        lambda q, k: fulmen.attention(q, k, k, scale=1, key_range=ranges),
    ]:
        with torch.autocast("cpu"):
            result, largest = largest_allocation(lambda step=step: step(q, cache))
        assert largest < 2**18
        assert_same_bits(result, step(q.bfloat16(), cache.bfloat16()))


def test_keys_behind_a_page_table_and_behind_pools():
    def ones(*shape):
        return torch.ones((), device="meta").expand(shape)

    q, w = ones(1, 1, 1, 4), ones(1, 1, 1)

    def paged(keys):
        pages = {"page_table": ones(1, keys).int(), "seqused_k": ones(1).int()}
        return fulmen.indexer_topk(q, ones(3, 1, 4), w, 1, **pages)

    def pooled(keys):
        index, teacher = (q, ones(1, keys // 2, 4), w), (q, ones(1, keys, 1, 4))
        return fulmen.indexer_kl_loss(*index, *teacher, attn_scale=1, indices=w.int(), pool_size=2)

    for call, most, message in [(paged, 2**31 - 1, "fewer than 2"), (pooled, 2**30, "at most 2")]:
        call(most)
        with pytest.raises(RuntimeError, match=message):
            call(most + (2 if call is pooled else 1))


def test_block_numbers_fit_int32_and_an_empty_selection_has_a_limit():
    index, x = indexer_inputs(1, 1, 8, 1, 4), torch.ones(1, 1, 1, 4)
    start = torch.tensor([-(2**31)])
    blocks = fulmen.indexer_topk(*index, 8, block_start=start)
    assert fulmen.block_keys(blocks, 1, 8, block_start=start).tolist() == [[[*range(8)]]]
    options = {"scale": 1, "causal": True, "block_size": 2**31 - 1}
    assert "K·block_size" in message_of(
        fulmen.sparse_attention, x, x, x, blocks[..., :0], **options
    )
