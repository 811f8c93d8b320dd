"""What only a real GPU can show: streams, graphs, and the absence of synchronisation."""

import fulmen
import pytest
import torch
from operator_table import SAMPLES
from support import assert_close, assert_same_bits, run_with_gradients

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend", "poisoned_memory")]
every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)


def step_of(sample):
    arguments, options = sample.call(70, torch.bfloat16)
    return lambda: run_with_gradients(sample.function, arguments, options, sample.differentiable)


@every_sample
def test_never_synchronises(sample):
    step = step_of(sample)
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)


@every_sample
def test_replays_from_a_graph(sample):
    """Capture uses a side stream, so work on any other stream would be missing from the graph."""
    step, graph = step_of(sample), torch.cuda.CUDAGraph()
    expected = step()
    with torch.cuda.graph(graph):
        actual = step()
    for tensor in actual:
        tensor.zero_()
    graph.replay()
    assert_same_bits(actual, expected)


@every_sample
def test_compiles(sample):
    torch.compiler.reset()
    call = sample.call(70)
    compiled = torch.compile(sample.function, fullgraph=True, dynamic=True)
    assert_close(
        *(run_with_gradients(f, *call, sample.differentiable) for f in (compiled, sample.function))
    )


def test_tf32_only_where_allowed(monkeypatch):
    a, b = torch.full((512, 512), 1 + 2.0**-13), torch.eye(512)
    assert_same_bits(fulmen.matmul(a, b), a)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert_same_bits(fulmen.matmul(a, b), a @ b)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_uses_the_inputs_device():
    a = torch.randn(40, 40)
    assert_same_bits(fulmen.matmul(a.to(1), a.to(1)).to(0), fulmen.matmul(a, a))
