"""Runs a model's linear layers on fulmen's products, where those are faster.

On an x86 CPU without instructions for a half dtype, PyTorch's own take several times as long as
fp32. On AMD's CPUs with AVX-512, which its BLAS leaves unused, its fp32 takes twice as long as
ours, and so does its bf16 in a decoding step.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._library import ops

_linear = ops._linear.default
SLOW_DTYPES: tuple[torch.dtype, ...] = {
    "avx2": (torch.float16, torch.bfloat16),
    "avx512": (torch.float16, torch.bfloat16),
    "avx512_bf16": (torch.float16,),
}.get(ops._instruction_set(), ())
if SLOW_DTYPES and not ops._uses_blas(torch.float32):
    SLOW_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def plain_linears(model: nn.Module) -> Iterator[nn.Linear]:
    """Quantised layers have types of their own, and a device_map replaces `forward`. A model's own
    indexers run as shallow copies, whose forward must not lead back to the original. LoRA's
    layers may come before or after attach(), and must give the same bits either way."""
    for name, module in model.named_modules():
        is_added = ".indexer." in name or ".lora_" in name
        if type(module) is nn.Linear and "forward" not in vars(module) and not is_added:
            yield module


class LinearForward:
    """Stands in for the forward of one instance, which stays an nn.Linear for PEFT and saving. It
    decides at each call, since the model may be cast, moved, sharded or quantised later."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        weight = layer.weight
        is_slow = weight.dtype in SLOW_DTYPES and weight.is_cpu and type(weight) is nn.Parameter
        if is_slow and type(input) is Tensor and input.dtype == weight.dtype:
            return _linear(input, weight, layer.bias)
        return type(layer).forward(layer, input)
