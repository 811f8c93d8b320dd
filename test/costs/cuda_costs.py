"""Runs the CUDA launchers under the emulator, with an H100's limits, and counts what they do."""

import argparse
import json
from pathlib import Path

import backends
import emulation
import fulmen
import instructions
import torch
from fulmen.nn._candidates import Candidates
from fulmen.nn._config import SelectionConfig
from fulmen.nn._projection import projection_arguments
from fulmen.nn._step import Indexing, Operands, sparse_step

TOPK = 2048
ONLY_LAUNCHES = ("packed", "served")  # how the names of those cases begin


def draw(*shape):
    return torch.randn(1, *shape, dtype=torch.bfloat16)


def sparse(backward, **values):
    """Two queries are enough to keep the tiles full, once the keys are not split for decoding."""
    queries, keys = 2, TOPK
    q, latent = draw(queries, 64, 576).requires_grad_(), draw(keys, 1, 576).requires_grad_()
    indices = torch.rand(1, queries, keys).argsort().int()

    def forward():
        v = latent if values else latent[..., :512]
        return fulmen.sparse_attention(q, latent, v, indices, scale=192**-0.5, **values)[0]

    flops = 2 * queries * TOPK * 64 * (576 + 512)
    if not backward:
        return flops, forward
    out = forward()
    return 2 * flops, lambda: out.backward(torch.randn_like(out))


def loss(queries, keys, make=draw, **mask):
    index = make(queries, 64, 128).requires_grad_(), make(keys, 128), make(queries, 64).float() / 90
    teacher, lse = (make(queries, 128, 192), make(keys, 128, 192)), make(128, queries).float() + 7
    pairs = int(mask["key_range"].diff().sum()) if "key_range" in mask else queries * keys
    return pairs * (2 * 128 * 192 + 6 * 64 * 128), lambda: fulmen.indexer_kl_loss(
        *index, *teacher, attn_scale=192**-0.5, attn_lse=lse, **mask
    )


def packed_loss(hint):
    """131,072 tokens in 1,024 documents of random lengths. Only its launches are counted."""
    ends = torch.randperm(131_071)[:1023].add(1).sort().values
    ranges = fulmen.key_ranges(131_072, cu_seqlens_q=torch.tensor([0, *ends, 131_072]))
    more = {"max_keys": int(ranges.diff().max())} if hint else {}
    return loss(131_072, 131_072, lambda *s: draw(1).expand(1, *s), key_range=ranges, **more)


def chosen_blocks(queries, keys, overlap):
    """The last queries' blocks of 4: a window of a quarter, and far ones. With `overlap`, 16
    queries together choose so many times as many far blocks as one does."""
    near, far = TOPK // 16, 3 * TOPK // 16
    newest = torch.arange(keys - queries, keys)[:, None] // 4
    before = torch.randperm(int(newest[0]) - near)
    if overlap:
        turns = [before[torch.randperm(overlap * far)] for _ in range(0, queries, overlap)]
        chosen = torch.cat(turns).view(-1, far)[:queries]
    else:
        chosen = torch.rand(queries, len(before)).topk(far).indices
    return torch.cat([chosen, newest - torch.arange(near)], 1).sort().values.int()[None]


def gqa_prefill(overlap, keys=32_768, kv_heads=8, backward=False):
    """Sixteen queries of four heads fill a tile."""
    q, k, v = draw(16, 4 * kv_heads, 128), draw(keys, kv_heads, 128), draw(keys, kv_heads, 128)
    blocks = chosen_blocks(16, keys, overlap)
    seen = int((fulmen.block_keys(blocks, 4, keys, causal=True) >= 0).sum())
    flops = 2 * seen * 4 * kv_heads * 256

    def forward():
        options = {"scale": 0.1, "block_size": 4, "causal": True}
        return fulmen.sparse_attention(q.requires_grad_(backward), k, v, blocks, **options)[0]

    if not backward:
        return flops, forward
    out = forward()
    return 2 * flops, lambda: out.backward(torch.randn_like(out))


def in_pages(keys=131_072):
    table = torch.randperm(keys // 16).int()[None]
    return {"page_table": table, "seqused_k": torch.tensor([keys]).int(), "block_size": 4}


def gqa_decode():
    pages, q, blocks = in_pages(), draw(1, 32, 128), chosen_blocks(1, 131_072, None)
    k, v = torch.zeros(8192, 16, 8, 256, dtype=q.dtype).split(128, -1)  # as vLLM keeps them
    return (
        2 * TOPK * 32 * 256,
        lambda: fulmen.sparse_attention(q, k, v, blocks, scale=0.1, causal=True, **pages),
        TOPK * 8 * 256 * 2 + q.nbytes + blocks.nbytes,
    )


def topk_decode():
    pages, q, pool, w = in_pages(), draw(1, 4, 64), draw(8192, 16, 64)[0], draw(1, 4).float()
    return (
        2 * 131_072 * 4 * 64,
        lambda: fulmen.indexer_topk(q, pool, w, TOPK // 4, keep_first=2, keep_last=128, **pages),
        pool.nbytes + q.nbytes + w.nbytes + pages["page_table"].nbytes,
    )


def served_step(tail):
    """What vLLM's plug-in asks of fulmen for one layer of Llama-3.1-8B's shape."""
    pages, x = in_pages(), draw(1, 4096)
    indexer = fulmen.nn.LightningIndexer(4096, 4, 64, rope_dim=0).requires_grad_(False)
    pool = draw(8192, 16, 64)[0]
    k, v = torch.empty(8192, 16, 8, 256, dtype=x.dtype).split(128, -1)
    ranges, slots = torch.tensor([[0, 131_072]]), torch.tensor([5])
    operands = Operands(draw(1, 32, 128), k, v, 0.1, ranges)
    operands = operands._replace(page_table=pages["page_table"], seqused_k=pages["seqused_k"])
    config = SelectionConfig(topk=TOPK, block_size=4, keep_first=8, keep_last=512, tail=tail)

    def project(keys_only):
        arguments = projection_arguments(indexer, x, None, None, may_widen=True)
        q, w = torch.ops.fulmen._project_into_cache(*arguments, pool, slots)
        return q, pool, w

    return 0, lambda: sparse_step(operands, Candidates(config, 131_072, ranges), Indexing(project))


# Each gives its useful FLOPs, the call, and for decoding the bytes that it must read.
CASES = {
    "sparse_forward": lambda: sparse(False),
    "sparse_backward": lambda: sparse(True, value_dim=512),
    "sparse_backward_dv_apart": lambda: sparse(True),
    "dense_loss": lambda: loss(128, 512, causal=False),
    "packed_loss": lambda: packed_loss(True),
    "packed_loss_without_hint": lambda: packed_loss(False),
    "gqa_prefill": lambda: gqa_prefill(4),
    "gqa_prefill_random": lambda: gqa_prefill(None),
    "gqa_backward": lambda: gqa_prefill(4, keys=8192, kv_heads=1, backward=True),
    "gqa_decode": gqa_decode,
    "topk_decode": topk_decode,
    "served_decode": lambda: served_step(0),
    "served_tail_decode": lambda: served_step(TOPK),
}
# A case, the ratio of two of its counts, and its bound. One without a bound is only reported.
GOALS = [
    ("sparse_forward", "useful_flops", "global_bytes", ">=", 90),
    ("sparse_forward", "tensor_flops", "shared_bytes", ">=", 12),
    ("sparse_backward", "useful_flops", "atomic_bytes", ">=", 110),
    ("dense_loss", "tensor_flops", "shared_bytes", ">=", 20),
    ("packed_loss", "launches", None, "<=", 200),
    ("gqa_prefill", "useful_flops", "global_bytes", ">=", 16),
    ("gqa_prefill", "tensor_flops", "useful_flops", "<=", 3.5),
    ("gqa_prefill_random", "useful_flops", "global_bytes", None, None),
    ("gqa_prefill_random", "tensor_flops", "useful_flops", None, None),
    ("gqa_backward", "useful_flops", "atomic_bytes", None, None),
    ("gqa_decode", "global_bytes", "least_bytes", "<=", 1.15),
    ("gqa_decode", "blocks", None, ">=", 128),
    ("topk_decode", "global_bytes", "least_bytes", "<=", 1.15),
    ("topk_decode", "blocks", None, ">=", 128),
    ("served_decode", "launches", None, "<=", 7),
    ("served_tail_decode", "launches", None, "<=", 11),
    *(
        (name, "bank_conflicts", "shared_accesses", "<=", 0.05)
        for name in CASES
        if not name.startswith(ONLY_LAUNCHES)
    ),
]


def count(name):
    torch.manual_seed(0)
    only_launches = name.startswith(ONLY_LAUNCHES)
    # With one multiprocessor, a few rows are launched as many rows are on the whole card.
    multiprocessors = None if name.endswith("decode") else 1
    with backends.emulated(), emulation.card("H100", multiprocessors):
        useful_flops, job, *least_bytes = CASES[name]()
        emulation.library().fulmen_emulated_peak_bytes()
        with emulation.recording(count_memory=True, skip_kernels=only_launches) as launches:
            job()
    costs = {"useful_flops": useful_flops, "launches": len(launches)}
    costs["workspace_bytes"] = emulation.library().fulmen_emulated_peak_bytes()
    if only_launches:
        return costs
    totals = {key: sum(launch[key] for launch in launches) for key in emulation.COUNTS}
    if least_bytes:  # the blocks are those of the launch that reads the keys
        widest = max(launches, key=lambda launch: launch["global_bytes"])
        costs |= {"least_bytes": least_bytes[0], "blocks": widest["blocks"]}
    return costs | totals | {"kernels": launches}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "instructions"])
    names, goals = parser.parse_args().cases, [*GOALS]
    results = {name: count(name) for name in names if name != "instructions"}
    if "instructions" in names and instructions.are_tools_installed():
        results |= instructions.count()
        for name, (*_, goal) in instructions.KERNELS.items():
            goals += [(name, "instructions", "HMMA", "<=", goal)]
            goals += [(name, "registers", None, None, None)]
    elif "instructions" in names:
        print("Without nvcc and cuobjdump, the instructions are not counted.")
    Path("out").mkdir(exist_ok=True)
    Path("out/cuda-costs.json").write_text(json.dumps(results, indent=1))
    missed = 0
    for name, top, bottom, side, goal in goals:
        if name in results:
            value = results[name][top] / results[name].get(bottom, 1)
            met = side is None or (value >= goal if side == ">=" else value <= goal)
            missed += not met
            verdict = f"goal {side} {goal}: {'met' if met else 'MISSED'}" if side else ""
            print(
                f"{name:<32}{f'{top} / {bottom}' if bottom else top:<34}{value:>9.4g}   {verdict}"
            )
    print("These are counts, not times. Wrote out/cuda-costs.json")
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
