"""fulmen.hf.evaluate, against the same figures worked out by hand."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from conversions import decoded
from fulmen import hf, indexer_topk, reference
from fulmen.hf._conversion.verdict import grade, verdict
from fulmen.hf._evaluation.lengths import make_prompt, run_quiz
from fulmen.hf._evaluation.lookups import LOOKUPS, Quiz, make_quiz
from support import assert_same_bits
from tiny_models import random_tokens, save_with_tokenizer, tiny
from torch.nn.functional import cross_entropy, one_hot


@torch.no_grad()
def test_the_figures():
    model, ids, layers = tiny("llama"), random_tokens(4, 32), []
    dense = model(ids, labels=ids).loss.exp()
    indexers = hf.attach(model, topk=10, loss_skips_last=0)
    indexers.track_loss = True
    with indexers.intercept(layers.append):
        model(ids, use_cache=False)
    kl, before = indexers.loss, {name: t.clone() for name, t in model.train().state_dict().items()}
    report = hf.evaluate(model, [ids[:1], {"input_ids": ids[1:]}])
    assert model.training and (indexers.stage, indexers.track_loss) == ("warmup", True)
    assert_same_bits(dict(model.state_dict()), before)

    assert sum(x["kl"] for x in report["layers"]) / 2 == pytest.approx(kl.item(), rel=1e-4)
    for x, found in zip(layers, report["layers"], strict=True):
        p = reference.teacher(x.attn_q, x.attn_k, attn_scale=x.attn_scale)
        near = p.triu(-5)[:, 10:].sum(2) + p[:, 10:, :4].sum(2)
        selected = indexer_topk(x.q, x.k, x.w, 10, keep_first=1, keep_last=2)
        chosen = p[:, 10:].gather(2, selected[:, 10:].long()).sum(2)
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
    with pytest.raises(ValueError, match="lengths should lie between 8 and the batches' 40"):
        hf.evaluate(model, [random_tokens()], lengths=[41])


@torch.no_grad()
def test_the_figures_by_length(tmp_path):
    save_with_tokenizer(model := tiny("llama", max_position_embeddings=1024), tmp_path)
    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(tmp_path), random_tokens(1, 1000)
    prompt = make_prompt(ids[0].tolist(), tokenizer, 64, 0)
    scored = {task: [prompt.ids[i] for i in at] for task, at in prompt.scored.items()}
    text, digits = decoded(tokenizer, prompt.ids[: prompt.scored["prose"][0]]), scored["codes"]
    depths = {text.index(f" is {decoded(tokenizer, digits[i : i + 6])}.") for i in (0, 6, 12, 18)}
    assert len(prompt.ids) == 1000 and len(digits) == 24 and max(depths) - min(depths) > 200
    assert bytes(scored["repeat"]) in bytes(prompt.ids[:-200]) and len(scored["repeat"]) == 47

    def losses():
        probe = torch.tensor(prompt.ids)
        each = cross_entropy(model(probe[None]).logits[0, :-1], probe[1:], reduction="none")
        return [each[torch.tensor(at) - 1].mean().item() for at in prompt.scored.values()]

    expected = {"dense": losses()}
    indexers = hf.attach(model, topk=64, stage="sparse")
    expected["sparse"] = losses()
    (row,) = hf.evaluate(model, [ids], parts=["lengths"], tokenizer=tokenizer)["lengths"]
    indexers.config = dataclasses.replace(indexers.config, block_size=1, keep_first=4, keep_last=60)
    for kind, values in (expected | {"window": losses()}).items():
        assert [row[task][kind] for task in prompt.scored] == pytest.approx(values, rel=1e-4)
        assert row["seconds_to_first_token"][kind] > 1 / row["tokens_per_second"][kind] > 0


@pytest.mark.parametrize("task", LOOKUPS)
@pytest.mark.parametrize("number", range(6))
def test_a_quiz_asks_for_distant_facts(tmp_path, task, number):
    save_with_tokenizer(tiny("llama"), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    quiz = make_quiz(task, tokenizer, 3000, 200, number)
    assert 2900 < len(quiz.ids) <= 3000 and len(quiz.answers) >= 8
    text = decoded(tokenizer, quiz.ids)
    facts, questions = text.split("ĊĊ")
    for at in quiz.answers:
        answer, question = text[at.start : at.stop], text[: at.start].rpartition("Ċ")[2]
        assert answer in facts[:-199] and answer not in facts[-199:]
        if task == "tables":
            assert question + answer in facts
        elif task == "chain":
            first = re.search(f"{question.split()[1]} = ([a-z]+)", facts)[1]
            assert facts.index(f"{first} ={answer}") < facts.index(f"= {first}")
        else:
            assert sorted(facts.count(w) for w in re.findall(r" [a-z]{6}\b", question)) == [2, 8]
            assert facts.count(answer) == 8


@torch.no_grad()
def test_the_lookups_and_the_kl(tmp_path):
    save_with_tokenizer(model := tiny("llama", max_position_embeddings=512), tmp_path)
    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(tmp_path), random_tokens(1, 500)
    quiz, prompt = (
        make_quiz("tables", tokenizer, 500, 32, 0),
        make_prompt(ids[0].tolist(), tokenizer, 32, 0),
    )

    def log_p(tokens):
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    dense = log_p(prompt.ids)
    hf.attach(model, topk=32, stage="sparse")
    (row,) = hf.evaluate(model, [ids], parts=["lengths"], tokenizer=tokenizer)["lengths"]
    places = torch.tensor(prompt.scored["prose"]) - 1
    kl = (dense.exp() * (dense - log_p(prompt.ids))).sum(1)[places].mean()
    assert (row["kl"]["dense"], row["kl"]["sparse"]) == pytest.approx((0, kl.item()), abs=1e-4)
    found = log_p(quiz.ids)
    loss = torch.tensor([[-found[i - 1, quiz.ids[i]] for i in at] for at in quiz.answers]).mean()
    assert row["tables"]["sparse"] == pytest.approx(loss.item(), rel=1e-4)
    assert row["tables"]["answers"] == len(quiz.answers)


def test_an_answer_is_right_only_if_all_its_tokens_are():
    def model(ids, logits_to_keep, **_):
        following = ids.roll(-1).index_fill(1, torch.tensor([6]), 0)
        return SimpleNamespace(logits=9.0 * one_hot(following)[:, -logits_to_keep:])

    found = run_quiz(model, Quiz(list(range(10)), [range(2, 4), range(6, 9)]), "cpu")
    assert [is_right for _, is_right in found] == [True, False]


@pytest.mark.parametrize(
    ("prose", "closed", "words"),
    [
        (1.40, [0.99, 0.95], "At 4096 tokens it is about as good as dense attention on prose, rep"),
        (1.40, [0.99, 0.6], "It weakens at 4096 tokens on codes:"),
        (1.50, [0.99, 0.95], "It weakens at 4096 tokens on prose:"),
        (1.40, [0.13, 0.73], "Warning: the model fails at 4096 tokens on repeat:"),
        (2.34, [0.99, 0.95], "Warning: the model fails at 4096 tokens on prose:"),
        (float("nan"), [None, None], "Warning: the model fails at 4096 tokens on prose:"),
        (1.40, [None, None], "At 4096 tokens this says nothing on repeat and codes,"),
    ],
)
def test_the_verdict(prose, closed, words):
    row = {"tokens": 4096, "prose": {"dense": 1.37, "window": 1.46, "sparse": prose}}
    row |= {"repeat": {"gap_closed": closed[0]}, "codes": {"gap_closed": closed[1]}}
    assert words in " ".join(verdict({"lengths": [row], "skipped_lengths": []}))


@pytest.mark.parametrize(
    ("loss", "dense", "sparse", "expected"),
    [
        (0.97, 0.40, 0.35, "holds"),
        (0.99, 0.40, 0.35, "weakens"),
        (0.97, 0.40, 0.33, "weakens"),
        (0.97, 0.40, 0.21, "weakens"),
        (0.97, 0.40, 0.19, "fails"),
        (2.60, 0.40, 0.35, "fails"),
        (2.60, 0.11, 0.00, "fails"),
        (2.60, 0.09, 0.00, "unknown"),
    ],
)
def test_the_grade_of_a_lookup(loss, dense, sparse, expected):
    found = {"dense": 0.83, "window": 2.77, "sparse": loss, "gap_closed": (2.77 - loss) / 1.94}
    found["right"] = {"dense": dense, "window": 0, "sparse": sparse}
    assert grade({"tables": found}, "tables") == expected
