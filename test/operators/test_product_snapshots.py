"""The errors and FLOP counts of the matrix products and feeds_repeat."""

import fulmen
import pytest
import torch
from expecttest import assert_expected_inline
from support import message_of
from torch import ones
from torch.utils.flop_counter import FlopCounterMode


def test_product_errors():
    a, b = ones(2, 3), ones(3, 4)
    messages = [
        message_of(fulmen.matmul, ones(()), b),
        message_of(fulmen.matmul, a, a),
        message_of(fulmen.matmul, ones(32, 0), ones(1, 128)),
        message_of(fulmen.matmul, ones(2, 2, 3), ones(5, 3, 4)),
        message_of(fulmen.matmul, a.long(), b.long()),
        message_of(fulmen.matmul, a, b.half()),
        message_of(fulmen.matmul, a, b, out_dtype=torch.float16),
        message_of(fulmen.matmul, a.half(), b.half(), out_dtype=torch.float64),
        message_of(fulmen.addmm, ones(3), a, b),
        message_of(fulmen.addmm, ones(1, 2, 4), a, b),
        message_of(fulmen.addmm, ones(4), a.half(), b.half()),
        message_of(fulmen.addmm, ones(4), a, b, alpha=1j),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
fulmen.matmul: a and b should have at least one dimension, got shapes [] and [3, 4]
fulmen.matmul: a and b should have equal inner sizes, got shapes [2, 3] and [2, 3]
fulmen.matmul: a and b should have equal inner sizes, got shapes [32, 0] and [1, 128]
fulmen.matmul: the batch dimensions of a and b should broadcast, got shapes [2, 2, 3] and [5, 3, 4]
fulmen.matmul: a should be bfloat16, float16, float32 or float64, got int64
fulmen.matmul: b should be float32, got float16
fulmen.matmul: out_dtype should be float32, got float16
fulmen.matmul: out_dtype should be float16 or float32, got float64
fulmen.addmm: input should broadcast to the product's shape, [2, 4], got [3]
fulmen.addmm: input should broadcast to the product's shape, [2, 4], got [1, 2, 4]
fulmen.addmm: input should be float16, got float32
fulmen.addmm: beta and alpha should be real, got complex""",
    )


def test_feeds_repeat_errors():
    counts = torch.tensor([1, 2])
    messages = [
        message_of(fulmen.feeds_repeat, ones(()), counts, 3),
        message_of(fulmen.feeds_repeat, ones(3), counts, 3),
        message_of(fulmen.feeds_repeat, ones(2), counts.float(), 3),
        message_of(fulmen.feeds_repeat, ones(2), counts, -1),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
fulmen.feeds_repeat: feeds should have at least one dimension, got a scalar
fulmen.feeds_repeat: feeds_repeat_times should have 3 elements, one for each row of feeds, got 2
fulmen.feeds_repeat: feeds_repeat_times should be int32 or int64, got float32
fulmen.feeds_repeat: output_feeds_size should be at least 0, got -1""",
    )


def test_an_inner_size_that_no_memory_holds_is_refused():
    endless = ones(1).expand(2**60)
    with pytest.raises(RuntimeError, match="the sizes are too large"):
        fulmen.matmul(endless, endless)


def test_flop_counter():
    a, b = ones(7, 2, 3, requires_grad=True), ones(1, 3, 4, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        fulmen.addmm(ones(4), a, b).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * (7 * 2 * 3 * 4)
