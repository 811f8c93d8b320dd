"""The indexer's errors, graphs and FLOP counts."""

import fulmen
import pytest
import torch
from expecttest import assert_expected_inline
from operator_table import attention, cann_bsnd, cann_tnd, with_teacher
from support import indexer_inputs, message_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode


def lines(function, good, changes):
    return "\n".join(message_of(function, **good | change) for change in changes)


def loss_arguments():
    names = ("q", "k", "w", "attn_q", "attn_k")
    return dict(zip(names, with_teacher(6, torch.float32)[0], strict=True)) | {"attn_scale": 0.5}


def test_loss_errors():
    good, ranges = loss_arguments(), fulmen.key_ranges(6)
    changes = [
        {"q": good["q"][0]},
        {"k": good["k"][..., :3]},
        {"w": good["w"][:1]},
        {"q": good["q"].long()},
        {"k": good["k"].half()},
        {"w": good["w"].half()},
        {"attn_q": good["attn_q"][:, :5]},
        {"attn_k": good["attn_k"][:, :6]},
        {"attn_q": good["attn_q"][:, :, :3]},
        {"attn_k": good["attn_k"][:, :, :0]},
        {"attn_k": good["attn_k"].double()},
        {"attn_scale": float("nan")},
        {"attn_lse": torch.zeros(2, 6, 4)},
        {"attn_lse": torch.zeros(2, 4, 6).half()},
        {"key_range": ranges[:5]},
        {"key_range": ranges.expand(3, 6, 2)},
        {"key_range": ranges.float()},
        {"key_range": ranges, "causal": True},
        {"indices": ranges},
        {"indices": torch.zeros(2, 6, 3)},
        {"reduction": "batchmean"},
    ]
    assert_expected_inline(
        lines(fulmen.indexer_kl_loss, good, changes),
        """\
fulmen.indexer_kl_loss: q should have shape [B,Sq,H,D], got [6, 3, 4]
fulmen.indexer_kl_loss: k should have shape [B,Sk,D] = [2, *, 4], got [2, 7, 3]
fulmen.indexer_kl_loss: w should have shape [B,Sq,H] = [2, 6, 3], got [1, 6, 3]
fulmen.indexer_kl_loss: q should be bfloat16, float16, float32 or float64, got int64
fulmen.indexer_kl_loss: k should be float32, got float16
fulmen.indexer_kl_loss: w should be float32, got float16
fulmen.indexer_kl_loss: attn_q should have shape [B,Sq,Ha,Da] = [2, 6, *, *], got [2, 5, 4, 5]
fulmen.indexer_kl_loss: attn_k should have shape [B,Sk,Hkv,Da] = [2, 7, *, 5], got [2, 6, 2, 5]
fulmen.indexer_kl_loss: attn_k's heads should divide attn_q's 3, got 2
fulmen.indexer_kl_loss: attn_k's heads should divide attn_q's 4, got 0
fulmen.indexer_kl_loss: attn_k should be float32, got float64
fulmen.indexer_kl_loss: attn_scale should be finite, got nan
fulmen.indexer_kl_loss: attn_lse should have shape [B,Ha,Sq] = [2, 4, 6], got [2, 6, 4]
fulmen.indexer_kl_loss: attn_lse should be float32 or float64, got float16
fulmen.indexer_kl_loss: key_range should have shape [B,Sq,2] or [Sq,2] = [6, 2], got [5, 2]
fulmen.indexer_kl_loss: key_range should have shape [B,Sq,2] = [2, 6, 2], got [3, 6, 2]
fulmen.indexer_kl_loss: key_range should be int32 or int64, got float32
fulmen.indexer_kl_loss: only one of key_range and causal should be given, got both
fulmen.indexer_kl_loss: indices should have shape [B,Sq,K] = [2, 6, *], got [6, 2]
fulmen.indexer_kl_loss: indices should be int32 or int64, got float32
fulmen.indexer_kl_loss: reduction should be 'mean', 'sum' or 'none', got 'batchmean'""",
    )


def test_attention_errors():
    arguments, sink = attention(6, torch.float32)
    good = dict(zip(("q", "k", "v", "indices"), arguments, strict=True)) | sink | {"scale": 0.5}
    changes = [
        {"k": good["k"][..., :2]},
        {"v": good["v"][:, :, :1]},
        {"v": good["v"].half()},
        {"q": good["q"][:, :, :3]},
        {"indices": good["indices"][0]},
        {"indices": good["indices"].short()},
        {"sink": good["sink"][:2]},
        {"scale": float("inf")},
    ]
    assert_expected_inline(
        lines(fulmen.sparse_attention, good, changes),
        """\
fulmen.sparse_attention: k should have shape [B,Sk,Hkv,Da] = [2, *, *, 3], got [2, 7, 2, 2]
fulmen.sparse_attention: v should have shape [B,Sk,Hkv,Dv] = [2, 7, 2, *], got [2, 7, 1, 3]
fulmen.sparse_attention: v should be float32, got float16
fulmen.sparse_attention: k's heads should divide q's 3, got 2
fulmen.sparse_attention: indices should have shape [B,Sq,K] = [2, 6, *], got [6, 5]
fulmen.sparse_attention: indices should be int32 or int64, got int16
fulmen.sparse_attention: sink should have shape [Ha] = [4], got [2]
fulmen.sparse_attention: scale should be finite, got inf""",
    )


def test_target_and_topk_errors():
    q, k, w = indexer_inputs(1, 2, 3, 1, 1)
    messages = [
        message_of(fulmen.indexer_kl_loss_from_target, q, k, w, torch.zeros(1, 3, 2)),
        message_of(fulmen.indexer_topk, q, k, w, -1),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
fulmen.indexer_kl_loss_from_target: target should have shape [B,Sq,Sk] = [1, 2, 3], got [1, 3, 2]
fulmen.indexer_topk: topk should be at least 0, got -1""",
    )


def test_topk_takes_as_many_keys_as_int32_can_name():
    q, k, w = indexer_inputs(1, 1, 1, 1, 1)
    last = torch.tensor([[2**31 - 5, 2**31]])
    indices = fulmen.indexer_topk(q, k.expand(1, 2**31 - 1, 1), w, 2, key_range=last)
    assert indices.flatten().tolist() == [2**31 - 5, 2**31 - 4]
    with pytest.raises(RuntimeError, match=r"k should have fewer than 2\^31 keys"):
        fulmen.indexer_topk(q, k.expand(1, 2**31, 1), w, 2, key_range=last)


def test_a_tensor_on_another_device():
    q, k, w = indexer_inputs(1, 2, 3, 1, 1)
    with pytest.raises(RuntimeError, match="k should be on q's device, cpu, got meta"):
        fulmen.indexer_lse(q, k.to("meta"), w)


def test_a_workspace_that_cannot_exist_is_refused():
    q, k, w = indexer_inputs(1, 100, 1, 1, 2)
    with pytest.raises(RuntimeError, match="fulmen.* too large"):
        fulmen.indexer_lse(q, k.expand(1, 2**61, 2), w)


def test_cann_errors():
    names = ("q", "k", "w", "attn_softmax_l1_norm", "softmax_lse")
    good = dict(zip(names, cann_bsnd(6, torch.float32)[0], strict=True))
    arguments, offsets = cann_tnd(6, torch.float32)
    packed = dict(zip(names, arguments, strict=True)) | {"layout_q": "TND", "layout_k": "TND"}
    changes = [
        {"layout_q": "BNSD"},
        {"layout_k": "TND"},
        {"k": good["k"].expand(-1, -1, 2, -1)},
        {"softmax_lse": good["softmax_lse"].mT},
        {"mask_mode": 2},
        {"cmp_ratio": 0},
        {"cmp_ratio": 2**31},
        {"seqused_k": torch.tensor([1, 2, 3])},
        offsets,
        packed,
        packed | offsets | {"cu_seqlens_k": torch.tensor([0, 7])},
    ]
    assert_expected_inline(
        lines(fulmen.dense_lightning_indexer_kl_loss_grad, good, changes),
        """\
fulmen.dense_lightning_indexer_kl_loss_grad: layout_q should be 'BSND' or 'TND', got 'BNSD'
fulmen.dense_lightning_indexer_kl_loss_grad: layout_k should be layout_q, 'BSND', got 'TND'
fulmen.dense_lightning_indexer_kl_loss_grad: k should have shape [B,S2,1,D] = [2, *, 1, 4], got [2, 7, 2, 4]
fulmen.dense_lightning_indexer_kl_loss_grad: softmax_lse should have shape [B,1,S1] = [2, 1, 6], got [2, 6, 1]
fulmen.dense_lightning_indexer_kl_loss_grad: mask_mode should be 0 or 3, got 2
fulmen.dense_lightning_indexer_kl_loss_grad: cmp_ratio should lie in [1, 2^31), got 0
fulmen.dense_lightning_indexer_kl_loss_grad: cmp_ratio should lie in [1, 2^31), got 2147483648
fulmen.dense_lightning_indexer_kl_loss_grad: seqused_k should have shape [B] = [2], got [3]
fulmen.dense_lightning_indexer_kl_loss_grad: cu_seqlens_q and cu_seqlens_k should be None in layout 'BSND', got a tensor
fulmen.dense_lightning_indexer_kl_loss_grad: layout 'TND' should come with cu_seqlens_q and cu_seqlens_k, got None
fulmen.dense_lightning_indexer_kl_loss_grad: cu_seqlens_k should have shape [B+1] = [3], got [2]""",
    )


def test_a_reduced_loss_runs_its_stages_once():
    def step(reduction):
        def gradient(q, *rest):
            loss = fulmen.indexer_kl_loss(q, *rest, attn_scale=0.5, reduction=reduction)
            return torch.autograd.grad(loss.sum(), q)

        q, *rest = with_teacher(6, torch.float32)[0]
        graph = make_fx(gradient)(q.requires_grad_(), *rest).graph
        return " ".join(str(n.target) for n in graph.nodes if str(n.target).startswith("fulmen"))

    assert_expected_inline(
        step("mean"), """fulmen._indexer_kl_loss.default fulmen._scale_saved_gradients.default"""
    )
    assert_expected_inline(
        step("none"), """fulmen._indexer_kl_loss.default fulmen._indexer_kl_loss_backward.default"""
    )


def test_flop_counter():
    arguments = loss_arguments()
    arguments["q"].requires_grad_()
    pairs, indexer, teacher = 2 * sum(range(2, 8)), 2 * 3 * 4, 2 * 4 * 5

    def count(function):
        with FlopCounterMode(display=False) as counter:
            function()
        return counter.get_total_flops()

    def loss(**options):
        return lambda: fulmen.indexer_kl_loss(**arguments, **options).sum().backward()

    assert count(loss()) == pairs * (teacher + 3 * indexer)
    assert count(loss(reduction="none")) == pairs * (2 * teacher + 4 * indexer)
    q, k, w = (arguments[name] for name in "qkw")
    assert count(lambda: fulmen.indexer_topk(q, k, w, 2)) == pairs * indexer
    assert count(lambda: fulmen.indexer_scores(q, k, w, causal=False)) == 2 * 6 * 7 * indexer
    indices, teacher_q, teacher_k = (
        torch.zeros(2, 6, 3).int(),
        arguments["attn_q"],
        arguments["attn_k"],
    )
    assert count(loss(indices=indices)) == 36 * (teacher + 3 * indexer)
    attend = fulmen.sparse_attention
    assert (
        count(lambda: attend(teacher_q, teacher_k, teacher_k, indices, scale=1.0))
        == 36 * 2 * teacher
    )
