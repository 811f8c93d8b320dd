"""dense_lightning_indexer_kl_loss_grad: CANN's layouts and options."""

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
    wide,
)

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]
NAME = "dense_lightning_indexer_kl_loss_grad"
kl_loss_grad = getattr(fulmen, NAME)


def bsnd(batch, queries, keys, dtype=torch.float32, columns=None):
    q, k, w = indexer_inputs(batch, queries, keys, 3, 8, dtype)
    target = torch.rand(batch, queries, 1, columns or keys, dtype=wide(dtype)) / max(keys, 1)
    return [q, k[:, :, None], w, target, torch.rand(batch, 1, queries, dtype=wide(dtype)) + 4]


def tnd(q_lengths, k_lengths, dtype=torch.float32, padding=0):
    totals = sum(q_lengths) + padding, sum(k_lengths) + padding
    arguments = [t[0] for t in bsnd(1, *totals, dtype, columns=max(*k_lengths, 1) + padding)]
    cu_q, cu_k = (torch.tensor([0, *n]).cumsum(0).int() for n in (q_lengths, k_lengths))
    options = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "layout_q": "TND", "layout_k": "TND"}
    return arguments, options


@given(st.data(), seeds, st.sampled_from(FLOATS), st.integers(1, 3), st.booleans())
def test_against_the_reference(data, seed, dtype, batch, packed):
    torch.manual_seed(seed)
    lengths = st.lists(st.sampled_from([0, 1, 5, 50, 70]), min_size=batch, max_size=batch)
    q_lengths, k_lengths = data.draw(lengths), data.draw(lengths)
    if packed:
        arguments, options = tnd(q_lengths, k_lengths, dtype, data.draw(st.integers(0, 2)))
    else:
        arguments, options = bsnd(batch, max(q_lengths), max(k_lengths), dtype), {}
    options["mask_mode"] = data.draw(st.sampled_from([3, 0]))
    options["cmp_ratio"] = data.draw(st.sampled_from([1, 4]))
    for name, limit in [("seqused_q", 80), ("seqused_k", 80), ("cmp_residual_k", 4)]:
        if data.draw(st.booleans()):
            options[name] = torch.randint(limit, (batch,), dtype=torch.int32)
    arguments = [laid_out(a, data.draw(st.sampled_from(LAYOUTS))) for a in arguments]
    assert_as_accurate(NAME, arguments, options, differentiable=5, roundings=4)


def test_it_is_the_gradient_of_the_summed_loss():
    q, k, w, target, _ = bsnd(2, 9, 12)
    leaves = [t.clone().requires_grad_() for t in (q, k[:, :, 0], w)]
    fulmen.indexer_kl_loss_from_target(*leaves, target[:, :, 0], reduction="sum").backward()
    lse = fulmen.indexer_lse(q, k[:, :, 0], w)[:, None]
    metadata = fulmen.dense_lightning_indexer_kl_loss_grad_metadata(3, 1, 8, mask_mode=3)
    assert_same_bits(metadata, torch.zeros(64, dtype=torch.int32))
    dq, dk, dw, softmax = kl_loss_grad(q, k, w, target, lse, mask_mode=3, metadata=metadata)
    assert_close([dq, dk[:, :, 0], dw], [leaf.grad for leaf in leaves])
    assert_close(softmax[:, :, 0], fulmen.indexer_scores(q, k[:, :, 0], w).softmax(-1))


def test_what_no_query_touches_is_zero_whatever_it_holds():
    q, k, w, target, lse = arguments = bsnd(1, 9, 9)
    options = {"seqused_q": torch.tensor([6]), "seqused_k": torch.tensor([5])}
    expected = run_with_gradients(kl_loss_grad, arguments, options, 5)
    for padding in (q[:, 6:], k[:, 5:], w[:, 6:], target[:, 6:], target[..., 5:], lse[..., 6:]):
        padding.fill_(math.nan)
    dq, dk, dw, softmax, *_ = actual = run_with_gradients(kl_loss_grad, arguments, options, 5)
    assert_same_bits(actual, expected)
    for untouched in (dq[:, 6:], dk[:, 5:], dw[:, 6:], softmax[:, 6:], softmax[..., 5:]):
        assert not untouched.any()


def test_backward_of_short_documents_in_a_long_pack():
    arguments, options = tnd([3, 0, 4] * 8, [4, 2, 3] * 8, padding=1)
    assert_as_accurate(NAME, arguments, options | {"mask_mode": 3}, differentiable=5, roundings=4)


def test_a_nan_stays_in_its_document_in_the_backward_pass():
    (q, k, *rest), options = tnd([4, 4], [4, 4])
    k[1, 0, 0] = math.nan
    results = kl_loss_grad(q.requires_grad_(), k.requires_grad_(), *rest, **options)
    for grad in torch.autograd.grad(sum(r.square().sum() for r in results), (q, k)):
        assert grad[:4].isnan().any() and grad[4:].isfinite().all()


def test_backward_over_several_row_blocks():
    arguments = bsnd(1, 300, 5000)
    assert_as_accurate(NAME, arguments, {"mask_mode": 3}, differentiable=5, roundings=4)


@pytest.mark.parametrize(("residual", "mode"), [(2**63 - 1, 0), (-(2**63), None)])
def test_extreme_options(residual, mode):
    arguments = bsnd(1, 5, 7)
    options = {"cmp_residual_k": torch.tensor([residual]), "seqused_k": torch.tensor([2**62])}
    results = kl_loss_grad(*arguments, mask_mode=3, cmp_ratio=2**31 - 1, **options)
    if mode is None:
        assert not any(t.any() for t in results)
    else:
        assert_same_bits(results, kl_loss_grad(*arguments, mask_mode=mode))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [1, 2, 5]}, "cu_seqlens_q should start at 0, got 1"),
        ({"cu_seqlens_q": [0, 4, 3]}, "cu_seqlens_q should not decrease, got 3 after 4"),
        ({"cu_seqlens_k": [0, 3, 8]}, r"cu_seqlens_k should lie in \[0, 7\], got 8 at position 2"),
        ({"cu_seqlens_k": [0, 2, 7]}, "should have a column for each of 5 keys, got 4"),
    ],
)
@pytest.mark.backends("cpu")
def test_bad_offsets(change, message):
    arguments, options = tnd([2, 3], [3, 4])
    with pytest.raises(RuntimeError, match=message):
        kl_loss_grad(*arguments, **options | {k: torch.tensor(v) for k, v in change.items()})
