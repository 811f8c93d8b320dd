"""Trains one lightning indexer per layer of a frozen causal model, and reports its recall."""

import json
from pathlib import Path

import fulmen.hf
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor
from training import make_parser, parse, random_windows, set_up, warm_up


def draw(path: Path, losses: list[float], attention: Tensor, selected: Tensor, layer: int) -> None:
    figure = Figure(figsize=(14, 4.6), layout="constrained")
    curve, left, right = figure.subplots(1, 3)
    curve.plot(range(1, len(losses) + 1), losses)
    curve.set(title="KL loss, mean over layers", xlabel="step", yscale="log")
    left.imshow(attention.clamp_min(1e-4).numpy(), norm=LogNorm(1e-4, 1e-2), cmap="Greys")
    left.set(title=f"Teacher's attention, layer {layer}", xlabel="key", ylabel="query")
    chosen = torch.zeros(len(attention), 1 + len(attention)).scatter(1, selected + 1, 1)[:, 1:]
    right.imshow(chosen.numpy(), cmap="Greys")
    right.set(title=f"Indexer's top-{selected.shape[1]}", xlabel="key", ylabel="query")
    figure.savefig(path, dpi=110)


def main() -> None:
    options = parse(make_parser(__doc__, "out/warm_up", steps=160))
    model, _, indexers, tokens, held_out = set_up(options)
    losses = warm_up(model, indexers, random_windows(tokens, options.tokens, options.steps))
    report = fulmen.hf.evaluate(model, held_out.split(1), parts=["recall"])["recall"]
    (options.out / "report.json").write_text(json.dumps({"recall": report}, indent=1))

    layers: list[fulmen.hf.LayerInputs] = []
    with torch.no_grad(), indexers.intercept(layers.append):
        model.base_model(held_out[:1], use_cache=False)
    x = layers[len(layers) // 2]
    attention = fulmen.reference.teacher(
        x.attn_q, x.attn_k, attn_scale=x.attn_scale, key_range=x.key_range
    )
    selected = fulmen.indexer_topk(x.q, x.k, x.w, options.topk, key_range=x.key_range)
    draw(options.out / "warm_up.png", losses, attention[0], selected[0].long(), x.layer)
    print(f"Recall of the top {options.topk} of {options.tokens} keys, on held-out text:")
    for name, value in report.items():
        print(f"  {name:<10}" + ("no query had to choose" if value is None else f"{value:.3f}"))
    print(f"Wrote report.json and warm_up.png to {options.out}")


if __name__ == "__main__":
    main()
