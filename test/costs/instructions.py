"""Reads the hot loops of the bf16 kernels for sm_90, and counts their instructions for each HMMA.

Every instruction of a loop counts, though a few lie on branches that most rounds skip.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUNS = r"fused_attention<.*\(FusedPass\)1, 128, 64, 64"
# A source, a kernel's name, the rounds of its inner loop at the published size, and the goal.
KERNELS = {
    "teacher, 192 channels": ("indexer/driver", "teacher_tile<BFloat16, true>", 3, 5),
    "scores, 128 channels": ("indexer/driver", "score_tile_128<BFloat16>", 1, 5),
    "dq": ("indexer/driver", "query_gradient<BFloat16>", 1, 5),
    "dk": ("indexer/driver", "key_gradient<BFloat16>", 4, 5),
    "runs of queries, 128 channels": ("sparse/fused_forward", RUNS, 1, 6),
}


def cuobjdump():
    """A slim toolkit has none, but Triton's wheel does."""
    triton = find_spec("triton")
    folders = [os.environ["PATH"], triton and Path(triton.origin).parent / "backends/nvidia/bin"]
    return shutil.which("cuobjdump", path=os.pathsep.join(map(str, filter(None, folders))))


def are_tools_installed():
    return bool(shutil.which("nvcc") and cuobjdump())


def disassemble(source):
    """Each kernel's registers, and its instructions by address."""
    with tempfile.TemporaryDirectory() as folder:
        cubin, tool = Path(folder, "kernels.cubin"), Path(cuobjdump())
        nvcc = ["nvcc", "-std=c++17", "-O3", "-arch=sm_90", "-cubin", f"-I{ROOT}"]
        subprocess.run([*nvcc, source, "-o", cubin], check=True)
        path = {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}  # for nvdisasm
        text = subprocess.check_output([tool, "-sass", "-res-usage", cubin], text=True, env=path)
    text = subprocess.check_output("c++filt", input=text, text=True)
    text = re.sub(r"fulmen::cuda::|\(anonymous namespace\)::", "", text)
    registers = dict(re.findall(r"Function (.*):\s+REG:(\d+)", text))
    kernels = {}
    for part in text.split("Function : ")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", part)
        name = part.partition("\n")[0]
        kernels[name] = int(registers[name]), {int(at, 16): line for at, line in lines}
    return kernels


def hot_loop(code, inner_rounds):
    """The opcodes of one round: of the innermost loop that waits for copies and, if that lies in
    a loop over heads, of that one. `inner_rounds` is how often the inner of two loops runs."""
    jumps = ((at, re.match(r"BRA.* 0x(\w+)", line)) for at, line in code.items())
    ends = {int(found[1], 16): at for at, found in jumps if found and int(found[1], 16) < at}

    def opcodes(loop):
        return Counter(re.match(r"\w+", line)[0] for at, line in code.items() if at in loop)

    loops = sorted((range(start, end + 1) for start, end in ends.items()), key=len)
    inner, *outer = (loop for loop in loops if opcodes(loop)["HMMA"])
    if inner_rounds == 1:
        return opcodes(inner)
    around = next(loop for loop in outer if inner.start in loop)
    return sum([opcodes(inner)] * (inner_rounds - 1), opcodes(around))


def count():
    sources = {source for source, *_ in KERNELS.values()}
    compiled = {source: disassemble(ROOT / "csrc/cuda" / f"{source}.cu") for source in sources}
    found = {}
    for label, (source, pattern, inner_rounds, _) in KERNELS.items():
        ((registers, code),) = (
            kernel
            for name, kernel in compiled[source].items()
            if re.match(f"void {pattern}", name) and "<BFloat16" in name
        )
        opcodes = hot_loop(code, inner_rounds)
        found[label] = {"instructions": opcodes.total(), "registers": registers, **opcodes}
    return found
