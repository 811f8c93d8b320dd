"""The CPU's ways for long rows: top-k screened in 8 bits, and lists that are much alike."""

import math

import fulmen
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_as_accurate, assert_close, assert_same_bits, seeds, teacher_inputs

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("poisoned_memory")]
QUERIES, KEYS = 200, 5000  # enough to screen a top-40


def check_against_few_queries(q, k, w, topk, ranges=None, **options):
    """Calls of 50 queries score every key in fp32."""
    ranges = fulmen.key_ranges(q.shape[1], k.shape[1]) if ranges is None else ranges
    if options.pop("from_start", False):
        options["block_start"] = ranges[..., 0]

    def select(rows):
        own = {name: x[..., rows] if torch.is_tensor(x) else x for name, x in options.items()}
        index = q[:, rows], k, w[:, rows]
        return fulmen.indexer_topk(*index, topk, key_range=ranges[..., rows, :], **own)

    parts = [select(slice(first, first + 50)) for first in range(0, q.shape[1], 50)]
    assert_same_bits(select(slice(None)), torch.cat(parts, 1))


def drawn(heads=3, dim=64, batch=1):
    q, k = torch.randn(batch, QUERIES, heads, dim), torch.randn(batch, KEYS, dim)
    return q, k, torch.rand(batch, QUERIES, heads) + 0.1


@settings(max_examples=30)
@given(data=st.data(), seed=seeds)
def test_screening_changes_no_selection(data, seed):
    torch.manual_seed(seed)
    pick = lambda *values: data.draw(st.sampled_from(values))  # noqa: E731
    q, k, w = drawn(pick(2, 1, 3, 8), pick(64, 33, 128, 256), pick(1, 2))
    dtype = pick(torch.float32, torch.bfloat16, torch.float16)
    k = k[:, torch.randint(pick(KEYS, 400), (KEYS,))] + pick(0, 0.5)  # ties, and a common part
    w[:, ::7, 0] *= -1
    ranges = torch.stack([torch.randint(300, (QUERIES,)), KEYS - torch.arange(QUERIES)], 1)
    ranges[::23, 1] = torch.randint(400, (9,))
    options = {"block_size": pick(1, 2, 3, 4), "keep_first": pick(0, 2), "keep_last": pick(0, 5)}
    options |= {"relu": pick(True, False), "from_start": pick(False, True)}
    check_against_few_queries(q.to(dtype), k.to(dtype), w, pick(8, 40), ranges, **options)


def test_keys_that_round_alike_are_told_apart():
    """Each winner loses nearly half a step in every channel, and each rival gains as much."""
    q, k, w = drawn(1)
    q, k = torch.ones_like(q), torch.zeros_like(k)
    k[0, 0] = -181 / 8  # the longest key, so that the scale is 1
    k[0, 100:120], k[0, 200:220] = 10.49, 9.51
    k[0, 200:220, :59] += 1
    check_against_few_queries(q, k, w, 20)
    assert (fulmen.indexer_topk(q, k, w, 20) == torch.arange(100, 120)).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30, 1e-30, 0.0])
@pytest.mark.parametrize("spoiled", range(3))
def test_values_that_8_bits_cannot_hold(spoiled, value):
    operands = drawn()
    operands[spoiled][0, 3] *= value
    check_against_few_queries(*operands, 16, block_size=2)


def test_the_scores_come_with_the_selection():
    q, k, w = (x.double().requires_grad_() for x in (drawn(2, 8)[0][:, :9], *drawn(2, 8)[1:]))
    k, w = k[:, :9], w[:, :9]
    selected, scores = fulmen.indexer_topk_with_scores(q, k, w, 3, block_size=2)
    assert_same_bits(selected, fulmen.indexer_topk(q, k, w, 3, block_size=2))
    pairs = torch.nn.functional.pad(fulmen.indexer_scores(q, k, w), (0, 3), value=-math.inf)
    expected = pairs.unflatten(2, (6, 2)).amax(3).gather(2, selected.long() % 6)
    assert_close(scores, expected)
    assert_close(*(torch.autograd.grad(x[:, 5:].sum(), w) for x in (scores, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("heads", "repeats"), [((3, 1), False), ((2, 2), False), ((2, 1), True)])
def test_attention_over_lists_that_are_much_alike(heads, repeats, dtype):
    """The sample changes at the border of a band of 512 queries, and within the next."""
    q, k = teacher_inputs(2, 600, 2000, *heads, 8, dtype)
    samples = torch.rand(2, 3, 2000).topk(40).indices
    indices = samples.repeat_interleave(torch.tensor([512, 50, 38]), 1)
    indices[torch.rand(indices.shape) < 0.1], indices[1, 100:170] = -1, -1
    if repeats:
        indices[0, 9, :2] = 5
    arguments = [q, k, torch.randn_like(k), indices]
    options = {
        "scale": 0.3,
        "sink": torch.randn(heads[0], dtype=dtype if dtype.itemsize > 2 else None),
    }
    assert_as_accurate("sparse_attention", arguments, options, roundings=1)


@pytest.mark.parametrize("block_size", [1, 2])
def test_the_scores_come_with_a_selection_within_ranges(block_size):
    q, k, w = (x[:, :9].double() for x in drawn(2, 8))
    options = {"key_range": fulmen.key_ranges(9, window=5), "block_size": block_size}
    found = fulmen.indexer_topk_with_scores(q, k, w, 2, **options)
    assert_close(found, fulmen.reference.indexer_topk_with_scores(q, k, w, 2, **options))
