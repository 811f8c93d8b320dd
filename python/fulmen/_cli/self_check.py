"""`fulmen` alone: says what is installed, and checks a few results against the reference."""

import platform
from typing import Any

import torch
from torch import Tensor

import fulmen


def results(module: Any, device: str) -> dict[str, tuple[Tensor, ...]]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:  # on a grid, so that no score's sign depends on rounding
        values = torch.randint(-16, 17, shape, generator=generator) / 16
        return values.to(device).requires_grad_()

    q, k, w, x = draw(1, 70, 4, 16), draw(1, 70, 16), draw(1, 70, 4), draw(1, 70, 2, 16)
    indices, counts = module.indexer_topk(q, k, w, 8), torch.arange(70, device=device) % 3
    values = {
        "indexer_kl_loss": module.indexer_kl_loss(q, k, w, x, x, attn_scale=0.25),
        "sparse_attention": module.sparse_attention(q, x, x, indices, scale=0.25)[0],
        "matmul": module.matmul(q[0], k[0].T),
        "feeds_repeat": module.feeds_repeat(q[0], counts, 80),
    }
    both = {name: (v, *torch.autograd.grad(v.sum(), q)) for name, v in values.items()}
    return {"indexer_topk": (indices,), **both}


def run() -> None:
    has_cuda = torch._C._dispatch_has_kernel_for_dispatch_key("fulmen::_product", "CUDA")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    facts = {
        "fulmen": fulmen.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "back ends": "cpu, cuda" if has_cuda else "cpu",
        "instruction set": torch.ops.fulmen._instruction_set(),
        "threads": torch.get_num_threads(),
        "GPU": gpu or "none",
    }
    for name, value in facts.items():
        print(f"{name:<18}{value}")
    for device in ["cpu", "cuda"] if has_cuda and gpu else ["cpu"]:
        expected = results(fulmen.reference, device)
        for name, actual in results(fulmen, device).items():
            pairs = zip(actual, expected[name], strict=True)
            if not all(torch.allclose(a, e, rtol=1e-4, atol=1e-4) for a, e in pairs):
                raise SystemExit(f"error: the self-check failed on {device}: {name} is wrong")
        print(f"{f'self-check, {device}':<18}ok")
    if gpu and not has_cuda:
        print("The CUDA kernels were not built. With nvcc on the PATH, rebuild with FULMEN_CUDA=1.")
