"""report.png: quality and speed by length, and the figures at --tokens."""

from pathlib import Path
from typing import Any

from .._evaluation.kinds import KINDS

BY_LENGTH = {
    "prose": "Loss on prose",
    "repeat": "Loss on a distant passage, repeated",
    "codes": "Loss on hidden codes",
    "tables": "Loss on lookups in tables",
    "kl": "KL from dense attention, on prose",
    "seconds_to_first_token": "Seconds to the first token",
    "tokens_per_second": "Tokens per second after it",
}


def draw(path: Path, report: dict[str, Any]) -> None:
    from matplotlib.figure import Figure  # not before, to keep its memory out of the training

    figure = Figure(figsize=(20, 7.5), layout="constrained")
    *by_length, recall, perplexity, retrieval = figure.subplots(2, 5).flat
    for axes, (key, title) in zip(by_length, BY_LENGTH.items(), strict=True):
        rows = [row for row in report["lengths"] if row[key]]
        labels = [f"{row['tokens']}\ntop-{row['topk']}" for row in rows]
        for kind in KINDS:
            axes.plot(labels, [row[key][kind] for row in rows], "o-", label=kind)
        if key != "prose":
            axes.axhline(0, color="lightgrey")
        axes.set(title=title, xlabel="tokens")
    by_length[0].legend()

    at = f"top-{report['topk']} of {report['tokens']}"
    layers = report["layers"]
    for key, label in {"oracle": "oracle", "window": "window", "recall": "sparse"}.items():
        recall.plot([x["layer"] for x in layers], [x[key] for x in layers], "o-", label=label)
    recall.set(title=f"Recall, {at}", xlabel="layer")
    recall.legend()

    values = {kind: value for kind, value in report["perplexity"].items() if value is not None}
    bars = perplexity.bar(list(values), list(values.values()), color=["C0", "C1", "C2", "C4"])
    perplexity.bar_label(bars, fmt="%.1f")
    perplexity.set(title=f"Perplexity, {at}", ymargin=0.1)

    for kind in KINDS:
        retrieval.plot(report["retrieval"]["distances"], report["retrieval"][kind], "o-")
    retrieval.set(title=f"Loss on a repeat, {at}", xlabel="distance in tokens", ylim=0)
    figure.savefig(path, dpi=100)
