"""sparse_attention, and the indexer's operators over selected keys."""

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
    indexer_inputs,
    laid_out,
    run_with_gradients,
    seeds,
    teacher_inputs,
    threads,
    wide,
)
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import profile

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]
every_dtype = pytest.mark.parametrize("dtype", FLOATS)


def attention_inputs(batch, queries, keys, heads, kv_heads, dim, value_dim, dtype=torch.float32):
    q, k = teacher_inputs(batch, queries, keys, heads, kv_heads, dim, dtype)
    return [q, k, torch.randn(batch, keys, kv_heads, value_dim).to(dtype)]


def attend(q, k, v, sink, indices, function=fulmen.sparse_attention):
    return function(q, k, v, indices, scale=0.3, sink=sink)


def causal_indices(batch, length):
    key = torch.arange(length)
    return key.where(key <= key[:, None], -1).expand(batch, -1, -1)


@given(
    st.data(),
    seeds,
    st.sampled_from(FLOATS),
    st.sampled_from([(1, 1), (3, 3), (6, 2), (5, 1), (67, 1), (0, 0)]),
    st.sampled_from([0, 1, 5, 49, 64, 131]),
)
def test_against_the_reference(data, seed, dtype, heads, slots):
    torch.manual_seed(seed)
    batch, queries = (
        data.draw(st.sampled_from([1, 2, 0])),
        data.draw(st.sampled_from([3, 1, 18, 0])),
    )
    keys = data.draw(st.sampled_from([40, 1, 300, 0]))
    dims = [data.draw(st.sampled_from([16, 80, 1, 7, 72, 130, 0])) for _ in range(2)]
    arguments = attention_inputs(batch, queries, keys, *heads, *dims, dtype)
    kind = data.draw(st.sampled_from([torch.int32, torch.int64]))
    arguments.append(torch.randint(-3, keys + 3, (batch, queries, slots), dtype=kind))
    arguments = [laid_out(a, data.draw(st.sampled_from(LAYOUTS))) for a in arguments]
    options = {"scale": data.draw(st.sampled_from([0.2, -0.1, 0.0]))}
    if data.draw(st.booleans()):
        options["sink"] = torch.randn(heads[0], dtype=wide(dtype))
    assert_as_accurate("sparse_attention", arguments, options, roundings=4)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    ("heads", "dims"), [((16, 1), (576, 512)), ((4, 4), (64, 64)), ((2, 1), (1024, 1024))]
)
def test_error_is_at_most_twice_pytorchs(heads, dims, dtype):
    arguments = [
        *attention_inputs(1, 12, 300, *heads, *dims, dtype),
        torch.randint(300, (1, 12, 200)),
    ]
    assert_as_accurate("sparse_attention", arguments, {"scale": dims[0] ** -0.5})


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_the_sparse_losss_error_is_at_most_twice_pytorchs(dtype):
    arguments = [
        *indexer_inputs(1, 40, 300, 64, 128, dtype),
        *teacher_inputs(1, 40, 300, 8, 1, 576, dtype),
    ]
    options = {"attn_scale": 576**-0.5, "indices": torch.randint(-9, 300, (1, 40, 150))}
    assert_as_accurate("indexer_kl_loss", arguments, options)


def test_absorbed_mla_with_sinks():
    q, latent, _ = attention_inputs(1, 6, 50, 8, 1, 576, 1, torch.float64)
    arguments, indices = [q / 9, latent, torch.randn(8).double()], torch.randint(50, (1, 6, 20))

    def run(function):
        def step(q, latent, sink):
            return attend(q, latent, latent[..., :512], sink, indices, function)

        return run_with_gradients(step, arguments, {}, 3)

    assert_close(run(fulmen.sparse_attention), run(fulmen.reference.sparse_attention))


@pytest.mark.parametrize("dtype", FLOATS[::3])
@pytest.mark.parametrize(("heads", "dim", "value_dim"), [(2, 48, 32), (9, 21, 5), (9, 8, None)])
def test_k_as_v_too(heads, dim, value_dim, dtype):
    arguments, indices = (
        teacher_inputs(2, 5, 9, 2 * heads, 2, dim, dtype),
        torch.randint(9, (2, 5, 7)),
    )

    def run(function, arguments):
        def step(q, k):
            return function(q, k, k, indices, scale=0.2, value_dim=value_dim)

        return run_with_gradients(step, arguments, {}, 2)

    exact = run(fulmen.reference.sparse_attention, [a.double() for a in arguments])
    for actual, expected in zip(run(fulmen.sparse_attention, arguments), exact, strict=True):
        assert (actual - expected).norm() <= max(torch.finfo(dtype).eps, 1e-13) * expected.norm()
    with pytest.raises(RuntimeError, match=f"between 0 and v's {dim} channels, got {dim + 1}"):
        fulmen.sparse_attention(*arguments, arguments[1], indices, scale=1.0, value_dim=dim + 1)


def test_every_visible_key_gives_dense_attention_and_the_dense_loss():
    q, k, v = attention_inputs(2, 37, 37, 4, 2, 16, 16)
    index, indices = indexer_inputs(2, 37, 37, 3, 8), causal_indices(2, 37)

    def dense(*qkv):
        heads_first = (t.transpose(1, 2) for t in qkv)
        return scaled_dot_product_attention(
            *heads_first, is_causal=True, enable_gqa=True
        ).transpose(1, 2)

    def sparse(*qkv):
        return fulmen.sparse_attention(*qkv, indices, scale=0.25)[0]

    assert_close(*(run_with_gradients(f, [q, k, v], {}, 3) for f in (sparse, dense)))
    lse = fulmen.sparse_attention(q, k, v, indices, scale=0.25)[1]
    expected = run_with_gradients(fulmen.indexer_kl_loss, [*index, q, k], {"attn_scale": 0.25}, 3)
    for more in ({}, {"attn_lse": lse}):
        options = {"attn_scale": 0.25, "indices": indices, **more}
        assert_close(
            run_with_gradients(fulmen.indexer_kl_loss, [*index, q, k], options, 3), expected
        )


def test_merging_with_a_window_branch_is_one_joint_softmax():
    q, k, v = attention_inputs(1, 12, 12, 4, 1, 8, 6, torch.float64)
    _, far_k, far_v = attention_inputs(1, 0, 3, 4, 1, 8, 6, torch.float64)
    window = torch.arange(12)[None, :, None] - torch.arange(4)
    compressed = torch.arange(3).where(torch.arange(3) < (window[..., :1] + 1) // 4, -1)

    def merged(q, k, v, far_k, far_v, sink):
        branches = attend(q, k, v, sink, window), attend(q, far_k, far_v, None, compressed)
        lse = torch.stack([lse for _, lse in branches])
        shares = lse.softmax(0).mT[..., None]
        return shares[0] * branches[0][0] + shares[1] * branches[1][0], lse.logsumexp(0)

    def joint(q, k, v, far_k, far_v, sink):
        indices = torch.cat([window, torch.where(compressed < 0, -1, compressed + 12)], -1)
        both = torch.cat([k, far_k], 1), torch.cat([v, far_v], 1)
        return attend(q, *both, sink, indices, fulmen.reference.sparse_attention)

    arguments = [q, k, v, far_k, far_v, torch.randn(4).double()]
    assert_close(*(run_with_gradients(f, arguments, {}, 6) for f in (merged, joint)))


@every_dtype
def test_an_empty_row(dtype):
    q, k, v = attention_inputs(1, 2, 5, 2, 1, 8, 8, dtype)
    q[0, 0], sink = math.nan, torch.tensor([0.5, -2.0], dtype=wide(dtype))
    indices = torch.tensor([[[-1, 5, 2**62], [-(2**63), -1, -1]]])
    out, lse, dq, dk, dv, dsink = run_with_gradients(attend, [q, k, v, sink, indices], {}, 4)
    assert not any(t.any() for t in (out, dq, dk, dv))
    assert_close(lse[0], sink[:, None].expand(2, 2))
    assert_close(
        dsink, torch.tensor([-2.0, -0.25], dtype=wide(dtype))
    )  # the upstream gradient's sum
    out, lse, *grads = run_with_gradients(attend, [q, k, v, None, indices], {}, 3)
    assert (lse == -math.inf).all() and not any(t.any() for t in (out, *grads))

    arguments = [*indexer_inputs(1, 2, 5, 2, 8, dtype), q, k]
    options = {"attn_scale": 1.0, "indices": indices}
    assert not any(
        t.any() for t in run_with_gradients(fulmen.indexer_kl_loss, arguments, options, 3)
    )


@every_dtype
def test_a_row_whose_logits_are_all_minus_inf_is_nan(dtype):
    q, k, v = attention_inputs(1, 6, 6, 2, 1, 8, 8, dtype)
    q[0, 1, 0, 0], k[..., 0] = math.inf, -1
    out, _, dq, *_ = run_with_gradients(attend, [q, k, v, None, causal_indices(1, 6)], {}, 3)
    assert all(t[0, 1, 0].isnan().all() and t.isnan().sum() == 8 for t in (out, dq))


@every_dtype
def test_junk_in_keys_that_are_not_selected_reaches_nothing(dtype):
    q, k, v = attention_inputs(1, 1, 4, 2, 1, 8, 8, dtype)
    index_q, index_k, w = indexer_inputs(1, 1, 4, 2, 8, dtype)
    for table in (k, v, index_k):
        table[:, [0, 2]] = math.inf  # just before the buffer that is passed, and inside it
    k, v, index_k, indices = k[:, 1:], v[:, 1:], index_k[:, 1:], torch.tensor([[[0, -1, 2]]])
    options = {"attn_scale": 1.0, "indices": indices}
    results = [
        *run_with_gradients(attend, [q, k, v, None, indices], {}, 3),
        *run_with_gradients(fulmen.indexer_kl_loss, [index_q, index_k, w, q, k], options, 3),
    ]
    assert all(t.isfinite().all() for t in results)


@pytest.mark.parametrize("argument", range(3))
def test_a_nan_shows_in_the_rows_that_see_it(argument):
    arguments = attention_inputs(1, 6, 6, 2, 1, 8, 8)
    arguments[argument][0, 3, 0, 1] = math.nan
    out, _ = attend(*arguments, None, causal_indices(1, 6))
    affected = torch.arange(6) >= 3 if argument else torch.arange(6) == 3
    assert torch.equal(out[0].isnan().flatten(1).any(1), affected)


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.slow
def test_a_key_that_every_query_picks_sums_in_fp32(dtype, deterministic):
    torch.use_deterministic_algorithms(deterministic)
    q, k, v = attention_inputs(1, 2560, 2, 1, 1, 8, 8, dtype)
    out, _ = attend(q, k, v.requires_grad_(), None, torch.ones(1, 2560, 1, dtype=torch.int32))
    out.sum().backward()
    assert v.grad[0, :, 0].tolist() == [[0] * 8, [2560] * 8]


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("count", [1, 5])
def test_blocks_of_rows_and_owners_of_keys(monkeypatch, deterministic, count):
    torch.use_deterministic_algorithms(deterministic)
    monkeypatch.setenv("FULMEN_CUDA_WORKSPACE_KIB", "200")
    q, k, v = attention_inputs(2, 45, 60, 4, 2, 16, 24)
    indices, index = torch.randint(-2, 60, (2, 45, 33)), indexer_inputs(2, 45, 60, 3, 8)
    with threads(count):
        assert_as_accurate("sparse_attention", [q, k, v, indices], {"scale": 0.25}, roundings=1)
        options = {"attn_scale": 0.25, "indices": indices}
        assert_as_accurate("indexer_kl_loss", [*index, q, k], options, roundings=1)


def test_deterministic_mode_gives_the_same_bits():
    arguments = [*attention_inputs(1, 70, 9, 8, 1, 32, 32), None, torch.randint(9, (1, 70, 40))]
    first = run_with_gradients(attend, arguments, {}, 3)
    for _ in range(3):
        assert_same_bits(run_with_gradients(attend, arguments, {}, 3), first)


def test_tiny_fp16_gradients_of_the_sparse_loss_survive():
    q, k, w = indexer_inputs(1, 64, 64, 2, 8, torch.float16)
    teacher, indices = teacher_inputs(1, 64, 64, 1, 1, 8, torch.float16), causal_indices(1, 64)

    def scaled(*arguments):
        return 2.0**20 * fulmen.indexer_kl_loss(*arguments, attn_scale=0.3, indices=indices)

    arguments = [q, k, w * 2**-14, *teacher]
    actual = run_with_gradients(scaled, arguments, {}, 3)
    exact = run_with_gradients(scaled, [a.double() for a in arguments], {}, 3)
    for a, e in zip(actual, exact, strict=True):
        assert (a - e).norm() <= 2**-11 * e.norm()


@pytest.mark.backends("cpu")
@every_dtype
@pytest.mark.parametrize("repeated", [False, True])
def test_many_keys_for_few_heads(dtype, repeated):
    q, k, v = attention_inputs(2, 270, 150, 6, 2, 16, 24, dtype)
    indices = (torch.rand(2, 270, 148).argsort()[..., :70] + 1).sort().values
    indices[indices == 77], indices[0, 100], indices[1, 7, 9:] = -1, -1, 150
    if repeated:
        indices[1, 200, 1] = indices[1, 200, 0]
    options = {"scale": 0.25, "sink": torch.randn(6, dtype=wide(dtype))}
    assert_as_accurate("sparse_attention", [q, k, v, indices], options, roundings=1)
    clean = run_with_gradients(attend, [q, k, v, None, indices], {}, 3)
    k[:, [0, 77]] = v[:, [0, 77]] = q[0, 100] = math.nan
    assert_same_bits(run_with_gradients(attend, [q, k, v, None, indices], {}, 3), clean)


def on_threads(count, *call):
    """The results and gradients, and the largest allocation."""
    with threads(count), profile(profile_memory=True) as profiler:
        results = run_with_gradients(*call, {}, 3)
    return results, max(event.nbytes() for event in profiler.profiler.kineto_results.events())


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", ["many heads", "few heads", "sweep", "loss"])
def test_more_threads_change_no_bit_and_copy_no_gradient(dtype, case):
    keys = 1 << 16
    q, k, v = attention_inputs(1, 700, keys, 18 if case == "many heads" else 6, 3, 32, 32, dtype)
    indices = torch.randint(-2, 300, (1, 700, 70))
    if case == "sweep":
        indices = torch.rand(1, 700, 200).argsort()[..., :70].sort().values
    call = attend, [q, k, v, None, indices]
    if case == "loss":
        options = {"attn_scale": 0.3, "indices": indices}
        index = indexer_inputs(1, 700, keys, 5, 96, dtype)
        call = lambda *index: fulmen.indexer_kl_loss(*index, q, k, **options), index
    first, _ = on_threads(1, *call)
    for count in (2, 16):
        results, largest = on_threads(count, *call)
        assert_same_bits(results, first)
        assert keys * 32 * 4 <= largest < 1.1 * keys * 96 * 4  # at most one fp32 gradient of k


@pytest.mark.backends("cpu")
@given(
    seeds,
    st.sampled_from(FLOATS),
    st.sampled_from([(1, 1), (4, 1), (6, 3)]),
    st.sampled_from([17, 64, 150]),
    st.sampled_from([0.5, 0.95, 1.0]),
    st.sampled_from([None, "a repeat", "junk", "an empty row"]),
)
def test_lists_that_hold_most_of_their_keys(seed, dtype, heads, length, share, oddity):
    torch.manual_seed(seed)
    q, k, v = attention_inputs(2, length, length, *heads, 24, 16, dtype)
    indices = causal_indices(2, length).where(torch.rand(2, length, length) < share, -1)
    if oddity == "a repeat":
        indices[1, -1, :2] = 3
    elif oddity == "junk":
        indices, k[:, 5], v[:, 5] = indices.where(indices != 5, -1), math.nan, math.inf
    elif oddity == "an empty row":
        indices[0, length // 2] = -1
    arguments = [q, k, v, indices[..., torch.randperm(length)] if seed % 2 else indices]
    assert_as_accurate("sparse_attention", arguments, {"scale": 0.2}, roundings=4)


@given(
    seeds, st.sampled_from(FLOATS), st.sampled_from([0, 1, 7, 64, 130]), st.sampled_from(LAYOUTS)
)
def test_merging_with_empty_branches(seed, dtype, dim, layout):
    torch.manual_seed(seed)
    outs, lses = (
        torch.randn(2, 2, 9, 3, dim).to(dtype),
        3 * torch.randn(2, 2, 3, 9, dtype=wide(dtype)),
    )
    is_empty = torch.rand(lses.shape) < 0.3
    outs[is_empty.mT], lses[is_empty] = math.nan, -math.inf
    arguments = [laid_out(t, layout) for t in (outs[0], lses[0], outs[1], lses[1])]
    assert_as_accurate("merge_attention", arguments, differentiable=4, roundings=4)
