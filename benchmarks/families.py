"""The other published indexers: their kernels' speed, and a whole model's memory."""

from functools import partial
from typing import Any

import fulmen
import torch
from indexer import share_of_mm
from measure import DTYPE_NAMES, NATIVE, Job, Report, mm_job, peak_mib, time_in_turn
from torch import Tensor

SMALL = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
INDEXED = {"layer_types": ["indexed_attention"], "intermediate_size": 128}
INDEXER = {"index_n_heads": 4, "index_head_dim": 64, "index_topk": 64, "q_lora_rank": 64}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 64, "n_group": 1, "topk_group": 1}
V4 = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"], "head_dim": 128}
GQA = {"num_key_value_heads": 2, "head_dim": 64}
QWEN = {"indexer_n_heads": 4, "indexer_head_dim": 64, "indexer_budget": 64, "hc_lowrank": 8}
BLOCKS = {"index_n_heads": 2, "index_block_size": 16, "index_topk_blocks": 4}
KINDS: dict[str, Any] = {
    "deepseek_v32": [INDEXED, INDEXER, MLA],
    "glm_moe_dsa": [INDEXED, INDEXER, MLA],
    "deepseek_v4": [V4, INDEXER, EXPERTS, {"o_groups": 2, "o_lora_rank": 32}],
    "qwen4_text": [INDEXED, GQA, QWEN],
    "minimax_m3_vl_text": [
        INDEXED,
        GQA,
        BLOCKS,
        {"mlp_layer_types": ["dense"], "dense_intermediate_size": 128},
    ],
}


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=NATIVE)


def shares(report: Report, name: str, work: dict[str, tuple[Job, float]]) -> None:
    jobs = {what: job for what, (job, _) in work.items()}
    seconds = time_in_turn(jobs | {"torch.mm": mm_job(NATIVE)}, rounds=3)
    for what, (_, flops) in work.items():
        report.add(f"{name}, {what}", share_of_mm(int(flops), seconds, what), at_least=0.6)


def kernels(report: Report) -> None:
    report.begin(f"Share of torch.mm's rate at 8192 tokens, {DTYPE_NAMES[NATIVE]}")
    tokens = 8192

    def loss(index: list[Tensor], *teacher: Tensor, **options: Any) -> Job:
        leaves = [t.clone().requires_grad_() for t in index]
        arguments: Any = [*leaves, *teacher]
        call = partial(fulmen.indexer_kl_loss, *arguments, attn_scale=0.06, **options)
        return lambda: torch.autograd.grad(call(), leaves)

    index = [draw(1, tokens, 16, 256), draw(1, tokens // 4, 256), torch.full((1, tokens, 16), 0.01)]
    ranges = fulmen.key_ranges(tokens, compress_ratio=4)
    pools, teacher = ranges.diff(), (draw(1, tokens, 16, 256), draw(1, tokens, 2, 256))
    pooled = loss(index, *teacher, key_range=ranges, pool_size=4, pool="max")
    select = partial(fulmen.indexer_topk, index[0], index[1], index[2], 512, key_range=ranges)
    work: dict[str, tuple[Job, float]] = {
        "loss": (pooled, int(pools.sum()) * (4 * 2 + 6) * 16 * 256),
        "top-512 pools": (select, int(pools[pools > 512].sum()) * 2 * 16 * 256),
    }
    shares(report, "Qwen4", work)

    # Four key heads, folded into the batch.
    index = [draw(4, tokens, 1, 128), draw(4, tokens, 128), torch.full((4, tokens, 1), 0.09)]
    keys, teacher = torch.arange(1, tokens + 1), (draw(4, tokens, 16, 128), draw(4, tokens, 1, 128))
    options: Any = {"block_size": 128, "keep_last": 1, "relu": False}
    select = partial(fulmen.indexer_topk, index[0], index[1], index[2], 16, **options)
    work = {
        "loss": (loss(index, *teacher, relu=False), 4 * int(keys.sum()) * (2 * 16 + 6) * 128),
        "top-16 blocks": (select, 4 * int(keys[keys > 2048].sum()) * 2 * 128),
    }
    shares(report, "MiniMax-M3", work)


def training_step(family: str, tokens: int, attached: bool) -> Job:
    import transformers  # the other benchmarks run without it

    settings = {key: value for part in [SMALL, *KINDS[family]] for key, value in part.items()}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if attached:
        fulmen.hf.attach(model)

    def step(length: int) -> None:
        ids = torch.randint(256, (1, length))
        model(ids, labels=ids, use_cache=False).loss.backward()

    step(16)  # what a first call loads is no part of it
    return lambda: step(tokens)


def memory(report: Report) -> None:
    report.begin("Memory of a training step of one small layer, at 512 and 5120 tokens, fp32")
    for family in KINDS:
        for name, attached in [("fulmen", True), ("stock", False)]:
            short, long = (peak_mib(training_step, family, n, attached) for n in (512, 5120))
            label = f"{family}, {name} ({short:.0f} to {long:.0f} MiB)"
            report.add(label, long / short, "x", at_most=10 if attached else None)


BENCHMARKS = {"families": kernels, "family-memory": memory}
