"""The same command again: after a kill, with other settings, and on several processes."""

import itertools
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from conversions import QUICK, TEXTS, command, refusal, steps, weights_in  # noqa: F401
from fulmen import _cli, hf
from fulmen.hf._conversion import folder, report, stages
from support import assert_close, assert_same_bits
from tiny_models import save_with_tokenizer, tiny

# ruff: noqa: F811


@pytest.mark.parametrize("flags", [[], ["--lora=2"]], ids=["full", "lora"])
@pytest.mark.slow
def test_it_resumes_to_the_same_weights(command, tmp_path, monkeypatch, flags):
    """Each try is stopped at a random one of its steps and writes."""
    flags = ["--save_steps=2", "--eval-sequences=1", *flags]
    _cli.main(command(*flags, out="whole"))
    draw, left = random.Random(0), 0

    def stopping(real):
        def function(*arguments, **options):
            nonlocal left
            if (left := left - 1) == 0:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        return function

    for owner, name in [
        (stages.StageTrainer, "training_step"),
        (torch, "save"),
        (os, "replace"),
        (transformers.TrainerState, "save_to_json"),
    ]:
        monkeypatch.setattr(owner, name, stopping(getattr(owner, name)))
    for tries in itertools.count():
        left = draw.randint(1, 6 + tries)
        try:
            _cli.main(command(*flags))
            break
        except SystemExit as stop:
            assert stop.code == 130 and not (tmp_path / "out/config.json").exists()
    assert tries >= 10
    assert_same_bits(weights_in(tmp_path / "out"), weights_in(tmp_path / "whole"))


def stopped_before_the_report(arguments):
    def stop(*_, **__):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(report, "measure", stop)
        _cli.main(arguments)


def test_an_unfinished_folder_says_so_when_it_is_opened(command, tmp_path):
    stopped_before_the_report(command(*QUICK))
    with pytest.raises(ValueError, match="conversion that has not finished"):
        hf.from_pretrained(tmp_path / "out")
    evaluate = ["evaluate", str(tmp_path / "out"), f"--data={tmp_path / 'data.jsonl'}"]
    assert "conversion that has not finished" in refusal(evaluate)


def test_a_checkpoint_that_was_cut_short_gives_way_to_the_one_before(command, tmp_path, steps):
    arguments = command("--save_steps=2", "--tune-steps=0")
    stopped_before_the_report(arguments)
    last = tmp_path / "out" / folder.WORK / "warmup/checkpoint-6/trained.safetensors"
    whole = last.read_bytes()
    last.write_bytes(whole[:-8])
    steps.clear()
    stopped_before_the_report(arguments)
    assert steps == ["warmup"] * 2 and last.read_bytes() == whole


def test_a_finished_warm_up_is_kept(command, tmp_path, monkeypatch, steps):
    def diverging(plan, arguments, tune=stages.tune):
        log = tune(plan, arguments)
        plan.model.lm_head.weight.data *= 3
        return log

    with monkeypatch.context() as patch:
        patch.setattr(stages, "tune", diverging)
        assert "try a lower --learning_rate" in refusal(command())
    assert not (tmp_path / "out/config.json").exists()
    steps.clear()
    stopped_before_the_report(command("--learning_rate=1e-3", "--tune-steps=2", "--lora=2"))
    assert steps == ["tune"] * 2

    shutil.copytree(tmp_path / "llama", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    arguments = command("--gradient_checkpointing", "--save_steps=3", "--seed=42")
    arguments[1] = "./moved"
    steps.clear()
    _cli.main(arguments)
    assert steps == ["tune"] * 4
    _cli.main(command(out="straight"))
    assert_close(weights_in(tmp_path / "out"), weights_in(tmp_path / "straight"))


@pytest.mark.parametrize("finish", [_cli.main, stopped_before_the_report])
def test_a_change_that_a_finished_stage_depends_on_is_named(command, tmp_path, steps, finish):
    finish(command(*QUICK))
    steps.clear()
    (tmp_path / "other.txt").write_text("".join(TEXTS))
    for flag, message in [
        ("--topk=9", "--topk was 8, and is now 9"),
        ("--no-repeats", "--repeats was 8, and is now 0"),
        ("--seed=1", "--seed was None, and is now 1"),
        (f"--data={tmp_path}/other.txt", "the data has changed"),
    ]:
        assert refusal(command(*QUICK, flag)).endswith(f"warm-up with other settings: {message}")
    if finish is _cli.main:
        assert "--tune-steps was 0, and is now 2" in refusal(command(*QUICK, "--tune-steps=2"))
    finish(command(*QUICK))

    model = tiny("llama")
    model.lm_head.weight.data[3, 3] += 1
    save_with_tokenizer(model, tmp_path / "llama")
    assert refusal(command(*QUICK)).endswith("the model has changed") and not steps


def test_one_run_holds_a_folder(command, tmp_path):
    with folder.locked(tmp_path / "out"):
        assert "another run" in refusal(command(*QUICK))
    _cli.main(command(*QUICK))
    assert weights_in(tmp_path / "out")


def launched(arguments, program, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM.format(program))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--local-addr=127.0.0.1", tmp_path / "program.py"]
    return subprocess.call([*torchrun, *options, *arguments], timeout=300)


PROGRAM = """
import os, signal, sys, time, torch
from fulmen._cli import commands, main
from fulmen.hf._conversion import picture

picture.draw = lambda path, report: path.touch()
commands._exit_if_failed = lambda reports: None
{}
"""
DDP_AND_FSDP = """
main([*sys.argv[1:], "--out=ddp"])
main([*sys.argv[1:], "--out=fsdp", "--fsdp"])
"""
KILLED_IN_A_CHECKPOINT = """
def save(value, path, *more, real=torch.save):
    if "tune" in str(path) and str(path).endswith("checkpoint-4/rng_state_1.pth"):
        open(path, "w").close()
        time.sleep(1)  # enough for the other rank to finish its part
        os.kill(os.getpid(), signal.SIGKILL)
    real(value, path, *more)

torch.save = save
main()
"""


@pytest.mark.slow
def test_two_processes_follow_one(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(tiny("llama", tie_word_embeddings=True), tmp_path / "llama")
    flags = ["--optim=sgd", "--indexer-lr=0.5", "--learning_rate=0.1"]  # Adam magnifies rounding
    _cli.main(command(*flags, "--gradient_accumulation_steps=2", out="one"))
    assert launched(command(*flags), DDP_AND_FSDP, tmp_path) == 0
    one = hf.from_pretrained("one").state_dict()
    for name in ("ddp", "fsdp"):
        assert_close(hf.from_pretrained(name).state_dict(), one, rtol=1e-3, atol=1e-4)
    assert len([*tmp_path.glob("fsdp/*.safetensors")]) > 2  # gathered one at a time


@pytest.mark.slow
def test_fsdp_with_lora_resumes_after_a_rank_is_killed(command, tmp_path):
    flags = ["--lora=2", "--save_steps=2", "--adam_epsilon=1e-3", "--learning_rate=1e-2"]
    flags += ["--indexer-lr=1e-2", "--eval-sequences=1"]
    _cli.main(command(*flags, "--gradient_accumulation_steps=2", model="deepseek_v32", out="one"))
    arguments = command(*flags, "--fsdp", model="deepseek_v32")
    assert launched(arguments, KILLED_IN_A_CHECKPOINT, tmp_path) != 0
    assert not (tmp_path / "out/config.json").exists()
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert any(path.match("tune-*/checkpoint-4/rng_state_1.pth") for path in files)
    assert not any(bytes(tmp_path) in path.read_bytes() for path in files)
    assert launched(arguments, "main()", tmp_path) == 0
    resumed, one = (hf.from_pretrained(tmp_path / name).state_dict() for name in ("out", "one"))
    assert_close(resumed, one, rtol=1e-3, atol=1e-4)
