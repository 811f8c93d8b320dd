"""Inputs that have broken other implementations of the indexer."""

import math

import fulmen
import pytest
import torch
from support import (
    FLOATS,
    assert_close,
    assert_same_bits,
    indexer_inputs,
    run_with_gradients,
    teacher_inputs,
)

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]
every_dtype = pytest.mark.parametrize("dtype", FLOATS)


def loss_and_gradients(arguments, **options):
    return run_with_gradients(fulmen.indexer_kl_loss, arguments, {"attn_scale": 0.5, **options}, 3)


def problem(queries, keys, dtype=torch.float32):
    return [
        *indexer_inputs(1, queries, keys, 3, 8, dtype),
        *teacher_inputs(1, queries, keys, 2, 2, 8, dtype),
    ]


def with_scores(scores, dtype=torch.float32):
    """One query whose head s sees key s alone, so that w is the scores and dw is dI."""
    eye = torch.eye(len(scores), dtype=dtype)
    return eye[None, None], eye[None], torch.tensor([[scores]], dtype=dtype, requires_grad=True)


@every_dtype
def test_no_epsilon_and_no_clipping(dtype):
    q, k, w = with_scores([0.0, -200.0], dtype)
    loss = fulmen.indexer_kl_loss_from_target(q, k, w, torch.tensor([[[0.0, 1.0]]]))
    loss.backward()
    assert loss.item() == 200
    assert w.grad.flatten().tolist() == [1, -1]


def test_a_given_lse_weighs_the_heads():
    q, k, w = with_scores([0.0, 0.0])
    attn_q, attn_k = 30 * torch.eye(2)[None, None], torch.eye(2)[None, :, None]
    lse = torch.tensor([30 + math.log(100), 30.0]).view(1, 2, 1)  # head 0 gave 99% to a sink
    fulmen.indexer_kl_loss(q, k, w, attn_q, attn_k, attn_scale=1.0, attn_lse=lse).backward()
    assert_close(0.5 - w.grad.flatten(), torch.tensor([1 / 101, 100 / 101]))


@pytest.mark.parametrize("infinity", [math.inf, -math.inf])
def test_a_head_with_infinite_lse_adds_nothing(infinity):
    q, k, w, attn_q, attn_k = problem(9, 9)
    lse = torch.randn(1, 2, 9)
    lse[:, 0] = infinity
    lse[:, 1, 4] = infinity
    both = loss_and_gradients([q, k, w, attn_q, attn_k], attn_lse=lse, reduction="none")
    second = [q, k, w, attn_q[:, :, 1:], attn_k[:, :, 1:]]
    assert_same_bits(both, loss_and_gradients(second, attn_lse=lse[:, 1:], reduction="none"))
    loss, dq, _, dw = both
    assert loss[0, 4] == 0 and not dq[0, 4].any() and not dw[0, 4].any()


def test_huge_teacher_logits():
    q, k, w, attn_q, attn_k = problem(20, 20)
    arguments = [q, k, w, attn_q * 1e6, attn_k * 1e6]
    expected = fulmen.reference.indexer_kl_loss(*arguments, attn_scale=0.3)
    assert_close(fulmen.indexer_kl_loss(*arguments, attn_scale=0.3), expected)


def test_every_visible_key_gets_a_gradient():
    q, k, w, *teacher = problem(8, 8)
    _, _, dk, _ = loss_and_gradients([q.abs() + 1, k.abs(), w, *teacher])
    assert dk.any(-1).all()


@every_dtype
def test_queries_that_see_nothing(dtype):
    arguments, ranges = problem(16, 4, dtype), fulmen.key_ranges(16, compress_ratio=4)
    loss, dq, dk, dw = loss_and_gradients(arguments, key_range=ranges, reduction="none")
    assert not loss[0, :3].any() and not dq[0, :3].any() and not dw[0, :3].any()
    assert all(t.isfinite().all() for t in (loss, dq, dk, dw))
    assert_close(loss_and_gradients(arguments, key_range=ranges)[0], loss.sum() / 13)
    assert (fulmen.indexer_lse(*arguments[:3], key_range=ranges)[0, :3] == -math.inf).all()
    assert (fulmen.indexer_topk(*arguments[:3], 2, key_range=ranges)[0, :3] == -1).all()


def test_a_mean_over_no_rows_is_zero():
    results = loss_and_gradients(problem(5, 5), key_range=torch.tensor([[3, 1]] * 5))
    assert not any(t.any() for t in results)


@every_dtype
def test_ties_go_to_the_lower_key(dtype):
    q, k, w = indexer_inputs(1, 4, 200, 3, 8, dtype)  # a negative w makes -0.0 scores
    indices = fulmen.indexer_topk(q.abs() + 1, -k.abs() - 1, w, 70, causal=False)
    assert (indices == torch.arange(70)).all()


def test_topk_orders_extreme_scores():
    scores = [-3e38, 1e-44, 0.0, 3e38, -1e-44, 1.0, -1.0]
    order = sorted(range(len(scores)), key=lambda s: -scores[s])
    for topk in range(len(scores) + 1):
        assert fulmen.indexer_topk(*with_scores(scores), topk)[0, 0].tolist() == sorted(
            order[:topk]
        )


@every_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_upstream_gradient_of_zero(dtype, reduction):
    q, k, w, *teacher = problem(9, 9, dtype)
    leaves = [t.requires_grad_() for t in (q, k, w)]
    loss = fulmen.indexer_kl_loss(*leaves, *teacher, attn_scale=0.5, reduction=reduction)
    for grad, leaf in zip(torch.autograd.grad(0 * loss.sum(), leaves), leaves, strict=True):
        assert_same_bits(grad, torch.zeros_like(leaf))


def test_a_context_parallel_shard_has_the_same_row_losses():
    q, k, w, attn_q, attn_k = problem(8, 8)
    rows, options = [0, 1, 6, 7], {"attn_scale": 0.5, "reduction": "none"}
    whole = fulmen.indexer_kl_loss(q, k, w, attn_q, attn_k, **options)
    shard = [q[:, rows], k, w[:, rows], attn_q[:, rows], attn_k]
    part = fulmen.indexer_kl_loss(*shard, key_range=fulmen.key_ranges(8)[rows], **options)
    assert_same_bits(part, whole[:, rows])


def test_extreme_ranges_are_clamped():
    low, high = -(2**63), 2**63 - 1
    arguments = problem(4, 70)
    extreme = torch.tensor([[low, high], [high, low], [low, low], [69, high]])
    clamped = torch.tensor([[0, 70], [0, 0], [0, 0], [69, 70]])
    assert_same_bits(
        loss_and_gradients(arguments, key_range=extreme),
        loss_and_gradients(arguments, key_range=clamped),
    )


@every_dtype
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_junk_in_padding_reaches_nothing(dtype, junk):
    arguments = problem(70, 70, dtype)
    ranges = fulmen.key_ranges(70, cu_seqlens_q=torch.tensor([0, 21, 61]))
    expected = loss_and_gradients(arguments, key_range=ranges)
    for tensor in arguments:
        tensor[:, 61:] = junk
    assert_same_bits(loss_and_gradients(arguments, key_range=ranges), expected)


@every_dtype
def test_a_huge_weight_in_an_empty_row_reaches_nothing(dtype):
    arguments, ranges = problem(70, 70, dtype), fulmen.key_ranges(70, query_offset=-1)
    arguments[2] *= 2**-8
    expected = loss_and_gradients(arguments, key_range=ranges)
    arguments[2][0, 0] = 1e38
    assert_same_bits(loss_and_gradients(arguments, key_range=ranges), expected)


def test_the_target_is_ignored_where_unseen():
    inputs, target = indexer_inputs(1, 20, 20, 2, 8), torch.rand(1, 20, 20).tril()
    junk = target.where(target > 0, math.nan)
    loss = fulmen.indexer_kl_loss_from_target
    assert_same_bits(
        run_with_gradients(loss, [*inputs, junk], {}, 3),
        run_with_gradients(loss, [*inputs, target], {}, 3),
    )


@every_dtype
@pytest.mark.parametrize("argument", range(5))
def test_a_nan_shows_in_exactly_the_rows_that_see_it(dtype, argument):
    arguments = problem(70, 70, dtype)
    arguments[argument][0, 30].view(-1)[1] = math.nan
    is_key = argument in (1, 4)
    affected = torch.arange(70) >= 30 if is_key else torch.arange(70) == 30
    loss, dq, dk, dw = loss_and_gradients(arguments, reduction="none")
    assert torch.equal(loss[0].isnan(), affected)
    assert dq[0, 30].isnan().any() and dw[0, 30].isnan().any() and dk.isnan().any()
    assert dq[0, ~affected].isfinite().all() and (is_key or dk[0, 31:].isfinite().all())
    if argument < 3:
        assert torch.equal(fulmen.indexer_lse(*arguments[:3])[0].isnan(), affected)
        scores, _, _, dw = run_with_gradients(fulmen.indexer_scores, arguments[:3], {}, 3)
        assert torch.equal(scores[0].isnan().any(-1), affected)
        assert torch.equal(dw[0].isnan().any(-1), affected)


def test_topk_selects_a_nan_score():
    q, k, w = indexer_inputs(1, 1, 99, 2, 8)
    k[0, 77, 0] = math.nan
    assert fulmen.indexer_topk(q, k, w, 1).item() == 77


def test_the_teacher_gets_no_gradient():
    q, k, w, attn_q, attn_k = problem(6, 6)
    teacher = attn_q.requires_grad_(), attn_k.requires_grad_()
    assert not fulmen.indexer_kl_loss(q, k, w, *teacher, attn_scale=0.5).requires_grad
    target = torch.rand(1, 6, 6, requires_grad=True)
    assert not fulmen.indexer_kl_loss_from_target(q, k, w, target).requires_grad


def test_a_reduced_loss_does_not_keep_the_teacher_alive():
    q, k, w, attn_q, attn_k = problem(6, 6)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()), print):
        fulmen.indexer_kl_loss(q.requires_grad_(), k, w, attn_q, attn_k, attn_scale=0.5)
    assert q.data_ptr() in saved and not saved & {attn_q.data_ptr(), attn_k.data_ptr()}


def test_backward_twice_gives_the_same_gradients():
    q, k, w, *teacher = problem(9, 9)
    loss = 3 * fulmen.indexer_kl_loss(q.requires_grad_(), k, w, *teacher, attn_scale=0.5)
    assert_same_bits(torch.autograd.grad(loss, q, retain_graph=True), torch.autograd.grad(loss, q))


@pytest.mark.parametrize("offset", [-1000, -90, 17, 85, 90, 1000, 2**20])
@pytest.mark.parametrize("shape", ["dense", "listed", "decoding"])
@pytest.mark.parametrize("module", [fulmen, fulmen.reference], ids=["kernels", "reference"])
def test_a_common_offset_of_the_lse_changes_nothing(offset, shape, module):
    queries, keys = (1, 2100) if shape == "decoding" else (140, 140)
    arguments = problem(queries, keys, torch.float32 if module is fulmen else torch.float64)
    options = {"attn_scale": 0.5, "reduction": "none"}
    if shape == "listed":
        options["indices"] = torch.randint(-2, keys, (1, queries, 9))
    lse = (
        torch.randint(8, 40, (1, 2, queries)).to(arguments[2].dtype) / 8
    )  # exact under each offset
    moved = lse + offset * (torch.arange(queries) % 3 == 0)
    results = (
        run_with_gradients(module.indexer_kl_loss, arguments, options | {"attn_lse": each}, 3)
        for each in (moved, lse)
    )
    assert_close(*results)


@pytest.mark.backends("cpu")
def test_max_keys_is_checked():
    inputs, ranges = indexer_inputs(1, 3, 9, 2, 4), torch.tensor([[0, 2], [-5, 4], [5, 99]])
    expected = fulmen.indexer_topk(*inputs, 3, key_range=ranges)
    assert_same_bits(fulmen.indexer_topk(*inputs, 3, key_range=ranges, max_keys=4), expected)
    with pytest.raises(RuntimeError, match="at least the longest key_range, 4, got 3"):
        fulmen.indexer_topk(*inputs, 3, key_range=ranges, max_keys=3)
    with pytest.raises(RuntimeError, match="max_keys should come with a key_range"):
        fulmen.indexer_topk(*inputs, 3, max_keys=9)


@pytest.mark.backends("cpu")
def test_packed_documents_of_one_query_each():
    q, k, w = indexer_inputs(5, 1, 300, 3, 8)
    ranges = torch.arange(5)[:, None] * 300 + torch.tensor([0, 300])
    packed = fulmen.indexer_topk(*(t.flatten(0, 1)[None] for t in (q, k, w)), 9, key_range=ranges)
    assert_same_bits(packed[0] - ranges[:, :1].int(), fulmen.indexer_topk(q, k, w, 9)[:, 0])
