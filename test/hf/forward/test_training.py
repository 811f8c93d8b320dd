"""fulmen.hf: the loss and its gradients, in a plain loop and in Trainer."""

import threading
from contextlib import nullcontext
from pathlib import Path

import fulmen
import pytest
import torch
import transformers
from fulmen import hf, reference
from fulmen.hf._forward import layer_losses
from support import assert_close
from tiny_models import random_tokens, tiny

some_families = pytest.mark.parametrize(
    "family", ["gpt2", "mistral", "deepseek_v32", "glm_moe_dsa"]
)
both_stages = pytest.mark.parametrize("stage", ["warmup", "sparse"])
pytestmark = [pytest.mark.models, pytest.mark.usefixtures("backend")]
CLOSE = {"rtol": 1e-3, "atol": 1e-5}


def attached(family, stage):
    model = tiny(family).train()
    kept = {"keep_first": 1, "keep_last": 2} if family == "gpt2" else {}
    return model, hf.attach(model, topk=5, stage=stage, **kept)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@some_families
@both_stages
def test_the_loss_and_its_gradients_are_the_references(family, stage):
    (model, indexers), ids, layers = attached(family, stage), random_tokens(), []
    with indexers.intercept(layers.append):
        model(ids, use_cache=False)
    indexers.loss.backward()
    assert all(("indexer" in name) == (p.grad is not None) for name, p in model.named_parameters())

    # The same layers' inputs, from a pass that has not used up the indexers' graphs.
    grads, layers = [p.grad for p in indexers.parameters()], []
    with pytest.MonkeyPatch.context() as patch, indexers.intercept(layers.append):
        patch.setattr(layer_losses, "indexer_loss", lambda index, *_, **__: index[0].sum() * 0)
        actual = indexers.loss
        model(ids, use_cache=False)
    losses = []
    for x in layers:
        mask, options = {"key_range": x.key_range}, {"attn_scale": x.attn_scale}
        if stage == "sparse":
            mask = {"indices": reference.indexer_topk(*x[1:4], 5, **mask, **x.topk_options)}
        if indexers.loss_skips_last:  # a row weighs as much as its attention to the far keys
            ranges = fulmen.key_ranges(20) if x.key_range is None else x.key_range
            far = ranges.long().clone()
            far[..., 0] += (ranges.diff()[..., 0] // 4).clamp(max=indexers.keep_first)
            far[..., 1] -= (ranges.diff()[..., 0] // 2).clamp(max=indexers.loss_skips_last)
            no_values, scale = x.attn_k[..., :0], {"scale": x.attn_scale}
            attend = reference.sparse_attention if stage == "sparse" else reference.attention
            lse = attend(x.attn_q, x.attn_k, no_values, **scale, **mask)[1].detach()
            mask["key_range"] = far
            far_lse = attend(x.attn_q, x.attn_k, no_values, **scale, **mask)[1].detach()
            options |= {"attn_lse": lse, "row_weight": (far_lse - lse).exp().mean(1)}
        loss = reference.indexer_kl_loss(*x[1:6], **options, **mask, reduction="sum")
        losses.append(loss / ids.numel())
    expected = torch.stack(losses).mean()
    assert_close(actual, expected, **CLOSE)
    assert_close(grads, torch.autograd.grad(expected, list(indexers.parameters())), **CLOSE)


@some_families
def test_the_models_loss_includes_it_in_training_mode_only(family):
    (model, indexers), ids = attached(family, "sparse"), random_tokens()
    plain = model.eval()(ids, labels=ids).loss
    plain.backward()
    assert not any("indexer" in name for name in gradients(model))
    indexers.loss_weight = 3
    assert_close(model.train()(ids, labels=ids).loss, plain + 3 * indexers.loss)
    assert_close(model(ids, labels=ids, return_dict=False)[0], plain + 3 * indexers.loss)


@some_families
@both_stages
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(family, stage, reentrant):
    results, ids = [], random_tokens()
    for checkpointed in (False, True):
        model, _ = attached(family, stage)
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        # Two passes before one backward pass: each recomputation must find its own.
        loss = sum(model(x, labels=x, use_cache=False).loss for x in (ids, ids[:, 7:]))
        loss.backward()
        results.append((loss, gradients(model)))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("family", ["gpt2", "llama", "deepseek_v32"])
@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_bf16_is_close_to_fp32(family, how):
    results = []
    for narrow in (False, True):
        model = tiny(family, initializer_range=0.1)
        indexers = hf.attach(
            model.bfloat16() if narrow and how == "weights" else model, stage="warmup"
        )
        with torch.autocast(
            model.device.type, torch.bfloat16, enabled=narrow and how == "autocast"
        ):
            model(random_tokens())
        indexers.loss.backward()
        grads = torch.cat([p.grad.flatten().float() for p in indexers.parameters()])
        results.append((indexers.loss, grads))
    (loss, grads), (narrow_loss, narrow_grads) = results
    assert_close(narrow_loss, loss, rtol=0.05, atol=0)
    assert 0 < (narrow_grads - grads).norm() < 0.25 * grads.norm()


@both_stages
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.backends("cpu")
def test_trainer_with_accumulation_and_checkpointing(tmp_path, family, stage):
    ids = random_tokens(4)
    ids[0, 5:], ids[3, 15:] = 0, 0
    # A micro-batch weighs by its labels, so each has labels on the same share of its tokens.
    labelled = (ids > 0) & (torch.arange(20) % 5 > 0)
    data = [
        {"input_ids": x, "attention_mask": x > 0, "labels": x.where(some, -100)}
        for x, some in zip(ids, labelled, strict=True)
    ]
    steps = []
    for batch in (4, 1):
        model, indexers = attached(family, stage)
        model.requires_grad_(stage == "sparse")
        before = [p.detach().clone() for p in indexers.requires_grad_().parameters()]
        settings = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=4 // batch,
            activation_checkpointing=batch == 1,
            max_steps=1,
            optim="sgd",
            learning_rate=100,  # new indexers have small gradients
            max_grad_norm=0,
            use_cpu=True,
            disable_tqdm=True,
        )
        transformers.Trainer(model, settings, train_dataset=data).train()
        steps.append([p - old for p, old in zip(indexers.parameters(), before, strict=True)])
    assert all(step.abs().max() > 1e-4 for step in steps[0])
    assert_close(*steps, **CLOSE)


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_ddp_averages_the_gradients(group):
    ids, results = random_tokens(), []
    for parallel in (False, True):
        model, _ = attached("llama", "sparse")
        if parallel:
            wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
            wrapped(own := ids[group.rank(), None], labels=own).loss.backward()
        else:
            model(ids, labels=ids).loss.backward()
        results.append(gradients(model))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("family", "name"), [("gpt2", "attn_pdrop"), ("gpt_oss", "attention_dropout")]
)
def test_attention_dropout_acts_where_the_model_trains_and_spares_the_teacher(family, name, stage):
    ids, one_layer = random_tokens(), {"num_hidden_layers": 1}
    ids[1, :4] = 0

    def run(rate, frozen=False):
        model = tiny(family, **one_layer, **{name: rate}).train().requires_grad_(not frozen)
        indexers = hf.attach(model, topk=5, stage=stage)
        return model(ids, attention_mask=(ids > 0).long()).logits, indexers.loss

    plain, dropped = run(0.0), run(0.5)
    assert not torch.allclose(dropped[0], plain[0], atol=1e-2) and dropped[1] == plain[1]
    assert_close(run(1e-9), plain, **CLOSE)
    assert torch.equal(run(0.5, frozen=True)[0], plain[0])


@pytest.mark.parametrize("shifted", [False, True])
def test_the_loss_is_the_mean_over_tokens_whatever_the_labels(shifted):
    (model, indexers), ids = attached("llama", "sparse"), random_tokens()
    labels = ids.where(torch.arange(20) % 10 == 0, -100)  # 2 count: a row's first never does
    options = {"labels": labels, "num_items_in_batch": 8}
    if shifted:
        options |= {
            "labels": ids,
            "shift_labels": labels.roll(-1).where(torch.arange(20) < 19, -100),
        }
    own = model.eval()(ids, **options).loss
    model(ids)
    mean = indexers.loss
    assert_close(model.train()(ids, **options).loss, own + mean * 2 / 8)
    assert_close(indexers.loss, mean)


def test_a_loss_that_is_added_by_hand_counts_once():
    results, ids = [], random_tokens()
    for by_hand in (False, True):
        model, indexers = attached("llama", "sparse")
        (model(ids, labels=ids).loss + (indexers.loss if by_hand else 0)).backward()
        results.append(gradients(model))
    assert_close(*results)


def test_a_second_backward_pass_by_the_other_route_is_an_error():
    (model, indexers), ids = attached("llama", "sparse"), random_tokens()
    model(ids, labels=ids).loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="would count it twice"):
        indexers.loss.backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("how", ["save_pretrained", "state_dict"])
def test_a_step_that_misses_the_indexers_is_an_error_before_it_is_saved(compiled, how, tmp_path):
    (model, indexers), ids = attached("llama", "sparse"), random_tokens()
    torch.compiler.reset()
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters())  # whose decay moves weights on zeros too
    save = model.state_dict if how == "state_dict" else lambda: model.save_pretrained(tmp_path)
    call(ids).logits.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="no gradient. Call fulmen.hf.prepare"):
        save()
    assert not list(tmp_path.iterdir())
    (call(ids).logits.sum() + indexers.loss).backward()
    optimizer.step()
    save()


def test_a_compiled_loss_of_the_indexers_leaves_the_model_without_gradients():
    (model, indexers), ids = attached("llama", "sparse"), random_tokens()
    torch.compiler.reset()
    torch.compile(model, backend="aot_eager", fullgraph=True)(ids)
    indexers.loss.backward()
    assert all(("indexer" in name) == (p.grad is not None) for name, p in model.named_parameters())


@pytest.mark.parametrize("then", ["passes", "save", "compiled", "second optimizer", "by hand"])
def test_an_optimizer_that_was_made_before_attach(then, tmp_path):
    model, ids = tiny("llama").train(), random_tokens()
    optimizer = torch.optim.SGD(model.parameters())
    indexers = hf.attach(model, topk=5)
    torch.compiler.reset()
    call = torch.compile(model, backend="aot_eager") if then == "compiled" else model
    for rate in (0, 0.1):  # as a schedule begins
        call(ids, labels=ids).loss.backward()
        optimizer.step()
        if then == "second optimizer":
            torch.optim.SGD(indexers.parameters(), lr=rate).step()
        for parameter in indexers.parameters() if then == "by hand" else ():
            parameter.data -= rate * parameter.grad
    error = pytest.raises(RuntimeError, match="indexers' have not. Call fulmen.hf.prepare")
    with error if then in ("passes", "save", "compiled") else nullcontext():
        model(ids) if then == "passes" else model.save_pretrained(tmp_path)


@pytest.mark.parametrize("steps", [False, True])
def test_in_eval_mode_only_a_step_makes_it_an_error(steps, tmp_path):
    (model, _), ids = attached("llama", "sparse"), random_tokens()
    model.eval()(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1 * steps).step()
    with pytest.raises(RuntimeError, match="add indexers.loss") if steps else nullcontext():
        model.save_pretrained(tmp_path)


def test_training_only_the_output_layer_still_needs_the_indexers_optimizer(tmp_path):
    model, ids = tiny("llama").train().requires_grad_(False), random_tokens()
    optimizer = torch.optim.SGD(model.lm_head.requires_grad_().parameters())
    hf.attach(model, topk=5)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="indexers' have not"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_a_schedule_of_their_own_may_end_at_zero(compiled, tmp_path):
    with torch.device("meta"):
        model, indexers = attached("llama", "sparse")
    ids, rotary = random_tokens(), tiny("llama").model.rotary_emb
    model.to_empty(device=ids.device).load_state_dict(attached("llama", "sparse")[0].state_dict())
    model.model.rotary_emb = rotary
    torch.compiler.reset()
    call = torch.compile(model, backend="aot_eager") if compiled else model
    for rate in (0.1, 0, 0):
        call(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.model.layers[-1].mlp.parameters()).step()
        torch.optim.SGD(indexers.parameters(), rate).step()
    model.save_pretrained(tmp_path)
    assert hf.indexers_of(hf.from_pretrained(tmp_path)).is_trained()


def test_without_an_optimizer_the_next_pass_says_so():
    (model, _), ids = attached("llama", "sparse"), random_tokens()
    model(ids).logits.sum().backward()
    with pytest.raises(RuntimeError, match="no gradient. Call fulmen.hf.prepare"):
        model(ids)


@pytest.mark.parametrize("excuse", [None, "dense", "track_loss", "trained", "version 1"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_training_on_frozen_indexers_that_were_never_trained(excuse, compiled):
    (model, indexers), ids = (
        attached("llama", "dense" if excuse == "dense" else "sparse"),
        random_tokens(),
    )
    if excuse == "trained":
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(indexers.parameters(), 1).step()
    if excuse == "version 1":
        hf.load(model, Path(__file__).parents[2] / "indexers_v1")
    indexers.requires_grad_(False).track_loss = False if excuse == "track_loss" else None
    torch.compiler.reset()
    call = torch.compile(model, backend="aot_eager") if compiled else model
    call(ids, labels=ids).loss.backward()
    error = pytest.raises(RuntimeError, match="never trained. Call fulmen.hf.prepare")
    torch.optim.SGD(model.parameters()).step()
    with nullcontext() if excuse else error:
        model.state_dict()


@pytest.mark.backends("cpu")
def test_each_thread_has_its_own_loss():
    model, indexers = attached("llama", "sparse")
    batches, results, both = [random_tokens(2, 20), random_tokens(1, 15)], {}, threading.Barrier(2)
    expected = [(model(ids, labels=ids).loss, indexers.loss) for ids in batches]

    @model.lm_head.register_forward_pre_hook
    def meet(*_):
        both.wait(30)

    def run(i):
        results[i] = model(batches[i], labels=batches[i]).loss, indexers.loss

    threads = [threading.Thread(target=run, args=[i]) for i in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_close([results[0], results[1]], expected)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@both_stages
def test_gaps_in_a_row_change_no_gradient(family, stage):
    results, ids = [], random_tokens(1, 14)
    for tokens in (ids, torch.cat([ids[:, :6], ids[:, :3] * 0, ids[:, 6:]], 1)):
        model = tiny(family, **{"sliding_window": 99} if family == "gpt_oss" else {}).train()
        indexers, mask = (
            hf.attach(model, topk=8, block_size=2, keep_last=4, stage=stage),
            tokens > 0,
        )
        logits = model(tokens, attention_mask=mask, position_ids=mask.cumsum(1) - 1).logits
        (logits[mask].square().mean() + indexers.loss).backward()
        results.append((indexers.loss, gradients(model)))
    assert_close(*results, **CLOSE)


def test_without_track_loss_no_teacher_runs(monkeypatch):
    (model, indexers), ids = attached("llama", "sparse"), random_tokens()
    indexers.track_loss = False
    monkeypatch.setattr(layer_losses, "indexer_loss", None)
    model(ids, labels=ids).loss.backward()
    assert indexers.loss is None and not any("indexer" in name for name in gradients(model))


@pytest.mark.parametrize(
    ("family", "stage", "form"),
    [
        ("llama", "dense", "plain"),
        ("gpt2", "warmup", "padded"),
        ("mistral", "sparse", "packed"),
        ("glm_moe_dsa", "sparse", "padded"),
    ],
)
@pytest.mark.slow
def test_a_compiled_model_is_one_graph(family, stage, form):
    ids, results = random_tokens(), []
    mask = (torch.arange(20) >= torch.tensor([[0], [6]])).long()
    options = {
        "padded": {"attention_mask": mask},
        "packed": {"position_ids": torch.arange(20)[None] % 13},
    }.get(form, {})
    for compiled in (False, True):
        torch.compiler.reset()
        model, indexers = attached(family, stage)
        model.loss_type = "ForCausalLM"  # or else GPT-2 logs a warning, which is a graph break
        call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        loss = call(ids, labels=ids, use_cache=False, **options).loss
        loss.backward()
        assert hf.indexers_of(call) is indexers
        results.append((loss, indexers.loss, gradients(model)))
    assert_close(*results, **CLOSE)
