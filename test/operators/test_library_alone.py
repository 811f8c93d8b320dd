"""The compiled library without its Python package, and the compiler's cache across two builds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fulmen
import pytest
import torch
from torch.utils import cpp_extension

PACKAGE = Path(fulmen.__file__).parent
GRADCHECK = """
import sys, pytest, torch
torch.ops.load_library(sys.argv[1])
ops = torch.ops.fulmen
torch.manual_seed(0)

def check(function, *shapes):
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, leaves)

index, target = [(1, 4, 2, 3), (1, 4, 3), (1, 4, 2)], torch.rand(1, 4, 4).double()
teacher, listed = torch.randn(2, 1, 4, 2, 3).double(), torch.randint(-1, 4, (1, 4, 3))
check(ops.matmul, (2, 3, 4), (4, 2))
check(ops.addmm, (2,), (3, 4), (4, 2))
for reduction in ("mean", "none"):
    check(lambda *x: ops.indexer_kl_loss(*x, *teacher, attn_scale=1, reduction=reduction), *index)
    check(lambda *x: ops.indexer_kl_loss_from_target(*x, target, reduction=reduction), *index)
check(lambda *x: ops.indexer_lse(*x) + ops.indexer_scores(*x, causal=False).sum(-1), *index)
check(lambda x: x + ops.attention(x, x, x, scale=1)[0], (1, 4, 2, 3))
check(lambda x: x + ops.sparse_attention(x, x, x, listed, scale=1)[0], (1, 4, 2, 3))
check(lambda x: ops.feeds_repeat(x, torch.tensor([2, 1]), 4), (2, 3))
with pytest.raises(RuntimeError, match="import fulmen first"):
    torch.compile(lambda x: ops.matmul(x, x), backend="eager")(torch.ones(2, 2))
assert "fulmen" not in sys.modules
"""
LATE_IMPORTS = """
import sys, torch
before = set(sys.modules)
import fulmen
heavy = {"sympy", "torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp"}
assert not heavy & (set(sys.modules) - before)

from torch.utils.flop_counter import FlopCounterMode
x = torch.ones(4, 4)
with FlopCounterMode(display=False) as counter:
    torch.ops.fulmen.matmul(x, x)
assert counter.get_total_flops() == 128

from torch.distributed import HashStore, init_process_group
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
sharded = distribute_tensor(x, DeviceMesh("cpu", [0]), [Shard(0)])
assert torch.equal(torch.ops.fulmen.matmul(sharded, sharded).full_tensor(), 4 * x)
"""
COMPILE = """
import sys, fulmen, torch
from torch._dynamo.utils import counters
torch.compiler.config.cache_key_tag = "the user's own"
x = torch.ones(2, 2, requires_grad=True)
torch.compile(fulmen.matmul, fullgraph=True)(x, x.detach()).backward(x.detach())
print(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"])
"""


def test_gradcheck_with_the_library_alone():
    subprocess.run(
        [
            sys.executable,
            "-W",
            "error::UserWarning:torch.autograd.graph",
            "-c",
            GRADCHECK,
            PACKAGE / "_C.so",
        ],
        check=True,
    )


def test_the_import_is_light_and_later_imports_get_their_rules():
    subprocess.run([sys.executable, "-c", LATE_IMPORTS], check=True)


@pytest.mark.skipif(torch.version.cuda is not None, reason="it links the CPU libraries only")
@pytest.mark.slow
def test_a_libtorch_program_trains_an_indexer(tmp_path):
    source, libraries = (
        Path(__file__).parents[1] / "libtorch" / "train_indexer.cpp",
        cpp_extension.library_paths()[0],
    )
    flags = [f"-isystem{path}" for path in cpp_extension.include_paths()]
    flags += [
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-Wl,--no-as-needed",
        "-ltorch",
        "-ltorch_cpu",
        "-lc10",
    ]
    subprocess.run(
        ["c++", "-std=c++20", source, "-o", tmp_path / "train", *flags, "-ldl"], check=True
    )
    printed = subprocess.check_output([tmp_path / "train", PACKAGE / "_C.so"], text=True)
    first, last = map(float, printed.split())
    assert last < 0.5 * first


@pytest.mark.slow
def test_another_builds_graph_is_not_taken_from_inductors_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "fulmen")
    caching = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "1", "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}
    environment = os.environ | caching | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def hits():
        command = [sys.executable, "-c", COMPILE]
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert hits() == 0 and hits() > 0
    with (tmp_path / "fulmen" / "_C.so").open("ab") as library:
        library.write(b"another build")
    assert hits() == 0
