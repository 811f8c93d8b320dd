"""relu=False, on every operator and mask that takes it."""

import fulmen
import pytest
import torch
from support import (
    FLOATS,
    assert_as_accurate,
    assert_same_bits,
    grid,
    indexer_inputs,
    teacher_inputs,
)

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.usefixtures("backend", "poisoned_memory"),
    pytest.mark.parametrize("dtype", FLOATS),
]


@pytest.mark.parametrize("mask", ["causal", "key_range", "indices"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_values_and_gradients(dtype, mask, reduction):
    index, teacher = (
        indexer_inputs(2, 21, 70, 3, 8, dtype),
        teacher_inputs(2, 21, 70, 2, 1, 8, dtype),
    )
    tables = {
        "key_range": fulmen.key_ranges(21, 70, window=30),
        "indices": torch.randint(-2, 70, (2, 21, 70)),
    }
    options = {mask: tables.get(mask, True), "relu": False}
    loss = options | {"reduction": reduction}
    assert_as_accurate(
        "indexer_kl_loss", [*index, *teacher], loss | {"attn_scale": 0.3}, roundings=2
    )
    assert_as_accurate(
        "indexer_kl_loss_from_target", [*index, torch.rand(2, 21, 70)], loss, roundings=2
    )
    assert_as_accurate(
        "indexer_lse" if reduction == "mean" else "indexer_scores", index, options, roundings=2
    )


def test_negative_products_count(dtype):
    q, k, w = -torch.ones(1, 1, 1, 1), torch.tensor([[[3.0], [1.0], [2.0]]]), torch.ones(1, 1, 1)
    arguments = [t.to(dtype) for t in (q, k, w)]
    assert fulmen.indexer_scores(*arguments, relu=False).tolist() == [[[-3, -1, -2]]]
    assert fulmen.indexer_topk(*arguments, 2, relu=False).tolist() == [[[1, 2]]]
    assert fulmen.indexer_topk(*arguments, 2).tolist() == [[[0, 1]]]


def test_topk(dtype):
    q, k, _ = indexer_inputs(2, 40, 150, 3, 8, dtype)
    w = grid(2, 40, 3).round()
    expected = fulmen.reference.indexer_topk(q.double(), k.double(), w.double(), 9, relu=False)
    assert_same_bits(fulmen.indexer_topk(q, k, w, 9, relu=False), expected)
