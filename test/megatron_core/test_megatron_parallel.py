"""fulmen.megatron.DSAttention on several ranks, against Megatron-Core's in one process."""

from itertools import pairwise, product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_on_every_rank, summed
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("megatron")  # for a borrowed GPU machine; test_megatron.py fails without it
import fulmen.megatron  # noqa: E402
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (  # noqa: E402
    get_dsa_module_spec_for_backend,
)
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from megatron_layers import (  # noqa: E402
    ALONE,
    HEADS,
    OURS,
    THEIRS,
    Batch,
    Linear,
    Norm,
    assert_matches,
    batch_of,
    config_of,
    dsa,
    gradients_and_log,
    layers_of,
    recomputed,
    results_of,
    running,
    through,
)

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.usefixtures("backend")]
BOUNDS = (0, 24, 36, 36, 72)
FORMS = list(product([False, True], [None, BOUNDS], [False, True]))  # absorbed, bounds, sparse


def positions_of(batch, cp):
    """Megatron's load-balanced order: of each document, a chunk from the front and its mirror."""
    if cp.size() == 1:
        return torch.arange(len(batch.upstream))
    held = []
    for start, end in pairwise(batch.bounds or (0, len(batch.upstream))):
        chunks = torch.arange(start, end).tensor_split(2 * cp.size())
        held += chunks[cp.rank()], chunks[-1 - cp.rank()]
    return torch.cat(held)


def share_of(name, tensor, rows, tp, sequence_parallel=False):
    if name == "up_v_weight":
        return tensor.chunk(tp.size())[tp.rank()]
    if name in ("x", "qr"):
        return tensor[rows].chunk(tp.size())[tp.rank()] if sequence_parallel else tensor[rows]
    return tensor[rows] if tensor.shape[2] == 1 else tensor[rows].chunk(tp.size(), 2)[tp.rank()]


def shard_of(batch, tp, cp, sequence_parallel=False):
    rows = positions_of(batch, cp)
    tensors = {n: share_of(n, t, rows, tp, sequence_parallel) for n, t in batch.tensors.items()}
    real = None if batch.real is None else batch.real[rows]
    return Batch(tensors, share_of("out", batch.upstream, rows, tp), batch.bounds, real)


def check(batch, tp=ALONE, cp=ALONE, count=1, forward=through, call=None, **settings):
    sequence_parallel = settings.pop("sequence_parallel", False)
    whole = results_of(layers_of(THEIRS, count, **settings), batch)
    layers = layers_of(OURS, count, tp, cp, **settings)
    layers[0].config.sequence_parallel = sequence_parallel
    own = results_of(layers, shard_of(batch, tp, cp, sequence_parallel), forward, **call or {})

    per_token, tracker = settings.get("calculate_per_token_loss"), dsa.DSAIndexerLossLoggingHelper
    groups = [tracker.tracker[name] for name in ("avg_group", "reduce_group")]
    expected = [None if cp is ALONE else cp, None]
    assert groups == (expected[::-1] if per_token else expected)
    for name in own:
        if "indexer" in name or name == "logged":
            if tp is not ALONE and "k_norm" not in name:  # whose bits depend on the threads
                assert_same_on_every_rank(own[name], tp)
            if cp is not ALONE:
                own[name] = summed(own[name], cp) / (1 if per_token else cp.size())
            continue
        whole[name] = share_of(name, whole[name], positions_of(batch, cp), tp)
        if name == "up_v_weight" and cp is not ALONE:
            own[name] = summed(own[name], cp)
        if name == "key" and "up_v_weight" in own and tp is not ALONE:
            own[name] = summed(own[name], tp)
    assert_matches(own, whole)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("scheme", ["tp", "cp"])
@running()
def test_it_matches_one_process(group, scheme):
    for (absorbed, bounds, sparse), per_token in product(FORMS, [False, True]):
        settings = {"dsa_indexer_use_sparse_loss": sparse, "calculate_per_token_loss": per_token}
        check(batch_of(absorbed, bounds), **{scheme: group}, **settings)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("scheme", ["tp", "cp"])
@running()
def test_sharing_recomputation_and_unequal_real_tokens(group, scheme):
    for absorbed, sparse in product([False, True], repeat=2):
        batch = batch_of(absorbed, BOUNDS)
        batch.real = (torch.arange(72) < 2) | (torch.arange(72) > 66)  # all on the first rank
        settings = {"dsa_indexer_use_sparse_loss": sparse, "dsa_indexer_topk_freq": 2}
        check(batch, **{scheme: group}, count=3, forward=recomputed, **settings)


@pytest.mark.ranks(2, 3)
@running()
def test_sequence_parallelism(group):
    for absorbed, bounds, sparse in FORMS:
        settings = {"dsa_indexer_use_sparse_loss": sparse, "sequence_parallel": True}
        check(batch_of(absorbed, bounds), tp=group, **settings)


@pytest.mark.backends("cpu", "emulated", "cuda")
@pytest.mark.ranks(3)
@running()
@pytest.mark.slow
def test_rows_that_the_ranks_do_not_divide(group):
    check(batch_of(tokens=2), tp=group)
    check(batch_of(tokens=25), tp=group, dsa_indexer_scoring_relu=False)
    check(batch_of(True, (0, *range(7, 700, 50))), tp=group)


@pytest.mark.ranks(4)
@running()
def test_both_schemes_together(group):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    tp, cp = pairs[group.rank() // 2], pairs[2 + group.rank() % 2]
    for absorbed, bounds, sparse in FORMS:
        settings = {"dsa_indexer_use_sparse_loss": sparse, "sequence_parallel": True}
        check(batch_of(absorbed, bounds), tp, cp, **settings)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scheme", ["tp", "cp"])
@running()
def test_each_rank_gets_what_megatron_gives_it(group, scheme):
    groups = {"tp": ALONE, "cp": ALONE, scheme: group}
    for absorbed, bounds, sparse in FORMS:
        shard = shard_of(batch_of(absorbed, bounds), **groups)
        ours, theirs = (
            results_of(layers_of(kind, **groups, dsa_indexer_use_sparse_loss=sparse), shard)
            for kind in (OURS, THEIRS)
        )
        assert_matches(ours, theirs)


@pytest.mark.ranks(2)
@running()
def test_where_megatron_differs_from_one_process(group):
    restarting = {"position_ids": (positions_of(batch_of(), group) % 12).expand(2, -1)}
    unequal = batch_of(bounds=BOUNDS)
    unequal.real = torch.arange(72) < 9
    for batch, call in ((batch_of(), restarting), (unequal, {})):
        check(batch, cp=group, call=call)
        whole = results_of(layers_of(THEIRS), batch)["logged"]
        own = results_of(layers_of(THEIRS, cp=group), shard_of(batch, ALONE, group), **call)
        assert (summed(own["logged"], group) / 2 - whole).norm() > whole.norm() / 100


@pytest.mark.ranks(2)
@running()
def test_keys_that_are_gathered_already(group):
    batch = batch_of()
    shard, whole = shard_of(batch, ALONE, group), {n: batch.tensors[n] for n in ("key", "value")}
    given, gathered = (results_of(layers_of(OURS, cp=group), shard, **c) for c in (whole, {}))
    assert_matches(given, {name: gathered[name] for name in gathered.keys() - whole})


def mla_of(switch, tp, cp):
    """Megatron's absorbed MLA, built from its own spec."""
    backend = SimpleNamespace(
        linear=lambda: Linear,
        layer_norm=lambda **_: Norm,
        column_parallel_linear=lambda: ColumnParallelLinear,
        row_parallel_linear=lambda: RowParallelLinear,
    )
    config = config_of(qk_layernorm=True, use_cpu_initialization=True, init_method_std=0.3)
    config.context_parallel_size = cp.size()
    spec = get_dsa_module_spec_for_backend(config, backend)
    spec.submodules.linear_q_down_proj = spec.submodules.linear_kv_down_proj = ColumnParallelLinear
    torch.manual_seed(1)
    groups = SimpleNamespace(tp=tp, cp=cp)
    return switch(spec)(config, layer_number=1, cp_comm_type="allgather", pg_collection=groups)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1, 2)
@running()
def test_inside_megatrons_attention_layer(group):
    alone = dist.new_group([group.rank()], use_local_synchronization=True)
    for bounds in (None, BOUNDS):
        results = {}
        for kind, switch in ((OURS, fulmen.megatron.use), (THEIRS, lambda spec: spec)):
            layer = mla_of(switch, alone, group)
            leaves, call = shard_of(batch_of(bounds=bounds), ALONE, group).arguments()
            out, _ = layer(leaves["x"], None, packed_seq_params=call.get("packed_seq_params"))
            out.square().sum().backward()
            assert type(layer.core_attention) is kind
            results[kind] = {"out": out.detach(), **gradients_and_log(layer, leaves)}
        assert_matches(results[OURS], results[THEIRS])


class Traffic(TorchDispatchMode):
    """The operators' own all-reduces are out of its sight, so it notes their names."""

    def __init__(self):
        super().__init__()
        self.elements, self.names = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.name())
        if "c10d" in function.namespace and "wait" not in function.name():
            self.elements += args[0].numel()
        return function(*args, **kwargs or {})


@pytest.mark.ranks(2)
@running()
def test_the_dense_loss_sends_a_linear_amount(group):
    def sent(tokens):
        shard = shard_of(batch_of(True, tokens=tokens), group, ALONE)
        with Traffic() as traffic:
            results_of(layers_of(OURS, tp=group), shard)
        assert not any("sharded" in name for name in traffic.names)
        return traffic.elements

    assert 32 * HEADS < sent(32) < sent(128) <= 4 * sent(32)


@pytest.mark.backends("cpu")  # on a GPU, a check of values ends the process
@pytest.mark.ranks(2)
@running()
def test_refusals(group):
    with pytest.raises(NotImplementedError, match="cp_comm_type='p2p'"):
        results_of(layers_of(OURS, cp=group, cp_comm_type="p2p"), batch_of())
    with pytest.raises(NotImplementedError, match="unequal numbers of tokens"):
        results_of(layers_of(OURS, cp=group), batch_of(tokens=8 + 2 * group.rank()))
    for batch in (batch_of(tokens=7), batch_of(bounds=(0, 6, 16))):
        with pytest.raises(NotImplementedError, match="not a multiple of 4"):
            results_of(layers_of(OURS, cp=group), batch)
    layers = layers_of(OURS, tp=group)
    layers[0].config.sequence_parallel = True
    with pytest.raises(NotImplementedError, match="still split by sequence_parallel"):
        results_of(layers, batch_of())
