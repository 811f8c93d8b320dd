"""matmul_all_reduce and nn.RowParallelLinear, against one process."""

import os
import subprocess
import sys
import time

import fulmen
import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import assert_same_on_every_rank, collectives, own_share
from support import assert_close, assert_same_bits, in_checkpoint, run_with_gradients
from torch.distributed._functional_collectives import all_reduce

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.usefixtures("backend")]


def compare(function, group, rows, inner, columns):
    x1, x2 = torch.randn(*rows, inner).double(), torch.randn(inner, columns).double()
    biases = torch.randn(group.size(), columns).double()
    residuals = torch.randn(group.size(), *rows, columns).double()
    whole = run_with_gradients(
        lambda a, b, c, d: a @ b + c.sum(0) + d.sum(0), [x1, x2, biases, residuals], {}, 4
    )
    k, rank = own_share(inner, group), group.rank()
    actual = run_with_gradients(
        lambda a, b, c, d: function(a, b, bias=c, residual=d, group=group),
        [x1[..., k], x2[k], biases[rank], residuals[rank]],
        {},
        4,
    )
    assert_close(actual, (whole[0], whole[1][..., k], whole[2][k], whole[3][rank], whole[4][rank]))
    assert_same_on_every_rank(actual[0], group)


@pytest.mark.ranks(1, 2, 3, 4)
def test_matches_one_process(group):
    shapes = [((2, 5), 21, 7), ((), 9, 4), ((32,), 0, 128), ((32,), 1, 128), ((0,), 9, 4)]
    for shape in [*shapes, ((3,), 9, 0), ((3, 343), 7, 2050)]:
        compare(fulmen.matmul_all_reduce, group, *shape)
    compare(fulmen.reference.matmul_all_reduce, group, *shapes[0])


@pytest.mark.ranks(3)
def test_the_chunks_depend_on_the_results_shape_alone(group):
    def chunks(rows, columns):
        x1, x2 = torch.ones(rows, 5 * group.rank()), torch.ones(5 * group.rank(), columns)
        counts = collectives(lambda: fulmen.matmul_all_reduce(x1, x2, group=group))
        return sorted(count // columns for count in counts)

    assert chunks(1023, 4096) == [1023]
    assert chunks(1024, 2047) == [1024]
    assert chunks(1024, 2048) == [512, 512]
    on_cpu = torch.ones(0).is_cpu
    assert chunks(5000, 1024) == ([2440, 2560] if on_cpu else [1160, 1280, 1280, 1280])


@pytest.mark.ranks(2, 4)
def test_reduce_dtype_rounds_once(group):
    for dtype in (torch.bfloat16, torch.float16):
        x1, x2 = torch.randint(-60, 60, (2, 40, 40)).to(dtype)  # exact in fp32
        k = own_share(40, group)
        actual = fulmen.matmul_all_reduce(x1[:, k], x2[k], group=group, reduce_dtype=torch.float32)
        assert_same_bits(actual, (x1.double() @ x2.double()).to(dtype))
        narrow = fulmen.matmul_all_reduce(x1[:, k], x2[k], group=group)
        assert not torch.equal(narrow, actual)
        assert_same_on_every_rank(narrow, group)


@pytest.mark.ranks(2)
def test_compiled_with_no_inner_dimension_or_no_rows(group):
    torch.compiler.reset()
    compiled = torch.compile(fulmen.matmul_all_reduce, fullgraph=True, dynamic=False)
    for shape in [((32,), 0, 128), ((32,), 1, 128), ((0,), 9, 4)]:
        compare(compiled, group, *shape)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["plain", "checkpoint"])
def test_the_compiler_neither_drops_nor_merges_nor_repeats_it(group, how):
    def three_calls(x1, x2):
        fulmen.matmul_all_reduce(x1[:1], x2, group=group)
        first, second = (fulmen.matmul_all_reduce(x1, x2, group=group) for _ in range(2))
        return (first * second).sum()

    x1, x2 = torch.randn(6, 4, requires_grad=True), torch.randn(4, 5)
    expected = torch.autograd.grad((x1 @ x2 + x1.detach() @ x2).square().sum(), x1)
    torch.compiler.reset()
    run = in_checkpoint(three_calls) if how == "checkpoint" else three_calls
    compiled = torch.compile(run, fullgraph=True)
    assert_close(torch.autograd.grad(compiled(x1, x2), x1), expected)
    assert sorted(collectives(lambda: compiled(x1, x2).backward())) == [5, 30, 30]
    with torch.no_grad():
        compiled(x1, x2)
        assert sorted(collectives(lambda: compiled(x1, x2))) == [5, 30, 30]


@pytest.mark.ranks(2)
def test_no_memory_budget_makes_the_compiler_repeat_it(group):
    def loss(x1, x2):
        return fulmen.matmul_all_reduce(x1, x2, group=group).square().sum()

    x1, x2 = torch.randn(6, 4, requires_grad=True), torch.randn(4, 5)
    torch.compiler.reset()
    budget = torch._functorch.config.patch(activation_memory_budget=0.0)
    with budget, pytest.raises((RuntimeError, AssertionError)):
        torch.compile(loss, fullgraph=True)(x1, x2).backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "passes", [["raise_comms"], ["sink_waits", "raise_comms", "reorder_compute_for_overlap"]]
)
def test_inductor_keeps_its_place_among_other_collectives(group, passes):
    """Only in rank 0's graph could the other sum overtake it."""
    rank = group.rank()

    def both(x, y):
        ours = fulmen.matmul_all_reduce(x, torch.full((1, 1), 3.0 + rank), group=group)
        return ours, all_reduce(y + 100 if rank == 0 else y + 100 + (ours < 0), "sum", group)

    torch.compiler.reset()
    options = {
        "reorder_for_compute_comm_overlap": True,
        "reorder_for_compute_comm_overlap_passes": passes,
    }
    results = torch.compile(both, fullgraph=True, options=options)(
        torch.ones(1, 1), torch.full((1, 1), 1.0 * rank)
    )
    assert [result.item() for result in results] == [7, 201]


@pytest.mark.ranks(3)
def test_second_derivative(group):
    x1, x2, k = torch.randn(4, 9).double(), torch.randn(9, 5).double(), own_share(9, group)

    def second(product, a, b):
        a, b = a.clone().requires_grad_(), b.clone().requires_grad_()
        (first,) = torch.autograd.grad(product(a, b).sin().sum(), a, create_graph=True)
        return torch.autograd.grad(first.square().sum(), b)[0]

    actual = second(lambda a, b: fulmen.matmul_all_reduce(a, b, group=group), x1[:, k], x2[k])
    assert_close(actual, second(torch.matmul, x1, x2)[k])


@pytest.mark.ranks(2)
def test_a_bad_call_starts_no_collective(group):
    def bad_calls():
        with pytest.raises(RuntimeError, match=r"x2 should have shape \[K,N\]"):
            fulmen.matmul_all_reduce(torch.ones(32, 0), torch.ones(1, 128), group=group)
        with pytest.raises(RuntimeError, match="group should name a process group"):
            fulmen.matmul_all_reduce(torch.ones(2, 2), torch.ones(2, 2), group="none")

    assert collectives(bad_calls) == []


def test_meta_needs_no_group():
    x1, x2 = (torch.empty(s, device="meta", requires_grad=True) for s in [(32, 0), (0, 128)])
    out = fulmen.matmul_all_reduce(x1, x2, group="any")
    out.sum().backward()
    assert (out.shape, x1.grad.shape, x2.grad.shape) == ((32, 128), (32, 0), (0, 128))


@pytest.mark.ranks(1, 3, 4)
def test_row_parallel_linear_adds_its_bias_once(group):
    whole, x, k = torch.nn.Linear(12, 5), torch.randn(2, 3, 12), own_share(12, group)
    # With four ranks this is the default group.
    layer = fulmen.nn.RowParallelLinear(
        k.stop - k.start, 5, group=group if group.size() < 4 else None
    )
    layer.load_state_dict({"weight": whole.weight[:, k], "bias": whole.bias})
    results = whole(x), layer(x[..., k])
    assert_close(*results)
    for result in results:
        result.sin().sum().backward()
    assert_close([layer.weight.grad, layer.bias.grad], [whole.weight.grad[:, k], whole.bias.grad])


def outlive_a_rank(rank, folder, fate):
    x = torch.ones(1, 4, 1, 4)
    with pytest.raises(RuntimeError, match="no default process group"):
        fulmen.matmul_all_reduce(x[0, :, 0], x[0, :, 0])
    ranks.join(rank, 3, folder, seconds=20)
    dist.barrier()
    if rank == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        if fate == "product":
            fulmen.matmul_all_reduce(torch.ones(2048, 4), torch.ones(4, 2048))
        else:
            fulmen.indexer_kl_loss(x, x[:, :, 0], x[..., 0], x, x, attn_scale=1, head_group="0")
    assert time.monotonic() - start < 60


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("fate", ["product", "loss"])
def test_a_dead_rank_makes_the_others_raise(tmp_path, fate):
    processes = [
        ranks.CONTEXT.Process(target=outlive_a_rank, args=(rank, tmp_path, fate), daemon=True)
        for rank in range(3)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0, 0]


def test_the_default_group_after_a_failed_start():
    script = """
import fulmen, pytest, torch, torch.distributed as dist
with pytest.raises(Exception):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.group_name != "0"
x = torch.ones(2, 2)
for module in (fulmen, torch.ops.fulmen, fulmen.reference):
    assert module.matmul_all_reduce(x, x).tolist() == [[2, 2], [2, 2]]
assert fulmen.nn.RowParallelLinear(2, 3)(x).shape == (2, 3)
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], check=True, env=hidden)
