"""Runs the benchmarks, each beside its baselines, and writes the figures as JSON."""

import argparse
from pathlib import Path

import all_reduce
import attention
import blocks
import convert
import engines
import families
import generate
import gpu
import gpu_model
import indexer
import megatron_layer
import model
import products
import scaling
import shapes
import sparse
import torch
import wide
from measure import REHEARSAL, Report

MODULES = (
    wide,
    indexer,
    shapes,
    scaling,
    sparse,
    blocks,
    attention,
    families,
    products,
    all_reduce,
    model,
    generate,
    engines,
    convert,
    megatron_layer,
)
ON_CPU = {name: run for module in MODULES for name, run in module.BENCHMARKS.items()}
ON_GPU = gpu_model.BENCHMARKS | gpu.BENCHMARKS
BENCHMARKS = ON_CPU | ON_GPU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"gpu, or (default: all of) {', '.join(ON_CPU)}")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks.json"))
    options = parser.parse_args()
    names = [n for name in options.names for n in (ON_GPU if name == "gpu" else [name])]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    if set(names) & set(ON_GPU) and not (REHEARSAL or torch.cuda.is_available()):
        parser.error("the gpu benchmarks need a GPU")

    setup = {
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "instruction_set": torch.ops.fulmen._instruction_set(),
    }
    print(", ".join(f"{key}: {value}" for key, value in setup.items()))
    torch.manual_seed(0)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report = Report(options.out, setup)
    for name in names or ON_CPU:
        BENCHMARKS[name](report)


if __name__ == "__main__":
    main()
