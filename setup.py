"""Builds fulmen's operator library.

FULMEN_CUDA=0/1       leaves the CUDA kernels out, or insists on them. By default they are built
                      when torch is a CUDA build and nvcc is found, GPU or not.
TORCH_CUDA_ARCH_LIST  their architectures, of which those before 8.0 are left out. Default: those
                      of this machine's GPUs, or else 8.0 and 9.0+PTX.
FULMEN_WERROR=1       makes compiler warnings and register spills errors.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
WERROR = os.environ.get("FULMEN_WERROR") == "1"


def find_cuda_home() -> Path | None:
    """Asks nvcc itself: PyTorch guesses from its path, which is wrong for a wrapper script."""
    choice = os.environ.get("FULMEN_CUDA")
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    nvcc = nvcc or shutil.which("/usr/local/cuda/bin/nvcc")
    if choice == "1" and not (torch.version.cuda and nvcc):
        missing = "nvcc was not found" if torch.version.cuda else "torch is not a CUDA build"
        raise SystemExit(f"FULMEN_CUDA=1, but {missing}")
    if choice == "0" or not (torch.version.cuda and nvcc):
        return None
    steps = subprocess.run(
        [nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True
    ).stderr
    return Path(re.findall(r"_HERE_=(.*)", steps)[0]).resolve().parent


def files(*suffixes: str) -> list[str]:
    patterns = [f"csrc/**/*{suffix}" for suffix in suffixes] + ["torch_ext/cuda/*.cpp"]
    found = (path for pattern in patterns for path in glob(pattern, recursive=True))
    return [joined_bindings(), *sorted(found)]


def joined_bindings() -> str:
    """torch_ext as one source, because most of each file's time goes into PyTorch's headers."""
    path = Path("build/bindings.cpp")
    names = sorted(glob("torch_ext/*.cpp") + glob("torch_ext/autograd/*.cpp"))
    text = "".join(f'#include "{name}"\n' for name in names)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    return str(path)


def extension() -> Extension:
    # -fno-wrapv and -g0 undo Python's own flags, which slow the loops and the build.
    cxx = ["-O3", "-g0", "-fno-wrapv", "-ffp-contract=fast", "-fno-math-errno"]
    cxx += ["-std=c++20"]  # torch 2.11 would choose C++17
    cxx += ["-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    cxx += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    cxx += ["-Werror"] if WERROR else []
    common = {
        "include_dirs": [str(ROOT)],
        "py_limited_api": True,  # the library never touches Python
    }

    cuda_home = find_cuda_home()
    if cuda_home is None:
        sources = [path for path in files(".cpp") if "cuda" not in Path(path).parts]
        return cpp_extension.CppExtension("fulmen._C", sources, extra_compile_args=cxx, **common)

    cpp_extension.CUDA_HOME = str(cuda_home)
    present = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    choose = runpy.run_path(str(ROOT / "tools" / "cuda_architectures.py"))["choose"]
    os.environ["TORCH_CUDA_ARCH_LIST"] = choose(os.environ.get("TORCH_CUDA_ARCH_LIST"), present)
    nvcc = ["-O3", "--threads=2", "-Xcompiler=-fvisibility=hidden"]
    nvcc += ["-Werror=all-warnings", "-Xptxas=--warn-on-spills"] if WERROR else []
    # A slim toolkit has no cuBLAS, but the wheels that came with torch do.
    wheels = Path(torch.__file__).parent.parent / "nvidia"
    cxx += [
        "-DFULMEN_WITH_CUDA",
        *(f"-idirafter{path}" for path in sorted(wheels.glob("*/include"))),
    ]
    cublas = [str(path) for path in wheels.glob("*/lib/libcublas.so.*")] or ["-lcublas"]
    return cpp_extension.CUDAExtension(
        "fulmen._C",
        files(".cpp", ".cu"),
        extra_compile_args={"cxx": cxx, "nvcc": nvcc},
        extra_link_args=cublas[:1],
        **common,
    )


class Build(cpp_extension.BuildExtension):
    def build_extensions(self) -> None:
        # pip would use a new temporary folder each time, and so rebuild everything. So would two
        # environments that shared a folder, as their headers' paths differ.
        self.build_temp = str(ROOT / "build" / f"torch-{torch.__version__}-{Path(sys.prefix).name}")
        self.force = True  # ninja knows better what is stale, a change of flags included
        super().build_extensions()

    def run(self) -> None:
        super().run()
        library = Path(self.get_ext_fullpath("fulmen._C"))
        library.with_name("_built_with.txt").write_text(torch.__version__)


setup(
    ext_modules=[extension()],
    cmdclass={"build_ext": Build.with_options(no_python_abi_suffix=True)},
)
