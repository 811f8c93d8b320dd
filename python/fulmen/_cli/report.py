"""The report, as data, as a few lines, and as a picture."""

from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .. import hf
from ..hf._evaluate import KINDS, PARTS
from .folder import PICTURE, REPORT, write_json


def measure(model: Any, batches: list[Any]) -> dict[str, Any]:
    report = {"topk": hf.indexers_of(model).topk_tokens, "tokens": batches[0]["input_ids"].shape[1]}
    for part in tqdm(PARTS, desc="evaluate"):
        report |= hf.evaluate(model, batches, parts=[part])
    return report


def summary(report: dict[str, Any]) -> str:
    def listed(values: dict[str, Any], digits: int) -> str:
        return "  ".join(f"{k} {v:.{digits}f}" for k, v in values.items() if v is not None)

    retrieval, speed = report["retrieval"], report["speed"]
    losses = {kind: sum(retrieval[kind]) / len(retrieval[kind]) for kind in KINDS}
    gap = retrieval["gap_closed"]
    closed = "the window is as good as dense" if gap is None else f"closes {gap:.2f} of the gap"
    return (
        f"The top {report['topk']} of {report['tokens']} keys:\n"
        f"  recall          {listed(report['recall'], 3) or 'no query had to choose'}\n"
        f"  perplexity      {listed(report['perplexity'], 1)}\n"
        f"  retrieval loss  {listed(losses, 2)}  ({closed})\n"
        f"  forward, in ms  {listed({kind: speed[kind] * 1e3 for kind in ('dense', 'sparse')}, 0)}"
    )


def write(folder: Path, report: dict[str, Any]) -> None:
    from matplotlib.figure import Figure  # not before, to keep its memory out of the training

    write_json(folder / REPORT, report)
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    figure.suptitle(f"The top {report['topk']} of {report['tokens']} keys")
    recall, perplexity, retrieval = figure.subplots(1, 3)

    layers = report["layers"]
    for key, label, colour in [
        ("oracle", "oracle", "C0"),
        ("window", "window", "C1"),
        ("recall", "indexer", "C2"),
    ]:
        recall.plot(
            [x["layer"] for x in layers], [x[key] for x in layers], "o-", label=label, color=colour
        )
    recall.set(title="Recall: attention on the selected keys", xlabel="layer")
    recall.legend()

    values = {kind: value for kind, value in report["perplexity"].items() if value is not None}
    bars = perplexity.bar(list(values), list(values.values()), color=["C0", "C1", "C2", "C4"])
    perplexity.bar_label(bars, fmt="%.1f")
    perplexity.set(title="Perplexity")

    for kind in KINDS:
        retrieval.plot(
            report["retrieval"]["distances"], report["retrieval"][kind], "o-", label=kind
        )
    retrieval.set(
        title="Retrieval: loss on a repeated passage", xlabel="distance in tokens", ylim=0
    )
    retrieval.legend()
    figure.savefig(folder / PICTURE, dpi=110)
