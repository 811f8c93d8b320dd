"""Ctrl-C stops a long call on the CPU."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import fulmen
import pytest
import torch


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape[-1], dtype=dtype).expand(shape)


def index(queries, keys):
    return ones(1, queries, 64, 128), ones(1, keys, 128), ones(1, queries, 64)


def attention(queries, slots):
    indices = ones(1, queries, slots, dtype=torch.int32)
    return ones(1, queries, 64, 512), ones(1, 9, 1, 512), ones(1, 9, 1, 1), indices


def loss(queries, keys, heads, **options):
    teacher = ones(1, queries, heads, 256), ones(1, keys, 1, 256)
    return fulmen.indexer_kl_loss(*index(queries, keys), *teacher, attn_scale=1.0, **options)


# Each would take most of a minute, or far more, on a few cores.
CALLS = {
    "loss": lambda: loss(40_000, 40_000, 8),
    "loss of one band": lambda: loss(48, 100_000, 4096),
    "sparse loss": lambda: loss(50_000, 9, 64, indices=attention(50_000, 2048)[3]),
    "top-k": lambda: fulmen.indexer_topk(*index(40_000, 40_000), 4),
    "sparse attention": lambda: fulmen.sparse_attention(*attention(50_000, 2048), scale=1.0),
    "matmul": lambda: fulmen.matmul(*torch.empty(2, 12_000, 12_000)),
    "matmul in fp16": lambda: fulmen.matmul(*torch.empty(2, 12_000, 12_000, dtype=torch.half)),
    "a long dot product": lambda: fulmen.matmul(*[torch.ones(()).expand(2**40)] * 2),
}


@contextmanager
def ctrl_c_after(seconds, handler=signal.default_int_handler):
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("name", CALLS)
def test_a_long_call_stops(name):
    # The process's own CPU time, which other load on the machine does not stretch.
    start = time.process_time()
    with ctrl_c_after(0.5), pytest.raises(KeyboardInterrupt):
        CALLS[name]()
    assert time.process_time() - start < 1.5 * torch.get_num_threads()
    assert fulmen.indexer_topk(*index(3, 3), 1).tolist() == [[[0], [0], [0]]]


def test_a_handler_that_does_not_raise_leaves_the_result_whole():
    seen = []
    with ctrl_c_after(0.02, lambda *_: seen.append("ctrl-c")):
        lse = fulmen.indexer_lse(*index(2000, 2000), causal=False)
    assert seen == ["ctrl-c"] and (lse == lse[0, 0]).all() and lse[0, 0] > 64 * 128
