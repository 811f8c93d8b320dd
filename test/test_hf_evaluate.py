"""fulmen.hf.evaluate, against the same figures worked out by hand."""

import pytest
import torch
from fulmen import hf, indexer_topk, reference
from support import assert_same_bits
from tiny_models import random_tokens, tiny
from torch.nn.functional import cross_entropy


@torch.no_grad()
def test_the_figures():
    model, ids, layers = tiny("llama"), random_tokens(4, 32), []
    dense = model(ids, labels=ids).loss.exp()
    indexers = hf.attach(model, topk=10)
    with indexers.intercept(layers.append):
        model(ids, use_cache=False)
    kl, before = indexers.loss, {name: t.clone() for name, t in model.train().state_dict().items()}
    report = hf.evaluate(model, [ids[:1], {"input_ids": ids[1:]}])
    assert model.training and (indexers.stage, indexers.track_loss) == ("warmup", None)
    assert_same_bits(dict(model.state_dict()), before)

    assert sum(x["kl"] for x in report["layers"]) / 2 == pytest.approx(kl.item(), rel=1e-4)
    for x, found in zip(layers, report["layers"], strict=True):
        p = reference.teacher(x.attn_q, x.attn_k, attn_scale=x.attn_scale)
        near = p.triu(-5)[:, 10:].sum(2) + p[:, 10:, :4].sum(2)
        chosen = p[:, 10:].gather(2, indexer_topk(x.q, x.k, x.w, 10)[:, 10:].long()).sum(2)
        expected = chosen.mean(), near.mean(), p[:, 10:].topk(10).values.sum(2).mean()
        assert [found[key] for key in ("recall", "window", "oracle")] == pytest.approx(
            [value.item() for value in expected], rel=1e-4
        )

    indexers.stage = "sparse"
    assert report["perplexity"]["dense"] == pytest.approx(dense.item(), rel=1e-4)
    assert report["perplexity"]["sparse"] == pytest.approx(
        model.eval()(ids, labels=ids).loss.exp().item(), rel=1e-4
    )
    distance = report["retrieval"]["distances"][-1]
    probe = torch.cat([ids[:, :24], ids[:, 24 - distance : 32 - distance]], 1)
    loss = cross_entropy(model(probe).logits[:, 24:-1].flatten(0, 1), probe[:, 25:].flatten())
    assert report["retrieval"]["sparse"][-1] == pytest.approx(loss.item(), rel=1e-4)


def test_padding_and_packing_change_nothing():
    model, a, b = tiny("llama"), random_tokens(1, 20), random_tokens(1, 13)
    hf.attach(model, topk=6)
    padded = torch.cat([a, torch.nn.functional.pad(b, (7, 0))])
    positions = torch.cat([torch.arange(20), torch.arange(13)])[None]
    forms = (
        [a, b],
        [{"input_ids": padded, "attention_mask": padded > 0}],
        [{"input_ids": torch.cat([a, b], 1), "position_ids": positions}],
    )
    first, *others = (hf.evaluate(model, form, parts=["recall", "perplexity"]) for form in forms)
    for other in others:
        assert all(
            other[key] == pytest.approx(first[key], rel=1e-4) for key in ("recall", "perplexity")
        )


def test_bad_arguments():
    hf.attach(model := tiny("llama"))
    with pytest.raises(ValueError, match="batches should hold token ids"):
        hf.evaluate(model, [])
    with pytest.raises(ValueError, match="parts should be among"):
        hf.evaluate(model, [random_tokens()], parts="recall")
