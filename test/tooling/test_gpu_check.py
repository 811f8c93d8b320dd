"""How `make gpu-check` spends its time. `make gpu-rehearsal` runs the real steps."""

import sys
from pathlib import Path

import pytest


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return __import__("gpu_check")


def script(gpu_check, code, seconds=60, needs=()):
    return gpu_check.Step([sys.executable, "-c", code], seconds, needs)


def test_a_second_run_goes_on_where_the_first_was_cut_off(gpu_check, tmp_path):
    (tmp_path / "test_some.py").write_text(f"""
import os, pathlib, signal
def test_first():
    open("{tmp_path}/runs", "a").write("x")
def test_wrong():
    assert pathlib.Path("{tmp_path}/fixed").exists()
def test_cut_off():
    if not pathlib.Path("{tmp_path}/fixed").exists():
        os.kill(os.getpid(), signal.SIGKILL)
""")
    command = [sys.executable, "-m", "pytest", "-p", "resumable", str(tmp_path / "test_some.py")]
    steps = {"test": gpu_check.Step([*command, f"--progress={tmp_path}/test.jsonl"], 120)}
    gpu_check.Check(tmp_path, tmp_path, "card").run(steps, 120)
    assert "test_wrong" in (tmp_path / "gpu-check.txt").read_text()
    assert "assert False" in (tmp_path / "gpu-test.log").read_text()

    (tmp_path / "fixed").touch()
    again = gpu_check.Check(tmp_path, tmp_path, "card")
    again.run(steps, 120)
    assert again.verdict("test") == "ok" and again.findings("test") == [("  tests passed", "3", "")]
    assert (tmp_path / "runs").read_text() == "x"
    assert gpu_check.Check(tmp_path, tmp_path, "card").verdict("test") == "ok"
    assert gpu_check.Check(tmp_path, tmp_path, "another").verdict("test") == "not run yet"


def test_no_step_stops_the_ones_after_it(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "the-users-own")
    steps = {
        "slow": script(gpu_check, "import time; time.sleep(999)", 0.1),
        "needy": script(gpu_check, "", needs=("a_package_that_is_absent",)),
        "last": script(gpu_check, "import os; assert 'the-users-own' in os.environ['PYTHONPATH']"),
    }
    monkeypatch.setattr(gpu_check.subprocess, "call", lambda command: 1)  # pip finds no wheel
    check = gpu_check.Check(tmp_path, tmp_path, "card")
    check.run(steps, 3)
    assert [check.verdict(name)[:13] for name in steps] == ["unfinished", "FAILED: needs", "ok"]


def test_no_step_needs_expecttest_or_runs_the_big_tests(gpu_check, tmp_path):
    steps = gpu_check.plan(tmp_path, rehearsal=False)
    assert not steps["train"].needs and not any("expecttest" in s.needs for s in steps.values())
    assert steps["test"].command[-1].endswith("and not big")
