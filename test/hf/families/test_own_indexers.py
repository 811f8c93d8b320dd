"""Every family that has indexers of its own passes the same checks, against the stock model."""

import copy
import re
from pathlib import Path

import pytest
import torch
from fulmen import hf
from fulmen.hf._families import FAMILIES
from stock_losses import stock_loss
from support import assert_close
from tiny_models import CONFIGS, random_tokens, tiny
from torch.utils._python_dispatch import TorchDispatchMode

every_family = pytest.mark.parametrize(
    "family", [name if name in CONFIGS else f"{name}_text" for name in FAMILIES]
)
pytestmark = [every_family, pytest.mark.models, pytest.mark.usefixtures("backend")]
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def stock(family):
    """No parameter stays at a start, such as 0 or 1, that would hide a mistake."""
    model = tiny(family)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def padded(length=26):
    ids = random_tokens(2, length)
    ids[1, :5] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def test_the_manual_lists_it(family):
    page = (Path(__file__).parents[3] / "docs" / "transformers.md").read_text("utf-8")
    table = page.partition("## Models")[2].partition("\n\n|")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in table.splitlines()[2:]))
    assert family.removesuffix("_text") in listed and set(listed) == set(FAMILIES)


@torch.no_grad()
def test_the_sparse_stage_gives_the_stock_logits(family):
    model, batch, ids = stock(family), padded(), random_tokens(2, 26)
    real = batch["attention_mask"].bool()
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}

    def results():
        generated = model.generate(**batch, **options).logits
        return model(ids, use_cache=False).logits, model(**batch).logits[real], generated

    expected, cache = results(), model(ids[:, :19]).past_key_values
    indexers = hf.attach(model)
    assert_close(results(), expected, **CLOSE)
    assert_close(model(ids[:, 19:], cache=cache).logits, expected[0][:, 19:], **CLOSE)
    static = model.generate(**batch, **options, cache_implementation="static").logits
    assert_close(static, expected[2], **CLOSE)
    indexers.stage = "dense"
    assert not torch.allclose(model(ids).logits, expected[0], **CLOSE)


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_the_gradients_are_those_of_a_plain_loss(family, stage):
    model, ids = stock(family), random_tokens(2, 26)
    twin = copy.deepcopy(model)
    expected = stock_loss(twin, ids, stage)
    expected.backward()
    indexers = hf.attach(model, stage=stage)
    model(ids)
    indexers.loss.backward()
    assert_close(indexers.loss, expected, **CLOSE)
    gradients = [
        {name: p.grad for name, p in each.named_parameters() if p.grad is not None}
        for each in (model, twin)
    ]
    assert len(gradients[0]) == len(list(indexers.parameters()))
    # Some gradients, such as that of a bias that moves a row's scores alike, are only rounding.
    scale = max(g.abs().max() for g in gradients[1].values())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5 * scale)


def test_padding_does_not_change_the_loss(family):
    model, batch = stock(family), padded(29)
    indexers, alone = hf.attach(model, stage="warmup"), 0
    for ids in (batch["input_ids"][:1], batch["input_ids"][1:, 5:]):
        model(ids)
        alone += indexers.loss * ids.numel()
    model(**batch, position_ids=(batch["attention_mask"].cumsum(1) - 1).clamp_min(0))
    assert_close(indexers.loss * 53, alone, **CLOSE)


def test_a_warm_up_raises_recall_and_plain_transformers_opens_the_result(family, tmp_path):
    model, ids = stock(family).requires_grad_(False), random_tokens(2, 26)
    indexers = hf.attach(model, stage="warmup").requires_grad_()
    before = hf.evaluate(model, [ids], parts=["recall"])["recall"]["trained"]
    optimizer = torch.optim.Adam(indexers.parameters(), 0.02)
    for _ in range(12):
        model(ids, use_cache=False)
        indexers.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    recall = hf.evaluate(model, [ids], parts=["recall"])["recall"]
    assert before + 0.02 < recall["trained"] <= recall["oracle"]

    indexers.stage, indexers.topk = "sparse", 2 * indexers.topk
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        for reopened in (type(model).from_pretrained(tmp_path), hf.from_pretrained(tmp_path)):
            assert_close(reopened(ids).logits, model(ids).logits, **CLOSE)


def test_no_stage_builds_a_table_of_queries_by_keys(family):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            for t in torch.utils._pytree.tree_leaves(result):
                if isinstance(t, torch.Tensor):
                    self.size = max(self.size, t.untyped_storage().nbytes() // t.element_size())
            return result

    model, sizes = tiny(family, vocab_size=32, max_position_embeddings=2048), []
    indexers = hf.attach(model)
    for length in (512, 1024):
        with Largest() as largest:
            for indexers.stage in ("warmup", "sparse"):
                ids = torch.randint(1, 32, (1, length))
                model.train()(ids, labels=ids, use_cache=False).loss.backward()
        sizes.append(largest.size)
    assert sizes[1] < 2.05 * sizes[0]


def test_replay_gives_the_rollouts_log_probabilities(family):
    model, batch = stock(family), padded(14)
    indexers = hf.attach(model)
    options = {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    with indexers.record() as selections:
        rollout = model.generate(**batch, **options)
    with torch.no_grad():
        for parameter in indexers.parameters():
            parameter.add_(torch.randn_like(parameter))

    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 9), value=1)
    inputs = {"input_ids": rollout.sequences, "attention_mask": mask}
    inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)
    expected = torch.stack(rollout.logits, 1)
    assert not torch.allclose(model(**inputs).logits[:, 13:-1], expected, **CLOSE)
    with indexers.replay(selections):
        assert_close(model(**inputs).logits[:, 13:-1], expected, **CLOSE)
    with indexers.replay(selections[1:]):
        second = {key: t[1:] for key, t in inputs.items()}
        assert_close(model(**second).logits[:, 13:-1], expected[1:], **CLOSE)
