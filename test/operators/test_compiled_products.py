"""The products in Inductor's graphs and packages."""

import fulmen
import pytest
import torch
from support import assert_close, assert_same_bits, run_with_gradients
from torch.profiler import profile

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def integers(shape, dtype):
    """Their sums are exact in fp32, and not in 16 bits."""
    return torch.randint(-15, 16, shape).to(dtype)


@pytest.mark.parametrize(
    ("shapes", "dtype", "is_ours"),
    [
        ([(5,), (3, 7, 300), (300, 5)], torch.bfloat16, False),
        ([(7, 1), (1, 7, 30), (4, 30, 5)], torch.float16, False),
        ([(), (9,), (2, 9, 3)], torch.float64, False),
        ([(64,), (64, 64), (64, 64)], torch.bfloat16, False),
        ([(64,), (65, 64), (64, 64)], torch.bfloat16, True),
        ([(2,), (2, 2**14), (2**14, 2)], torch.float32, False),
        ([(2,), (2, 2**14 + 1), (2**14 + 1, 2)], torch.float32, True),
    ],
)
def test_inductor_takes_the_small_ones_and_rounds_once(shapes, dtype, is_ours):
    torch.compiler.reset()
    arguments, compiled = [integers(s, dtype) for s in shapes], torch.compile(fulmen.addmm)
    found = run_with_gradients(compiled, arguments, {}, 3)
    assert_same_bits(found, run_with_gradients(fulmen.addmm, arguments, {}, 3))
    with profile() as run:
        compiled(*(a.requires_grad_() for a in arguments))
    assert any(event.name == "fulmen::_product" for event in run.events()) == is_ours


@pytest.mark.slow
def test_matrices_in_an_aotinductor_package(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = fulmen.nn.Linear(6, 6)

        def forward(self, x):
            return fulmen.addmm(x, fulmen.matmul(self.layer(x), x), x)

    model, x = Model(), torch.randn(6, 6)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (x,)), package_path=str(tmp_path / "model.pt2")
    )
    assert_close(torch._inductor.aoti_load_package(path)(x), model(x))
