"""Tensors of more than 2^31 elements. They need about 12 GB."""

import fulmen
import pytest
import torch
from support import assert_same_bits, indexer_inputs, run_with_gradients, teacher_inputs

pytestmark = [
    pytest.mark.big,
    pytest.mark.backends("cpu", "cuda"),
    pytest.mark.usefixtures("backend"),
]


def test_scores_past_2_to_the_31():
    q, k, w = indexer_inputs(1, 33_000, 66_000, 1, 2)
    scores = fulmen.indexer_scores(q, k, w)
    assert scores.numel() > 2**31
    assert_same_bits(scores[:, -3:], fulmen.indexer_scores(q[:, -3:], k, w[:, -3:]))


def test_queries_and_their_gradient_past_2_to_the_31():
    q, k, w = indexer_inputs(1, 1024, 8, 64, 128, torch.bfloat16)
    _, dq, _, dw = run_with_gradients(
        lambda *a: fulmen.indexer_lse(*a, causal=False).sum(), [q, k, w], {}, 3
    )
    many = [q.repeat(1, 257, 1, 1), k, w.repeat(1, 257, 1)]
    assert many[0].numel() > 2**31
    _, all_dq, _, all_dw = run_with_gradients(
        lambda *a: fulmen.indexer_lse(*a, causal=False).sum(), many, {}, 3
    )
    assert_same_bits([all_dq[:, -1024:], all_dw[:, -1024:]], [dq, dw])


def test_a_batched_product_past_2_to_the_31():
    a, b = torch.randn(8209, 512, 1).bfloat16(), torch.randn(8209, 1, 512).bfloat16()
    result = fulmen.matmul(a, b)
    assert result.numel() > 2**31
    assert_same_bits(result[-2:], a[-2:] * b[-2:])


def test_an_inner_size_past_2_to_the_31():
    ones = torch.ones(2**31 + 256, dtype=torch.float16)
    assert fulmen.matmul(ones, ones, out_dtype=torch.float32).item() == 2**31 + 256


def test_feeds_repeat_past_2_to_the_31():
    feeds = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
    result = fulmen.feeds_repeat(feeds, torch.tensor([2**31, 3]), 2**31 + 4)
    assert result[2**31 - 1 :].tolist() == [1, 2, 2, 2, 0]
    (grad,) = torch.autograd.grad(result, feeds, result.detach())
    assert grad.tolist() == [2**31, 6]


def last_rows_match(function, arguments, per_query, copies, differentiable=3):
    """Runs on many copies of the queries, and compares the last copy with a run on one."""

    def run(copies):
        tiled = [
            a.repeat(1, copies, *[1] * (a.dim() - 2)) if i in per_query else a
            for i, a in enumerate(arguments)
        ]
        leaves = [a.detach().requires_grad_() for a in tiled[:differentiable]]
        result = function(*leaves, *tiled[differentiable:])
        grads = torch.autograd.grad(result, leaves, result.detach())
        rows = arguments[0].shape[1]
        return tiled[0].numel(), [t[:, -rows:].clone() for t in (result, grads[0])], grads[1]

    (size, actual, all_dk), (_, expected, dk) = run(copies), run(1)
    assert size > 2**31 and all(t.any() for t in expected)
    assert_same_bits(actual, expected)
    assert (all_dk.float() / copies - dk).norm() < 2**-7 * dk.float().norm()


def test_sparse_attention_past_2_to_the_31():
    q, k = teacher_inputs(1, 256, 8, 64, 1, 512, torch.bfloat16)

    def attend(*arguments):
        return fulmen.sparse_attention(*arguments, scale=0.04)[0]

    last_rows_match(attend, [q, k, k[..., :2], torch.randint(8, (1, 256, 3))], (0, 3), 257)


def test_the_sparse_loss_past_2_to_the_31():
    arguments = [*indexer_inputs(1, 1024, 8, 64, 128, torch.bfloat16)]
    arguments += [*teacher_inputs(1, 1024, 8, 1, 1, 4), torch.randint(8, (1, 1024, 3))]

    def loss(*arguments):
        options = {"attn_scale": 0.5, "indices": arguments[5], "reduction": "none"}
        return fulmen.indexer_kl_loss(*arguments[:5], **options)

    last_rows_match(loss, arguments, (0, 2, 3, 5), 257)


def test_selected_keys_past_2_to_the_31():
    q, near = teacher_inputs(1, 2, 4, 8, 1, 512, torch.bfloat16)
    far = torch.empty(1, 2**22 + 4, 1, 512, dtype=torch.bfloat16)
    far[:, -4:], indices = near, torch.randint(4, (1, 2, 3))

    def run(k, indices):
        w = torch.ones(1, 2, 8)
        scores = fulmen.indexer_scores(q, k[:, :, 0], w, indices=indices)
        return scores, *fulmen.sparse_attention(q, k, k, indices, scale=0.04)

    assert_same_bits(run(far, indices + 2**22), run(near, indices))


@pytest.mark.ranks(2)
def test_matmul_all_reduce_past_2_to_the_31(group):
    rows, columns = (torch.randint(-4, 5, (n,)).bfloat16() for n in (65_600, 32_768))
    result = fulmen.matmul_all_reduce(
        rows[:, None], columns[None] * (1 + group.rank()), group=group
    )
    assert result.numel() > 2**31
    for some in (slice(2), slice(-2, None)):
        assert_same_bits(result[some], 3 * rows[some, None] * columns)
