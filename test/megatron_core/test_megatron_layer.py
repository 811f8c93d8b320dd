"""fulmen.megatron.DSAttention in one process, against Megatron-Core's."""

import inspect
from functools import partial

import pytest
import torch
from support import assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

pytest.importorskip("megatron")  # for a borrowed GPU machine; test_megatron.py fails without it
from megatron_layers import (  # noqa: E402
    OURS,
    THEIRS,
    AttnMaskType,
    assert_matches,
    batch_of,
    dsa,
    gradients_and_log,
    layers_of,
    recomputed,
    results_of,
    running,
    through,
)

pytestmark = pytest.mark.backends("cpu", "cuda")
BOUNDS = (0, 13, 14, 14, 19, 40)
both_forms = pytest.mark.parametrize("absorbed", [False, True], ids=["plain", "absorbed"])
both_losses = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
packed_or_not = pytest.mark.parametrize("bounds", [None, BOUNDS], ids=["batched", "packed"])


@pytest.fixture(autouse=True)
def megatron(backend):
    with running():
        yield


def compare(batch, count=1, forward=through, call=None, **settings):
    ours, theirs = (
        results_of(layers_of(kind, count, **settings), batch, forward, **call or {})
        for kind in (OURS, THEIRS)
    )
    assert_matches(ours, theirs)
    return ours


@both_forms
@both_losses
@packed_or_not
@pytest.mark.parametrize("per_token", [False, True], ids=["mean", "per-token"])
@pytest.mark.parametrize("forward", [through, recomputed])
def test_it_matches(absorbed, sparse, bounds, per_token, forward):
    settings = {"dsa_indexer_use_sparse_loss": sparse, "calculate_per_token_loss": per_token}
    results = compare(batch_of(absorbed, bounds), forward=forward, **settings)
    assert results["logged"][0] > 0 and results["0.indexer.linear_wk.weight"].any()
    assert "x" not in results and "qr" not in results


@both_losses
@pytest.mark.parametrize(
    "settings",
    [{"dsa_indexer_scoring_relu": False}, {"dsa_indexer_topk": 99}, {"rope_type": "yarn"}],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings(sparse, settings):
    compare(batch_of(), dsa_indexer_use_sparse_loss=sparse, **settings)


@both_losses
@pytest.mark.parametrize("kv_heads", [1, 3])
def test_grouped_keys_need_not_be_repeated(sparse, kv_heads):
    def repeated(layers, arguments):
        whole = {n: arguments[n].repeat_interleave(6 // kv_heads, 2) for n in ("key", "value")}
        return through(layers, arguments | whole)

    batch = batch_of(kv_heads=kv_heads)
    ours, theirs = (layers_of(k, dsa_indexer_use_sparse_loss=sparse) for k in (OURS, THEIRS))
    assert_matches(results_of(ours, batch), results_of(theirs, batch, repeated))


@both_forms
@pytest.mark.parametrize("coefficient", [0, None])
def test_a_zero_coefficient_leaves_the_indexer_alone(absorbed, coefficient):
    results = compare(batch_of(absorbed), dsa_indexer_loss_coeff=coefficient)
    assert not any("indexer" in name or name == "logged" for name in results)


def test_evaluation_has_no_loss():
    ours, theirs = (results_of(layers_of(kind).eval(), batch_of()) for kind in (OURS, THEIRS))
    assert_matches(ours, theirs)
    assert "logged" not in ours


@both_losses
@pytest.mark.parametrize("share", [0.6, 0])
def test_only_real_tokens_count_in_the_loss(sparse, share):
    batch = batch_of(True, BOUNDS)
    batch.real = torch.rand(BOUNDS[-1]) < share
    compare(batch, dsa_indexer_use_sparse_loss=sparse)


def test_padded_bounds_come_first():
    batch = batch_of(bounds=BOUNDS)
    packed = batch.arguments()[1]["packed_seq_params"]
    packed.cu_seqlens_q_padded = packed.cu_seqlens_kv_padded = packed.cu_seqlens_q
    packed.cu_seqlens_q = packed.cu_seqlens_kv = torch.tensor([0, 9, 10, 10, 12, 30])
    compare(batch, call={"packed_seq_params": packed})


def test_rows_after_the_last_document_give_zero():
    batch, layer = batch_of(bounds=BOUNDS), layers_of(OURS)[0]
    arguments, shorter = (batch.arguments()[1] for _ in range(2))
    expected = layer(**arguments)
    expected = torch.cat([expected[:19], torch.zeros_like(expected[19:])])
    packed = shorter["packed_seq_params"]
    packed.cu_seqlens_q = packed.cu_seqlens_kv = packed.cu_seqlens_q[:-1]
    # Megatron's own indexer cannot rotate such rows.
    index = layer.indexer.forward_before_topk(
        shorter["x"], shorter["qr"], arguments["packed_seq_params"]
    )
    layer.indexer.forward_before_topk = lambda *_: index
    assert_matches({"out": layer(**shorter)}, {"out": expected})


@both_forms
@both_losses
def test_a_mask_with_one_range_for_each_query(absorbed, sparse, monkeypatch):
    monkeypatch.setattr("fulmen.megatron._masks._MASK_ROWS", 10)
    batch, key = batch_of(absorbed), torch.arange(24)
    start, end = torch.randint(0, 25, (2, 2, 1, 24, 1)).sort(0).values
    end[0, 0, 5] = start[0, 0, 5]
    call = {"attn_mask_type": None, "attention_mask": (key < start) | (key >= end)}
    compare(batch, call=call, dsa_indexer_use_sparse_loss=sparse)


@both_forms
def test_bf16_is_as_accurate_as_megatron(absorbed):
    """Every key is selected, since rounding would change the selection."""
    batch = batch_of(absorbed)
    batch.tensors = {name: t.bfloat16().float() for name, t in batch.tensors.items()}
    exact = results_of(layers_of(THEIRS, dsa_indexer_topk=24).bfloat16().float(), batch)
    batch.tensors = {name: t.bfloat16() for name, t in batch.tensors.items()}
    ours, theirs = (
        results_of(layers_of(kind, dsa_indexer_topk=24).bfloat16(), batch)
        for kind in (OURS, THEIRS)
    )
    for name, value in exact.items():
        assert ours[name].dtype == theirs[name].dtype
        assert (ours[name] - value).norm() <= 2 * (theirs[name] - value).norm(), name


@both_forms
@packed_or_not
@pytest.mark.parametrize("forward", [through, recomputed, partial(recomputed, together=2)])
@pytest.mark.parametrize("offset", [0, 2])
def test_shared_selections(absorbed, bounds, forward, offset):
    settings = {"dsa_indexer_topk_freq": 2, "dsa_indexer_skip_topk_offset": offset}
    results = compare(batch_of(absorbed, bounds), 4, forward, **settings)
    assert (results["logged"] > 0).tolist() == ([1, 1, 0, 1] if offset else [1, 0, 1, 0])


def test_shared_selections_are_recomputed_beside_a_mask():
    """Megatron keeps them on the mask, which its checkpoint replaces by another tensor."""
    batch, mask = batch_of(), torch.ones(2, 1, 24, 24, dtype=torch.bool).triu(1)
    ours, theirs = (layers_of(kind, 2, dsa_indexer_topk_freq=2) for kind in (OURS, THEIRS))
    assert_matches(
        results_of(ours, batch, recomputed, attention_mask=mask), results_of(theirs, batch)
    )
    with pytest.raises(RuntimeError, match="did not run before it"):
        results_of(theirs, batch, recomputed, attention_mask=mask)


def test_a_mask_beside_the_causal_type_is_honoured():
    document = torch.arange(24) // 10
    apart, future = document[:, None] != document, torch.ones(24, 24, dtype=torch.bool).triu(1)
    stated = {"attn_mask_type": None, "attention_mask": (apart | future).expand(2, 1, 24, 24)}
    expected = results_of(layers_of(THEIRS), batch_of(), **stated)
    assert_matches(
        results_of(layers_of(OURS), batch_of(), attention_mask=apart[None, None]), expected
    )


def under_pytorchs_checkpoint(layers, arguments):
    return sum(checkpoint(through, [layer], arguments, use_reentrant=False) for layer in layers)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("forward", [recomputed, under_pytorchs_checkpoint])
def test_a_pass_is_known_however_like_the_next_it_is(forward):
    layers, batch = layers_of(OURS, 2, dsa_indexer_topk_freq=2), batch_of()
    expected = results_of(layers_of(THEIRS, 2, dsa_indexer_topk_freq=2), batch)
    for _ in range(2):
        # A recomputed layer logs its loss again, as Megatron's does.
        assert_matches(
            results_of(layers, batch, forward) | {"logged": expected["logged"]}, expected
        )
        layers.zero_grad()
    earlier, later = batch.arguments()[1], batch.arguments()[1]
    later["qr"] = -later["qr"]  # another selection, from the same x
    outs = [forward(layers, arguments) for arguments in (earlier, later)]
    with pytest.raises(NotImplementedError, match="later forward pass has replaced"):
        outs[0].backward(batch.upstream)


def in_flight(kind, forward, bounds=None, order=(0, 1)):
    """Two forward passes and then their backward passes, as in a pipeline."""
    layers = layers_of(kind, 2, dsa_indexer_topk_freq=2)
    batches = [batch_of(bounds=bounds, seed=seed) for seed in (2, 3)]
    leaves, arguments = zip(*(batch.arguments() for batch in batches), strict=True)
    outs = [forward(layers, each) for each in arguments]
    for n in order:
        outs[n].backward(batches[n].upstream)
    return gradients_and_log(layers, leaves[0])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(("bounds", "together"), [(BOUNDS, 1), (None, 2)])
def test_micro_batches_in_flight_keep_their_selections(bounds, together, order):
    ours = in_flight(OURS, partial(recomputed, together=together), bounds, order)
    assert_matches(ours, in_flight(THEIRS, through, bounds))


@pytest.mark.backends("cpu")  # on a GPU, a check of values ends the process
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_another_micro_batchs_selection_is_refused(order):
    right, wrong = (in_flight(THEIRS, f, order=order)["query"] for f in (through, recomputed))
    assert (wrong - right).norm() > right.norm() / 4
    with pytest.raises(NotImplementedError, match="later forward pass has replaced"):
        in_flight(OURS, recomputed, order=order)


def test_the_call_and_the_state_dict_are_megatrons():
    for method in ("__init__", "forward"):
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(k, method)).parameters.values()]
            for k in (OURS, THEIRS)
        )
        assert ours == theirs
    for kinds in ((OURS, THEIRS), (THEIRS, OURS)):
        source, target = (layers_of(kind, 2, dsa_indexer_topk_freq=2) for kind in kinds)
        for parameter in source.parameters():
            parameter.data.normal_(std=0.3)
        target.load_state_dict(source.state_dict())
        assert_same_bits(target.state_dict(), source.state_dict())
        assert_matches(results_of(target, batch_of()), results_of(source, batch_of()))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@both_forms
@both_losses
def test_no_tensor_has_a_value_for_each_pair(absorbed, sparse):
    batch = batch_of(absorbed, (0, 100, 512))
    for kind in (OURS, THEIRS):
        with LargestTensor() as largest:
            results_of(layers_of(kind, dsa_indexer_use_sparse_loss=sparse), batch)
        assert (largest.elements < 512**2 / 2) == (kind is OURS)


def test_megatron_is_not_patched():
    before = dict(vars(dsa)), dict(vars(THEIRS))
    results_of(layers_of(OURS), batch_of())
    assert (vars(dsa), vars(THEIRS)) == before
    assert dsa.DSAttention.forward.__module__ == dsa.__name__


@pytest.mark.backends("cpu")
def test_refusals():
    def refused(message, layers=None, batch=None, **overrides):
        with pytest.raises((NotImplementedError, ValueError), match=f"fulmen.megatron.*{message}"):
            results_of(layers or layers_of(OURS), batch or batch_of(), **overrides)

    def packed_with(**fields):
        batch = batch_of(bounds=BOUNDS)
        packed = batch.arguments()[1]["packed_seq_params"]
        vars(packed).update(fields)
        return {"batch": batch, "packed_seq_params": packed}

    gap = torch.zeros(2, 1, 24, 24, dtype=torch.bool)
    gap[1, 0, 20, 3] = True
    refused("attention_bias", attention_bias=torch.zeros(1))
    refused("attn_mask_type=AttnMaskType.padding", attn_mask_type=AttnMaskType.padding)
    refused("attention_mask with a gap", attn_mask_type=None, attention_mask=gap)
    refused("attention_mask should be bool", attn_mask_type=None)
    refused("attention_mask should be bool", attn_mask_type=None, attention_mask=gap.float())
    refused("attention_mask with a gap", attention_mask=gap)
    refused("attention_mask should be bool", attention_mask=gap[..., :9])
    refused("key cache", key=torch.zeros(30, 2, 6, 12))
    refused("x's 20 rows", x=torch.zeros(20, 2, 24))
    refused("got neither", value=None)
    refused("got both", up_v_weight=torch.zeros(6, 10, 16))
    refused("key should be one head", value=None, up_v_weight=torch.zeros(6, 10, 16))
    refused("local_cp_size", **packed_with(local_cp_size=1))
    refused("cu_seqlens_kv", **packed_with(cu_seqlens_kv=torch.tensor([0, 40])))
    refused("cu_seqlens_kv", **packed_with(cu_seqlens_kv=torch.tensor([0, 1, 2, 3, 4, 40])))
    refused("across pipeline stages", layers_of(OURS, 2, dsa_indexer_topk_freq=2)[1:])
