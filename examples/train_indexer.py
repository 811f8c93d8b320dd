"""Trains an indexer for one attention layer of a real model, through torch.ops.fulmen."""

import argparse
import time
from collections.abc import Callable
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import fulmen
import torch
import transformers
from corpus import python_manual
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

HELD_OUT = 2  # sequences


class Sample(NamedTuple):
    hidden: Tensor  # the layer's input, [1,S,hidden_size]
    q: Tensor  # its attention's queries and keys, [1,S,heads,dim]
    k: Tensor


@torch.no_grad()
def record_samples(name: str, layer: int, tokens: int, count: int) -> list[Sample]:
    seen: dict[str, Tensor] = {}

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
        seen["q"], seen["k"] = q, k = q.transpose(1, 2), k.transpose(1, 2)
        return torch.ops.fulmen.attention(q, k, v.transpose(1, 2), scale=options["scaling"])[
            0
        ], None

    transformers.AttentionInterface.register("recorded", attend)
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, attn_implementation="recorded"
    )
    del model.layers[layer + 1 :]
    model.layers[layer].input_layernorm.register_forward_hook(
        lambda *call: seen.update(hidden=call[2])
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(python_manual(), verbose=False)
    samples = []
    for sequence in torch.tensor([ids["input_ids"]]).split(tokens, 1)[:count]:
        model(sequence, use_cache=False)
        samples.append(Sample(**seen))
    return samples


def fulmen_loss(indexer: torch.nn.Module, x: Sample) -> Tensor:
    q, k, w = indexer(x.hidden)
    return torch.ops.fulmen.indexer_kl_loss(q, k, w, x.q, x.k, attn_scale=x.q.shape[3] ** -0.5)


def plain_loss(indexer: torch.nn.Module, x: Sample) -> Tensor:
    q, k, w = indexer(x.hidden)
    scores = (w[..., None] * torch.einsum("bthd,bsd->bths", q, k).relu()).sum(2)
    log_p, target = causal(scores).log_softmax(-1), attention_of(x)
    return (torch.xlogy(target, target) - target * log_p.tril()).sum(-1).mean()


def causal(logits: Tensor) -> Tensor:
    return logits.where(torch.ones(logits.shape[-2:], dtype=torch.bool).tril(), -torch.inf)


def attention_of(x: Sample) -> Tensor:
    """The mean over the heads, [1,S,S]."""
    k = x.k.repeat_interleave(x.q.shape[2] // x.k.shape[2], 2)
    logits = torch.einsum("bthd,bshd->bhts", x.q, k) * x.q.shape[3] ** -0.5
    return causal(logits).softmax(-1).mean(1)


def report_cost(name: str, loss: Callable[[Sample], Tensor], x: Sample) -> None:
    loss(x).backward()  # compiles
    start = time.perf_counter()
    for _ in range(3):
        loss(x).backward()
    seconds = (time.perf_counter() - start) / 3
    with torch.profiler.profile(profile_memory=True) as run:
        loss(x).backward()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events))
    print(f"  {name:<16}{seconds * 1e3:6.0f} ms{peak / 2**20:6.0f} MiB")


def report_recall(attention: Tensor, selected: Tensor) -> None:
    """Of the queries that have more keys than they may keep."""
    topk, length = selected.shape[2], attention.shape[1]
    window = torch.arange(length)[:, None] - torch.arange(topk)
    window[:, -4:] = torch.arange(4)  # the first keys take much of most models' attention
    choices = {"window": window.expand_as(selected), "indexer": selected.long()}
    for name, keys in (choices | {"oracle": attention.topk(topk).indices}).items():
        print(f"  {name:<16}{attention[:, topk:].gather(2, keys[:, topk:]).sum(2).mean():6.3f}")


def draw(attention: Tensor, selected: Tensor, path: Path) -> None:
    # An empty slot is -1.
    chosen = torch.zeros(len(attention), 1 + len(attention)).scatter(1, selected.long() + 1, 1)
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(attention.clamp_min(1e-4).numpy(), norm=LogNorm(1e-4, 1e-2), cmap="Greys")
    left.set(title="The model's attention", xlabel="key", ylabel="query")
    right.imshow(chosen[:, 1:].numpy(), cmap="Greys")
    right.set(title=f"The indexer's top-{selected.shape[1]}", xlabel="key", ylabel="query")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="of Llama's kind")
    parser.add_argument("--layer", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--topk", type=int, default=128)
    parser.add_argument("--sequences", type=int, default=14)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", type=Path, default=Path("out/selection.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    samples = record_samples(options.model, options.layer, options.tokens, options.sequences)
    training = samples[:-HELD_OUT]
    held_out = Sample(*map(torch.cat, zip(*samples[-HELD_OUT:], strict=True)))
    indexer = fulmen.nn.LightningIndexer(
        held_out.hidden.shape[2], num_heads=4, head_dim=64, normalize_input=True, weights_bias=True
    )
    loss = torch.compile(lambda x: fulmen_loss(indexer, x), fullgraph=True)

    optimizer = torch.optim.AdamW(indexer.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    for step, x in enumerate(islice(cycle(training), options.steps), 1):
        optimizer.zero_grad()
        (value := loss(x)).backward()
        optimizer.step()
        schedule.step()
        if step == 1 or step % 50 == 0:
            print(f"step {step:>3}: KL {value.item():.3f}", flush=True)

    with torch.no_grad():
        selected = torch.ops.fulmen.indexer_topk(*indexer(held_out.hidden), options.topk)
    attention = attention_of(held_out)
    print(f"Share of the attention on {options.topk} keys, in {HELD_OUT} held-out sequences:")
    report_recall(attention, selected)
    print(f"A compiled training step on {options.tokens} tokens:")
    report_cost("fulmen", loss, training[0])
    plain = torch.compile(lambda x: plain_loss(indexer, x), fullgraph=True)
    report_cost("plain PyTorch", plain, training[0])
    draw(attention[0], selected[0], options.picture)
    print(f"Drew the selection in {options.picture}")


if __name__ == "__main__":
    main()
