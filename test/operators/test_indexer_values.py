"""The indexer's operators against the reference."""

import math

import fulmen
import pytest
import torch
from fulmen import reference
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    LAYOUTS,
    assert_as_accurate,
    assert_same_bits,
    grid,
    indexer_inputs,
    laid_out,
    run_with_gradients,
    seeds,
    teacher_inputs,
    threads,
    wide,
)

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]

# On both sides of a vector (4 to 16), a band (48) and a tile (64).
lengths = st.sampled_from([0, 1, 2, 7, 16, 47, 49, 64, 65, 130, 257])
dims = st.sampled_from([0, 1, 3, 16, 17, 32, 65])
reductions = st.sampled_from(["mean", "sum", "none"])
dtypes = st.sampled_from(FLOATS)


@st.composite
def problems(draw, with_indices=True):
    """(q, k, w) and the options that say which keys are seen."""
    torch.manual_seed(draw(seeds))
    batch, queries, keys = draw(st.sampled_from([1, 2, 3, 0])), draw(lengths), draw(lengths)
    heads = draw(st.sampled_from([1, 2, 3, 5, 25, 0]))
    q, k, w = indexer_inputs(batch, queries, keys, heads, draw(dims), draw(dtypes))
    if draw(st.booleans()):
        w = w.to(q.dtype)
    masks = [
        {} if queries <= keys else {"causal": True},
        {"causal": False},
        {"key_range": fulmen.key_ranges(queries, keys, window=20)},
        {"key_range": torch.randint(-9, keys + 9, (batch, queries, 2))},
    ]
    if with_indices and queries < 50 and keys not in (1, 2):  # repeats of one key only cancel
        masks += [{"indices": torch.randint(-3, keys + 3, (batch, queries, draw(lengths)))}] * 3
    options = dict(draw(st.sampled_from(masks)))
    for name in options.keys() - {"causal"}:
        options[name] = laid_out(options[name], draw(st.sampled_from(LAYOUTS)))
    return [laid_out(t, draw(st.sampled_from(LAYOUTS))) for t in (q, k, w)], options


@given(problems(), st.data())
def test_loss(problem, data):
    """The teacher is sharp, so that it differs from the indexer by far more than rounding."""
    (q, k, w), options = problem
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    heads, kv_heads = data.draw(st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1), (0, 0)]))
    dtype = torch.float64 if q.dtype == torch.float64 else data.draw(dtypes)
    dim = data.draw(dims.filter(bool))
    teacher = teacher_inputs(batch, queries, keys, heads, kv_heads, dim, dtype)
    teacher = [laid_out(t, data.draw(st.sampled_from(LAYOUTS))) for t in teacher]
    options |= {"attn_scale": data.draw(st.sampled_from([3, -2])) / dim**0.5}
    options |= {"reduction": data.draw(reductions)}
    if data.draw(st.booleans()):
        options["attn_lse"] = torch.randn(batch, queries, heads, dtype=wide(q.dtype)).mT + 3
    assert_as_accurate("indexer_kl_loss", [q, k, w, *teacher], options, roundings=4)


FLAT_TEACHERS = pytest.mark.parametrize(("dim", "scale"), [(0, 0.3), (16, 0.0)])
REPEATS = torch.tensor([0, 0, -1, 0, 1, 0, 0]).expand(2, 49, 7)


@FLAT_TEACHERS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask", [{}, {"indices": REPEATS}], ids=["causal", "listed"])
def test_a_flat_teacher(dim, scale, dtype, mask):
    q, k, w = indexer_inputs(2, 49, 65, 3, 17, dtype)
    arguments = [q, k, 4 * w, *teacher_inputs(2, 49, 65, 4, 2, dim, dtype)]
    options = {"attn_scale": scale, "reduction": "none", **mask}
    assert_as_accurate("indexer_kl_loss", arguments, options, roundings=4)


@FLAT_TEACHERS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("keys", "heads", "index_dim", "mask"),
    [(65, 0, 17, {}), (65, 3, 0, {}), (1, 3, 17, {"indices": REPEATS})],
    ids=["no heads", "no channels", "one repeated key"],
)
def test_an_indexer_that_equals_its_teacher(dim, scale, dtype, keys, heads, index_dim, mask):
    """Each row's loss is log(keys) - log(keys), so only the rounding of those terms is left."""
    index = indexer_inputs(2, 49, keys, heads, index_dim, dtype)
    teacher = teacher_inputs(2, 49, keys, 4, 2, dim, dtype)
    loss = fulmen.indexer_kl_loss(*index, *teacher, attn_scale=scale, reduction="none", **mask)
    assert loss.abs().max() <= 4 * torch.finfo(loss.dtype).eps * math.log(65)


@given(problems(), reductions, st.sampled_from(LAYOUTS))
@pytest.mark.slow
def test_loss_from_target(problem, reduction, layout):
    (q, k, w), options = problem
    keys = options["indices"].shape[2] if "indices" in options else k.shape[1]
    target = (torch.randn(*q.shape[:2], keys, dtype=wide(q.dtype)) * 4 / max(keys, 1)).relu()
    arguments = [q, k, w, laid_out(target, layout)]
    options |= {"reduction": reduction}
    assert_as_accurate("indexer_kl_loss_from_target", arguments, options, roundings=4)


@given(problems(), st.sampled_from(["indexer_scores", "indexer_lse"]))
def test_scores_and_lse(problem, name):
    assert_as_accurate(name, *problem, roundings=4)


@given(problems(with_indices=False), st.sampled_from([0, 1, 5, 33, 64, 300]))
def test_topk(problem, topk):
    (q, k, w), options = problem
    w = grid(*w.shape, dtype=w.dtype).round()  # exact scores, and many ties
    expected = reference.indexer_topk(q.double(), k.double(), w.double(), topk, **options)
    assert_same_bits(fulmen.indexer_topk(q, k, w, topk, **options), expected)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("tokens", "indexer", "teacher"),
    [(700, (4, 32), (9, 3, 64)), (150, (64, 128), (4, 4, 192)), (70, (3, 1024), (2, 1, 1024))],
)
def test_error_is_at_most_twice_pytorchs(tokens, indexer, teacher, reduction, dtype):
    arguments = [
        *indexer_inputs(1, tokens, tokens, *indexer, dtype),
        *teacher_inputs(1, tokens, tokens, *teacher, dtype),
    ]
    options = {"attn_scale": teacher[2] ** -0.5, "reduction": reduction}
    assert_as_accurate("indexer_kl_loss", arguments, options)


def test_more_heads_than_fit_one_group():
    arguments = [*indexer_inputs(1, 5, 70, 201, 8), *teacher_inputs(1, 5, 70, 2, 2, 8)]
    assert_as_accurate("indexer_kl_loss", arguments, {"attn_scale": 0.3}, roundings=4)


@pytest.mark.slow
def test_many_blocks_give_the_same_bits_on_any_number_of_threads(backend):
    arguments = [*indexer_inputs(2, 1100, 1200, 3, 8), *teacher_inputs(2, 1100, 1200, 2, 1, 8)]
    options = {"attn_scale": 0.3}
    assert_as_accurate("indexer_kl_loss", arguments, options, roundings=1)
    results = []
    for count in (1, 2, 2, 7) if backend == "cpu" else (1, 1):  # CUDA's kernels take no threads
        with threads(count):
            results.append(run_with_gradients(fulmen.indexer_kl_loss, arguments, options, 3))
    for other in results[1:]:
        assert_same_bits(other, results[0])


@pytest.mark.backends("cpu", "cuda")  # too large to emulate
@pytest.mark.slow
def test_rows_too_long_for_a_whole_band():
    keys = 400_000  # 48 such rows would pass the workspace's limit
    arguments = [*indexer_inputs(1, 50, keys, 1, 2), *teacher_inputs(1, 50, keys, 1, 1, 2)]
    assert_as_accurate("indexer_kl_loss", arguments, {"attn_scale": 1.0}, roundings=1)


def test_one_query_against_many_keys():
    q, k, _ = indexer_inputs(1, 1, 100_000, 4, 16)
    w = grid(1, 1, 4)
    assert_same_bits(fulmen.indexer_topk(q, k, w, 2048), reference.indexer_topk(q, k, w, 2048))


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads", "dtype"),
    [
        *((*s, d) for s in [(1, 2047, 3, 3), (1, 2048, 3, 3), (3, 2300, 18, 2)] for d in FLOATS),
        (1, 130_000, 33, 3, torch.float64),
    ],
)
def test_loss_of_a_few_queries_against_many_keys(queries, keys, heads, kv_heads, dtype):
    """The longest case takes its heads in several turns, which end within a key head's group."""
    batch = 8 if keys < 10_000 else 2  # the formula's error on one or two rows is luck
    q, k, w = indexer_inputs(batch, queries, keys, 2, 8, dtype)
    arguments = [q, k, 4 * w, *teacher_inputs(batch, queries, keys, heads, kv_heads, 5, dtype)]
    ranges = torch.tensor([63, keys]).repeat(batch, queries, 1)
    ranges[1, 0] = 0
    lse = torch.randn(batch, heads, queries, dtype=wide(dtype)) + 8
    for options in ({}, {"key_range": ranges, "attn_lse": lse}):
        options["attn_scale"] = 0.3
        assert_as_accurate("indexer_kl_loss", arguments, options, roundings=4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_last_backward_pass_gives_the_bits_of_those_before_it(dtype):
    leaves = [t.requires_grad_() for t in indexer_inputs(1, 9, 9, 2, 8, dtype)]
    teacher = teacher_inputs(1, 9, 9, 1, 1, 8, dtype)
    loss, again = (fulmen.indexer_kl_loss(*leaves, *teacher, attn_scale=0.3) for _ in range(2))
    factors = torch.tensor([0.1234, 2.0], dtype=loss.dtype)
    kept = torch.autograd.grad(loss, leaves, factors[0], retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, leaves, factors[0]), kept)
    batched = torch.autograd.grad(again, leaves, factors, is_grads_batched=True)
    assert_same_bits([each[0] for each in batched], list(kept))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("length", [100, 333, 900])
def test_batch_entries_that_share_and_straddle_blocks(length):
    """Their packed keys take turns in one buffer."""
    arguments = [*indexer_inputs(9, length, length, 16, 64)]
    arguments += teacher_inputs(9, length, length, 2, 2, 8)
    options = {"attn_scale": 0.3, "reduction": "none"}
    whole = fulmen.indexer_kl_loss(*(a.requires_grad_() for a in arguments), **options)
    for b in range(9):
        alone = fulmen.indexer_kl_loss(*(a[b : b + 1] for a in arguments), **options)
        assert_same_bits(whole[b], alone[0])


@pytest.mark.backends("cpu")
def test_a_query_scores_the_same_alone_as_among_others():
    q, k, w = torch.randn(1, 9, 64, 16), torch.randn(1, 70, 16), torch.randn(1, 9, 64)
    together = fulmen.indexer_scores(q, k, w, causal=False)
    alone = [fulmen.indexer_scores(q[:, [t]], k, w[:, [t]], causal=False) for t in range(9)]
    assert_same_bits(torch.cat(alone, 1), together)


def test_expanded_inputs():
    q, k, w = indexer_inputs(1, 70, 70, 1, 8)
    attn_q, attn_k = teacher_inputs(1, 70, 70, 2, 1, 8)
    arguments = [q.expand(3, -1, 4, -1), k.expand(3, -1, -1), w.expand(3, -1, 4)]
    arguments += [attn_q.expand(3, -1, -1, -1), attn_k.expand(3, -1, 2, -1)]
    assert_as_accurate("indexer_kl_loss", arguments, {"attn_scale": 0.3}, roundings=1)


def test_fp16_gradients_of_a_long_mean_survive_under_loss_scaling():
    q, k, w = indexer_inputs(1, 2048, 2048, 2, 8, torch.float16)
    teacher = teacher_inputs(1, 2048, 2048, 1, 1, 8, torch.float16)

    def scaled(q, k, w, *teacher):
        return 2.0**16 * fulmen.indexer_kl_loss(q, k, w, *teacher, attn_scale=0.3)

    arguments = [q, k, w / 256, *teacher]
    actual = run_with_gradients(scaled, arguments, {}, 3)
    exact = run_with_gradients(scaled, [a.double() for a in arguments], {}, 3)
    assert exact[1].abs().median() / 2**16 < 2**-20  # deep among fp16's subnormals, if unscaled
    for a, e in zip(actual, exact, strict=True):
        assert (a - e).norm() <= 2**-11 * e.norm()
