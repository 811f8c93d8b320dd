"""Getting the layers' losses out of their blocks: alone, checkpointed, compiled and in parallel."""

import copy
import itertools
import weakref
from functools import partial

import fulmen
import pytest
import torch
from fulmen.nn import LightningIndexer, SparseAttention, collect_losses, set_stage
from support import assert_close
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

CASES = [("dense", False), *itertools.product(["warmup", "sparse"], [False, True])]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_qkv = nn.Linear(16, 32)
        self.attention = SparseAttention(LightningIndexer(16, 4, 8), 6, keep_last=2)

    def attend(self, x):
        q, k, v = self.to_qkv(x).unflatten(2, (4, 8)).split([2, 1, 1], dim=2)
        return self.attention(x, q, k, v, scale=0.35)

    def forward(self, x):
        return x + self.attend(x).out.flatten(2)


class Model(nn.Module):
    def __init__(self, stage, frozen, reentrant=None):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.blocks = nn.Linear(16, 16), nn.ModuleList([Block(), Block()])
        self.reentrant = reentrant
        set_stage(self.double(), stage)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not frozen or "indexer" in name)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = (
                block(x)
                if self.reentrant is None
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return x.sin()


def inputs():
    return torch.randn(4, 20, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(2))


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def trained(model, x, collected=True, only_indexers=False):
    """After three steps with weight decay, which moves whatever has a gradient."""
    optimizer = torch.optim.SGD(model.parameters(), 0.3, weight_decay=0.1)
    for _ in range(3):
        if collected:
            with collect_losses(model) as losses:
                out = model(x)
            loss = losses.mean()
        else:
            out, loss = model.first(x), 0
            for block in model.blocks:
                result = block.attend(out)
                out = out + result.out.flatten(2)
                loss = loss + (0 if result.loss is None else result.loss / 2)
            out = out.sin()
        (loss if only_indexers else loss + out.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def expected(stage, frozen, **options):
    return trained(Model(stage, frozen), inputs(), collected=False, **options)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("stage", "frozen"), CASES)
def test_it_trains_as_returning_the_losses_does(stage, frozen, reentrant):
    assert_close(trained(Model(stage, frozen, reentrant), inputs()), expected(stage, frozen))


@pytest.mark.parametrize("part", ["model", "blocks"])
@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize(("stage", "frozen"), [("warmup", True), ("sparse", False)])
def test_compiled(stage, frozen, reentrant, part):
    torch.compiler.reset()
    model, graphs = Model(stage, frozen, reentrant), []

    def backend(graph, example):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    for module in [model] if part == "model" else model.blocks:
        module.compile(fullgraph=True, backend=backend)
    assert_close(trained(model, inputs()), expected(stage, frozen))
    assert len(graphs) == 1
    assert not any(block.attention._kept.losses for block in model.blocks)


@pytest.mark.parametrize("part", ["model", "blocks"])
def test_a_compiled_loss_alone_leaves_the_model_where_it_is(part):
    torch.compiler.reset()
    model = Model("warmup", frozen=False)
    for module in [model] if part == "model" else model.blocks:
        module.compile(fullgraph=True, backend="aot_eager")
    assert_close(trained(model, inputs(), only_indexers=True), expected("warmup", frozen=True))


def test_a_compiled_layers_own_loss_gives_the_model_no_gradient():
    torch.compiler.reset()
    block = Block().double()
    block.attention.compile(fullgraph=True, backend="aot_eager")
    block.attend(inputs()).loss.backward()
    assert [p.grad is None for p in block.parameters()] == [True] * 2 + [False] * 5
    result = block.attend(inputs())
    (result.loss + result.out.sum()).backward()
    assert block.to_qkv.weight.grad.any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph"])
def test_ddp(group, option):
    for (stage, frozen), reentrant in itertools.product(CASES, [None, False]):
        options = {} if option is None else {option: True}
        model = DistributedDataParallel(
            Model(stage, frozen, reentrant), process_group=group, **options
        )
        assert_close(trained(model, inputs().chunk(2)[group.rank()]), expected(stage, frozen))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reshard", [False, True])
@pytest.mark.parametrize("part", ["blocks", "indexers", "root"])
@pytest.mark.slow
def test_fsdp(group, reshard, part):
    options = {"mesh": DeviceMesh.from_group(group, "cpu"), "reshard_after_forward": reshard}
    for (stage, frozen), reentrant in itertools.product(CASES, [None, False, True]):
        model = Model(stage, frozen, reentrant)
        for block in model.blocks if part != "root" else []:
            if part == "indexers":
                fully_shard(block.attention.indexer, **options)
            fully_shard(block, **options)
        actual = trained(fully_shard(model, **options), inputs().chunk(2)[group.rank()])
        assert_close(actual, expected(stage, frozen))


def test_every_call_counts_and_nothing_is_kept():
    model, x = Model("sparse", frozen=False), inputs()
    with collect_losses(model) as losses:
        model(x), model(x[:1])
        with pytest.raises(RuntimeError, match="after the `with` block"):
            losses.mean()
        with pytest.raises(RuntimeError, match="collected already"), collect_losses(model):
            pass
    assert [int(rows) for rows in losses.rows] == [80, 20, 80, 20]
    assert_close(losses.sum(), sum(losses.each))
    alive = weakref.ref(losses.each[0])
    del losses
    model(x)
    assert alive() is None and not model.blocks[0].attention._kept.losses
    copy.deepcopy(model)
    with torch.no_grad(), collect_losses(model) as losses:
        model(x)
    assert losses.mean() > 0 and not losses.mean().requires_grad


def test_passes_that_train_nothing_are_left_out():
    model = Model("sparse", frozen=False, reentrant=True)
    with collect_losses(model) as losses:
        with torch.no_grad():
            model(inputs()[:1])
        model(inputs()).sum().backward()  # which runs the blocks again
    assert [int(rows) for rows in losses.rows] == [80, 80]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("part", ["model", "wrapper", "blocks"])
@pytest.mark.slow
def test_a_compiled_validation_pass_trains_nothing(part, reentrant):
    def gradients(model, call):
        with collect_losses(model) as losses:
            with torch.no_grad():
                call(30 * inputs()[:1])
            call(inputs())
        losses.mean().backward()
        return [p.grad for name, p in model.named_parameters() if "indexer" in name]

    torch.compiler.reset()
    eager, model = (Model("sparse", frozen=False, reentrant=reentrant) for _ in range(2))
    options = {"fullgraph": True, "backend": "aot_eager"}
    for module in {"model": [model], "wrapper": [], "blocks": model.blocks}[part]:
        module.compile(**options)
    call = torch.compile(model, **options) if part == "wrapper" else model
    assert_close(gradients(model, call), gradients(eager, eager))


def test_a_compiled_block_without_gradients_outside_the_model_is_refused():
    torch.compiler.reset()
    model = Model("sparse", frozen=False)
    model.blocks[0].compile(fullgraph=True, backend="eager")
    with collect_losses(model), torch.no_grad(), pytest.raises(RuntimeError, match="model itself"):
        model.blocks[0](inputs())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("part", ["blocks", "root"])
def test_fsdp_with_a_loss_that_is_kept_as_an_attribute(group, part):
    def forward(block, x):
        result = block.attend(x)
        block.loss = result.loss
        return x + result.out.flatten(2)

    model, mesh = Model("sparse", frozen=True), DeviceMesh.from_group(group, "cpu")
    for block in model.blocks:
        block.forward = partial(forward, block)
        if part == "blocks":
            fully_shard(block, mesh=mesh)
    optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), 0.3, weight_decay=0.1)
    for _ in range(3):
        model(inputs().chunk(2)[group.rank()])
        sum(block.loss / 2 for block in model.blocks).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(weights(model), expected("sparse", frozen=True))


def test_rounds_on_the_module_inside_a_compiled_wrapper_share_a_graph():
    torch.compiler.reset()
    model = Model("sparse", frozen=False)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance), collect_losses(model) as losses:
            compiled(inputs())
        assert len(losses.each) == 2


def test_many_compiled_calls_and_then_passes_outside():
    torch.compiler.reset()
    model = Model("warmup", frozen=False, reentrant=False)
    del model.blocks[1]
    model.compile(fullgraph=True, backend="eager")
    for stage in ("sparse", "warmup"):
        with collect_losses(model) as losses:
            for _ in range(10):
                model(inputs())
        assert len(losses.each) == 10
        set_stage(model, stage)
        model(inputs()).sum().backward()


@pytest.mark.ranks(2)
def test_fsdp_around_the_layer_and_around_its_checkpoint(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    model = Model("sparse", frozen=True)
    for block in model.blocks:
        block.attend = partial(checkpoint, block.attend, use_reentrant=False)
        fully_shard(block.attention, mesh=mesh)
        fully_shard(block, mesh=mesh)
    actual = trained(fully_shard(model, mesh=mesh), inputs().chunk(2)[group.rank()])
    assert_close(actual, expected("sparse", frozen=True))


def test_the_loss_does_not_reach_a_learned_rope():
    layer, x, angles = (
        Block().attention,
        torch.randn(1, 9, 16),
        torch.randn(9, 2, requires_grad=True),
    )
    q = x.view(1, 9, 2, 8)
    layer(x, q, q, q, scale=1, rope=(angles.cos(), angles.sin())).loss.backward()
    assert angles.grad is None


def test_a_model_without_the_layer_is_refused():
    with pytest.raises(ValueError, match="set_stage: model should hold a SparseAttention"):
        fulmen.nn.set_stage(nn.Linear(2, 2), "sparse")
