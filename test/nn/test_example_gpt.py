"""examples/sparse_gpt.py, alone and on two ranks."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same_bits
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

SCRIPT = Path(__file__).parents[2] / "examples" / "sparse_gpt.py"
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def run(out, launcher=(), *flags):
    """The losses of each step, [text, indexers]."""
    options = ["--steps=3", "--save-every=1", f"--out={out}", *flags]
    printed = subprocess.check_output([sys.executable, *launcher, SCRIPT, *options], text=True)
    assert float(re.findall(r"logits are within (\S+)", printed)[0]) < 1e-4
    losses = re.findall(r"text (\S+) +indexers (\S+)", printed)
    return torch.tensor([[float(loss) for loss in step] for step in losses])


def final_weights(out):
    dcp_to_torch_save(out / "9", out / "whole.pt")
    return torch.load(out / "whole.pt")["model"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), (), "--compiler=aot_eager")


def test_each_stage_trains_its_own_part(alone):
    assert len(SCRIPT.read_text().splitlines()) < 200 and "transformers" not in SCRIPT.read_text()
    assert alone.shape == (9, 2) and alone[8, 0] < alone[2, 0] < alone[0, 0]
    assert not alone[:3, 1].any() and 0 < alone[5, 1] < alone[3, 1]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("flags", "killed_after"), [([], 7), (["--fsdp"], 4)], ids=["ddp", "fsdp"])
def test_two_ranks_follow_one_process_and_resume(alone, tmp_path, flags, killed_after):
    flags = [*flags, "--compiler=eager"]
    torch.testing.assert_close(run(tmp_path, TORCHRUN, *flags), alone, rtol=1e-4, atol=2e-5)
    expected = final_weights(tmp_path)
    for step in range(killed_after + 1, 10):
        shutil.rmtree(tmp_path / str(step))
    assert len(run(tmp_path, TORCHRUN, *flags)) == 9 - killed_after
    assert_same_bits(final_weights(tmp_path), expected)
