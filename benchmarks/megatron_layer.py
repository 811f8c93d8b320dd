"""A whole DSAttention layer, both passes: fulmen.megatron's beside Megatron-Core's."""

from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from measure import DTYPE_NAMES, NATIVE, Job, Report, now, peak_mib, time_in_turn
from torch import Tensor


class Layer(NamedTuple):
    tokens: int
    sparse_loss: bool
    heads: int = 16  # one of eight tensor-parallel shares of DeepSeek-V3.2's
    index_heads: int = 64
    topk: int = 256
    hidden: int = 1024

    def __str__(self) -> str:
        heads = f"{self.heads} absorbed heads of 576/512"
        loss = f"{'sparse' if self.sparse_loss else 'dense'} loss, {DTYPE_NAMES[NATIVE]}"
        return f"{heads}, indexer {self.index_heads}x128, top-{self.topk}, {loss}"


class Linear(torch.nn.Linear):
    """Megatron's indexer is written for Transformer Engine's, which needs a GPU."""

    def __init__(self, inputs: int, outputs: int, **_: Any) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Any:
        return super().forward(x), None


class Norm(torch.nn.LayerNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)


def layer_job(sizes: Layer, switched: bool) -> Job:
    import fulmen.megatron  # a GPU's machine may lack Megatron
    from megatron.core.transformer import MLATransformerConfig, ModuleSpec
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.experimental_attention_variant import dsa

    config = MLATransformerConfig(
        num_layers=1,
        hidden_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        q_lora_rank=sizes.hidden // 4,
        rope_type="rope",
        dsa_indexer_n_heads=sizes.index_heads,
        dsa_indexer_head_dim=128,
        dsa_indexer_topk=sizes.topk,
        dsa_indexer_loss_coeff=0.01,
        dsa_indexer_use_sparse_loss=sizes.sparse_loss,
        dsa_indexer_rotate_activation=False,  # needs a CUDA package
    )
    parts = dsa.DSAIndexerSubmodules(Linear, Linear, Norm, Linear)
    indexer = ModuleSpec(dsa.DSAIndexer, submodules=parts)
    spec = ModuleSpec(dsa.DSAttention, submodules=dsa.DSAttentionSubmodules(indexer))
    alone = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
    groups = SimpleNamespace(tp=alone, cp=alone)
    # Megatron's rotary table and loss log ask for the current GPU.
    on_the_cpu = mock.patch("torch.cuda.current_device", lambda: "cpu")
    with on_the_cpu:
        build = fulmen.megatron.use(spec) if switched else spec
        layer = build(
            config,
            layer_number=1,
            attn_mask_type=AttnMaskType.causal,
            attention_type="self",
            k_channels=192,
            pg_collection=groups,
        ).to(NATIVE)

    def draw(*shape: int) -> Tensor:
        return torch.randn(sizes.tokens, 1, *shape, dtype=NATIVE)

    up = torch.randn(sizes.heads, 128, 512, dtype=NATIVE)
    inputs = {"query": draw(sizes.heads, 576), "key": draw(1, 576), "up_v_weight": up}
    leaves = [*(t.requires_grad_() for t in inputs.values()), *layer.parameters()]
    call = {"value": None, "x": draw(sizes.hidden), "qr": draw(sizes.hidden // 4), **inputs}
    upstream = draw(sizes.heads * 128)

    def job() -> object:
        with on_the_cpu:
            out = layer(**call, attention_mask=None, attn_mask_type=AttnMaskType.causal)
            return torch.autograd.grad(out, leaves, upstream)

    return job


def speed(report: Report) -> None:
    for sparse_loss in (False, True):
        sizes = Layer(2048, sparse_loss)
        report.begin(f"DSAttention, both passes: {sizes.tokens} tokens, {sizes}")
        ours = time_in_turn({"fulmen": layer_job(sizes, True)}, rounds=3)["fulmen"]
        job = layer_job(sizes, False)
        start = now()
        job()  # once, since it takes long and has nothing to compile
        theirs = now() - start
        report.times({"fulmen": ours, "Megatron-Core": theirs})
        report.add("speed-up", theirs / ours, "x", at_least=10)


def memory(report: Report) -> None:
    """With fewer heads, since the dense loss's time grows with the square of the length."""
    sizes = Layer(2048, sparse_loss=False, heads=4, index_heads=8)
    report.begin(f"DSAttention, both passes, memory beyond the inputs: {sizes}")
    peaks = []
    for tokens in (2048, 4096, 8192, 16384, 32768):
        peaks.append(peak_mib(layer_job, sizes._replace(tokens=tokens), True))
        report.add(f"fulmen, {tokens} tokens", peaks[-1], "MiB")
        if tokens <= 4096:
            theirs = peak_mib(layer_job, sizes._replace(tokens=tokens), False)
            report.add(f"Megatron-Core, {tokens} tokens", theirs, "MiB")
    growth = max(after / before for before, after in pairwise(peaks))
    report.add("fulmen's largest growth when the length doubles", growth, "x", at_most=2.2)


def both(report: Report) -> None:
    speed(report)
    memory(report)


BENCHMARKS = {"megatron": both}
