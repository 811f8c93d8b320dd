"""However DTensor inputs are placed, the results are the unsharded ones."""

import itertools
import random

import fulmen
import pytest
import torch
from operator_table import SAMPLES
from support import as_tuple, assert_close, indexer_inputs, teacher_inputs
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.usefixtures("backend")]
LOCAL = [s for s in SAMPLES if s.name != "matmul_all_reduce" and s.variant != "head_group"]


def mesh_of(group):
    device = torch.get_default_device().type
    if group.size() == 4:
        return DeviceMesh(device, [[0, 1], [2, 3]])
    return DeviceMesh.from_group(group, device)


def compare(function, arguments, options, differentiable, mesh, place):
    def run(convert):
        moved = [convert(a) for a in arguments]
        leaves = [a.requires_grad_() for a in moved[:differentiable]]
        given = {k: convert(v) if isinstance(v, torch.Tensor) else v for k, v in options.items()}
        results = [whole(r) for r in as_tuple(function(*moved, **given))]
        if not leaves:
            return results
        total = sum(r.nan_to_num(neginf=0).sin().sum() for r in results)
        return [*results, *map(whole, torch.autograd.grad(total, leaves))]

    def whole(t):
        return t.full_tensor() if isinstance(t, DTensor) else t

    def distribute(t):
        # DTensor itself refuses to squeeze a sharded dimension, and CANN's layouts have such.
        placements = [Replicate() if p.is_shard() and t.shape[p.dim] == 1 else p for p in place(t)]
        return distribute_tensor(t.detach(), mesh, placements)

    assert_close(run(distribute), run(torch.Tensor.detach))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", [str(s) for s in LOCAL])
def test_any_placement(group, name):
    sample, mesh = next(s for s in LOCAL if str(s) == name), mesh_of(group)
    call = *sample.call(7, torch.float64), sample.differentiable, mesh

    def along(*dims):
        return lambda t: [Shard(d) if d < t.dim() else Replicate() for d in dims[: mesh.ndim]]

    def anyhow(t):
        return [draw.choice([Replicate(), *map(Shard, range(t.dim()))]) for _ in range(mesh.ndim)]

    draw = random.Random(0)
    for place in [along(0, 1), along(1, 1), along(2, 0), anyhow]:
        compare(sample.function, *call, place)


@pytest.mark.ranks(2)
def test_every_placement_of_a_product(group):
    mesh, tensors = mesh_of(group), [torch.randn(s).double() for s in [(5,), (3, 7), (7, 5)]]
    choices = [Replicate(), Shard(0), Shard(1)]
    for placements in itertools.product(choices[:2], choices, choices):
        by_shape = {t.shape: [p] for t, p in zip(tensors, placements, strict=True)}
        compare(fulmen.addmm, tensors, {}, 3, mesh, lambda t, known=by_shape: known[t.shape])
    partial = DTensor.from_local(tensors[1], mesh, [Partial()])
    result = fulmen.matmul(partial, distribute_tensor(tensors[2], mesh, [Replicate()]))
    assert_close(result.full_tensor(), 2 * tensors[1] @ tensors[2])


@pytest.mark.ranks(2)
def test_the_usual_placements_move_nothing(group):
    mesh = mesh_of(group)

    def placed(placement, *tensors):
        return [distribute_tensor(t, mesh, [placement]) for t in tensors]

    q, k, w = indexer_inputs(2, 8, 8, 3, 4)
    by_batch = placed(Shard(0), q, k, w, *teacher_inputs(2, 8, 8, 2, 2, 4))
    (row_q, row_w), (all_k,) = placed(Shard(1), q, w), placed(Replicate(), k)
    (a,), (b,) = placed(Shard(1), torch.randn(4, 6)), placed(Shard(0), torch.randn(6, 4))
    with CommDebugMode() as traffic:
        results = [
            fulmen.indexer_kl_loss(*by_batch, attn_scale=1, reduction="none"),
            fulmen.indexer_topk(row_q, all_k, row_w, 3, key_range=fulmen.key_ranges(8)),
            fulmen.matmul(a, b),
        ]
    assert traffic.get_total_counts() == 0
    assert [r.placements for r in results] == [(Shard(0),), (Shard(1),), (Partial(),)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (3, 3), (4, 1)])
@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_a_layers_heads_stay_sharded(group, heads, kv_heads, stage):
    mesh, x = mesh_of(group), torch.randn(2, 12, 16).double()
    q, k = teacher_inputs(2, 12, 12, heads, kv_heads, 8, torch.float64)
    indexer = fulmen.nn.LightningIndexer(16, 2, 8, hadamard=True)
    layer = fulmen.nn.SparseAttention(indexer, 6, stage=stage, block_size=heads - 2).double()

    def run(layer, x, *leaves):
        q, k, v, sink = (t.requires_grad_() for t in leaves)
        result = layer(x, q, k, v, sink=sink, scale=0.3, with_recall=heads == 3)
        torch.autograd.backward([result.out, result.loss], [result.out.detach(), None])
        return [result.out, result.loss, *(t.grad for t in (*leaves, *layer.parameters()))]

    whole = x, q, k, k.flip(-1), torch.randn(heads).double()
    of_keys = Replicate() if kv_heads == 1 else Shard(2)
    placements = Replicate(), Shard(2), of_keys, of_keys, Shard(0)
    sharded = [distribute_tensor(t, mesh, [p]) for t, p in zip(whole, placements, strict=True)]
    expected = run(layer, *whole)
    layer.zero_grad()
    with CommDebugMode() as traffic:
        actual = run(distribute_module(layer, mesh), *sharded)
    assert heads == 3 or not any("gather" in str(op) for op in traffic.get_comm_counts())
    assert actual[0].placements == actual[2].placements == (Shard(2),)
    assert_close([t.full_tensor() for t in actual], expected)


@pytest.mark.ranks(2)
def test_a_mesh_serves_as_a_group(group):
    index, teacher = indexer_inputs(1, 8, 8, 3, 4), teacher_inputs(1, 8, 8, 4, 2, 4)
    own = [t.chunk(2, 2)[group.rank()] for t in teacher]
    for loss in (fulmen.indexer_kl_loss, fulmen.distributed.indexer_kl_loss_by_rows):
        actual = loss(*index, *own, attn_scale=1, head_group=mesh_of(group))
        assert_close(actual, fulmen.indexer_kl_loss(*index, *teacher, attn_scale=1))
    assert fulmen.distributed.ContextParallel(8, group=mesh_of(group)).size == 2


@pytest.mark.ranks(2)
def test_refusals(group):
    a = distribute_tensor(torch.randn(4, 4), mesh_of(group), [Shard(0)])
    with pytest.raises(ValueError, match="take each rank's own tensors"):
        fulmen.matmul_all_reduce(a, a, group=group)
    with pytest.raises(ValueError, match="b should be a DTensor"):
        fulmen.matmul(a, torch.randn(4, 4, requires_grad=True))
