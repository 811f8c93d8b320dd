"""Shapes with spare blocks and ragged tails, few enough to run under compute-sanitizer.

A GPU is judged by these first, so each comparison must also turn down spoiled results.
"""

from contextlib import nullcontext

import emulation
import fulmen
import pytest
import torch
from spoiling import spoiled
from support import assert_as_accurate, assert_same_bits, grid, indexer_inputs, teacher_inputs

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.usefixtures("backend", "poisoned_memory", "spoiled_results_fail"),
]
dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])


def active_inputs(*sizes):
    """The first head's products are positive, so that even the smallest shape has gradients, and
    the scores are far from the teacher, so that the loss is no small difference."""
    q, k, w = indexer_inputs(*sizes)
    k[..., 0] = (torch.arange(k.shape[1]) * 15 % 32 + 1) / 16
    q[:, :, 0, 0], q[:, :, 0, 1:] = 1, 0
    return q, k, 4 * w


@dtypes
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 2, 1, 1), (2, 3, 5, 3, 7), (1, 131, 133, 9, 72), (1, 131, 133, 5, 128)],
    ids=str,
)
def test_indexer(shape, dtype):
    batch, queries, keys, heads, dim = shape
    q, k, w = active_inputs(*shape, dtype)
    teacher = teacher_inputs(batch, queries, keys, 4, 2, dim, dtype)
    assert_as_accurate("indexer_kl_loss", [q, k, w, *teacher], {"attn_scale": 0.2}, roundings=1)

    target = torch.rand(batch, queries, 1, keys) / keys
    lse = fulmen.reference.indexer_lse(q.float(), k.float(), w)[:, None] - 1
    cann = [q, k[:, :, None], w, target, lse]
    assert_as_accurate("dense_lightning_indexer_kl_loss_grad", cann, {"mask_mode": 3}, 0, 1)

    w = grid(batch, queries, heads).round()
    expected = fulmen.reference.indexer_topk(q.double(), k.double(), w.double(), 3)
    assert_same_bits(fulmen.indexer_topk(q, k, w, 3), expected)
    for _, wrong in spoiled(expected + 1.0):
        with pytest.raises(AssertionError):
            assert_same_bits(wrong.int() - 1, expected)


@dtypes
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(("heads", "dim", "slots"), [(1, 1, 2), (65, 72, 131)])
def test_selected_keys(heads, dim, slots, deterministic, dtype):
    torch.use_deterministic_algorithms(deterministic)
    q, k = teacher_inputs(2, 3, 9, heads, 1, dim, dtype)
    indices = torch.randint(-2, 11, (2, 3, slots))
    indices[0, 0, :2] = torch.tensor([1, 3])
    assert_as_accurate("sparse_attention", [q, k, k.flip(1), indices], {"scale": 0.1}, roundings=1)
    arguments = [*active_inputs(2, 3, 9, heads, dim, dtype), q, k]
    assert_as_accurate(
        "indexer_kl_loss", arguments, {"attn_scale": 0.1, "indices": indices}, roundings=1
    )


@dtypes
@pytest.mark.parametrize(("queries", "keys", "dim"), [(3, 5, 7), (129, 131, 136)])
def test_attention(queries, keys, dim, dtype):
    q, k = teacher_inputs(1, queries, keys, 3, 1, dim, dtype)
    assert_as_accurate("attention", [q, k, k.flip(1)[..., 1:]], {"scale": 0.1}, roundings=1)


@dtypes
@pytest.mark.parametrize(("m", "k", "n"), [(5, 4099, 5), (9, 16_392, 17), (65, 0, 67)])
def test_addmm(m, k, n, dtype):
    arguments = [grid(*shape, dtype=dtype) for shape in [(n,), (m, k), (k, n)]]
    assert_as_accurate("addmm", arguments, roundings=1)


@pytest.mark.parametrize(("rows", "width", "size"), [(1, 1, 1), (2051, 3, 9001), (5, 8, 7)])
def test_feeds_repeat(rows, width, size):
    arguments = [grid(rows, width, dtype=torch.float16) + 2, torch.randint(-1, 9, (rows,)), size]
    arguments[1][0] = 2
    assert_as_accurate("feeds_repeat", arguments, differentiable=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("heads", "dim"), [(65, 576), (3, 128)])
def test_fused_sparse_attention(heads, dim, dtype):
    torch.use_deterministic_algorithms(False)
    q, k = teacher_inputs(1, 2, 9, heads, 1, dim, dtype)
    arguments = [q, k, k[..., :512], torch.randint(-2, 11, (1, 2, 131))]
    assert_as_accurate("sparse_attention", arguments, {"scale": dim**-0.5}, roundings=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_runs_of_queries(backend, dtype):
    """A prompt of Llama's shape takes them, once they fill the card."""
    torch.use_deterministic_algorithms(False)
    batch = torch.cuda.get_device_properties(0).multi_processor_count if backend == "cuda" else 1
    q, k = teacher_inputs(batch, 19, 90, 4, 1, 128, dtype)
    arguments = [q, k, k.flip(1), torch.rand(batch, 19, 23).topk(9).indices]
    options = {"scale": 0.09, "block_size": 4, "causal": True}
    with emulation.card("H100", 1) if backend == "emulated" else nullcontext():
        assert_as_accurate("sparse_attention", arguments, options, roundings=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_decoding_step_in_pages(dtype):
    """With enough slots to be split, and enough keys for two rounds of top-k."""
    pages = {"page_table": torch.randperm(80).view(2, 40), "seqused_k": torch.tensor([633, 70])}
    q, pool, w = active_inputs(2, 1, 40 * 16, 4, 64, dtype)
    index = q, pool.view(80, 16, 64), w.round()
    blocks = fulmen.reference.indexer_topk(*(x.double() for x in index), 35, block_size=4, **pages)
    assert_same_bits(fulmen.indexer_topk(*index, 35, block_size=4, **pages), blocks)
    q, k = teacher_inputs(2, 1, 40 * 16, 8, 2, 128, dtype)
    arguments = [q, k.view(80, 16, 2, 128), k.flip(1).view(80, 16, 2, 128), blocks]
    options = {"scale": 0.09, "block_size": 4, "causal": True, **pages}
    assert_as_accurate("sparse_attention", arguments, options, differentiable=0, roundings=1)
