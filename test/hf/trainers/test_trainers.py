"""prepare(), on the real Trainer, TRL and PEFT."""

import warnings

import datasets
import peft
import pytest
import torch
import transformers
import trl
from fulmen import hf
from fulmen.hf._trainers.long_range import LongRange
from support import assert_close, assert_same_bits
from tiny_models import random_tokens, save_with_tokenizer, tiny

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
KINDS = ["trainer", "sft", "dpo", "grpo"]
every_trainer = pytest.mark.parametrize("kind", KINDS)
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
TEXTS = [f"{'abc def ' * (i % 3 + 2)}{i * 7919}" for i in range(8)]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_with_tokenizer(tiny("llama"), folder)
    return folder


def opened(base):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    hf.attach(model, topk=5, stage="sparse")
    return model


def lora_config(**options):
    return peft.LoraConfig(
        **{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    )


def make_trainer(kind, base, out, lora=False, model=None, **options):
    """TRL's own defaults stay, bf16 and activation checkpointing among them."""
    model, config = model or opened(base), lora_config() if lora else None
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, eos_token="!", pad_token="!")
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-2} | options
    options |= {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "save_steps": 1}
    if kind == "trainer":
        data = [{"input_ids": x, "labels": x} for x in random_tokens(8)]
        model = peft.get_peft_model(model, config) if lora else model
        return transformers.Trainer(
            model, transformers.TrainingArguments(out, **options), None, data, data
        )

    def rewards(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    columns, trainer, settings, more = {"text": TEXTS}, trl.SFTTrainer, trl.SFTConfig, {}
    if kind == "dpo":
        columns = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": [" no"] * 8}
        trainer, settings = trl.DPOTrainer, trl.DPOConfig
    if kind == "grpo":
        columns, trainer, settings = {"prompt": TEXTS}, trl.GRPOTrainer, trl.GRPOConfig
        options, more = (
            options | {"num_generations": 2, "max_completion_length": 4},
            {"reward_funcs": rewards},
        )
    data = datasets.Dataset.from_dict(columns)
    return trainer(
        model,
        args=settings(str(out), **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        peft_config=config,
        **more,
    )


def weights(module):
    return {name: t.detach().clone() for name, t in module.state_dict().items()}


@torch.no_grad()
def logits(model):
    if hasattr(model, "_original_forward"):  # accelerate's autocast
        model.forward = vars(model).pop("_original_forward")
    return model.eval()(random_tokens()).logits


@every_trainer
@with_and_without_lora
def test_the_indexers_train_and_reopen_and_resume(base, tmp_path, kind, lora):
    trainer = hf.prepare(make_trainer(kind, base, tmp_path, lora))
    indexers = hf.indexers_of(trainer.model)
    before = weights(indexers)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fulmen")
        trainer.train()
    assert not any("lora" in name for name in before)
    assert all(not torch.equal(t, before[name]) for name, t in weights(indexers).items())
    steps = [log for log in trainer.state.log_history if "loss" in log]
    assert len(steps) == 2 and all(log["indexer_loss"] > 0 for log in steps)
    if kind == "dpo":
        assert steps[0]["rewards/chosen"] == steps[0]["rewards/rejected"] == 0
    assert trainer.evaluate()["eval_indexer_loss"] > 0
    assert_same_bits(logits(hf.from_pretrained(tmp_path / "checkpoint-2")), logits(trainer.model))

    resumed = hf.prepare(make_trainer(kind, base, tmp_path / "again", lora))
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same_bits(weights(resumed.model), weights(trainer.model))


@every_trainer
@with_and_without_lora
def test_without_prepare_they_train_or_it_is_an_error(base, tmp_path, kind, lora):
    trainer = make_trainer(kind, base, tmp_path, lora)
    if kind == "trainer":  # the model's own loss includes theirs, and all-linear reaches them
        before = hf.indexers_of(trainer.model).weights_in_effect()["layers.0.wk.weight"].clone()
        trainer.train()
        reopened = hf.from_pretrained(tmp_path / "checkpoint-2")
        assert not torch.equal(hf.indexers_of(reopened).layers["0"].wk.weight, before)
        assert_close(logits(reopened), logits(trainer.model), **CLOSE)
        return
    with pytest.raises((RuntimeError, ValueError), match="fulmen.hf.prepare"):
        trainer.train()
    assert not list(tmp_path.glob("checkpoint-*/*"))


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
@pytest.mark.parametrize("how", ["full", "lora", "trained adapter", "by path"])
def test_the_reference_does_not_move(base, tmp_path, kind, how):
    model, options = opened(base), {"beta": 0.1, "bf16": False, "max_steps": 3}
    if how == "trained adapter":
        model = peft.get_peft_model(model, lora_config(init_lora_weights=False))
    if how == "by path":
        model.save_pretrained(tmp_path / "sparse")
        model = str(tmp_path / "sparse")
    trainer = hf.prepare(make_trainer(kind, base, tmp_path, how == "lora", model, **options))

    def reference():
        if trainer.ref_model is not None:
            return logits(trainer.ref_model)
        with trl.trainer.utils.use_adapter(trainer.model, "ref" if how != "lora" else None):
            return logits(trainer.model)

    start = logits(trainer.model)
    assert_close(reference(), start, **CLOSE)
    trainer.train()
    assert_close(reference(), start, **CLOSE)
    assert not torch.allclose(logits(trainer.model), start, atol=1e-2)


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_indexers_train_in_fp32_and_reopen_with_the_same_logits(base, tmp_path, family):
    model = tiny(family)
    indexers = hf.attach(model, topk=6, stage="sparse")
    model.bfloat16()
    before = weights(indexers)
    hf.prepare(make_trainer("trainer", base, tmp_path, model=model, learning_rate=1e-4)).train()
    moved = torch.cat([(t != before[name]).flatten() for name, t in weights(indexers).items()])
    assert moved.float().mean() > 0.99
    reopened = hf.from_pretrained(tmp_path / "checkpoint-2")
    reopened.model.rotary_emb.bfloat16()
    seen = []
    with indexers.intercept(seen.append), hf.indexers_of(reopened).intercept(seen.append):
        assert_same_bits(logits(reopened), logits(model))
    assert_same_bits(list(seen[0][1:4]), list(seen[2][1:4]))  # the first indexer's q, k and w
    hf.detach(model)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_a_classifier_trains_them_one_sequence_at_a_time(base, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    hf.attach(model, topk=5, stage="sparse")
    step, _ = one_sgd_step(
        tmp_path, model, [{"input_ids": x, "labels": 1} for x in random_tokens()], 1
    )
    assert all(change.any() for change in step)


@pytest.mark.filterwarnings("ignore")
def test_a_models_own_quantised_indexers_get_float_copies(base, tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # on any CPU
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 64, "hidden_size": 64}
    model = tiny("deepseek_v32", mlp_layer_types=["dense"] * 2, **sizes)
    original = weights(hf.attach(model, topk=5))
    model.save_pretrained(tmp_path / "saved")
    quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.from_pretrained(tmp_path / "saved", quantization_config=quantized)
    before = weights(indexers := hf.indexers_of(model))
    assert all((t - original[name]).norm() <= 0.15 * t.norm() for name, t in before.items())
    trainer = hf.prepare(make_trainer("trainer", base, tmp_path, lora=True, model=model))
    trainer.train()
    assert all(not torch.equal(t, before[name]) for name, t in weights(indexers).items())
    reopened = hf.from_pretrained(tmp_path / "checkpoint-2", quantization_config=quantized)
    assert_same_bits(weights(hf.indexers_of(reopened)), weights(indexers))


@pytest.mark.parametrize("off", [{}, {"position_jump": 0}, {"repeats": 0}])
def test_a_warm_up_sees_jumps_and_repeats(base, tmp_path, off):
    model, seen = tiny("llama", max_position_embeddings=4000).requires_grad_(False), []
    hf.attach(model, topk=32, **off)
    model.model.register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    ids, positions = random_tokens(8, 512), torch.cat([torch.arange(400), torch.arange(112)])
    data = [{"input_ids": x, "position_ids": positions} for x in ids]
    one_sgd_step(tmp_path, model, data, 8, settings={"train_sampling_strategy": "sequential"})
    new_ids, places = (torch.cat([x[key] for x in seen]) for key in ("input_ids", "position_ids"))
    assert torch.equal(places == 0, (positions == 0).expand(8, -1)) and places.max() < 4000
    assert (places.max() > 1000) == ("position_jump" not in off)
    assert all(x["fulmen_call"].padding.key_range[0, 399].tolist() == [0, 400] for x in seen)
    repeated = [len(row) - len(row.unique(dim=0)) for row in new_ids[:, :400].unfold(1, 24, 1)]
    assert max(repeated) == 0 if "repeats" in off else min(repeated) >= 3


def one_sgd_step(tmp_path, model, data, accumulation, trainer=transformers.Trainer, **options):
    settings = {
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1,
        "max_grad_norm": 0,
        "use_cpu": True,
    }
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation}
    arguments = transformers.TrainingArguments(
        tmp_path, **settings | options.pop("settings", {}), logging_steps=1, save_strategy="no"
    )
    indexers, lr = hf.indexers_of(model), options.pop("indexer_lr", None)
    before = weights(indexers)
    prepared = hf.prepare(trainer(model, arguments, train_dataset=data, **options), indexer_lr=lr)
    prepared.train()
    return [before[name] - t for name, t in weights(indexers).items()], prepared.state.log_history[
        0
    ]


def unequal_rows():
    rows = [random_tokens(1, length)[0] for length in (20, 9, 14, 17)]
    return [
        {"input_ids": x, "labels": x.where(torch.arange(len(x)) % n == 1, -100)}
        for x, n in zip(rows, (2, 3, 9, 4), strict=True)
    ]


def contract_gradient(model, data):
    """Each micro-batch's mean over tokens, by its share of the labels; and the model's loss."""
    indexers, total, own = hf.indexers_of(model), 0, 0
    counts = [(row["labels"][1:] != -100).sum() for row in data]
    for row, count in zip(data, counts, strict=True):
        own += (
            model(row["input_ids"][None], labels=row["labels"][None]).loss.item()
            * count
            / sum(counts)
        )
        total += indexers.loss * count / sum(counts)
    return list(torch.autograd.grad(total, list(indexers.parameters()))), own.item()


@pytest.mark.parametrize("how", ["plain", "frozen", "smoothed", "added by hand"])
def test_four_unequal_micro_batches(base, tmp_path, how):
    model, data, options = opened(base), unequal_rows(), {}
    expected, own_loss = contract_gradient(model, data)
    if how == "frozen":
        model.requires_grad_(False).lm_head.register_forward_hook(lambda *_: pytest.fail("logits"))
    if how == "smoothed":
        options["settings"] = {"label_smoothing_factor": 0.1}
    if how == "added by hand":

        def loss(output, labels, num_items_in_batch):
            share = (labels[:, 1:] != -100).sum() / num_items_in_batch
            return output.logits.mean() + hf.indexers_of(model).loss * share

        options["compute_loss_func"] = loss
    step, log = one_sgd_step(tmp_path, model, data, 4, **options)
    assert_close(step, expected, **CLOSE)
    if how == "plain":
        assert log["loss"] == pytest.approx(own_loss, rel=1e-4)


def test_their_own_rate_and_clipping(base, tmp_path):
    options = {"indexer_lr": 4.0, "settings": {"max_grad_norm": 0.01, "learning_rate": 0.5}}
    step, log = one_sgd_step(tmp_path, opened(base), unequal_rows(), 4, **options)
    assert torch.nn.utils.get_total_norm(step) == pytest.approx(0.04, rel=1e-3)
    assert log["learning_rate"] == 0.5


@pytest.mark.parametrize("order", ["attach first", "peft first", "add_adapter"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
@pytest.mark.parametrize(
    "options",
    [{}, {"target_modules": ["o_proj"], "modules_to_save": ["indexer"]}],
    ids=["all-linear", "modules_to_save"],
)
def test_peft_in_either_order(tmp_path, order, family, options):
    save_with_tokenizer(tiny(family), tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if order != "peft first":
        hf.attach(model, topk=5, stage="sparse")
    if order == "add_adapter":
        model.add_adapter(lora_config(**options))
    else:
        model = peft.get_peft_model(model, lora_config(**options))
    if order == "peft first":
        hf.attach(model, topk=5, stage="sparse")
    trainer = hf.prepare(make_trainer("trainer", tmp_path / "base", tmp_path, model=model))
    before = weights(hf.indexers_of(model))
    trainer.train()
    assert all(
        not torch.equal(t, before[name]) for name, t in weights(hf.indexers_of(model)).items()
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*keys")
        assert_same_bits(logits(hf.from_pretrained(tmp_path / "checkpoint-2")), logits(model))


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["wk", "wq_b"]},
        {"target_modules": ["o_proj"], "modules_to_save": ["indexer"]},
    ],
    ids=["lora", "modules_to_save"],
)
def test_save_writes_the_weights_that_are_in_effect(tmp_path, family, options):
    model = tiny(family)
    indexers = hf.attach(model, topk=5, stage="sparse")
    untrained, model = logits(model), peft.get_peft_model(model, lora_config(**options))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "indexer" in name:
            torch.nn.init.normal_(parameter)
    indexers.save(tmp_path)
    hf.load(fresh := tiny(family), tmp_path)
    assert_close(logits(fresh), logits(model), **CLOSE)
    assert not torch.allclose(logits(fresh), untrained)


def test_frozen_on_request(base, tmp_path):
    trainer = hf.prepare(make_trainer("sft", base, tmp_path, lora=True), train_indexers=False)
    before = weights(hf.indexers_of(trainer.model))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fulmen")
        trainer.train()
    assert_same_bits(weights(hf.indexers_of(hf.from_pretrained(tmp_path / "checkpoint-2"))), before)
    assert "indexer_loss" not in trainer.state.log_history[0]


def test_what_would_not_train_is_refused(base, tmp_path):
    with pytest.raises(ValueError, match="no indexers attached"):
        hf.prepare(make_trainer("trainer", base, tmp_path, model=tiny("llama")))
    trainer = hf.prepare(make_trainer("trainer", base, tmp_path))
    hf.indexers_of(trainer.model).stage = "dense"
    with pytest.raises(ValueError, match="idle in the dense stage"):
        trainer.train()
    trainer = hf.prepare(make_trainer("trainer", base, tmp_path))
    trainer.optimizer = torch.optim.SGD(trainer.model.lm_head.parameters())
    with pytest.raises(ValueError, match="optimizer lacks the indexers' parameters"):
        trainer.train()
    trainer.is_fsdp_enabled = True
    with pytest.raises(ValueError, match="a trainer with FSDP from its arguments"):
        hf.prepare(trainer)


def test_half_of_the_jumps_stay_within_the_recommended_context():
    config = transformers.LlamaConfig(max_position_embeddings=2**24)
    settings = hf.IndexerConfig.recommended(config, context=4096, repeats=0)
    inputs = LongRange(config, None).applied({"input_ids": random_tokens(400, 16)}, settings, 0)
    jumps = inputs["position_ids"][:, -1] - 15
    assert 2**23 < jumps.max() < 2**24
    assert 0.4 < (jumps[jumps > 0] <= 32768).float().mean() < 0.6
