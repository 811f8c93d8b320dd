"""Every registered operator, called directly with one argument spoilt: an error or a result."""

import collections
import functools
import operator

import fulmen
import pytest
import torch
from fulmen.nn import LightningIndexer
from fulmen.nn._projection import projection_arguments
from operator_table import SAMPLES
from support import run_with_gradients
from torch.utils._python_dispatch import TorchDispatchMode

NAMES = sorted(
    name.removeprefix("fulmen::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("fulmen::")
    and name not in ("fulmen::_instruction_set", "fulmen::_replicated", "fulmen::_uses_blas")
)
CLEAN_ERRORS = (RuntimeError, IndexError, ValueError, MemoryError)


@functools.cache
def good_calls():
    """Each operator's arguments by name, as the samples' two passes give them."""
    calls = collections.defaultdict(list)

    def record(op, args, kwargs):
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        calls[op.name().removeprefix("fulmen::")].append(
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, given)
        )

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fulmen":
                record(op, args, kwargs or {})
            return op(*args, **kwargs or {})

    for sample in SAMPLES:
        arguments, options = sample.call()
        record(getattr(torch.ops.fulmen, sample.name).default, arguments, options)
        with Record():
            run_with_gradients(sample.function, arguments, options, sample.differentiable)
            if sample.variant == "head_group":
                options = options | {"reduction": "none"}
                run_with_gradients(sample.function, arguments, options, sample.differentiable)
    with torch.no_grad():
        indexer = LightningIndexer(5, 3, 8, normalize_input=True, weights_bias=True)
        rope = torch.randn(2, 2, 1, 2).unbind()
        projection = projection_arguments(indexer, torch.randn(2, 1, 5), None, rope)
    operands = [torch.randn(2, *shape) for shape in [(1, 9, 8), (6, 1, 4), (3, 9, 4), (3, 9, 4)]]
    seen = torch.tensor([[[0, 9]], [[1, 9]]]), torch.tensor([[0], [1]])
    offsets, blocks = torch.tensor([0, 2, 5]), torch.randint(-1, 4, (2, 5, 3))
    listed = blocks, 2, 7, fulmen.key_ranges(5, 7), False, torch.arange(5)
    record(torch.ops.fulmen._block_keys.default, listed, {})
    record(torch.ops.fulmen._linear.default, [torch.randn(n) for n in [(2, 3), (4, 3), 4]], {})
    record(torch.ops.fulmen.feeds_repeat.Tensor, (torch.randn(3, 2), offsets, offsets.sum()), {})
    with Record(), torch.no_grad():
        fulmen.key_ranges(6, 9, cu_seqlens_q=offsets, cu_seqlens_k=offsets, query_offset=[1, 2])
        fulmen.key_ranges(position_ids=blocks[0], window=2)
        fulmen.key_ranges(6, 3, compress_ratio=2, query_offset=1)
        torch.ops.fulmen._block_keys(*listed)
        torch.ops.fulmen._project_tokens(*projection)
        keys, slots = operands.pop(0), torch.tensor([8, 17])
        torch.ops.fulmen._project_into_cache(*projection, keys[:, 0], slots)
        torch.ops.fulmen._decode_token(
            *projection, keys, slots, *operands, 0.5, 3, 2, 1, 1, *seen, 2, 1
        )
        torch.ops.fulmen._tail_keys(blocks, listed[3], 2, listed[5], 7, 3, 1)
    return calls


def spoilt(value):
    if isinstance(value, torch.Tensor):
        yield from (value[None], value[..., None], value.new_zeros(()), value.flatten())
        for dim, size in enumerate(value.shape):
            for other in (0, 1, size + 1, 2**40, 2**55):
                shape = [other if d == dim else n for d, n in enumerate(value.shape)]
                yield value.new_ones(()).expand(shape)
        dtypes = torch.bool, torch.int8, torch.int32, torch.int64, torch.half, torch.double
        yield from (value.to(dtype) for dtype in (*dtypes, torch.complex64))
        yield value.to("meta")
        if value.is_floating_point():
            yield from (torch.full_like(value, float(x)) for x in ("nan", "inf", "-inf"))
        else:
            for limits in map(torch.iinfo, (torch.int32, torch.int64)):
                extremes = torch.tensor([limits.min, -1, 0, 3, limits.max])
                yield extremes[torch.randint(5, value.shape)].to(getattr(torch, limits.dtype))
            yield from (value.flip(-1), -value)
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (-(2**62), -1, 0, 2**45, 2**63 - 1)
    elif isinstance(value, float):
        yield from (float("nan"), float("inf"), 0.0)
    elif isinstance(value, str):
        yield from ("", "all", "causal", "indices", "key_range", "none", "mean", "BSND", "TND")
    elif isinstance(value, torch.dtype):
        yield from (torch.int64, torch.half, torch.double)
    elif isinstance(value, list):
        yield from ([], [-1], [0], [7], [2**40], [2**40, 2**40], [1] * 70)


def enlarged(value, size):
    if not isinstance(value, torch.Tensor) or value.shape.count(size) != 1:
        return value
    shape = [2**56 if n == size else min(n, 3) for n in value.shape]
    return value.new_ones(()).expand(shape)


def calls_of(name):
    calls = good_calls()[name]
    assert calls, "no sample reaches it"
    for call in calls[:3]:
        for argument, value in call.items():
            for bad in spoilt(value):
                # That many teacher heads need no memory: the call is right, and takes for ever.
                if not (argument == "attn_q" and bad.shape[2:3] == (2**40,)):
                    yield call | {argument: bad}
        for size in {n for v in call.values() if isinstance(v, torch.Tensor) for n in v.shape}:
            yield {argument: enlarged(value, size) for argument, value in call.items()}


@pytest.mark.backends("cpu", "emulated")
@pytest.mark.usefixtures("backend")
@pytest.mark.filterwarnings("error:Casting complex")
@pytest.mark.parametrize("name", NAMES)
def test_an_error_or_a_result(name):
    op, refused = operator.attrgetter(name)(torch.ops.fulmen), 0
    for call in calls_of(name):
        try:
            op(**call)
        except CLEAN_ERRORS as error:
            assert "INTERNAL ASSERT" not in str(error), call
            refused += 1
    assert refused > 0
