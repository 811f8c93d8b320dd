"""nn.SparseAttention, and a small model trained with it."""

from functools import partial

import fulmen
import pytest
import torch
from fulmen import reference
from fulmen.nn import LightningIndexer, SparseAttention, _step, _training
from fulmen.nn._config import STAGES
from support import assert_close
from torch import nn

PACKED = fulmen.key_ranges(24, cu_seqlens_q=torch.tensor([0, 9, 22]))


def layer_inputs(value_dim=8):
    shapes = [(2, 24, 16), (2, 24, 4, 8), (2, 24, 2, 8), (2, 24, 2, value_dim)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def make(stage, topk=6):
    torch.manual_seed(1)
    return SparseAttention(LightningIndexer(16, 2, 8), topk, stage=stage)


@pytest.mark.parametrize("key_range", [None, PACKED])
@pytest.mark.parametrize("sink", [None, torch.tensor([0.0, 1.0, 2.0, 3.0])])
@pytest.mark.parametrize("value_dim", [8, 5])
def test_the_stages_agree_when_every_key_is_selected(key_range, sink, value_dim):
    inputs, options = layer_inputs(value_dim), {"scale": 0.3, "key_range": key_range, "sink": sink}
    dense, warm, sparse = (make(stage, 24)(*inputs, **options) for stage in STAGES)
    assert dense.loss is None and dense.indices is None
    assert_close([dense.out, warm.out, warm.loss], [sparse.out, sparse.out, sparse.loss])
    assert_close(*(torch.autograd.grad(r.out.sin().sum(), inputs[1:]) for r in (dense, sparse)))


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_the_two_losses_stay_apart(stage):
    module, inputs = make(stage), layer_inputs()
    sink, weights = torch.zeros(4, requires_grad=True), list(module.parameters())
    result = module(*inputs, scale=0.3, sink=sink)

    def reached(value):
        everything = [*inputs, sink, *weights]
        return [g is not None for g in torch.autograd.grad(value, everything, allow_unused=True)]

    assert reached(result.loss) == [False] * 5 + [True] * len(weights)
    assert reached(result.out.sum()) == [False] + [True] * 4 + [False] * len(weights)


def test_a_dense_step_over_cached_keys():
    x, q, k, v = layer_inputs()
    step = make("dense")(x[:, -3:], q[:, -3:], k, v, scale=0.3)
    assert_close(step.out, make("dense")(x, q, k, v, scale=0.3).out[:, -3:])


def test_indices_from_outside():
    inputs = layer_inputs()
    first = make("sparse")(*inputs, scale=0.3)
    shared = SparseAttention(None, 6, stage="sparse")(*inputs, scale=0.3, indices=first.indices)
    assert torch.equal(shared.out, first.out) and shared.loss is None

    replayed = torch.randint(-1, 24, (2, 24, 3))
    module = make("sparse")
    expected = reference.indexer_kl_loss(
        *module.indexer(inputs[0]), *inputs[1:3], attn_scale=0.3, indices=replayed
    )
    assert_close(module(*inputs, scale=0.3, indices=replayed).loss, expected)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("sink", [None, torch.tensor([0.0, 1.0, 2.0, 3.0])])
def test_recall(stage, sink):
    _, q, k, v = inputs = layer_inputs()
    options = {"scale": 0.3, "key_range": PACKED, "sink": sink, "with_recall": True}
    result, whole = make(stage)(*inputs, **options), make("sparse", 24)(*inputs, **options)
    p = reference.teacher(q, k, attn_scale=0.3, attn_lse=whole.lse, key_range=PACKED)
    rows = PACKED.diff()[:, 0] > 6
    assert_close(result.recall, p[:, rows].gather(2, result.indices[:, rows].long()).sum(2).mean())
    assert result.recall_rows == 2 * rows.sum()
    assert whole.recall.isnan() and whole.recall_rows == 0


def test_recall_counts_a_given_key_once_and_only_where_it_is_visible():
    _, q, k, v = inputs = layer_inputs()
    indices = torch.randint(-1, 26, (2, 24, 6))
    result = make("sparse")(*inputs, scale=0.3, key_range=PACKED, indices=indices, with_recall=True)
    p = reference.teacher(q, k, attn_scale=0.3, key_range=PACKED)
    chosen = (indices[..., None] == torch.arange(24)).any(2)
    assert_close(result.recall, (p * chosen).sum(2)[:, PACKED.diff()[:, 0] > 6].mean())


def test_given_indices_stay_within_their_documents():
    inputs, module, everything = layer_inputs(), make("sparse"), torch.arange(24).expand(2, 24, 24)
    options = {"scale": 0.3, "key_range": PACKED}
    given, dense = (
        module(*inputs, indices=everything, **options),
        make("warmup")(*inputs, **options),
    )
    assert_close([given.out, given.loss], [dense.out, dense.loss])


def test_blocks_and_kept_keys_count_tokens():
    x, q, k, v = inputs = layer_inputs()
    module = SparseAttention(
        LightningIndexer(16, 2, 8), 10, stage="sparse", keep_first=1, keep_last=4, block_size=3
    )
    result, index = module(*inputs, scale=0.3, with_recall=True), module.indexer(x)
    blocks = reference.indexer_topk(*index, 4, block_size=3, keep_first=1, keep_last=2)
    indices = fulmen.block_keys(blocks, 3, 24)
    assert torch.equal(result.indices, indices) and result.recall_rows == 2 * 12
    assert_close(result.out, reference.sparse_attention(q, k, v, indices, scale=0.3)[0])
    assert_close(
        result.loss, reference.indexer_kl_loss(*index, q, k, attn_scale=0.3, indices=indices)
    )


def test_a_documents_blocks_begin_with_it(monkeypatch):
    module, inputs = (
        SparseAttention(LightningIndexer(16, 2, 8), 4, stage="sparse", block_size=2),
        layer_inputs(),
    )
    alone = module(*(t[:, 9:22] for t in inputs), scale=0.3)
    with monkeypatch.context() as patched:
        patched.setattr("fulmen.nn._candidates.block_keys", None)  # no table of tokens is built
        packed = module(
            *inputs, scale=0.3, key_range=PACKED, positions=torch.arange(24) - PACKED[:, 0]
        )
    assert_close(packed.out[:, 9:22], alone.out)
    assert torch.equal(
        packed.indices[:, 9:22], torch.where(alone.indices < 0, -1, alone.indices + 9)
    )


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_the_loss_as_a_sum_or_not_at_all(stage, monkeypatch):
    call = partial(make(stage), *layer_inputs(), scale=0.3, key_range=PACKED)
    mean, total = call(), call(reduction="sum")
    assert total.loss_rows == 2 * 22
    assert_close([total.loss / 44, call(reduction="none").loss.sum() / 44], [mean.loss] * 2)
    monkeypatch.setattr(_training, "indexer_kl_loss", None)
    without = call(with_loss=False)
    assert without.loss is None and torch.equal(without.out, mean.out)


def test_recall_where_no_query_has_to_choose_is_no_figure():
    result = make("sparse", 13)(*layer_inputs(), scale=0.3, key_range=PACKED, with_recall=True)
    assert result.recall.isnan() and result.recall_rows == 0


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_recall_compiles_to_one_graph(stage):
    torch.compiler.reset()
    module, inputs = make(stage), layer_inputs()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for options in ({}, {"key_range": PACKED, "sink": torch.zeros(4)}):
        results = (f(*inputs, scale=0.3, with_recall=True, **options) for f in (compiled, module))
        assert_close(*([r.out, r.recall, r.indices] for r in results))


def test_three_lengths_compile_once_and_export():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = SparseAttention(
                LightningIndexer(8, 2, 8), 12, stage="sparse", block_size=2
            )

        def forward(self, x):
            result = self.layer(x[:, :, 0], x, x, x, scale=0.3)
            return result.out, result.loss

    torch.compiler.reset()
    layer, inputs = Layer(), [torch.randn(1, length, 3, 8) for length in (21, 6, 50)]
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    free = ({1: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(layer, (inputs[0],), dynamic_shapes=free).module()
    for x, stance in zip(inputs, ["default", *["fail_on_recompile"] * 2], strict=True):
        with torch.compiler.set_stance(stance):
            assert_close([compiled(x), exported(x)], [layer(x)] * 2)


def test_the_warm_up_takes_the_teachers_lse_from_attention(monkeypatch):
    given = []
    monkeypatch.setattr(_training, "indexer_kl_loss", lambda *_, **o: given.append(o["attn_lse"]))
    result = make("warmup")(*layer_inputs(), scale=0.3)
    assert given[0] is result.lse and result.lse.shape == (2, 4, 24)


def test_bad_arguments():
    x, q, k, v = layer_inputs()
    with pytest.raises(ValueError, match="needs x for each of the 24 keys, got 1 positions"):
        make("dense")(x[:, -1:], q[:, -1:], k, v, scale=1.0, with_recall=True)
    with pytest.raises(ValueError, match="stage should be one of .* got 'warm'"):
        make("dense").stage = "warm"
    with pytest.raises(ValueError, match="topk should be at least 1, got 0"):
        make("dense", 0)
    with pytest.raises(ValueError, match="without an indexer, indices should be given"):
        SparseAttention(None, 4, stage="sparse")(*layer_inputs(), scale=1.0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 16), nn.Linear(16, 11)
        self.projections = nn.ModuleList(nn.Linear(16, 32) for _ in range(2))
        self.layers = nn.ModuleList(
            SparseAttention(LightningIndexer(16, 2, 8), 6) for _ in range(2)
        )

    def forward(self, tokens):
        x, indexer_loss = self.embedding(tokens[:, :-1]), 0
        for project, layer in zip(self.projections, self.layers, strict=True):
            q, k, v = project(x).unflatten(2, (4, 8)).split([2, 1, 1], dim=2)
            result = layer(x, q, k, v, scale=0.35)
            x, indexer_loss = x + result.out.flatten(2), indexer_loss + result.loss
        loss = nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())
        return torch.stack([loss, indexer_loss])


@pytest.mark.slow
def test_training_follows_the_reference_through_both_stages(monkeypatch):
    tokens = (torch.randint(11, (4, 1)) + torch.arange(25) * torch.randint(1, 3, (4, 1))) % 11

    def curve(wrap=lambda model: model):
        torch.manual_seed(2)
        model = Model().double()  # in fp32, a rounding could flip a selection
        step, optimizer, losses = wrap(model), torch.optim.Adam(model.parameters(), 0.02), []
        for stage in ["warmup"] * 8 + ["sparse"] * 16:
            for layer in model.layers:
                layer.stage = stage
            optimizer.zero_grad()
            losses.append(step(tokens))
            losses[-1].sum().backward()
            optimizer.step()
        return torch.stack(losses)

    eager, compiled = curve(), curve(torch.compile(fullgraph=True))
    for name in ("attention", "sparse_attention", "indexer_kl_loss", "indexer_topk"):
        monkeypatch.setattr(_training if "loss" in name else _step, name, getattr(reference, name))
    expected = curve()
    assert expected[-1, 0] < 0.5 * expected[0, 0]
    assert_close([eager, compiled], [expected, expected], rtol=1e-4, atol=0)
