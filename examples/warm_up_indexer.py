"""Trains one indexer for each layer of a frozen causal model, and draws what one selects."""

from pathlib import Path

import fulmen.hf
import torch
from conversion import converted, make_parser
from corpus import python_manual
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure


def draw(path: Path, x: fulmen.hf.LayerInputs) -> None:
    attention = fulmen.reference.teacher(
        x.attn_q, x.attn_k, attn_scale=x.attn_scale, key_range=x.key_range
    )
    attention, selected = attention[0], x.selection()[0].long()  # an empty slot is -1
    chosen = torch.zeros(len(attention), 1 + len(attention)).scatter(1, selected + 1, 1)[:, 1:]

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(attention.clamp_min(1e-4).numpy(), norm=LogNorm(1e-4, 1e-2), cmap="Greys")
    left.set(title=f"The model's attention, layer {x.layer}", xlabel="key", ylabel="query")
    right.imshow(chosen.numpy(), cmap="Greys")
    right.set(title=f"The indexer's top-{x.topk}", xlabel="key", ylabel="query")
    figure.savefig(path, dpi=110)


@torch.no_grad()
def show_a_layer(model: torch.nn.Module, ids: torch.Tensor, path: Path) -> None:
    indexers = fulmen.hf.indexers_of(model)
    numbers = [int(number) for number in indexers.layers]
    middle = numbers[len(numbers) // 2]
    with indexers.intercept(lambda x: draw(path, x) if x.layer == middle else None):
        model(ids, use_cache=False, logits_to_keep=1)


def main() -> None:
    options = make_parser(__doc__, "out/warm_up", steps=160).parse_args()
    model, tokenizer = converted(options, tune_steps=0)
    ids = tokenizer(python_manual(), truncation=True, max_length=options.tokens)["input_ids"]
    show_a_layer(model, torch.tensor([ids]), options.out / "warm_up.png")
    print(f"Drew a layer's selection in {options.out / 'warm_up.png'}")


if __name__ == "__main__":
    main()
