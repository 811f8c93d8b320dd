"""Dense attention's speed targets, and what packed input costs a whole layer."""

from collections.abc import Callable
from typing import Any

import fulmen
import torch
from indexer import share_of_mm
from measure import DTYPE_NAMES, NATIVE_AND_FP32, Job, Report, mm_job, peak_mib, time_in_turn
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# batch, tokens, heads, KV heads, Da, Dv
SHAPES = [(1, 4096, 9, 3, 64, 64), (8, 512, 12, 12, 64, 64), (1, 4096, 4, 1, 128, 128)]
UNFUSED = (1, 4096, 4, 4, 192, 128)


def operands(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    batch, tokens, heads, kv_heads, dim, value_dim = shape
    sizes = (heads, dim), (kv_heads, dim), (kv_heads, value_dim)
    return [torch.randn(batch, tokens, *s, dtype=dtype, requires_grad=True) for s in sizes]


def both_passes(attend: Callable[[], Tensor], qkv: list[Tensor]) -> Job:
    grad = torch.randn_like(attend())
    return lambda: torch.autograd.grad(attend(), qkv, grad)


def against_fused(report: Report, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    qkv = operands(shape, dtype)

    def ours() -> Tensor:
        return fulmen.attention(qkv[0], qkv[1], qkv[2], scale=shape[4] ** -0.5)[0]

    def fused() -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in qkv)
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    jobs = {"a": ours, "b": fused, "c": both_passes(ours, qkv), "d": both_passes(fused, qkv)}
    seconds = time_in_turn(jobs, rounds=3)
    label = f"{'x'.join(map(str, shape[:5]))} {DTYPE_NAMES[dtype]}"
    report.add(f"{label}, forward", seconds["b"] / seconds["a"], "x", at_least=1)
    report.add(f"{label}, both passes", seconds["d"] / seconds["c"], "x", at_least=1)


def against_mm(report: Report, name: str, shape: tuple[int, ...], ranges: Tensor) -> None:
    q, k, v = qkv = operands(shape)
    job = both_passes(lambda: fulmen.attention(q, k, v, scale=0.1, key_range=ranges)[0], qkv)
    seconds = time_in_turn({name: job, "torch.mm": mm_job(torch.float32)}, rounds=3)
    flops = 6 * int(ranges.diff().sum()) * shape[2] * (shape[4] + shape[5])
    report.add(name, share_of_mm(flops, seconds, name), at_least=0.6)


def dense_attention(report: Report) -> None:
    report.begin(
        "attention's speed-up over PyTorch's fused one: batch x tokens x heads x KV x size"
    )
    for shape in SHAPES:
        for dtype in NATIVE_AND_FP32:
            against_fused(report, shape, dtype)
    report.begin(
        "attention's share of torch.mm's rate where that does not apply: both passes, fp32"
    )
    packed = fulmen.key_ranges(8192, cu_seqlens_q=torch.arange(0, 8193, 1024))
    against_mm(report, "4096 tokens, 4 heads of 192/128", UNFUSED, fulmen.key_ranges(4096))
    against_mm(report, "8 documents of 1024, 9 heads of 64", (1, 8192, 9, 3, 64, 64), packed)
    window = fulmen.key_ranges(8192, window=1024)
    against_mm(report, "8192 tokens, window 1024, 9 heads of 64", (1, 8192, 9, 3, 64, 64), window)


def against_dense(report: Report, shape: tuple[int, ...], topk: int) -> None:
    q, k, v = qkv = operands(shape)
    indexer = fulmen.nn.LightningIndexer(64, 2, 16)
    index_q, index_k, w = indexer(torch.randn(*shape[:2], 64))
    indices = fulmen.indexer_topk(index_q, index_k, w, topk)

    def sparse() -> Tensor:
        return fulmen.sparse_attention(q, k, v, indices, scale=0.1)[0]

    def dense() -> Tensor:
        return fulmen.attention(q, k, v, scale=0.1)[0]

    jobs = {"a": sparse, "b": dense, "c": both_passes(sparse, qkv), "d": both_passes(dense, qkv)}
    seconds = time_in_turn(jobs, rounds=9, turn=0.05)
    label = f"{'x'.join(map(str, shape[:5]))}, top-{topk}"
    report.add(f"{label}, forward", seconds["b"] / seconds["a"], "x", at_least=0.95)
    report.add(f"{label}, both passes", seconds["d"] / seconds["c"], "x", at_least=0.95)


def any_topk(report: Report) -> None:
    report.begin("sparse_attention's speed-up over attention on the same keys, fp32")
    for shape in [(1, 1024, 12, 12, 64, 64), (1, 2048, 8, 2, 128, 128), (2, 700, 9, 3, 64, 64)]:
        for share in (8, 4, 2, 1):
            against_dense(report, shape, shape[1] // share)


def packed_layer() -> Job:
    q, k, v = operands((1, 12288, 4, 4, 96, 64))
    layer = fulmen.nn.SparseAttention(fulmen.nn.LightningIndexer(256, 4, 32), 128)
    ranges = fulmen.key_ranges(12288, cu_seqlens_q=torch.arange(0, 12289, 1024))
    x = torch.randn(1, 12288, 256)

    def job() -> None:
        result = layer(x, q, k, v, scale=0.1, key_range=ranges)
        (result.out.sum() + result.loss).backward()

    return job


def packed_input(report: Report) -> None:
    import transformers  # the other benchmarks run without it

    report.begin("A warm-up step on 64 documents of 120 tokens: 2 layers of SmolLM2's size, fp32")
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.AutoConfig.for_model("llama", **sizes, **heads)
    model = transformers.AutoModel.from_config(config).requires_grad_(False)
    indexers: Any = fulmen.hf.attach(model)
    ids, positions = torch.randint(1000, (64, 120)), torch.arange(120).repeat(64)[None]

    def step(tokens: Tensor, **options: Any) -> None:
        model(tokens, use_cache=False, **options)
        indexers.loss.backward()

    jobs = {
        "batch": lambda: step(ids),
        "packed": lambda: step(ids.view(1, -1), position_ids=positions),
    }
    seconds = time_in_turn(jobs)
    report.times(seconds)
    report.add("packed / batch", seconds["packed"] / seconds["batch"], at_most=1.3)
    report.begin("nn.SparseAttention, both passes: 12,288 packed tokens, 4 heads of 96/64, fp32")
    report.add("peak memory", peak_mib(packed_layer), "MiB", at_most=400)


BENCHMARKS = {"attention": dense_attention, "any-topk": any_topk, "packed": packed_input}
