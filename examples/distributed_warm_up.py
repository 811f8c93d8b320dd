"""Trains one indexer under tensor and context parallelism, beside a single process.

    torchrun --nproc-per-node 2 examples/distributed_warm_up.py

The teacher is a frozen random attention layer, so nothing is downloaded.
"""

import argparse
import json
import os
from pathlib import Path

import fulmen
import torch
import torch.distributed as dist
from fulmen.distributed import ContextParallel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

HIDDEN, HEADS, HEAD_DIM = 64, 6, 16
SCALE = HEAD_DIM**-0.5
SCHEMES = ("single", "tensor", "context")


def loss_under(scheme: str, indexer: nn.Module, x: Tensor, qk: Tensor) -> tuple[Tensor, Tensor]:
    """The loss to differentiate on this rank, and the whole batch's."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if scheme == "context":
        context = ContextParallel(x.shape[1], layout="zigzag")
        q, k, w = indexer(context.shard(x), positions=context.positions(x.device))
        attn_q, attn_k = context.shard(qk).unbind(2)
        loss = context.indexer_kl_loss(q, k, w, attn_q, attn_k, attn_scale=SCALE)
        return loss * ranks, loss  # DDP averages the ranks' gradients, and these should add up
    group = dist.group.WORLD if scheme == "tensor" else None
    attn_q, attn_k = (qk if group is None else qk.tensor_split(ranks, 3)[rank]).unbind(2)
    q, k, w = indexer(x)
    loss = fulmen.indexer_kl_loss(q, k, w, attn_q, attn_k, attn_scale=SCALE, head_group=group)
    return loss, loss


def train(scheme: str, tokens: int, steps: int, device: torch.device) -> list[float]:
    torch.manual_seed(0)  # every rank makes the same batch, and takes its part
    teacher = torch.randn(HIDDEN, 2 * HEADS * HEAD_DIM).to(device) / 6
    indexer: nn.Module = fulmen.nn.LightningIndexer(HIDDEN, 4, 32, rope_dim=8).to(device)
    if scheme == "context":
        indexer = DistributedDataParallel(indexer)
    optimizer = torch.optim.AdamW(indexer.parameters(), 5e-3)
    curve = []
    for _ in range(steps):
        x = torch.randn(2, tokens, HIDDEN).to(device)
        qk = (x @ teacher).unflatten(-1, (2, HEADS, HEAD_DIM))
        own, whole = loss_under(scheme, indexer, x, qk)
        own.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(whole.item())
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("out/distributed"))
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with `torchrun --nproc-per-node 2`")
    if options.tokens < 1 or options.steps < 1:
        parser.error("expected --tokens and --steps of at least 1")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    curves = {scheme: train(scheme, options.tokens, options.steps, device) for scheme in SCHEMES}
    if dist.get_rank() == 0:
        print(f"{'':<9}{'first loss':>11}{'last loss':>11}  largest gap to a single process")
        for scheme, curve in curves.items():
            gap = max(abs(a - b) for a, b in zip(curve, curves["single"], strict=True))
            print(f"{scheme:<9}{curve[0]:>11.5f}{curve[-1]:>11.5f}  {gap:.1e}")
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "report.json").write_text(json.dumps({"loss": curves}, indent=1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
