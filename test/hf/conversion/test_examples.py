"""The training examples, on tiny random models so that no download is needed."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import save_with_tokenizer, tiny

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(script, family, *flags):
        save_with_tokenizer(tiny(family), tmp_path / family)
        sizes = ["--tokens", "64", "--topk", "12", "--steps", "30"]
        argv = [script, "--model", tmp_path / family, "--out", tmp_path / "out", *sizes, *flags]
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in argv])
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return json.loads((tmp_path / "out" / "report.json").read_text())

    return run


@pytest.fixture
def warm_up(example):
    return lambda *arguments: example("warm_up_indexer.py", *arguments)["recall"]


@pytest.mark.slow
def test_the_demo(tmp_path, monkeypatch, capsys):
    save_with_tokenizer(tiny("llama"), tmp_path)
    flags = ["--layer=1", "--tokens=64", "--topk=12", "--sequences=30", "--steps=60"]
    paths = [f"--model={tmp_path}", f"--picture={tmp_path}/picture.png"]
    monkeypatch.setattr(sys, "argv", ["demo", *flags, *paths])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "train_indexer.py"), run_name="__main__")
    window, indexer, oracle, *_ = re.findall(r"^  \w+ +([\d.]+)", capsys.readouterr().out, re.M)
    assert 0 < float(window) < float(indexer) < float(oracle) < 1
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_retrofit(example, tmp_path, capsys):
    report = example("retrofit.py", "gpt2", "--steps", "3", "--tune-steps", "8")["perplexity"]
    assert report["sparse_tuned"] != report["sparse"] and "It continues" in capsys.readouterr().out
    assert (tmp_path / "out" / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_every_parallel_scheme_follows_one_process(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = ["--tokens=101", "--steps=20", f"--out={tmp_path}"]
    script = EXAMPLES / "distributed_warm_up.py"
    subprocess.run([*torchrun, "--local-addr=127.0.0.1", script, *flags], check=True)
    curves = json.loads((tmp_path / "report.json").read_text())["loss"]
    assert curves["single"][-1] < 0.95 * curves["single"][0]
    for scheme in ("tensor", "context"):
        assert curves[scheme] == pytest.approx(curves["single"], rel=1e-3)


@pytest.mark.slow
def test_a_window_shorter_than_the_top_k_has_no_recall(warm_up):
    assert warm_up("mistral", "--steps", "2")["trained"] is None


def test_it_learns_and_reports(warm_up, tmp_path):
    recall = warm_up("llama")
    assert list(recall) == ["untrained", "window", "trained", "oracle"]
    assert 0 < max(recall["untrained"], recall["window"]) < recall["trained"] < recall["oracle"] < 1
    assert (tmp_path / "out" / "warm_up.png").read_bytes().startswith(b"\x89PNG")


def test_the_shortest_text(warm_up, tmp_path):
    (tmp_path / "text").write_text("ab" * 64)
    assert warm_up("gpt2", "--text", tmp_path / "text", "--steps", "2")["oracle"] > 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"", "too short: it has 0 tokens"),
        (b"a" * 127, "too short: .* it has 63 tokens"),
        (b"caf\xe9", "can't decode byte 0xe9 in position 3"),
    ],
)
def test_a_bad_text_gets_one_line(warm_up, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        warm_up("gpt2", "--text", tmp_path / "text")


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("bert", [], "not causal"),
        ("gemma2", [], "soft cap"),
        ("gpt2", ["--tokens", "65"], "takes 8 to 64 tokens"),
    ],
)
def test_a_model_that_does_not_fit_gets_one_line(warm_up, family, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*cannot use .*{message}.*$"):
        warm_up(family, *flags)
