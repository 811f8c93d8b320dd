"""A small GPT with sparse attention, in plain PyTorch, from the first step to decoding.

    python examples/sparse_gpt.py
    torchrun --nproc-per-node 2 examples/sparse_gpt.py [--fsdp]

It trains densely on packed text, warms its indexers up, trains sparsely, and writes a few words.
The same command resumes from the last checkpoint.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import fulmen
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from corpus import python_manual
from fulmen.nn import LightningIndexer, SparseAttention, SparseCache
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, HEADS, LAYERS, ROWS, TOKENS, TOPK = 64, 4, 2, 4, 256, 32
STAGES = ("dense", "warmup", "sparse")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.to_qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        indexer = LightningIndexer(WIDTH, num_heads=2, head_dim=16)
        self.attention = SparseAttention(indexer, TOPK, keep_last=8)
        self.to_out = nn.Linear(WIDTH, WIDTH)
        widen, narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), widen, nn.GELU(), narrow)

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        h = self.norm(x)
        q, k, v = self.to_qkv(h).unflatten(2, (3, HEADS, -1)).unbind(2)
        out = self.attention(h, q, k, v, scale=(WIDTH // HEADS) ** -0.5, **options).out
        x = x + self.to_out(out.flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Its tokens are bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(
        self, tokens: Tensor, positions: Tensor, caches: list[SparseCache] | None = None
    ) -> Tensor:
        # A document starts at each position 0, and sees only itself.
        ranges = None if caches else fulmen.key_ranges(position_ids=positions)
        x = self.tokens(tokens) + self.places(positions)
        for i, block in enumerate(self.blocks):
            x = block(x, key_range=ranges, positions=positions, cache=caches and caches[i])
        return self.head(x)


def packed_rows() -> Tensor:
    """[rows, TOKENS, 3]: each token, its position in its paragraph, and the token after it."""
    paragraphs = [(text + "\n").encode()[: TOKENS + 1] for text in python_manual().split("\n\n")]
    triples = [(text[i], i, text[i + 1]) for text in paragraphs for i in range(len(text) - 1)]
    return torch.tensor(triples[: len(triples) // TOKENS * TOKENS]).view(-1, TOKENS, 3)


def make_model(options: argparse.Namespace) -> GPT:
    torch.manual_seed(0)
    model = GPT().to(options.device)
    for block in model.blocks:
        block.compile(backend=options.compiler)
    return model


def last_checkpoint(folder: Path) -> int:
    """A checkpoint's metadata is written last."""
    return max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)


def train_stage(model: GPT, stage: str, data: Tensor, options: argparse.Namespace) -> None:
    first, done = STAGES.index(stage) * options.steps, last_checkpoint(options.out)
    fulmen.nn.set_stage(model, stage)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(stage != ("dense" if ".indexer." in name else "warmup"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    if first < done <= first + options.steps:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=options.out / str(done))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    # DDP notes which parameters train, so each stage wraps the model anew.
    rank, ranks = dist.get_rank(), dist.get_world_size()
    wrapped = DistributedDataParallel(model) if ranks > 1 and not options.fsdp else model

    for step in range(max(first, done) + 1, first + options.steps + 1):
        rows = torch.randint(len(data), (ROWS,), generator=torch.Generator().manual_seed(step))
        tokens, positions, targets = data[rows.chunk(ranks)[rank]].to(options.device).unbind(2)
        with fulmen.nn.collect_losses(wrapped) as indexers:
            logits = wrapped(tokens, positions)
        text_loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        losses = torch.stack([text_loss, indexers.mean()])
        losses.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

        if step % options.save_every == 0 or step == first + options.steps:
            dist.all_reduce(shown := losses.detach() / ranks)
            if rank == 0:
                print(f"step {step:>4} {stage:<7} text {shown[0]:.5f}  indexers {shown[1]:.5f}")
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=options.out / str(step))


@torch.no_grad()
def generate(model: GPT, prompt: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The tokens, and the logits that each new one was drawn from."""
    caches, tokens, logits = [SparseCache() for _ in model.blocks], [prompt], []
    for _ in range(count):
        positions = caches[0].position + torch.arange(tokens[-1].shape[1], device=prompt.device)
        logits.append(model(tokens[-1], positions[None], caches)[:, -1])
        tokens.append(torch.multinomial((2 * logits[-1]).softmax(-1), 1))
    return torch.cat(tokens, 1), torch.stack(logits, 1)


def decode(options: argparse.Namespace) -> None:
    model = make_model(options)
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=options.out / str(last_checkpoint(options.out)))
    model.load_state_dict(state["model"])  # the stage and the top-k come with the weights

    prompt = torch.tensor([list(b"The value of the expression is ")], device=options.device)
    tokens, logits = generate(model, prompt, 96)
    with torch.no_grad():
        whole = model(tokens, torch.arange(tokens.shape[1], device=options.device)[None])
    gap = (whole[:, prompt.shape[1] - 1 : -1] - logits).abs().max()
    if dist.get_rank() == 0:
        print(repr(bytes(tokens[0].tolist()).decode(errors="replace")))
        print(f"The cached logits are within {gap:.1e} of a full pass.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="in each stage")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--out", type=Path, default=Path("out/sparse_gpt"))
    parser.add_argument("--fsdp", action="store_true", help="instead of DDP")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")
    options = parser.parse_args()
    if min(options.steps, options.save_every) < 1 or ROWS % int(os.getenv("WORLD_SIZE", 1)):
        parser.error(f"expected at least 1 step, and a number of ranks that divides {ROWS}")

    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", 0)))
    alone: Any = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    backend = "cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo"
    dist.init_process_group(backend, **{} if "RANK" in os.environ else alone)

    model, data = make_model(options), packed_rows()
    for module in [*model.blocks, model] if options.fsdp else []:
        fully_shard(module)
    for stage in STAGES:
        train_stage(model, stage, data, options)
    decode(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
