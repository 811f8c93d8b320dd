"""Blocks, pages and row weights. Each equals a call without them."""

import math
from contextlib import nullcontext

import fulmen
import pytest
import torch
from fulmen import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    assert_as_accurate,
    assert_close,
    assert_same_bits,
    grid,
    indexer_inputs,
    laid_out,
    message_of,
    run_with_gradients,
    seeds,
    teacher_inputs,
    threads,
)
from torch.profiler import profile

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]


def drawing(data):
    return lambda *values: data.draw(st.sampled_from(values))


def exact_index(batch, queries, keys, dtype, heads=2, dim=16):
    """Scores that no dtype rounds, so that top-k has one right answer."""
    q, k, _ = indexer_inputs(batch, queries, keys, heads, dim, dtype)
    return q, k, grid(batch, queries, heads).round()


@settings(max_examples=25)
@given(st.data(), seeds, st.sampled_from(FLOATS))
def test_blocks_equal_the_call_on_their_keys(data, seed, dtype):
    torch.manual_seed(seed)
    draw = drawing(data)
    queries, keys, size, (heads, dim) = (
        draw(5, 1),
        draw(37, 3),
        draw(4, 1, 3, 19),
        draw((2, 64), (9, 7)),
    )
    blocks = torch.randint(
        -2, keys // size + 4, (2, queries, 5), dtype=draw(torch.int32, torch.int64)
    )
    ranges = torch.randint(-2, keys + 2, (2, queries, 2)).sort().values
    mask = draw({"causal": True}, {"causal": False}, {"key_range": ranges})
    starts = ranges[..., 0], torch.randint(-9, 9, (queries,))
    mask = mask | {"block_start": draw(None, *starts)}
    tokens = fulmen.block_keys(blocks, size, keys, **mask)
    index, (q, k) = (
        indexer_inputs(2, queries, keys, 3, 8, dtype),
        teacher_inputs(2, queries, keys, heads, 1, dim, dtype),
    )
    for name, arguments, options in [
        ("sparse_attention", [q, k, k.flip(-1)], {"scale": 0.3}),
        ("indexer_kl_loss", [*index, q, k], {"attn_scale": 0.3}),
        ("indexer_kl_loss_from_target", [*index, torch.rand(tokens.shape)], {}),
        ("indexer_scores", index, {}),
    ]:
        in_blocks = options | mask | {"indices": blocks, "block_size": size}
        for module in (fulmen, reference)[: 2 if dtype == torch.float64 else 1]:
            calls = in_blocks, options | {"indices": tokens}
            assert_same_bits(
                *(run_with_gradients(getattr(module, name), arguments, c, 3) for c in calls)
            )


def test_block_keys_by_hand():
    blocks, starts = torch.tensor([[[0, 2, -1], [0, 1, 3]]]), torch.tensor([-2, 4])
    keys = fulmen.block_keys(blocks, 3, 9, causal=True, block_start=starts)
    assert keys[0].tolist() == [[-1, -1, 0, 4, 5, 6, -1, -1, -1], [4, 5, 6, 7, 8, -1, -1, -1, -1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_fused_kernels_read_blocks(dtype):
    torch.use_deterministic_algorithms(False)
    q, k = teacher_inputs(1, 3, 200, 4, 2, 64, dtype)
    blocks, options = (
        torch.randint(-1, 70, (1, 3, 30)),
        {"scale": 0.1, "causal": True, "block_size": 3},
    )
    options["block_start"] = torch.tensor([-1, 0, 17])
    assert_as_accurate("sparse_attention", [q, k, k.flip(-1), blocks], options, roundings=1)


@settings(max_examples=40)
@given(st.data(), seeds, st.sampled_from(FLOATS))
def test_top_k_of_blocks_from_a_start(data, seed, dtype):
    torch.manual_seed(seed)
    draw = drawing(data)
    queries, keys = draw(7, 1), draw(300, 9)
    index, start = exact_index(2, queries, keys, dtype), torch.randint(-40, 40, (2, queries))
    index[1][:, 5:6, 0] = draw(0, math.nan)
    options = {"block_size": draw(4, 1, 6, 16), "keep_first": draw(0, 1), "keep_last": draw(0, 2)}
    options |= {"block_start": start, "seqused_k": draw(None, torch.tensor([keys - 5, keys + 9]))}
    expected = reference.indexer_topk(*(t.double() for t in index), 5, **options)
    assert_same_bits(fulmen.indexer_topk(*index, 5, **options), expected)


@settings(max_examples=60)
@given(st.data(), seeds, st.sampled_from([torch.float32, torch.float64]))
def test_top_k_of_blocks_over_scores_of_any_size(data, seed, dtype):
    torch.manual_seed(seed)
    draw = drawing(data)
    k = torch.randn(1, draw(257, 400), 1) * 10 ** (draw(0, 8) * torch.randn(1)).clamp(-30, 30)
    k = (k * 2.0 ** torch.randint(-draw(1, 20), 1, k.shape)).to(dtype)
    k[0, torch.randint(257, (draw(0, 3, 60),))] = draw(math.nan, math.inf, -math.inf, 0, 3e38)
    index = torch.ones(1, 5, 1, 1, dtype=dtype), k, torch.ones(1, 5, 1, dtype=dtype)
    topk, options = draw(1, 7, 40), {"block_size": draw(2, 1, 4, 6), "relu": False, "causal": True}
    expected = reference.indexer_topk(*index, topk, **options)
    assert_same_bits(fulmen.indexer_topk(*index, topk, **options), expected)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("scores", ["random", "ties", "rising", "one in eight"])
@pytest.mark.parametrize("topk", [1, 100, 600])
def test_a_long_row_is_exact_whatever_its_sample_says(scores, topk):
    key = torch.arange(5000.0)
    k = {
        "random": key[torch.randperm(5000)],
        "ties": key % 3,
        "rising": key,
        "one in eight": (key % 9 == key // 9 % 9) * key,
    }
    index = torch.ones(1, 1, 1, 1), k[scores][None, :, None], torch.ones(1, 1, 1)
    assert_same_bits(fulmen.indexer_topk(*index, topk), reference.indexer_topk(*index, topk))


def test_packing_and_dropped_keys_change_no_selection():
    q, k, w = exact_index(1, 30, 30, torch.float32)
    alone, window = fulmen.indexer_topk(q, k, w, 3, block_size=4), fulmen.key_ranges(30, window=11)
    after_junk = torch.cat([torch.full((1, 7, 16), math.nan), k], 1)
    moved = {"key_range": fulmen.key_ranges(30) + 7, "block_start": torch.full((30,), 7)}
    assert_same_bits(fulmen.indexer_topk(q, after_junk, w, 3, block_size=4, **moved), alone)
    dropped = {"key_range": window[20:] - 9, "block_start": torch.full((10,), -9), "block_size": 4}
    whole = fulmen.indexer_topk(q, k, w, 2, key_range=window, block_size=4)
    assert_same_bits(
        fulmen.indexer_topk(q[:, 20:], k[:, 9:], w[:, 20:], 2, **dropped), whole[:, 20:]
    )


def in_pages(tensors, lengths, page_size, layout="contiguous"):
    """Pools in which all but each sequence's own keys are another request's NaN, and the table."""
    batch, keys = tensors[0].shape[:2]
    used = batch * keys // page_size
    table = torch.randperm(used + 3)[:used].view(batch, -1).int()
    pools = []
    for x in tensors:
        own = x.clone()
        own[torch.arange(keys) >= lengths[:, None]] = math.nan
        pool = x.new_full((used + 3, page_size, *x.shape[2:]), math.nan)
        pool[table] = own.unflatten(1, (-1, page_size))
        pools.append(laid_out(pool, layout))
    unused = torch.arange(table.shape[1]) * page_size >= lengths[:, None]
    return pools, table.masked_fill(unused, -1)


@settings(max_examples=30)
@given(st.data(), seeds, st.sampled_from(FLOATS))
def test_pages_equal_the_call_on_each_sequences_own_keys(data, seed, dtype):
    torch.manual_seed(seed)
    draw = drawing(data)
    page_size, size, packed = draw(16, 5, 1, 80), draw(4, 1, 3), draw(True, False)
    counts = torch.tensor(draw([1, 9, 0], [60, 1, 1]) if packed else [draw(1, 3)] * 3)
    lengths, (heads, kv_heads) = (
        torch.tensor([draw(160, 71), 23, draw(0, 2)]),
        draw((4, 2), (10, 1)),
    )
    index_q, index_k, w = exact_index(3, 60, 160, dtype)
    q, k = teacher_inputs(3, 60, 160, heads, kv_heads, 16, dtype)
    pools, table = in_pages(
        [index_k, k, k.flip(-1)], lengths, page_size, draw("contiguous", "offset")
    )
    pages = {"page_table": table, "seqused_k": lengths}
    options, kept = {"causal": True, "block_size": size}, {"keep_first": draw(0, 1), "keep_last": 1}

    def alone(b):
        own, seen = (slice(b, b + 1), slice(counts[b])), (slice(b, b + 1), slice(lengths[b]))
        blocks = fulmen.indexer_topk(index_q[own], index_k[seen], w[own], 6, **options, **kept)
        out, lse = fulmen.sparse_attention(
            q[own], k[seen], k[seen].flip(-1), blocks, scale=0.3, **options
        )
        return index_q[own], w[own], q[own], blocks, out, lse.mT

    *given, blocks, out, lse = (
        torch.cat(each, int(packed)) for each in zip(*map(alone, range(3)), strict=True)
    )
    if packed:
        pages["cu_seqlens_q"] = torch.cat([torch.zeros(1).long(), counts.cumsum(0)])
    assert_same_bits(
        fulmen.indexer_topk(given[0], pools[0], given[1], 6, **options, **kept, **pages), blocks
    )
    paged = fulmen.sparse_attention(given[2], *pools[1:], blocks, scale=0.3, **options, **pages)
    assert_close(
        paged, (out, lse.mT), rtol=8 * torch.finfo(dtype).eps, atol=8 * torch.finfo(dtype).eps
    )


@settings(max_examples=30)
@given(st.data(), seeds)
def test_a_page_outside_the_pool_holds_no_keys(data, seed):
    torch.manual_seed(seed)
    draw = drawing(data)
    page_size, size, topk = draw(4, 3, 16), draw(1, 4, 7), draw(4, 90)
    index_q, index_k, w = exact_index(1, 6, 5 * page_size, torch.float64)
    q, k = teacher_inputs(1, 6, 5 * page_size, 4, 2, 8, torch.float64)
    index_k, k = (x[0].unflatten(0, (5, page_size)) for x in (index_k, k))
    table = torch.tensor([-1, 5, -7, 2**31 - 1, *range(5)], dtype=torch.int32)[
        torch.randint(9, (2, 12))
    ]
    ranges = torch.randint(-2, 12 * page_size + 2, (6, 2)).sort().values
    mask = draw(
        {"key_range": ranges}, {"seqused_k": torch.tensor([11 * page_size + 1, 9]), "causal": True}
    )
    options = mask | {
        "page_table": table,
        "cu_seqlens_q": torch.tensor([0, 3, 5]),
        "block_size": size,
    }
    kept = {"keep_first": draw(0, 1), "keep_last": draw(0, 2)}
    selections = [
        m.indexer_topk(index_q, index_k, w, topk, **options, **kept) for m in (fulmen, reference)
    ]
    assert_same_bits(*selections)
    listed = torch.randint(-1, 12 * page_size // size + 1, (1, 6, 9))
    assert_close(
        *(m.sparse_attention(q, k, k, listed, scale=0.3, **options) for m in (fulmen, reference))
    )


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("queries", [1, 200])
def test_memory_follows_the_keys_that_are_seen(queries):
    def allocated(pages):
        index_k, k = torch.zeros(pages, 16, 32), torch.zeros(pages, 16, 2, 32)
        options = {"page_table": torch.arange(pages)[None], "seqused_k": torch.tensor([900])}
        q, options = torch.ones(1, queries, 4, 32), options | {"causal": True, "block_size": 4}
        with profile(profile_memory=True) as profiler:
            blocks = fulmen.indexer_topk(q, index_k, q[..., 0], 64, **options)
            fulmen.sparse_attention(q, k, k, blocks, scale=1, **options)
            flat, ranges = k.flatten(0, 1)[None], fulmen.key_ranges(queries, 900)
            fulmen.attention(q, flat, flat, scale=1, key_range=ranges)
        return sum(max(event.nbytes(), 0) for event in profiler.profiler.kineto_results.events())

    assert allocated(10_000) == allocated(1000)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("block_size", [1, 2, 4])
@pytest.mark.parametrize("spacing", [32, 2048], ids=["in place", "swept"])
def test_long_lists_of_whole_blocks(block_size, spacing):
    """Rows that lie far apart are swept. A range's ends cut blocks, anywhere in the list."""
    q = torch.randn(2, 200, 3, 16)
    k, v = torch.randn(2, 300, 1, spacing)[..., :32].split(16, -1)
    blocks = torch.rand(2, 200, 300 // block_size).topk(70).indices.sort().values.int()
    blocks[0, 40], blocks[1, 9, 20] = -1, 300
    key_range = torch.stack([torch.randint(9, (2, 200)), torch.randint(150, 301, (2, 200))], -1)
    mask = {"key_range": key_range, "block_start": torch.randint(-3, 3, (2, 200))}
    options = mask | {"block_size": block_size, "scale": 0.3}
    expected = reference.sparse_attention(q.double(), k.double(), v.double(), blocks, **options)
    found = fulmen.sparse_attention(q, k, v, blocks, **options)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("dim", "value_dim", "spacing"),
    [(64, 64, 140), (42, 70, 140), (64, 64, 141), (7, 9, 140), (42, 70, 2048), (512, 64, 2048)],
)
def test_keys_that_a_tile_shares(dtype, dim, value_dim, spacing):
    """In bf16 they are read as pairs of channels, in place if they lie near and in whole pairs.
    A list of 199 has two long parts, and 512 channels make several chunks."""
    q, rows = torch.randn(1, 200, 3, dim).to(dtype), torch.randn(1, 900, 1, spacing).to(dtype)
    k, v = rows[..., :dim], rows[..., 70 : 70 + value_dim]
    indices = torch.rand(1, 200, 900).topk(199).indices.sort().values
    assert_as_accurate("sparse_attention", [q, k, v, indices], {"scale": 0.2}, roundings=1)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads", [1, 2, 4, 7])
def test_tiles_that_sweep_several_chunks(dtype, heads):
    """512 channels make a chunk of 64 keys in fp32, or of 256 with AVX-512."""
    q, k = teacher_inputs(1, 300, 300, 2 * heads, 2, 512, dtype)
    v, index = torch.randn(1, 300, 2, 40).to(dtype), indexer_inputs(1, 300, 300, 2, 8, dtype)
    blocks = torch.rand(1, 300, 100).topk(25).indices.sort().values
    blocks[0, 40], blocks[0, 200, 1] = -1, blocks[0, 200, 0]  # an empty row, and a list that falls
    mask = {"indices": blocks, "causal": True, "block_size": 3}
    assert_as_accurate("sparse_attention", [q, k, v], mask | {"scale": 0.1}, roundings=1)
    assert_as_accurate("indexer_kl_loss", [*index, q, k], mask | {"attn_scale": 0.1}, roundings=2)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(
                run_with_gradients(fulmen.sparse_attention, [q, k, v], mask | {"scale": 0.1}, 3)
            )
    assert_same_bits(*results)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("listed", [False, True])
def test_row_weights_equal_weighing_the_rows_afterwards(reduction, listed):
    index, teacher = (
        indexer_inputs(2, 9, 9, 3, 8, torch.float64),
        teacher_inputs(2, 9, 9, 2, 1, 8, torch.float64),
    )
    mask = {"key_range": fulmen.key_ranges(9, query_offset=-2)}
    mask |= {"indices": torch.arange(9).expand(2, 9, 9)} if listed else {}
    weight = torch.rand(2, 9).double() * (torch.arange(9) != 5)
    with_junk = weight.masked_fill(torch.arange(9) < 2, math.nan)  # those rows are empty

    for name, rest, options in [
        ("indexer_kl_loss", teacher, mask | {"attn_scale": 0.3}),
        ("indexer_kl_loss_from_target", [torch.rand(2, 9, 9).double()], mask),
    ]:

        def afterwards(*arguments, name=name, **options):
            rows = getattr(fulmen, name)(*arguments, **options, reduction="none") * weight
            return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / weight[:, 2:].sum()}[
                reduction
            ]

        expected = run_with_gradients(afterwards, [*index, *rest], options, 3)
        weighed = options | {"row_weight": with_junk, "reduction": reduction}
        for module in (fulmen, reference):
            assert_close(
                run_with_gradients(getattr(module, name), [*index, *rest], weighed, 3), expected
            )
        assert not getattr(fulmen, name)(
            *index, *rest, **weighed | {"row_weight": 0 * weight}
        ).any()


@pytest.mark.backends("cpu")
def test_refusals():
    q, pool, blocks = torch.ones(1, 2, 2, 4), torch.ones(3, 4, 1, 4), torch.zeros(1, 2, 1).int()
    pages = {"page_table": torch.zeros(1, 2).int(), "seqused_k": torch.tensor([5])}
    packed = pages | {"cu_seqlens_q": torch.tensor([0, 1, 2])}
    for message, options in {
        "with a block_size, key_range or causal should be given": pages | {"block_size": 2},
        "a page_table should come with seqused_k or a key_range": {
            "page_table": pages["page_table"]
        },
        "page_table should have shape [B,P] = [2, *], got [1, 2]": packed,
        "seqused_k should have shape [B] = [1], got [2]": pages
        | {"seqused_k": torch.ones(2).int()},
        "block_start should have shape [B,Sq] or [Sq]": pages
        | {"block_start": torch.ones(3).int()},
        "at most 65536 more than the 8 keys": pages | {"block_size": 65_545, "causal": True},
    }.items():
        assert message in message_of(
            fulmen.sparse_attention, q, pool, pool, blocks, scale=1, **options
        )
    with pytest.raises(RuntimeError, match="a page_table is for inference"):
        fulmen.sparse_attention(q.clone().requires_grad_(), pool, pool, blocks, scale=1, **pages)
    with pytest.raises(RuntimeError, match="cu_seqlens_q should not decrease"):
        fulmen.sparse_attention(
            q, pool, pool, blocks, scale=1, **pages, cu_seqlens_q=torch.tensor([2, 1])
        )
    index = q, pool[:1, :, 0], q[..., 0]
    assert "should come with indices" in message_of(fulmen.indexer_lse, *index, block_size=2)
    assert "should come with a page_table" in message_of(
        fulmen.indexer_topk, *index, 1, cu_seqlens_q=blocks[0, :, 0]
    )
    for keys, is_allowed in [(2**30, True), (2**30 + 1, False)]:
        k = torch.ones((), device="meta").expand(1, keys, 1, 4)
        with nullcontext() if is_allowed else pytest.raises(RuntimeError, match=r"at most 2\^30"):
            fulmen.sparse_attention(q.to("meta"), k, k, blocks.to("meta"), scale=1)
