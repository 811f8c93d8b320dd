"""A converted model's shapes: few heads on a key head, a narrow indexer, blocks and pages."""

from functools import partial

import fulmen
import torch
from indexer import share_of_mm
from measure import DTYPE_NAMES, NATIVE, Job, Report, mm_job, time_in_turn
from torch import Tensor

QUERIES, KEYS, HEADS, KV_HEADS, DIM = 4096, 32768, 16, 8, 128
WINDOW, FAR, PAGE = 256, 768, 16
INDEXER = 4, 64


def draw(*shape: int) -> Tensor:
    return torch.randn(1, *shape, dtype=NATIVE)


def random_blocks(size: int) -> Tensor:
    """For each of the last queries: random far blocks, and then those of its window."""
    first_near = (torch.arange(KEYS - QUERIES, KEYS) // size + 1 - WINDOW // size)[:, None]
    chances = torch.rand(QUERIES, KEYS // size) * (torch.arange(KEYS // size) < first_near)
    far = chances.topk(FAR // size).indices.sort().values
    return torch.cat([far, first_near + torch.arange(WINDOW // size)], 1)[None].int()


def attention(report: Report) -> None:
    report.begin(
        f"The last {QUERIES} of {KEYS} queries, {HEADS} heads on {KV_HEADS}x{DIM}, top-"
        f"{WINDOW + FAR}, {DTYPE_NAMES[NATIVE]}: share of torch.mm's rate"
    )
    q, k, v = draw(QUERIES, HEADS, DIM), draw(KEYS, KV_HEADS, DIM), draw(KEYS, KV_HEADS, DIM)
    for size, goal in {1: None, 4: 0.3, 16: 0.45}.items():
        blocks = random_blocks(size)

        def job(blocks: Tensor = blocks, size: int = size) -> object:
            return fulmen.sparse_attention(q, k, v, blocks, scale=0.1, causal=True, block_size=size)

        seconds = time_in_turn({"fulmen": job, "torch.mm": mm_job(NATIVE)})
        pairs = int((fulmen.block_keys(blocks, size, KEYS) >= 0).sum())
        label = f"attention, forward, blocks of {size} ({seconds['fulmen']:.3g} s)"
        report.add(label, share_of_mm(pairs * 4 * HEADS * DIM, seconds), at_least=goal)

    index = draw(QUERIES, *INDEXER), draw(KEYS, INDEXER[1]), draw(QUERIES, INDEXER[0])
    pairs = QUERIES * KEYS - QUERIES * (QUERIES - 1) // 2
    for size, goal in {1: None, 4: 0.7}.items():
        job_of_topk = lambda size=size: select(*index, size)  # noqa: E731
        seconds = time_in_turn({"fulmen": job_of_topk, "torch.mm": mm_job(NATIVE)})
        label = f"top-k, 4x64 indexer, blocks of {size} ({seconds['fulmen']:.3g} s)"
        report.add(label, share_of_mm(pairs * 2 * index[0][0, 0].numel(), seconds), at_least=goal)


def long_rows(report: Report) -> None:
    report.begin("Top-2048 in blocks of 4, for the last 1024 of 131,072 queries, 4x64 indexer")
    q, k, w = draw(1024, *INDEXER), draw(131072, INDEXER[1]), draw(1024, INDEXER[0])
    options: dict = {"block_size": 4, "keep_last": 128}
    for name, weights in {"positive weights": w.abs(), "weights of either sign": w}.items():
        job = partial(fulmen.indexer_topk, q, k, weights, 512, **options)
        seconds = time_in_turn({"fulmen": job, "torch.mm": mm_job(NATIVE)}, rounds=3)
        label = f"{name} ({seconds['fulmen']:.3g} s): share of torch.mm's rate"
        report.add(label, share_of_mm(2 * q.numel() * (k.shape[1] - 512), seconds))


def select(q: Tensor, k: Tensor, w: Tensor, size: int, **pages: Tensor) -> Tensor:
    options: dict = {"block_size": size, "keep_last": WINDOW // size, **pages}
    return fulmen.indexer_topk(q, k, w, (WINDOW + FAR) // size, **options)


def decoding(report: Report) -> None:
    """Steps take turns over several layers, so that a step finds nothing in the CPU's caches."""
    report.begin(
        f"One query over {KEYS} keys: top-k and attention, blocks of 4, {DTYPE_NAMES[NATIVE]}"
    )
    layers = [
        (draw(KEYS, INDEXER[1]), draw(KEYS, KV_HEADS, DIM), draw(KEYS, KV_HEADS, DIM))
        for _ in range(8)
    ]
    order = torch.randperm(KEYS // PAGE)
    pools = [[x[0].unflatten(0, (-1, PAGE))[order] for x in layer] for layer in layers]
    pages = {"page_table": order.argsort()[None].int(), "seqused_k": torch.tensor([KEYS]).int()}
    q, index_q, w = draw(1, HEADS, DIM), draw(1, *INDEXER), draw(1, INDEXER[0])

    def steps(caches: list, **paged: Tensor) -> Job:
        options: dict = {"scale": 0.1, "causal": True, "block_size": 4, **paged}
        return lambda: [
            fulmen.sparse_attention(q, k, v, select(index_q, index_k, w, 4, **paged), **options)
            for index_k, k, v in caches
        ]

    # As many bytes as a step needs, but in one piece.
    needed = (KEYS * INDEXER[1] + 2 * (WINDOW + FAR) * KV_HEADS * DIM) * NATIVE.itemsize
    pieces = [torch.ones(needed // 4) for _ in layers]
    jobs = {"contiguous": steps(layers), "paged": steps(pools, **pages)}
    seconds = time_in_turn(jobs | {"read": lambda: [x.sum() for x in pieces]}, rounds=15, turn=0.1)
    report.times({name: value / len(layers) for name, value in seconds.items()})
    report.add("over reading its bytes", seconds["contiguous"] / seconds["read"], at_most=1.5)
    report.add(
        "shuffled pages of 16, over contiguous",
        seconds["paged"] / seconds["contiguous"],
        at_most=1.1,
    )


BENCHMARKS = {"blocks": attention, "long-rows": long_rows, "step": decoding}
