"""attention: over ranges of keys."""

import math

import fulmen
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    LAYOUTS,
    assert_as_accurate,
    assert_close,
    assert_same_bits,
    error,
    laid_out,
    message_of,
    run_with_gradients,
    seeds,
    threads,
    wide,
)
from test_sparse_attention import attention_inputs

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]
every_dtype = pytest.mark.parametrize("dtype", FLOATS)


def attend(q, k, v, sink, function=fulmen.attention, **mask):
    return function(q, k, v, scale=0.3, sink=sink, **mask)


@given(st.data(), seeds, st.sampled_from(FLOATS), st.sampled_from([(1, 1), (2, 2), (6, 2), (0, 0)]))
def test_against_the_reference(data, seed, dtype, heads):
    torch.manual_seed(seed)

    def draw(*values):
        return data.draw(st.sampled_from(values))

    batch, queries, keys = draw(1, 2, 0), draw(19, 5, 70, 0), draw(40, 7, 101, 0)
    dims = [draw(16, 1, 7, 72, 0) for _ in range(2)]
    arguments = attention_inputs(batch, queries, keys, *heads, *dims, dtype)
    ranges = torch.randint(-3, keys + 3, (batch, queries, 2), dtype=draw(torch.int32, torch.int64))
    window = fulmen.key_ranges(queries, keys, window=9)
    options = draw(
        {"causal": True},
        {"causal": False},
        *({"key_range": each} for each in (ranges, ranges[:, :1], ranges[-1:], window)),
    )
    if draw(False, True):
        options["seqused_k"] = torch.randint(keys + 1, (batch,))
    options["value_dim"] = draw(None, dims[1] // 2)
    options["scale"] = draw(0.2, -0.1, 0.0)
    if draw(False, True):
        options["sink"] = torch.randn(heads[0], dtype=wide(dtype))
    arguments = [laid_out(a, draw(*LAYOUTS)) for a in arguments]
    assert_as_accurate("attention", arguments, options, roundings=4)


@pytest.mark.usefixtures("spoiled_results_fail")
@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    ("lengths", "heads", "dims"),
    [((130, 201), (2, 1), (96, 64)), ((9, 200), (4, 1), (576, 512)), ((1, 300), (4, 2), (64, 64))],
)
def test_error_is_at_most_twice_pytorchs(lengths, heads, dims, dtype):
    arguments = attention_inputs(1, *lengths, *heads, *dims, dtype)
    assert_as_accurate("attention", arguments, {"scale": dims[0] ** -0.5})


def by_softmax(q, k, v, sink):
    """More accurate than the reference, whose weights come from the rounded lse."""
    logits = 0.3 * torch.einsum("bthd,bshd->bhts", q, k)
    seen = torch.ones(logits.shape[2:], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    sinks = sink[:, None, None].expand(*logits.shape[:3], 1)
    weights = torch.cat([logits.where(seen, -math.inf), sinks], 3).softmax(3)[..., :-1]
    return torch.einsum("bhts,bshd->bthd", weights, v)


@pytest.mark.parametrize("sink", [-math.inf, 3])
@pytest.mark.parametrize(
    ("q_times", "k_plus", "v_plus"), [(10, 0, 0), (100, 0, 0), (1, 0, 100), (30, 0, 100), (1, 9, 9)]
)
def test_fp32_gradients_with_large_logits_or_values_far_from_0(q_times, k_plus, v_plus, sink):
    q, k, v = attention_inputs(2, 100, 110, 2, 2, 16, 16)
    q = (q * q_times * 4).round() / 4  # exact products leave only the softmax's error
    arguments = [q, (k * 4).round() / 4 + k_plus, v + v_plus, torch.full((2,), float(sink))]
    exact = run_with_gradients(by_softmax, [t.double() for t in arguments], {}, 3)
    ours = run_with_gradients(lambda *x: attend(*x)[0], arguments, {}, 3)
    for a, p, e in zip(ours, run_with_gradients(by_softmax, arguments, {}, 3), exact, strict=True):
        assert error(a, e) <= 2 * error(p, e)


@pytest.mark.backends("cpu")
def test_fp32_gradients_over_more_keys_than_the_first_sweep_keeps():
    assert_as_accurate("attention", attention_inputs(1, 64, 34_000, 1, 1, 2, 2), {"scale": 2.0})


@every_dtype
@pytest.mark.parametrize("queries", [2, 12])
def test_a_row_whose_logits_are_all_minus_inf_is_nan(dtype, queries):
    q, k, v = attention_inputs(1, queries, 12, 2, 1, 8, 8, dtype)
    q[0, 1, 0, 0], k[..., 0] = math.inf, -1
    actual, expected = (
        run_with_gradients(attend, [q, k, v, None, function], {}, 3)
        for function in (fulmen.attention, fulmen.reference.attention)
    )
    assert expected[0][0, 1, 0].isnan().all() and expected[0].isnan().sum() == 8
    assert_same_bits(*([results[i].isnan() for i in (0, 2)] for results in (actual, expected)))
    assert all(grad[0, 0].isnan().all() for grad in actual[3:])
    assert not attend(q, k, v, torch.zeros(2, dtype=wide(dtype)))[0][0, 1, 0].any()


@pytest.mark.parametrize("count", [1, 5])
def test_packed_documents_with_sinks_and_a_view_of_k(count):
    q, k, _ = attention_inputs(1, 150, 150, 3, 1, 24, 1, torch.float64)
    ranges = fulmen.key_ranges(150, cu_seqlens_q=torch.tensor([0, 1, 8, 8, 131, 140]))

    def run(function):
        def step(q, k, sink):
            return attend(q, k, k[..., :16], sink, function, key_range=ranges)

        return run_with_gradients(step, [q, k, torch.tensor([0.5, -2.0, 9.0]).double()], {}, 3)

    with threads(count):
        first = run(fulmen.attention)
        assert_same_bits(run(fulmen.attention), first)
    assert_close(first, run(fulmen.reference.attention))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("ranges", ["causal", "packed", "in no order"])
def test_threads_take_turns_at_the_keys(ranges):
    arguments = [*attention_inputs(1, 900, 900, 3, 1, 16, 16), None]
    mask = {
        "causal": {},
        "packed": {"key_range": fulmen.key_ranges(900, cu_seqlens_q=torch.tensor([0, 333, 900]))},
        "in no order": {"key_range": torch.randint(900, (900, 1)) + torch.tensor([0, 200])},
    }[ranges]
    with threads(1):
        alone = run_with_gradients(attend, arguments, mask, 3)
    for count in (2, 2, 7, 7):
        with threads(count):
            assert_same_bits(run_with_gradients(attend, arguments, mask, 3), alone)


@every_dtype
def test_junk_in_padding_reaches_nothing(dtype):
    arguments = [*attention_inputs(1, 20, 20, 2, 1, 8, 8, dtype), None]
    ranges = torch.tensor([[5, t + 1] if 5 <= t < 17 else [0, 0] for t in range(20)])
    clean = run_with_gradients(attend, arguments, {"key_range": ranges}, 3)
    for x in arguments[:3]:
        x[:, :5], x[:, 17:] = math.nan, math.inf
    assert_same_bits(run_with_gradients(attend, arguments, {"key_range": ranges}, 3), clean)
    out, lse, *grads = clean
    assert (lse[..., :5] == -math.inf).all() and not any(t[:, :5].any() for t in (out, *grads))


@pytest.mark.parametrize("argument", range(3))
def test_a_nan_shows_in_the_rows_that_see_it(argument):
    arguments = attention_inputs(1, 12, 12, 2, 1, 8, 8)
    arguments[argument][0, 3, 0, 1] = math.nan
    out, _, dq, *_ = run_with_gradients(attend, [*arguments, None], {}, 3)
    affected = torch.arange(12) >= 3 if argument else torch.arange(12) == 3
    assert all(torch.equal(t[0].isnan().flatten(1).any(1), affected) for t in (out, dq))


def test_only_the_lse_has_a_gradient():
    arguments = attention_inputs(1, 12, 12, 2, 1, 8, 8)

    def lse_by(function):
        return run_with_gradients(lambda *qkv: attend(*qkv, None, function)[1], arguments, {}, 2)

    assert_close(lse_by(fulmen.attention), lse_by(fulmen.reference.attention))


@pytest.mark.backends("cpu")
def test_the_limit_on_positions():
    q, k = torch.zeros(0, 1, 1, 1), torch.zeros(0, 2**30 + 1, 1, 1)
    most = [t.to("meta") for t in (q, k[:, 1:], k[:, 1:])]
    assert fulmen.attention(*most, scale=1.0)[0].shape == (0, 1, 1, 1)
    assert "2^30 positions, got 1073741825" in message_of(fulmen.attention, q, k, k, scale=1.0)
