"""The indexer under tensor, context and data parallelism, against one process."""

import copy
import os
from unittest import mock

import fulmen
import pytest
import torch
from fulmen.distributed import ContextParallel
from fulmen.nn import LightningIndexer, SparseAttention
from ranks import assert_same_on_every_rank, collectives, own_share, summed, uneven
from support import assert_close, in_checkpoint, indexer_inputs, run_with_gradients, teacher_inputs
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.usefixtures("backend")]


def inputs(queries, keys, heads=7, kv_heads=7, batch=2, dtype=torch.float64):
    teacher = teacher_inputs(batch, queries, keys, heads, kv_heads, 5, dtype)
    return [*indexer_inputs(batch, queries, keys, 3, 4, dtype), *teacher]


def with_own_heads(function, group, arguments, options):
    heads = own_share(arguments[3].shape[2], group)
    own = [*arguments[:3], arguments[3][:, :, heads], arguments[4][:, :, heads]]
    if "attn_lse" in options:
        options = options | {"attn_lse": options["attn_lse"][:, heads]}
    return run_with_gradients(function, own, options | {"head_group": group}, 3)


@pytest.mark.backends("cpu", "emulated", "cuda")
@pytest.mark.ranks(1, 2, 3, 4)
@mock.patch.dict(os.environ, FULMEN_CUDA_WORKSPACE_KIB="64")
@pytest.mark.slow
def test_heads_sharded_unevenly(group):
    arguments = inputs(70, 75)
    packed = fulmen.key_ranges(70, 75, cu_seqlens_q=torch.tensor([0, 9, 60]))
    listed = torch.randint(-2, 78, (2, 70, 9))
    lse = torch.randn(2, 7, 70, dtype=torch.float64)
    for mask in [
        {},
        {"key_range": packed, "reduction": "none"},
        {"causal": False, "attn_lse": lse, "reduction": "sum"},
        {"indices": listed},
        {"indices": listed, "attn_lse": lse, "reduction": "none"},
    ]:
        options = {"attn_scale": 0.4, **mask}
        expected = run_with_gradients(fulmen.reference.indexer_kl_loss, arguments, options, 3)
        for module in (fulmen.reference, fulmen):
            actual = with_own_heads(module.indexer_kl_loss, group, arguments, options)
            assert_close(actual, expected)
        for value in actual:
            assert_same_on_every_rank(value, group)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(3)
def test_a_long_loss_reduces_once_for_each_block_of_rows(group):
    arguments, options = inputs(6000, 6000, 3, 3, 1, torch.float32), {"attn_scale": 0.4}
    results = []
    counts = collectives(
        lambda: results.extend(with_own_heads(fulmen.indexer_kl_loss, group, arguments, options))
    )
    assert len(counts) > 1 and max(counts) * 4 <= 128 << 20 and sum(counts) < 6000**2
    assert_close(results, run_with_gradients(fulmen.indexer_kl_loss, arguments, options, 3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.slow
def test_the_compiler_keeps_the_reductions(group, reduction, checkpointed):
    def loss_twice(*arguments, **options):
        fulmen.indexer_kl_loss(*arguments, **options)
        return fulmen.indexer_kl_loss(*arguments, **options)

    call = group, inputs(9, 9), {"attn_scale": 0.4, "reduction": reduction}
    torch.compiler.reset()
    compiled = torch.compile(
        in_checkpoint(loss_twice) if checkpointed else loss_twice, fullgraph=True
    )
    assert_close(with_own_heads(compiled, *call), with_own_heads(loss_twice, *call))
    counts = [collectives(lambda f=f: with_own_heads(f, *call)) for f in (compiled, loss_twice)]
    assert len(counts[0]) == len(counts[1]) >= 2


def context_for(group, layout, queries, keys):
    if layout == "uneven":
        sizes = {"query_sizes": uneven(queries, group), "key_sizes": uneven(keys, group)[::-1]}
        return ContextParallel(queries, keys, group=group, **sizes)
    return ContextParallel(queries, keys, group=group, layout=layout)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "uneven"])
def test_context_parallel(group, layout):
    # The documents end early, which leaves the last contiguous shard nothing but padding.
    packed = {"cu_seqlens_q": torch.tensor([0, 5, 17])}
    for keys, masking in [
        (37, None),
        (37, packed),
        (9, {"compress_ratio": 4}),
        (37, {"window": 3}),
    ]:
        context, whole = context_for(group, layout, 37, keys), inputs(37, keys, 4, 2)
        cuts = [context.shard, context.shard_keys, context.shard, context.shard, context.shard_keys]
        own = [cut(t) for cut, t in zip(cuts, whole, strict=True)]
        ranges = None if masking is None else fulmen.key_ranges(37, keys, **masking)
        own_ranges = None if masking is None else context.key_ranges(**masking)

        indices = fulmen.indexer_topk(*whole[:3], 6, key_range=ranges)
        own_indices = context.indexer_topk(*own[:3], 6, key_range=own_ranges)
        assert torch.equal(own_indices, context.shard(indices))

        for mask, own_mask in [
            ({"key_range": ranges}, {"key_range": own_ranges}),
            ({"indices": indices}, {"indices": own_indices}),
        ]:
            for reduction in ("mean", "sum"):
                options = {"attn_scale": 0.4, "reduction": reduction}
                loss, *grads = run_with_gradients(fulmen.indexer_kl_loss, whole, options | mask, 3)
                actual = run_with_gradients(context.indexer_kl_loss, own, options | own_mask, 3)
                assert_close(actual, [loss, *(c(g) for c, g in zip(cuts, grads, strict=False))])


@pytest.mark.ranks(2)
def test_context_parallel_compiles(group):
    context = ContextParallel(11, group=group, layout="zigzag")
    call = [context.shard(t) for t in inputs(11, 11)], {"attn_scale": 0.4}, 3
    compiled = torch.compile(context.indexer_kl_loss, fullgraph=True, backend="aot_eager")
    assert_close(*(run_with_gradients(f, *call) for f in (compiled, context.indexer_kl_loss)))


@pytest.mark.ranks(2)
def test_context_parallel_refusals(group):
    with pytest.raises(ValueError, match=r"query_sizes should be 2 lengths .* 8, got \[3, 4\]"):
        ContextParallel(8, group=group, query_sizes=[3, 4])
    with pytest.raises(ValueError, match="layout should be"):
        ContextParallel(8, group=group, layout="striped")
    with pytest.raises(ValueError, match="should have the whole length, 8"):
        ContextParallel(8, group=group).shard(torch.ones(1, 4))
    with pytest.raises(ValueError, match=r"should hold \[B, 4, ...\] keys"):
        ContextParallel(8, group=group).gather(torch.ones(1, 8))


def layer_and_inputs(stage, batch=2, **options):
    torch.manual_seed(0)
    layer = SparseAttention(LightningIndexer(16, 2, 8), 6, stage=stage, **options).double()
    shapes = [(16,), (7, 8), (7, 8), (7, 8)]
    return layer, [torch.randn(batch, 23, *s).double().requires_grad_() for s in shapes]


def step(layer, tensors, **options):
    result = layer(*tensors, scale=0.3, with_recall=True, **options)
    (result.loss + result.out.sin().sum()).backward()
    return result, [p.grad for p in layer.parameters()]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_the_module_under_context_parallelism(group, stage):
    layer, whole = layer_and_inputs(stage)
    expected, expected_grads = step(copy.deepcopy(layer), whole)
    context = ContextParallel(23, group=group, layout="zigzag")
    own = [context.shard(t.detach()).requires_grad_() for t in whole]
    actual, grads = step(layer, own, context=context)
    assert_close([actual.loss, actual.recall], [expected.loss, expected.recall])
    assert_close([summed(g, group) for g in grads], expected_grads)
    assert_close(actual.out, context.shard(expected.out))
    assert_close([t.grad for t in own[1:]], [context.shard(t.grad) for t in whole[1:]])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_the_module_under_tensor_parallelism(group, stage):
    expected, expected_grads = step(*layer_and_inputs(stage))
    layer, (x, *qkv) = layer_and_inputs(stage, head_group=group)
    actual, grads = step(layer, [x, *(t[:, :, own_share(7, group)] for t in qkv)])
    assert_close(
        [actual.loss, actual.recall, grads], [expected.loss, expected.recall, expected_grads]
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "ddp with a context"])
@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_the_module_under_data_parallelism(group, stage, wrapper):
    layer, whole = layer_and_inputs(stage)
    _, expected = step(copy.deepcopy(layer), whole)
    if wrapper == "fsdp2":
        wrapped = fully_shard(layer, mesh=DeviceMesh.from_group(group, whole[0].device.type))
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
    if wrapper == "ddp with a context":
        context = ContextParallel(23, group=group)
        loss = wrapped(*map(context.shard, whole), scale=0.3, context=context).loss * context.size
    else:
        loss = wrapped(*(t[group.rank(), None] for t in whole), scale=0.3).loss
    loss.backward()
    grads = [p.grad.full_tensor() if wrapper == "fsdp2" else p.grad for p in layer.parameters()]
    assert_close(grads, expected)


@pytest.mark.backends("cpu", "emulated", "cuda")
@pytest.mark.ranks(2, 3)
def test_ranks_whose_lse_is_far_from_the_logits(group):
    arguments, lse = inputs(40, 40, dtype=torch.float32), torch.randint(8, 40, (2, 7, 40)) / 8
    lse[:, :2] += 14  # the first rank's heads hardly count
    for mask in ({}, {"indices": torch.randint(-2, 40, (2, 40, 9))}):
        options = {"attn_scale": 0.4, "attn_lse": lse, **mask}
        expected = run_with_gradients(fulmen.indexer_kl_loss, arguments, options, 3)
        for offset in (4, 200, -200):
            moved = options | {"attn_lse": lse + offset}
            assert_close(with_own_heads(fulmen.indexer_kl_loss, group, arguments, moved), expected)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(2)
def test_ranks_with_different_threads_get_the_same_bits_over_selected_keys(group):
    arguments = inputs(200, 30, batch=1, dtype=torch.float32)
    options = {"attn_scale": 0.4, "indices": torch.randint(30, (1, 200, 12))}
    for value in with_own_heads(fulmen.indexer_kl_loss, group, arguments, options):
        assert_same_on_every_rank(value, group)


class Eavesdropper(torch.distributed.ProcessGroup):
    """A group of two whose other rank has no heads."""

    def __init__(self):
        super().__init__(0, 2)
        self.sent = []

    def allreduce(self, tensors, options):
        self.sent.append(tensors[0].clone())
        future = torch.futures.Future()
        future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)


@pytest.mark.backends("cpu", "emulated", "cuda")
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("listed", [False, True])
def test_only_defined_values_are_sent(listed, backend):
    group, name = Eavesdropper(), f"eavesdropper-{backend}-{listed}"
    torch._C._distributed_c10d._register_process_group(name, group)
    arguments = inputs(300, 300, batch=1, dtype=torch.float32)
    for padded in arguments:
        padded[:, 290:] = torch.nan
    mask = {"key_range": fulmen.key_ranges(300, cu_seqlens_q=torch.tensor([0, 150, 290]))}
    if listed:
        mask = {"indices": fulmen.indexer_topk(*arguments[:3], 9, **mask)}
    lse = torch.zeros(1, 7, 300)
    fulmen.indexer_kl_loss(*arguments, attn_scale=0.4, attn_lse=lse, head_group=name, **mask)
    assert group.sent and all(values.isfinite().all() for values in group.sent)
