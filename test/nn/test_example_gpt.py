"""examples/sparse_gpt.py, alone and on two ranks."""

import os
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import ranks
import torch
from support import assert_same_bits
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

SCRIPT = Path(__file__).parents[2] / "examples" / "sparse_gpt.py"


def as_rank(environment, options, log):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.path[:0], sys.argv[1:] = [str(SCRIPT.parent)], options
    script, eagerly = __import__(SCRIPT.stem), torch.compiler.set_stance("force_eager")
    if not any("--compiler" in option for option in options):
        script.main = eagerly(script.main)
    elif environment:  # each rank decodes as one process does, which is compiled
        script.decode = eagerly(script.decode)
    with open(log, "w") as file, redirect_stdout(file):
        script.main()


def run(out, size, *flags):
    """The losses of each step, [text, indexers]. It compiles only if a flag names a compiler.

    The ranks get what torchrun gives them, but are forked with their imports done."""
    options = ["--steps=3", "--save-every=1", f"--out={out}", *flags]
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(size)}
    shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    processes = []
    for rank in range(size):
        environment = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) if size > 1 else {}
        arguments = environment, options, out / f"{rank}.log"
        processes.append(ranks.CONTEXT.Process(target=as_rank, args=arguments, daemon=True))
        processes[-1].start()
    for process in processes:
        process.join(600)
        assert process.exitcode == 0
    printed = (out / "0.log").read_text()
    assert float(re.findall(r"logits are within (\S+)", printed)[0]) < 1e-4
    losses = re.findall(r"text (\S+) +indexers (\S+)", printed)
    return torch.tensor([[float(loss) for loss in step] for step in losses])


def final_weights(out):
    dcp_to_torch_save(out / "9", out / "whole.pt")
    return torch.load(out / "whole.pt")["model"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), 1, "--compiler=aot_eager")


def test_each_stage_trains_its_own_part(alone):
    assert len(SCRIPT.read_text().splitlines()) < 200 and "transformers" not in SCRIPT.read_text()
    assert alone.shape == (9, 2) and alone[8, 0] < alone[2, 0] < alone[0, 0]
    assert not alone[:3, 1].any() and 0 < alone[5, 1] < alone[3, 1]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("flags", "killed_after"), [([], 7), (["--fsdp"], 4)], ids=["ddp", "fsdp"])
@pytest.mark.slow
def test_two_ranks_follow_one_process_and_resume(alone, tmp_path, flags, killed_after):
    losses = run(tmp_path, 2, *flags, "--compiler=eager")
    torch.testing.assert_close(losses, alone, rtol=1e-4, atol=2e-5)
    expected = final_weights(tmp_path)
    for step in range(killed_after + 1, 10):
        shutil.rmtree(tmp_path / str(step))
    assert len(run(tmp_path, 2, *flags)) == 9 - killed_after
    assert_same_bits(final_weights(tmp_path), expected)
