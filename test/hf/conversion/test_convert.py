"""`fulmen convert` and `fulmen evaluate` from start to end, on small random models."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import datasets
import fulmen
import pytest
import torch
import transformers
from conversions import QUICK, TEXTS, command, refusal, report_in, steps, weights_in  # noqa: F401
from fulmen import _cli, hf
from fulmen._cli import flags as command_flags
from fulmen.hf._conversion import folder, stages, verdict
from fulmen.hf._conversion.checkpoints import StageTrainer
from fulmen.hf._conversion.loading import default_topk
from fulmen.hf._conversion.picture import draw
from fulmen.hf._forward import layer_losses
from support import assert_same_bits
from tiny_models import random_tokens, save_with_tokenizer, tiny
from torch.optim.optimizer import register_optimizer_step_pre_hook

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("family", "flags"), [("llama", []), ("gpt2", ["--lora=2"]), ("deepseek_v32", [])]
)
def test_convert_and_evaluate(command, tmp_path, capsys, family, flags):
    _cli.main(command("--warmup-steps=20", "--learning_rate=1e-3", *flags, model=family))
    out, printed = tmp_path / "out", capsys.readouterr().out
    report = report_in(out)
    assert list(report["perplexity"]) == ["dense", "window", "sparse", "sparse_tuned"]
    assert report["recall"]["trained"] > report["recall"]["untrained"]
    assert [log["step"] for log in report["training"]["warmup"]] == [10, 20]
    assert len(report["layers"]) == 2 and len(report["retrieval"]["sparse"]) == 4
    assert f"trained {report['recall']['trained']:.3f}" in printed
    assert f"fulmen evaluate {out}" in printed and not (out / folder.WORK).exists()

    model = hf.from_pretrained(out)
    assert (hf.indexers_of(model).stage, hf.indexers_of(model).topk) == ("sparse", 8)
    assert model.generate(random_tokens(1), max_new_tokens=2).shape == (1, 22)
    assert model(random_tokens(1)).past_key_values is not None
    assert model.config.pad_token_id == model.generation_config.pad_token_id == 0

    evaluate = ["evaluate", str(out), f"--data={tmp_path}/data.jsonl", f"--out={tmp_path}/e"]
    _cli.main([*evaluate, "--topk", "8", "64"])
    assert "128 tokens that convert held out" in capsys.readouterr().out
    same, whole = (report_in(tmp_path / "e" / name)["perplexity"] for name in ("top8", "top64"))
    assert same["sparse"] == pytest.approx(report["perplexity"]["sparse_tuned"], rel=1e-5)
    assert whole["sparse"] == pytest.approx(whole["dense"], rel=1e-4)


@pytest.mark.parametrize(
    "family", ["hy_v4_vl_text", "deepseek_v4", "qwen4_text", "minimax_m3_vl_text"]
)
@pytest.mark.slow
def test_convert_runs_on_each_kind_of_indexer(command, tmp_path, family):
    flags = ["--topk=6", "--tune-steps=2", "--indexer-lr=0.01", "--eval-sequences=1"]
    _cli.main(command(*flags, model=family))
    before, after = (hf.from_pretrained(tmp_path / name) for name in (family, "out"))
    pairs = zip(*(hf.indexers_of(m).parameters() for m in (before, after)), strict=True)
    assert not any(torch.equal(*pair) for pair in pairs) and hf.indexers_of(after).topk == 6
    recall = report_in(tmp_path / "out")["recall"]
    assert 0 < recall["trained"] < recall["oracle"] < 1


@pytest.mark.parametrize("flags", [[], ["--lora=4"]], ids=["full", "lora"])
@pytest.mark.slow
def test_the_tuning_lowers_the_kl_to_the_original(command, tmp_path, flags):
    found = []
    for count in (0, 40):
        own = [f"--tune-steps={count}", "--learning_rate=3e-3", "--eval-sequences=1", *flags]
        _cli.main(command(*own, out=str(count)))
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / str(count))
        ids = torch.tensor(tokenizer("".join(TEXTS))["input_ids"][:1024]).view(-1, 64)
        with torch.no_grad():
            models = tiny("llama"), hf.from_pretrained(tmp_path / str(count))
            wanted, got = (model(ids).logits.log_softmax(-1) for model in models)
        found.append((wanted.exp() * (wanted - got)).sum(-1).mean())
    assert found[1] < 0.9 * found[0]


@pytest.mark.parametrize("is_on", [True, False])
def test_the_tuning_shows_both_models_the_same_long_distances(command, monkeypatch, is_on):
    seen, compute_loss = {"original": [], "tuned": []}, StageTrainer.compute_loss

    def watched(trainer, model, *args, **options):
        def note(module, _, inputs):
            seen["tuned" if module is model else "original"].append(inputs)

        with (
            model.register_forward_pre_hook(note, with_kwargs=True),
            trainer.original.register_forward_pre_hook(note, with_kwargs=True),
        ):
            return compute_loss(trainer, model, *args, **options)

    monkeypatch.setattr(StageTrainer, "compute_loss", watched)
    flags = [] if is_on else ["--no-repeats", "--position-jump=0"]
    _cli.main(command(*QUICK, "--tune-steps=4", "--tokens=32", *flags))  # half the model's limit
    torch.testing.assert_close(seen["tuned"], seen["original"])
    jumps = [x["position_ids"].diff().max() > 1 for x in seen["tuned"] if "position_ids" in x]
    assert len(seen["tuned"]) == 4 and any(jumps) == is_on


@pytest.mark.parametrize(("given", "tuning"), [(4e-3, 1e-3), (5e-5, 5e-5)])
def test_the_indexers_rate_in_the_tuning(command, monkeypatch, given, tuning):
    rates, prepare = [], stages.prepare

    def noted(trainer, indexer_lr):
        rates.append(indexer_lr)
        return prepare(trainer, indexer_lr=indexer_lr)

    monkeypatch.setattr(stages, "prepare", noted)
    _cli.main(command(f"--indexer-lr={given}"))
    assert rates[-2:] == pytest.approx([given, tuning])


@pytest.mark.parametrize(
    ("family", "flags", "warm_up"),
    [
        ("llama", [], "Muon"),
        ("llama", ["--optim=sgd", "--indexer-lr=0.5"], "SGD"),
        ("llama", ["--adam_beta1=0.8"], "AdamW"),
        ("deepseek_v32", [], "AdamW"),
    ],
)
def test_only_new_indexers_warm_up_with_muon(command, monkeypatch, family, flags, warm_up):
    used, train = [], stages._train

    def noted(trainer, callbacks):
        log = train(trainer, callbacks)
        used.append(type(trainer.optimizer.optimizer).__name__)
        return log

    monkeypatch.setattr(stages, "_train", noted)
    _cli.main(command("--eval-sequences=1", *flags, model=family))
    assert used == [warm_up, warm_up.replace("Muon", "AdamW")]


@pytest.mark.parametrize(("flags", "is_orthogonal"), [([], True), (["--adam_beta1=0.8"], False)])
def test_the_indexers_gradients_in_the_tuning(command, flags, is_orthogonal):
    largest = []

    def note(optimizer, *_):
        if any("indexers" not in group for group in optimizer.param_groups):
            own = [p for g in optimizer.param_groups if "indexers" in g for p in g["params"]]
            largest.extend(torch.linalg.matrix_norm(p.grad, 2) for p in own if p.dim() == 2)

    with register_optimizer_step_pre_hook(note):
        _cli.main(command(*QUICK, "--tune-steps=2", *flags))
    assert largest and all(0.6 < value < 1.3 for value in largest) == is_orthogonal


def test_in_the_tuning_the_indexers_learn_from_every_key(command, monkeypatch):
    masks, indexer_loss, tune = [], layer_losses.indexer_loss, stages.tune

    def noted(index, teacher, candidates, mask, *args, **options):
        dense = fulmen.attention(teacher.q, teacher.k, teacher.k, scale=teacher.scale)[1]
        torch.testing.assert_close(teacher.lse, dense)
        masks.append(mask)
        return indexer_loss(index, teacher, candidates, mask, *args, **options)

    def watched(plan, arguments):
        with monkeypatch.context() as patch:
            patch.setattr(layer_losses, "indexer_loss", noted)
            log = tune(plan, arguments)
        assert plan.indexers.thread.dense_loss is None
        return log

    monkeypatch.setattr(stages, "tune", watched)
    _cli.main(command(*QUICK, "--tune-steps=2"))
    assert len(masks) == 4 and all(mask.indices is None for mask in masks)


def test_by_default_the_model_stays_frozen(command, tmp_path):
    arguments = [each for each in command() if "tune-steps" not in each]
    _cli.main(arguments)
    before, after = weights_in(tmp_path / "llama"), weights_in(tmp_path / "out")
    assert_same_bits({name: after[name] for name in before}, before)


def test_a_verdict_of_failure_is_a_non_zero_exit(command, tmp_path, monkeypatch, capsys):
    arguments = command(*QUICK)
    monkeypatch.undo()
    monkeypatch.setattr(verdict, "PROSE_FAILS", -100)
    assert refusal(arguments) == "error: the verdict is that the model fails"
    assert "`fulmen evaluate --topk`" in capsys.readouterr().out
    evaluate = ["evaluate", str(tmp_path / "out"), f"--data={tmp_path}/data.jsonl", "--topk=64"]
    assert "the verdict" in refusal(evaluate)
    monkeypatch.undo()
    _cli.main(evaluate)


def test_a_long_context_from_python(command, tmp_path, capsys, monkeypatch):
    skipped, far_keys = set(), layer_losses.far_keys
    monkeypatch.setattr(layer_losses, "far_keys", lambda *x: skipped.add(x[3:]) or far_keys(*x))
    save_with_tokenizer(tiny("llama", max_position_embeddings=2048), tmp_path / "long")
    data, out = datasets.Dataset.from_dict({"text": TEXTS}), tmp_path / "out"
    sizes = {"tokens": 64, "context": 1024, "warmup_steps": 3, "tune_steps": 0, "eval_sequences": 1}
    other = datasets.Dataset.from_dict({"text": ["".join(TEXTS)[::-1][:600]]})
    report = hf.convert(tmp_path / "long", data, out, eval_data=other, keep_first=16, **sizes)

    assert report == report_in(out) and report["skipped_lengths"] == [1024]
    rows = report["lengths"]
    assert [(x["tokens"], x["topk"]) for x in rows] == [(64, 8), (256, 128), (512, 128)]
    assert rows[0]["codes"] is None and rows[2]["codes"]["sparse"] > 0
    saved = hf.indexers_of(hf.from_pretrained(out))
    assert (saved.topk, saved.tail, saved.keep_first, saved.position_jump) == (128, 128, 16, 2048)
    assert saved.rope_dim > 0 and skipped == {(16, 32)}  # the saved model's, not top-8's
    printed, card = capsys.readouterr().out, (out / "README.md").read_text()
    assert "128 of 1024 tokens; 8 in training" in printed and "figures at 1024 tokens" in printed
    for text in ("A llama model", "not measured at 1024", "| `keep_first` | 16 |", "   512    128"):
        assert text in card
    draw(out / "report.png", report)
    assert (out / "report.png").read_bytes().startswith(b"\x89PNG")
    arguments = ["evaluate", str(out), f"--data={tmp_path}/data.jsonl"]
    assert "the model was trained on it" in refusal(arguments)


def test_the_default_top_k_suits_the_context():
    contexts = [64, 1024, 4096, 8192, 32768, 131072]
    assert [default_topk(n) for n in contexts] == [8, 128, 256, 512, 2048, 2048]


def test_every_setting_has_a_flag():
    parse = command_flags.make_parser().parse_args
    for field in dataclasses.fields(hf.IndexerConfig):
        kind, flag = field.metadata["kind"], "--" + field.name.replace("_", "-")
        parsed = parse(["convert", "m", "--data=d", "--out=o", flag + "=2" * (kind is not bool)])
        assert getattr(parsed, field.name) == kind("2")
    assert parse(["convert", "m", "--data=d", "--out=o", "--no-repeats"]).repeats == 0


def test_the_model_keeps_its_dtype(command, tmp_path):
    save_with_tokenizer(tiny("llama").bfloat16(), tmp_path / "narrow")
    _cli.main(command("--warmup-steps=2", "--tune-steps=2", "--learning_rate=1e-2", model="narrow"))
    before, after = weights_in(tmp_path / "narrow"), weights_in(tmp_path / "out")
    assert {after[name].dtype for name in before} == {torch.bfloat16}
    assert not torch.equal(before["lm_head.weight"], after["lm_head.weight"])
    assert hf.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_dropout_that_is_a_function_is_off_and_stays_in_the_config(command, tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 32}
    for name, rate in [("with", 0.5), ("without", 0.0)]:
        rates = ("hidden_dropout_prob", "attention_probs_dropout_prob", "layerdrop")
        config = transformers.BioGptConfig(
            **sizes, num_attention_heads=4, **dict.fromkeys(rates, rate)
        )
        torch.manual_seed(0)
        save_with_tokenizer(transformers.BioGptForCausalLM(config), tmp_path / name)
        _cli.main(command(*QUICK, "--tune-steps=2", "--context=64", model=name, out=f"{name}-out"))
    assert_same_bits(weights_in(tmp_path / "with-out"), weights_in(tmp_path / "without-out"))
    assert json.loads((tmp_path / "with-out/config.json").read_text())["hidden_dropout_prob"] == 0.5


def test_a_dry_run_times_a_few_steps_and_writes_nothing(command, tmp_path, capsys, steps):
    _cli.main(command("--dry-run", "--warmup-steps=1000", "--tune-steps=100"))
    lines = capsys.readouterr().out
    assert len(steps) == 6
    assert "40 documents in 1 file" in lines and "2,775 tokens, 94.8% of the data" in lines
    assert (
        "1,000 steps of 1 × 64 tokens, 23.1 epochs" in lines
        and lines.count(" s a step, so about") == 2
    )
    assert "GiB" in lines and not (tmp_path / "out").exists()


WRONG = [
    (["--topk=0"], {}, "topk should be at least 1"),
    (["--topk=64"], {}, "should be below --context"),
    (["--tokens=65"], {}, "takes 8 to 64 tokens"),
    (["--tokens=7"], {}, "takes 8 to 64 tokens"),
    (["--context=32"], {}, "--tokens should be at most --context"),
    (["--warmup-steps=1"], {}, "new indexers need"),
    ([f"--warmup-steps={10**30}"], {}, "--warmup-steps should be an integer from 0 to"),
    (["--warmup-steps=1e30"], {}, "invalid int value"),
    (["--head-dim=1000000"], {}, "head_dim should be at most"),
    (["--head-dim=1"], {}, "--head-dim should be at least 2"),
    (["--lora=1000000000"], {}, "--lora should be"),
    (["--per_device_train_batch_size=0"], {}, "batch_size should be"),
    (["--per_device_train_batch_size=1000000000"], {}, "batch_size should be"),
    (["--gradient_accumulation_steps=-1"], {}, "accumulation_steps should be"),
    (["--gradient_accumulation_steps=1000000000"], {}, "accumulation_steps should be"),
    (["--learning_rate=nan"], {}, "--learning_rate should be finite"),
    (["--learning_rate=10"], {}, "--learning_rate should lie between"),
    (["--optim=lomo"], {}, "lomo"),
    (["--report_to=wandb"], {}, "wandb"),
    (["--learnig_rate=1"], {}, "unrecognized arguments: --learnig_rate"),
    (["--max_steps=3"], {}, "--max_steps is not supported"),
    (["--fsdp"], {}, "launch with torchrun"),
    (["--column=body"], {}, "no column 'body', only ['text']"),
    (["--head-dim=8"], {"model": "deepseek_v32"}, "has indexers already"),
    ([], {"model": "gemma2"}, "soft cap"),
    ([], {"data": "missing.csv"}, "no such file"),
    ([], {"out": "data.jsonl/out"}, "not a folder that may be written to"),
    ([], {"out": "."}, "inside the data"),
    ([], {"out": "llama"}, "is not empty"),
]


def test_what_is_wrong_is_one_line_before_anything_is_written(command, tmp_path, steps):
    for flags, options, message in WRONG:
        assert message in refusal(command(*flags, **options))
        assert not steps and not (tmp_path / "out").exists()
    assert "inside the data" in refusal(command(data=tmp_path))


def test_several_gpus_need_torchrun(command, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    assert "several GPUs need torchrun" in refusal(command())


def test_debug_shows_the_traceback(command, capsys):
    refusal(command("--topk=0"))
    assert "Traceback" not in capsys.readouterr().err
    refusal(command("--topk=0", "--debug"))
    assert "Traceback" in capsys.readouterr().err


def test_indexers_that_did_not_train_give_no_model(command, tmp_path):
    assert "did not train" in refusal(command(*QUICK, "--indexer-lr=1e-12"))
    assert not (tmp_path / "out/config.json").exists()
    _cli.main(command(*QUICK))  # the corrected command is welcome
    assert report_in(tmp_path / "out")["perplexity"]["sparse_tuned"] is None


def test_a_full_disk_is_one_line(command, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(stages.StageTrainer, "_save", lambda *_, **__: full())
    assert refusal(command(*QUICK)).endswith("No space left on device")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_a_full_disk_under_torch_save_says_so(command, monkeypatch):
    real = torch.save
    monkeypatch.setattr(torch, "save", lambda value, _, **__: real(torch.ones(2**20), "/dev/full"))
    assert refusal(command(*QUICK)).endswith("the disk may be full")


def test_json_is_strict(tmp_path):
    folder.write_json(tmp_path / "report.json", {"a": [float("inf"), float("nan"), 1.5]})
    assert report_in(tmp_path) == {"a": [None, None, 1.5]}


def test_a_missing_extra_is_one_line(command, monkeypatch):
    arguments = command()
    monkeypatch.setitem(sys.modules, "peft", None)
    assert refusal(arguments) == "error: this needs peft: pip install 'fulmen[convert]'"


def test_the_command_alone_checks_itself():
    printed = subprocess.check_output([sys.executable, "-m", "fulmen"], text=True)
    assert "self-check, cpu   ok" in printed and printed.split()[1] == fulmen.__version__
