import fulmen
import pytest
import torch
from fulmen import feeds_repeat
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, LAYOUTS, assert_same_bits, laid_out, run_with_gradients, seeds

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend", "poisoned_memory")]


def assert_matches_reference(feeds, counts, size):
    differentiable = int(feeds.is_floating_point())
    exact = feeds.double() if differentiable else feeds
    expected = run_with_gradients(
        fulmen.reference.feeds_repeat, [exact, counts, size], {}, differentiable
    )
    actual = run_with_gradients(feeds_repeat, [feeds, counts, size], {}, differentiable)
    assert_same_bits(actual, [e.to(feeds.dtype) for e in expected])


@settings(max_examples=200)
@given(
    seeds,
    st.sampled_from([0, 1, 6, 255, 257, 1100]),
    st.lists(st.sampled_from([1, 2, 3, 8, 17, 0]), max_size=2),
    st.sampled_from([*FLOATS, torch.int32, torch.int64]),
    st.sampled_from([1, 3, 9, 70]),
    st.sampled_from([0, 1, 50, 1000, 5000]),
    st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_against_the_reference(seed, rows, shape, dtype, most, size, layouts, count_dtype):
    torch.manual_seed(seed)
    feeds = laid_out(torch.randint(1, 99, (rows, *shape)).to(dtype), layouts[0])
    counts = laid_out(torch.randint(-1, most + 1, (rows,), dtype=count_dtype), layouts[1])
    assert_matches_reference(feeds, counts, size)


@pytest.mark.parametrize(
    ("rows", "width", "most"), [(300_000, 1, 7), (40_000, 16, 7), (3, 150_001, 3), (2, 1030, 900)]
)
def test_outputs_of_many_parts(rows, width, most):
    feeds, counts = torch.randn(rows, width).bfloat16(), torch.randint(most + 1, (rows,))
    for size in (int(counts.sum()) * 2 // 3, int(counts.sum()) * 4 // 3 + 2):
        assert_matches_reference(feeds, counts, size)


@pytest.mark.parametrize(
    ("counts", "size", "expected"),
    [
        ([2, -3, 5], 4, [1, 1, 3, 3]),
        ([1, 2], 4, [1, 2, 2, 0]),
        ([1, 2], 0, []),
        ([2**62] * 3, 5, [1] * 5),
        ([-(2**63), 1, 2**63 - 1], 3, [2, 3, 3]),
        ([2**63 - 1] * 3000, 2, [1, 1]),
        ([], 2, [0, 0]),
        ([[1, 0], [0, 2]], 3, [1, 4, 4]),
        (2, 3, [1, 1, 0]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_known_results(counts, size, expected):
    counts = torch.tensor(counts, dtype=torch.int64)
    feeds = torch.arange(1.0, counts.numel() + 1, requires_grad=True)
    result = feeds_repeat(feeds, counts, size)
    assert result.tolist() == expected
    result.sum().backward()
    assert feeds.grad.tolist() == [expected.count(value) for value in feeds.tolist()]


def test_offsets_are_exact_past_2_to_the_24():
    feeds = torch.tensor([1, 2], dtype=torch.uint8)
    result = feeds_repeat(feeds, torch.tensor([2**24 + 1, 1]), 2**24 + 3)
    assert result[2**24 :].tolist() == [1, 2, 0] and (result[: 2**24] == 1).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float8_e4m3fn, torch.complex128])
def test_any_dtype(dtype):
    result = feeds_repeat(torch.tensor([1.0, 2.0]).to(dtype), torch.tensor([2, 1]), 4)
    expected = torch.tensor([1.0, 1.0, 2.0, 0.0]).to(dtype)
    assert result.dtype == dtype
    assert torch.equal(result.view(torch.uint8), expected.view(torch.uint8))


def test_complex_gradients():
    feeds, counts = torch.randn(3, 2, dtype=torch.complex128), torch.tensor([2, 0, 3])
    feeds.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: feeds_repeat(x.conj(), counts, 4).conj(), feeds)


@pytest.mark.parametrize("width", [1, 16])
def test_copies_are_summed_before_rounding(width):
    feeds = torch.ones(1, width, dtype=torch.float16, requires_grad=True)
    feeds_repeat(feeds, torch.tensor([4096]), 4096).sum().backward()
    assert (feeds.grad == 4096).all()


def test_a_symbolic_output_size_compiles_into_one_graph():
    def step(feeds, counts, size):
        return feeds_repeat(feeds, counts, size).sin()

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for i, (rows, size) in enumerate([(5, 11), (9, 4), (30, 200)]):
        arguments = [torch.randn(rows, 3), torch.randint(4, (rows,)), size]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            actual = run_with_gradients(compiled, arguments, {}, 1)
        assert_same_bits(actual, run_with_gradients(step, arguments, {}, 1))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("function", [feeds_repeat, torch.ops.fulmen.feeds_repeat])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_sum_of_the_counts_as_a_compiled_size(function, fullgraph):
    def step(feeds, counts):
        return function(feeds, counts, counts.sum()).sin()

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=fullgraph)
    for _ in range(2):
        arguments = [torch.randn(9, 3), torch.randint(4, (9,))]
        assert_same_bits(*(run_with_gradients(f, arguments, {}, 1) for f in (compiled, step)))
