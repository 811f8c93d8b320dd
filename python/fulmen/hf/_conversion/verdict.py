"""The report in a few lines, and what it means in plain words."""

from collections import defaultdict
from typing import Any

from .._evaluation.kinds import KINDS
from .._evaluation.lengths import TASKS

# Shares of the gap from a window to dense attention, and losses on prose above the worse of those.
HOLDS, FAILS = 0.8, 0.5
PROSE_HOLDS, PROSE_FAILS = 0.02, 0.1
SENTENCES = {
    "holds": "The model holds at {} tokens: it finds distant text about as dense attention does.",
    "weakens": "It weakens at {} tokens: better than a window, but short of dense attention.",
    "fails": "Warning: the model fails at {} tokens: it is little or no better than a window.",
    "unknown": "Warning: at {} tokens it is no better than a window, but nor is dense attention.",
}


def grade(row: dict[str, Any]) -> str:
    """Of one entry of the report's `lengths`. A loss that is not a number fails."""
    prose, tasks = row["prose"], [row[task] for task in ("repeat", "codes") if row[task]]
    excess = prose["sparse"] - max(prose["dense"], prose["window"])
    closed = [task["gap_closed"] for task in tasks if task["gap_closed"] is not None]
    if not (excess <= PROSE_FAILS and all(share >= FAILS for share in closed)):
        return "fails"
    if not closed:
        return "unknown"
    return "holds" if excess <= PROSE_HOLDS and min(closed) >= HOLDS else "weakens"


def verdict(report: dict[str, Any]) -> list[str]:
    lengths = defaultdict(list)
    for row in report["lengths"]:
        lengths[grade(row)].append(str(row["tokens"]))
    lines = [text.format(_listed(lengths[key])) for key, text in SENTENCES.items() if lengths[key]]
    if lengths["fails"] or lengths["weakens"]:
        lines.append("A larger --topk, or more --warmup-steps, may close the gap.")
    if skipped := _listed([str(length) for length in report["skipped_lengths"]]):
        lines.append(f"It was not measured at {skipped} tokens, for lack of held-out text.")
    return lines


def _listed(names: list[str]) -> str:
    *rest, last = list(dict.fromkeys(names)) or [""]
    return f"{', '.join(rest)} and {last}" if rest else last


def figures(report: dict[str, Any]) -> list[str]:
    def named(values: dict[str, Any], digits: int) -> str:
        return "  ".join(f"{k} {v:.{digits}f}" for k, v in values.items() if v is not None)

    lines = [
        f"The top {report['topk']} of {report['tokens']} keys:",
        f"  recall      {named(report['recall'], 3) or 'no query had to choose'}",
        f"  perplexity  {named(report['perplexity'], 1)}",
        "Losses by length, as dense / window / sparse, and sparse's speed over dense:",
        f"  tokens  top-k  {''.join(f'{task:<20}' for task in TASKS)}prompt  decoding",
    ]
    for row in report["lengths"]:
        losses = ("/".join(f"{row[t][k]:.2f}" for k in KINDS) if row[t] else "-" for t in TASKS)
        first, rate = row["seconds_to_first_token"], row["tokens_per_second"]
        speeds = f"{first['dense'] / first['sparse']:.2f}×   {rate['sparse'] / rate['dense']:.2f}×"
        cells = "".join(f"{text:<20}" for text in losses)
        lines.append(f"  {row['tokens']:>6}  {row['topk']:>5}  {cells}{speeds}")
    return lines
