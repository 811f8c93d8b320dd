"""What is particular to the CUDA launchers: blocks of rows, their memory, and cuBLAS's pieces."""

import emulation
import fulmen
import pytest
import torch
from support import (
    FLOATS,
    assert_as_accurate,
    assert_same_bits,
    indexer_inputs,
    run_with_gradients,
    teacher_inputs,
)

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.backends("emulated", "cuda"),
    pytest.mark.usefixtures("backend", "poisoned_memory"),
]
LIMIT = "FULMEN_CUDA_WORKSPACE_KIB"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("batch", "queries", "kib"), [(1, 290, 900), (2, 70, 200), (1, 5, 1), (5, 20, 250)]
)
def test_several_blocks_of_rows(monkeypatch, batch, queries, kib, dtype):
    inputs = indexer_inputs(batch, queries, 300, 5, 24, dtype)
    arguments = [*inputs, *teacher_inputs(batch, queries, 300, 4, 2, 16, dtype)]
    whole = fulmen.indexer_topk(*inputs, 20), fulmen.indexer_scores(*inputs)
    monkeypatch.setenv(LIMIT, str(kib))
    for reduction in ("mean", "none"):
        options = {"attn_scale": 0.25, "reduction": reduction}
        assert_as_accurate("indexer_kl_loss", arguments, options, roundings=1)
    assert_same_bits((fulmen.indexer_topk(*inputs, 20), fulmen.indexer_scores(*inputs)), whole)


def test_the_workspace_keeps_to_its_limit(monkeypatch, backend):
    def peak_kib():
        arguments = [*indexer_inputs(1, 700, 700, 4, 8), *teacher_inputs(1, 700, 700, 1, 1, 8)]
        if backend == "emulated":
            emulation.library().fulmen_emulated_peak_bytes()
            run_with_gradients(fulmen.indexer_kl_loss, arguments, {"attn_scale": 1.0}, 3)
            return emulation.library().fulmen_emulated_peak_bytes() / 1024
        torch.cuda.reset_peak_memory_stats()
        fulmen.indexer_kl_loss(arguments[0].requires_grad_(), *arguments[1:], attn_scale=1.0)
        return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1024

    assert peak_kib() > 6000
    monkeypatch.setenv(LIMIT, "1500")
    per_key = 2 * 700 * 64 * 4 / 1024  # the keys' copy and their gradient's sum
    assert 1000 < peak_kib() < 1500 + per_key + 200


@pytest.mark.parametrize("setting", ["0", "1GiB", ""])
def test_a_bad_limit_is_refused(monkeypatch, setting):
    monkeypatch.setenv(LIMIT, setting)
    with pytest.raises(RuntimeError, match=f"{LIMIT} should be a positive integer"):
        fulmen.indexer_lse(*indexer_inputs(1, 2, 2, 1, 1))


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.slow
def test_large_pieces_of_a_long_depth(summed):
    shapes = [(1, 1024, 1024), (2, 1024, 1024)] if summed else [(260, 32_700), (32_700, 260)]
    a, b = (torch.randint(-3, 4, shape).bfloat16() for shape in shapes)
    if summed:
        (actual,) = torch.autograd.grad(fulmen.matmul(a.requires_grad_(), b), a, b)
        expected = (b.float() @ b.float().mT).sum(0, keepdim=True)
    else:
        actual = fulmen.addmm(b[0], a, b, alpha=0.5)
        expected = b[0] + 0.5 * (a.float() @ b.float())
    assert_same_bits(actual, expected.bfloat16())


def scattered_ranges(queries, keys, longest):
    """Packed documents, and among them a few rows that look far away."""
    ends = torch.arange(0, keys + longest, longest).clamp(max=keys)
    ranges = fulmen.key_ranges(keys, cu_seqlens_q=ends)[torch.linspace(0, keys - 1, queries).long()]
    ranges[[1, 2, 140]] = torch.tensor([[keys - longest, keys], [9, 3], [127, 127 + longest]]).int()
    return ranges


@pytest.mark.parametrize(("dtype", "dim"), [(FLOATS[0], 128), (FLOATS[1], 24), (FLOATS[2], 8)])
def test_max_keys_changes_no_bit(dtype, dim):
    inputs = indexer_inputs(1, 150, 1100, 2, dim, dtype)
    arguments = [*inputs, *teacher_inputs(1, 150, 1100, 2, 1, 8, dtype)]
    ranges, lse = scattered_ranges(150, 1100, 256), torch.randn(1, 2, 150) + 40

    def results(**hint):
        options = {"attn_scale": 0.25, "attn_lse": lse, "key_range": ranges, **hint}
        selected = fulmen.indexer_topk(*inputs, 20, key_range=ranges, **hint)
        return selected, *run_with_gradients(fulmen.indexer_kl_loss, arguments, options, 3)

    assert_same_bits(results(max_keys=256), results())


@pytest.mark.backends("emulated")
def test_max_keys_makes_the_workspace_follow_the_documents():
    inputs = [t.expand(1, 2**15, *t.shape[2:]) for t in indexer_inputs(1, 1, 1, 4, 32)]
    ranges = fulmen.key_ranges(2**15, window=200)
    with emulation.recording(skip_kernels=True) as launches:
        fulmen.indexer_topk(*inputs, 8, key_range=ranges, max_keys=200)
    assert len(launches) == 3
