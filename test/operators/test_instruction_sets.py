"""Runs the kernels' tests again on each lesser instruction set that this CPU has."""

import os
import re
import subprocess
import sys
from pathlib import Path

import fulmen  # noqa: F401
import pytest
import torch

TESTS = Path(__file__).parents[1]
SETTINGS = {
    "portable": {"ATEN_CPU_CAPABILITY": "default"},
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2"},
    "avx512": {"FULMEN_BF16_DOT": "0"},
    "avx512_bf16": {},
}
LESSER = list(SETTINGS)[: list(SETTINGS).index(torch.ops.fulmen._instruction_set())]


@pytest.mark.slow
@pytest.mark.parametrize("name", LESSER)
def test_kernels_on(name):
    script = (
        "import sys, fulmen, pytest, torch\n"
        f"assert torch.ops.fulmen._instruction_set() == {name!r}\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    options = ["-qx", "-m", "kernels", "--backend=cpu", "-pno:cacheprovider"]
    files = [
        path for path in TESTS.rglob("test_*.py") if re.search(r"mark\.kernels", path.read_text())
    ]
    done = subprocess.run(
        [sys.executable, "-c", script, *options, *sorted(files)],
        env=os.environ | SETTINGS[name],
        cwd=TESTS.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
