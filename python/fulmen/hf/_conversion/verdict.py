"""The report in a few lines, and what it means in plain words."""

from collections import defaultdict
from typing import Any

from .._evaluation.kinds import KINDS
from .._evaluation.lengths import TASKS
from .._evaluation.lookups import LOOKUPS

# Shares of the gap from a window to dense attention, and losses on prose above the worse of those.
HOLDS, FAILS = 0.8, 0.5
PROSE_HOLDS, PROSE_FAILS = 0.02, 0.1
# For a lookup: the loss above dense attention's, and shares of its right answers.
LOOKUP_HOLDS, RIGHT_HOLDS, RIGHT_FAILS = 0.15, 0.85, 0.5
LEAST_RIGHT = 0.1  # of the answers, that dense attention must get beyond a window
SENTENCES = {
    "fails": "Warning: the model fails at {} tokens on {}: it loses what dense attention finds.",
    "weakens": "It weakens at {} tokens on {}: better than a window, but short of dense attention.",
    "holds": "At {} tokens it is about as good as dense attention on {}.",
    "unknown": "At {} tokens this says nothing on {}, which dense attention does not solve either.",
}


def grade(row: dict[str, Any], task: str) -> str:
    """Of one task in an entry of the report's `lengths`. A loss that is not a number fails."""
    found = row[task]
    if task == "prose":
        excess = found["sparse"] - max(found["dense"], found["window"])
        holds, passes = excess <= PROSE_HOLDS, excess <= PROSE_FAILS
    elif (closed := found["gap_closed"]) is None:
        return "unknown"
    elif task in LOOKUPS:
        dense, window, sparse = (found["right"][kind] for kind in KINDS)
        if dense - window < LEAST_RIGHT:
            return "unknown"
        holds = found["sparse"] - found["dense"] <= LOOKUP_HOLDS and sparse >= RIGHT_HOLDS * dense
        passes = closed >= FAILS and sparse >= RIGHT_FAILS * dense
    else:
        holds, passes = closed >= HOLDS, closed >= FAILS
    return "holds" if holds and passes else "weakens" if passes else "fails"


def grades(report: dict[str, Any]) -> dict[str, dict[str, list[str]]]:
    """For each grade, the lengths at which the same tasks have it, by those tasks' names."""
    found: dict[str, dict[str, list[str]]] = {key: defaultdict(list) for key in SENTENCES}
    for row in report["lengths"]:
        for key, lengths in found.items():
            tasks = [t for t in (*TASKS, *LOOKUPS) if row.get(t) and grade(row, t) == key]
            if tasks:
                lengths[_listed(tasks).replace("_", " ")].append(str(row["tokens"]))
    return found


def verdict(report: dict[str, Any]) -> list[str]:
    found = grades(report)
    lines = [
        SENTENCES[key].format(_listed(lengths), tasks)
        for key, each in found.items()
        for tasks, lengths in each.items()
    ]
    if found["fails"] or found["weakens"]:
        lines.append(
            "A larger top-k may close the gap. `fulmen evaluate --topk` tries some on this folder, "
            "and `from_pretrained` takes `topk=`."
        )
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
    lines.append("Right answers to lookups, as dense / window / sparse, and sparse's KL on prose:")
    lines.append(f"  tokens  top-k  {''.join(f'{task:<24}' for task in LOOKUPS)}KL")
    for row in (row for row in report["lengths"] if "kl" in row):  # an older report has none
        cells = "".join(f"{_right_answers(row[task]):<24}" for task in LOOKUPS)
        lines.append(f"  {row['tokens']:>6}  {row['topk']:>5}  {cells}{row['kl']['sparse']:.3f}")
    return lines


def _right_answers(found: dict[str, Any] | None) -> str:
    if found is None:
        return "-"
    return "/".join(f"{found['right'][kind]:.2f}" for kind in KINDS) + f" of {found['answers']}"
