"""matmul, addmm and nn.Linear."""

import math

import fulmen
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    LAYOUTS,
    assert_as_accurate,
    assert_close,
    assert_same_bits,
    laid_out,
    run_with_gradients,
    seeds,
    threads,
    wide,
)
from torch.profiler import profile

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]
every_dtype = pytest.mark.parametrize("dtype", FLOATS)
sides = st.sampled_from([0, 1, 2, 5, 8, 9, 16, 17, 33, 70, 300])


def integers(*shape, dtype=torch.float32):
    """Sums of their products are exact in fp32, so a result rounded once has known bits."""
    return torch.randint(-7, 8, shape).to(dtype)


def assert_rounded_once(name, arguments, **options):
    count, out_dtype = len(arguments), options.pop("out_dtype", None)
    exact = run_with_gradients(
        getattr(fulmen.reference, name), [a.double() for a in arguments], options, count
    )
    actual = run_with_gradients(
        getattr(fulmen, name), arguments, options | {"out_dtype": out_dtype}, count
    )
    dtypes = [out_dtype or arguments[-1].dtype, *(a.dtype for a in arguments)]
    assert_same_bits(actual, [e.to(dtype) for e, dtype in zip(exact, dtypes, strict=True)])
    assert actual[0].is_contiguous()


@st.composite
def operands(draw, shape, dtype):
    style = draw(st.sampled_from([*LAYOUTS, "transposed", "expanded"]))
    if style == "transposed" and len(shape) > 1:
        return integers(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    if style == "expanded":
        return integers(*(draw(st.sampled_from([n, 1])) for n in shape), dtype=dtype).expand(shape)
    return laid_out(integers(*shape, dtype=dtype), style)


@st.composite
def broadcastable(draw, shape):
    return [draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, len(shape))) :]]


@settings(max_examples=400)
@given(st.data(), seeds, st.sampled_from(FLOATS), sides, sides, sides)
def test_shapes_strides_and_dtypes(data, seed, dtype, m, n, k):
    torch.manual_seed(seed)
    batch = data.draw(st.lists(st.sampled_from([2, 3, 1, 0]), max_size=3))
    a_shape, b_shape = (
        data.draw(st.sampled_from([[*data.draw(broadcastable(batch)), *matrix]] * 5 + [[k]]))
        for matrix in ([m, k], [k, n])
    )
    a, b = data.draw(operands(a_shape, dtype)), data.draw(operands(b_shape, dtype))
    out_dtype = data.draw(st.sampled_from([None, None, dtype, wide(dtype)]))
    if data.draw(st.booleans()):
        return assert_rounded_once("matmul", [a, b], out_dtype=out_dtype)
    shape = data.draw(broadcastable((a.to("meta") @ b.to("meta")).shape))
    input = data.draw(operands(shape, data.draw(st.sampled_from([dtype, out_dtype or dtype]))))
    beta, alpha = (data.draw(st.sampled_from([1, 0, -0.75, 3])) for _ in range(2))
    return assert_rounded_once("addmm", [input, a, b], beta=beta, alpha=alpha, out_dtype=out_dtype)


@every_dtype
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 70_001), (70_001, 5)),  # dots, sliced; its gradients are thin
        ((20, 40_001), (40_001, 19)),  # tiles, sliced
        ((530, 300), (300, 1030)),  # several ragged tiles
        ((64, 16_384), (16_384, 64)),  # the longest that BLAS is given, and one more
        ((64, 16_385), (16_385, 64)),
        ((9, 20, 9000), (9, 9000, 20)),  # a long depth in each of many tiles
        ((1, 40, 50), (70, 50, 60)),
        ((70, 40, 50), (1, 50, 60)),
        ((3, 1, 20, 40), (4, 40, 20)),
        ((1000, 700), (700,)),
        ((700,), (700, 1000)),
        ((3, 4500), (4500, 2100)),  # streamed, sliced, and ragged both ways
    ],
    ids=str,
)
def test_large_shapes(a_shape, b_shape, dtype):
    a, b = integers(*a_shape, dtype=dtype), integers(*b_shape, dtype=dtype)
    assert_rounded_once("matmul", [a, b])
    bias = integers(b_shape[-1], dtype=dtype) if len(b_shape) > 1 else integers(1, dtype=dtype)[0]
    with threads(5):
        assert_rounded_once("addmm", [bias, a, laid_out(b, "reversed")], beta=0.5, alpha=0.75)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(200, 500, 300), (5, 3000, 7), (3000, 5, 5), (2, 3000, 300)]
)
def test_error_is_at_most_twice_pytorchs(m, k, n, dtype):
    arguments = [torch.randn(shape).to(dtype) for shape in [(m, n), (m, k), (k, n)]]
    assert_as_accurate("addmm", arguments, {"beta": 0.3, "alpha": 1.7}, roundings=0.01)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(5, 3_000_000, 5), (24, 600_000, 24), (2, 600_000, 24), (24, 600_000, 2)]
)
@pytest.mark.parametrize("values", ["uniform", "constant"])
def test_error_does_not_grow_with_the_inner_size(m, k, n, values):
    a, b = torch.rand(m, k), torch.rand(k, n)
    if values == "constant":  # every rounding leans the same way
        a, b = a[:, :1].repeat(1, k), b[:1].repeat(k, 1)
    limit = 1e-6 if values == "uniform" else 4e-6
    assert_close(fulmen.matmul(a, b).double(), a.double() @ b.double(), rtol=limit, atol=0)


@pytest.mark.parametrize("separate", [4, 5])
def test_many_separate_broadcast_dimensions(separate, backend):
    a, b = integers(*[2, 1] * separate, 2, 3), integers(*[1, 2] * separate, 3, 2)
    assert_same_bits(fulmen.matmul(a, b), a @ b)
    if backend == "cpu" or separate == 4:
        assert_rounded_once("matmul", [a, b])
    else:
        with pytest.raises(RuntimeError, match="at most 4 separate broadcast dimensions"):
            run_with_gradients(fulmen.matmul, [a, b], {}, 2)


def test_both_operands_expanded():
    a, b = integers(1, 20, 30).expand(4, -1, -1), integers(1, 30, 20).expand(4, -1, -1)
    assert_rounded_once("matmul", [a, b])


def test_a_size_one_dimension_has_no_legal_leading_dimension():
    assert_rounded_once("matmul", [integers(2, 1).t(), integers(2, 32)])


def test_fp16_dot_product_of_ones():
    ones = torch.ones(4096, dtype=torch.float16)
    assert fulmen.matmul(ones, ones).item() == 4096


@pytest.mark.backends("cpu", "cuda")  # too large to emulate
def test_bf16_partial_sums_stay_fp32():
    a, b = integers(64, 14336, dtype=torch.bfloat16), integers(14336, 4096, dtype=torch.bfloat16)
    assert_same_bits(fulmen.matmul(a, b), (a.float() @ b.float()).bfloat16())


@every_dtype
@pytest.mark.parametrize("side", [3, 40])
def test_beta_zero_ignores_nan_and_alpha_zero_does_not(dtype, side):
    a, b = integers(side, 40, dtype=dtype), integers(40, side, dtype=dtype)
    nan = torch.full((side, side), math.nan, dtype=dtype)
    assert_same_bits(fulmen.addmm(nan, a, b, beta=0), fulmen.matmul(a, b))
    a[1, 7] = math.nan
    for alpha in (0, 1):
        result = fulmen.addmm(torch.zeros_like(nan), a, b, alpha=alpha)
        assert result[1].isnan().all() and result.isnan().sum() == side


@every_dtype
def test_an_empty_inner_dimension(dtype):
    a, b, bias = (integers(*shape, dtype=dtype) for shape in [(32, 0), (0, 128), (128,)])
    assert_same_bits(fulmen.matmul(a, b), torch.zeros(32, 128, dtype=dtype))
    assert_same_bits(fulmen.addmm(bias, a, b, beta=2), 2 * bias.expand(32, -1))


@pytest.mark.backends("cpu")  # on CUDA this flag allows TF32, which fulmen follows
def test_no_global_flag_weakens_it():
    a, b = 1 + integers(64, 64) / 1024, integers(64, 64)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_same_bits(fulmen.matmul(a, b), (a.double() @ b.double()).float())
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("shared", ["left", "right", "right, unfoldable"])
@pytest.mark.backends("cpu")
def test_a_broadcast_operand_is_never_copied(dtype, shared):
    one, many = integers(1, 256, 256, dtype=dtype), integers(64, 24, 256, dtype=dtype)
    arguments = {
        "left": [one, many.mT.contiguous()],
        "right": [many, one],
        "right, unfoldable": [many.mT.contiguous().mT, one],
    }[shared]
    with threads(2), profile(profile_memory=True) as profiler:
        run_with_gradients(fulmen.matmul, arguments, {}, 2)
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < 32 * one.nbytes


@pytest.mark.parametrize("bias", [True, False])
def test_linear_is_a_drop_in(bias):
    theirs, ours = torch.nn.Linear(40, 30, bias), fulmen.nn.Linear(40, 30, bias)
    ours.load_state_dict(theirs.state_dict())
    for x in (torch.randn(2, 25, 40), torch.randn(40)):
        assert_close(ours(x), theirs(x))
        grads = [torch.autograd.grad(m(x).sin().sum(), [*m.parameters()]) for m in (ours, theirs)]
        assert_close(*grads, check_stride=True)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    "shapes",
    [
        ((2900, 1500), (1500, 2100)),
        ((1100, 2000), (2000, 4100)),
        ((5, 1300, 1300), (5, 1300, 1300)),
    ],
)
def test_a_long_product_goes_to_blas_in_parts(shapes):
    a, b = (torch.randint(-3, 4, shape).float() for shape in shapes)
    added = torch.arange(b.shape[-1]).float()
    with threads(1):
        assert_same_bits(fulmen.addmm(added, a, b), added + a @ b)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(4, 4, 4), (13, 16, 16), (1, 3, 7), (5, 0, 2), (17, 2, 3)]
)
def test_a_large_batch_of_small_matrices(m, k, n, dtype):
    a, b = torch.randn(67, m, k).to(dtype), torch.randn(67, n, k).to(dtype).mT
    assert_as_accurate("matmul", [a, b], differentiable=2, roundings=1)


@pytest.mark.backends("cpu")
@every_dtype
@pytest.mark.parametrize("shared", ["left", "right"])
def test_thin_matrices_beside_a_shared_one(dtype, shared):
    one, many = torch.randn(1, 70, 65).to(dtype), torch.randn(19, 65, 5).to(dtype)
    arguments = [one, many] if shared == "left" else [many.mT, one.mT]
    assert_as_accurate("matmul", arguments, differentiable=2, roundings=1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_linear_takes_nested_tensors(layout):
    ours, theirs = fulmen.nn.Linear(8, 3), torch.nn.Linear(8, 3)
    ours.load_state_dict(theirs.state_dict())
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)], layout=layout)
    difference = ours(x) - theirs(x)  # which needs the same ragged size
    assert max(row.abs().max() for row in difference.unbind()) < 1e-6
    sum(row.sin().sum() for layer in (ours, theirs) for row in layer(x).unbind()).backward()
    assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.backends("cpu")
def test_linear_under_fx_and_on_a_sparse_input():
    layer, x = fulmen.nn.Linear(8, 3), torch.randn(5, 8).relu()
    assert_same_bits(torch.fx.symbolic_trace(torch.nn.Sequential(layer))(x), layer(x))
    assert_close(layer(x.to_sparse()), layer(x))
    with pytest.raises(RuntimeError, match="^fulmen: tensors should be dense, got .*Sparse$"):
        fulmen.matmul(x.to_sparse(), layer.weight.T)
