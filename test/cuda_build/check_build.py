"""What can be known of a CUDA build without a GPU. `make test-oldest` runs this."""

import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import fulmen
import pytest
import torch
from operator_table import SAMPLES
from support import run_with_gradients
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[2]


def nvcc(*arguments):
    subprocess.run(["nvcc", "-std=c++17", "-arch=sm_90", f"-I{ROOT}", *arguments], check=True)


def has_cuda_kernel(name):
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_both_passes_reach_registered_cuda_kernels(sample):
    reached = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fulmen":
                reached.add(op.name())
            return op(*args, **kwargs or {})

    arguments, options = sample.call()
    with Record():
        run_with_gradients(sample.function, arguments, options, sample.differentiable)
    assert reached and all(map(has_cuda_kernel, reached))


def test_every_private_operator_has_a_cuda_kernel():
    private = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("fulmen::_")}
    assert not {n for n in private if not has_cuda_kernel(n)}


@pytest.mark.parametrize(
    ("source", "hot"),
    [
        (
            "indexer/driver",
            [
                "score_tile",
                "score_tile_128",
                "teacher_tile",
                "teacher_lse",
                "query_gradient",
                "key_gradient",
            ],
        ),
        ("indexer/split_scores", ["score_split"]),
        ("attention/driver", ["attention_forward", "attention_backward"]),
        ("matmul/driver", ["sum_tile"]),
        ("sparse/launchers", ["gathered_qk", "gathered_pv", "gathered_scatter"]),
        ("sparse/fused_forward", ["fused_attention", "fused_qk"]),
        ("sparse/fused_backward", ["fused_attention_backward"]),
    ],
)
def test_hot_kernels_use_tensor_cores_and_only_the_sparse_gradients_have_float_atomics(
    tmp_path, source, hot
):
    nvcc("-ptx", ROOT / "csrc" / "cuda" / f"{source}.cu", "-o", tmp_path / "kernels.ptx")
    ptx = (tmp_path / "kernels.ptx").read_text()
    for body in ptx.split(".entry ")[1:]:
        has_float_atomic = re.search(r"\b(atom|red)\S*\.b?f(16|32|64)", body)
        assert bool(has_float_atomic) == bool(
            re.match(r"\w*(gathered_scatter|fused_attention_backward)", body)
        )
    for kernel in hot:
        for element, suffix in [("Half", "f16"), ("BFloat16", "bf16")]:
            bodies = [
                b for b in ptx.split(".entry ") if re.match(rf"\w*\d{kernel}I\w*{element}", b)
            ]
            assert bodies
            for body in bodies:
                assert f"mma.sync.aligned.m16n8k16.row.col.f32.{suffix}" in body
                assert "ldmatrix" in body and "cp.async.cg" in body and ".local" not in body
    assert ("red.global.add.v4.f32" in ptx) == (source == "sparse/fused_backward")


def test_the_emulators_layouts_are_cutes(tmp_path):
    headers = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    nvcc("-w", f"-I{headers}", Path(__file__).with_name("layouts.cu"), "-o", tmp_path / "layouts")
    wrong, wrong_if_swapped = map(int, subprocess.check_output(tmp_path / "layouts").split())
    assert wrong == 0 and wrong_if_swapped > 0


def test_both_of_cublass_entries_are_called():
    library = Path(fulmen.__file__).with_name("_C.so")
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", library], text=True)
    assert "cublasGemmEx" in imported and "cublasGemmStridedBatchedEx" in imported
