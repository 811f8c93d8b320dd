"""What holds for every operator: autograd, the compiler, autocast and torch.func."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fulmen
import pytest
import torch
from operator_table import SAMPLES
from support import (
    LAYOUTS,
    as_tuple,
    assert_as_accurate,
    assert_close,
    assert_same_bits,
    laid_out,
    run_with_gradients,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)
differentiable = pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if s.differentiable], ids=str
)
smooth = pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if s.differentiable and s.is_smooth], ids=str
)


def run(sample, function, arguments, options):
    return run_with_gradients(function, arguments, options, sample.differentiable)


def scalar_function(sample, function, arguments, options):
    """A scalar that depends on the results non-linearly, as a function of the first argument."""

    def scalar(first):
        return sum(r.sin().sum() for r in as_tuple(function(first, *arguments[1:], **options)))

    return scalar


def test_the_table_covers_every_public_operator():
    names = torch._C._dispatch_get_all_op_names()
    ours = {
        name.removeprefix("fulmen::").partition(".")[0]
        for name in names
        if name.startswith("fulmen::")
    }
    assert {name for name in ours if not name.startswith("_")} == {s.name for s in SAMPLES}


@every_sample
def test_opcheck(sample):
    arguments, options = sample.call()
    results = torch.library.opcheck(
        getattr(torch.ops.fulmen, sample.name).default, arguments, options
    )
    assert set(results.values()) == {"SUCCESS"}


@every_sample
def test_meta_has_the_same_shapes_dtypes_and_strides(sample):
    arguments, options = sample.call(dtype=torch.bfloat16)

    def describe(device):
        def move(value):
            return value.to(device) if isinstance(value, torch.Tensor) else value

        moved = {key: move(value) for key, value in options.items()}
        values = run(sample, sample.function, [*map(move, arguments)], moved)
        return [(v.shape, v.dtype, v.stride()) for v in values]

    assert describe("meta") == describe("cpu")


@smooth
def test_gradcheck(sample):
    arguments, options = sample.call(4, torch.float64)
    assert torch.autograd.gradcheck(lambda *a: sample.function(*a, **options), arguments)


@smooth
def test_second_derivative_is_right_or_raises(sample):
    arguments, options = sample.call(4, torch.float64)
    if sample.second_derivative:
        assert torch.autograd.gradgradcheck(lambda *a: sample.function(*a, **options), arguments)
    results = as_tuple(sample.function(*arguments, **options))
    (grad,) = torch.autograd.grad(sum(r.sum() for r in results), arguments[0], create_graph=True)
    if not sample.second_derivative:
        with pytest.raises(NotImplementedError, match="no second derivative"):
            grad.sum().backward()
    else:
        expected = torch.autograd.grad(sum(r.sum() for r in results), arguments[0])
        assert_close(grad, expected[0])


@every_sample
def test_three_lengths_compile_once(sample):
    torch.compiler.reset()
    compiled = torch.compile(sample.function, fullgraph=True, dynamic=True)
    for length, stance in [(7, "default"), (11, "fail_on_recompile"), (70, "fail_on_recompile")]:
        call = sample.call(length)
        with torch.compiler.set_stance(stance):
            assert_close(run(sample, compiled, *call), run(sample, sample.function, *call))


@differentiable
def test_compiled_autograd(sample):
    torch.compiler.reset()
    compiler = torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in [(7, "default"), (11, "fail_on_recompile")]:
        call = sample.call(length)
        expected = run(sample, sample.function, *call)
        with torch._dynamo.compiled_autograd._enable(compiler), torch.compiler.set_stance(stance):
            assert_close(run(sample, sample.function, *call), expected)


@differentiable
def test_a_selective_checkpoint_runs_it_once(sample):
    arguments, options = sample.call()
    saved = fulmen.ops_to_save(sample.function)
    calls = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([op] if op in saved else [])
            return op(*args, **kwargs or {})

    def function(*arguments, **options):
        return [r.sin() for r in as_tuple(sample.function(*arguments, **options))]

    contexts = partial(create_selective_checkpoint_contexts, saved)
    with Count():
        expected = run(sample, function, arguments, options)
        once, calls[:] = list(calls), []
        wrapped = partial(checkpoint, function, use_reentrant=False, context_fn=contexts)
        assert_same_bits(run(sample, wrapped, arguments, options), expected)
    assert calls == once != []


@every_sample
def test_export_with_free_lengths(sample):
    class Model(torch.nn.Module):
        def forward(self, arguments, tensors):
            return sample.function(*arguments, **tensors, **sample.options)

    def shapes(small, large):
        sizes = zip(small.shape, large.shape, strict=True)
        return [torch.export.Dim.STATIC if a == b else torch.export.Dim.DYNAMIC for a, b in sizes]

    example, other = (sample.make(length, torch.float32) for length in (7, 12))
    dynamic = torch.utils._pytree.tree_map(shapes, example, other)
    program = torch.export.export(Model(), example, dynamic_shapes=dynamic)
    assert_same_bits(program.module()(*other), Model()(*other))
    assert_same_bits(program.run_decompositions().module()(*other), Model()(*other))


@every_sample
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_only_the_operands(sample, dtype):
    arguments, options = sample.call()

    def by_hand(*arguments, **options):
        cast = [a.to(dtype) if i in sample.operands else a for i, a in enumerate(arguments)]
        added = {name: options[name].to(dtype) for name in ("bias", "residual") if name in options}
        return sample.function(*cast, **options | added)

    expected = run(sample, by_hand, arguments, options)
    with torch.autocast("cpu", dtype):
        assert_same_bits(run(sample, sample.function, arguments, options), expected)


@differentiable
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(sample, reentrant):
    arguments, options = sample.call()
    results = checkpoint(
        lambda *a: sample.function(*a, **options), *arguments, use_reentrant=reentrant
    )
    sum(r.sin().sum() for r in as_tuple(results)).backward()
    scalar = scalar_function(sample, sample.function, arguments, options)
    assert_close(arguments[0].grad, torch.autograd.grad(scalar(arguments[0]), arguments[0])[0])


@every_sample
def test_inference_mode(sample):
    arguments, options = sample.call(grad=False)
    expected = sample.function(*arguments, **options)
    with torch.inference_mode():
        assert_same_bits(sample.function(*(a.clone() for a in arguments), **options), expected)


@every_sample
@pytest.mark.parametrize("entries", [3, 0])
def test_vmap(sample, entries):
    arguments, options = sample.call(grad=False)

    def function(first):
        return as_tuple(sample.function(first, *arguments[1:], **options))

    firsts = [arguments[0] * (i + 1) for i in range(3)]
    expected = [torch.stack(each)[:entries] for each in zip(*map(function, firsts), strict=True)]
    assert_close(torch.vmap(function, in_dims=1)(torch.stack(firsts, 1)[:, :entries]), expected)


@differentiable
def test_func_grad_alone_and_with_vmap(sample):
    arguments, options = sample.call(dtype=torch.float64, grad=False)
    ours = scalar_function(sample, sample.function, arguments, options)
    plain = scalar_function(sample, getattr(fulmen.reference, sample.name), arguments, options)
    firsts = torch.stack([arguments[0], arguments[0] * 2]).requires_grad_()
    (expected,) = torch.autograd.grad(sum(map(plain, firsts)), firsts)

    assert_close(torch.func.grad(ours)(arguments[0]), expected[0])
    assert_close(torch.vmap(torch.func.grad(ours))(firsts.detach()), expected)
    assert_close(torch.func.grad(lambda x: torch.vmap(ours)(x).sum())(firsts.detach()), expected)
    assert_close(torch.autograd.grad(torch.vmap(ours)(firsts).sum(), firsts)[0], expected)


@differentiable
def test_func_grad_of_grad_is_right_or_raises(sample):
    arguments, options = sample.call(dtype=torch.float64, grad=False)

    def second(function):
        first = torch.func.grad(scalar_function(sample, function, arguments, options))
        return torch.func.grad(lambda x: first(x).square().sum())(arguments[0])

    if sample.second_derivative:
        assert_close(second(sample.function), second(getattr(fulmen.reference, sample.name)))
    else:
        with pytest.raises(NotImplementedError, match="no second derivative"):
            second(sample.function)


@differentiable
def test_forward_mode_is_right_or_raises(sample):
    arguments, options = sample.call(grad=False)
    scalar, first = scalar_function(sample, sample.function, arguments, options), arguments[0]
    if sample.has_forward_mode:
        arguments, options = sample.call(3, torch.float64)
        function = partial(sample.function, **options)
        assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True)
        ours, plain = (
            torch.func.hessian(scalar_function(sample, f, arguments, options))(arguments[0])
            for f in (sample.function, getattr(fulmen.reference, sample.name))
        )
        assert_close(ours, plain)
        return
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(scalar, (first,), (first,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        scalar(forward_ad.make_dual(first, first.clone()))


@every_sample
def test_the_same_bits_from_several_threads_at_once(sample):
    call = sample.call(70)
    expected = run(sample, sample.function, *call)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: run(sample, sample.function, *call), range(12)):
            assert_same_bits(actual, expected)


@every_sample
@pytest.mark.usefixtures("backend", "poisoned_memory")
def test_any_strides_give_the_references_values(sample):
    arguments, options = sample.call(dtype=torch.float64, grad=False)
    expected = run(sample, getattr(fulmen.reference, sample.name), arguments, options)
    for layout in LAYOUTS:
        moved = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t, layout=layout: laid_out(t, layout), (arguments, options)
        )
        assert_close(run(sample, sample.function, *moved), expected)


@differentiable
@pytest.mark.usefixtures("backend", "spoiled_results_fail")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_as_accurate_as_the_formula(sample, dtype):
    call = sample.call(19, dtype, grad=False)
    assert_as_accurate(sample.name, *call, sample.differentiable, roundings=1)


@differentiable
@pytest.mark.usefixtures("backend")
def test_a_nan_shows(sample):
    arguments, options = sample.call(grad=False)
    arguments[0] = torch.full_like(arguments[0], float("nan"))
    assert any(r.isnan().any() for r in as_tuple(sample.function(*arguments, **options)))


@every_sample
def test_flops_are_counted(sample):
    with FlopCounterMode(display=False) as counter:
        run(sample, sample.function, *sample.call())
    has_none = sample.name in ("merge_attention", "feeds_repeat", "fake_quantize")
    assert (counter.get_total_flops() == 0) == has_none


@every_sample
@pytest.mark.slow
def test_a_thousand_steps_take_no_more_memory(sample):
    def resident_after(steps):
        for _ in range(steps):
            run(sample, sample.function, *call)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    call = sample.call(24)
    before = resident_after(50)
    assert resident_after(1000) - before < 2 << 20
