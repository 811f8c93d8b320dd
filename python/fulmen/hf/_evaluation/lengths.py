"""Quality and speed on prompts of one length.

A prompt is prose with codes hidden in it, then a question for each code, and then a distant
passage of the prose again. So one pass over it gives all three losses, and the times.
"""

import random
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._indexers import indexers_of
from .kinds import KINDS, attention, gap_closed
from .speed import timed_generation

TASKS = ("prose", "repeat", "codes")
PROSE_TOKENS, PASSAGE_TOKENS, CODES = 512, 48, 4  # the most that a prompt scores
PLACES = ("harbour", "orchard", "library", "bakery", "station", "museum", "garden", "theatre")
LEAST_GAP = 0.1  # between a window's loss and dense attention's; a share of less is noise


class Prompt(NamedTuple):
    ids: list[int]
    scored: dict[str, list[int]]  # the places of each task's tokens


class Code(NamedTuple):
    statement: list[int]
    question: list[int]  # with its answer
    digits: list[int]  # their places in that


def _codes(tokenizer: Any, room: int, draw: random.Random) -> list[Code]:
    """As many as fit in so many tokens."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    codes = []
    for place in draw.sample(PLACES, CODES) if tokenizer is not None else ():
        start, number = f"\nThe code for the {place} is", draw.randrange(10**5, 10**6)
        question = encode(f"{start} {number}")
        digits = [i for i, x in enumerate(question) if tokenizer.decode([x]).strip().isdigit()]
        code = Code(encode(f"{start} {number}.\n"), question, digits)
        if (room := room - len(code.statement) - len(question)) >= 0:
            codes.append(code)
    return codes


def make_prompt(text: list[int], tokenizer: Any, topk: int, seed: int) -> Prompt:
    """Of the text's length."""
    length, draw = len(text), random.Random(f"{seed} {len(text)}")
    passage, codes = min(PASSAGE_TOKENS, length // 4), _codes(tokenizer, length // 3, draw)
    ids = text[: length - passage - sum(len(x.statement) + len(x.question) for x in codes)]
    if tokenizer is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
        ids[0] = tokenizer.bos_token_id  # many models rest their attention on it
    prose = min(PROSE_TOKENS, len(ids) // 4)

    # What is asked for lies beyond a window's reach, if the prompt is long enough for that.
    far = max(len(ids) - max(topk, prose), min(len(ids) // 2, len(ids) - prose))
    start = draw.randint(1, max(far - passage, 1))
    repeated = ids[start : start + passage]
    for i, code in reversed(list(enumerate(codes))):  # the deepest first, so the others stay put
        depth = 1 + int((i + draw.random()) / len(codes) * (far - 1))
        depth = start if start < depth < start + passage else depth
        ids[depth:depth] = code.statement

    scored = {"prose": list(range(len(ids) - prose, len(ids))), "codes": []}
    for code in draw.sample(codes, len(codes)):
        scored["codes"] += [len(ids) + i for i in code.digits]
        ids += code.question
    # Nothing announces the repeat's first token.
    scored["repeat"] = list(range(len(ids) + 1, length))
    return Prompt(ids + repeated, scored)


def run_prompt(model: Any, prompt: Prompt, device: torch.device) -> dict[str, float]:
    """The loss on each task that fits in the prompt, and the speed."""
    ids, first = torch.tensor(prompt.ids, device=device), prompt.scored["prose"][0]
    logits, to_first_token, per_step = timed_generation(model, ids, len(ids) - first)
    each = torch.nn.functional.cross_entropy(logits.float(), ids[first:], reduction="none").tolist()
    losses = {task: fmean(each[i - first] for i in at) for task, at in prompt.scored.items() if at}
    return losses | {"seconds_to_first_token": to_first_token, "tokens_per_second": 1 / per_step}


def at_length(model: Any, tokens: Tensor, length: int, tokenizer: Any) -> dict[str, Any]:
    """On as many prompts as the tokens fill. A task that does not fit in a prompt is None."""
    topk = indexers_of(model).topk_tokens
    texts = tokens[: len(tokens) // length * length].view(-1, length)
    found: dict[str, Any] = defaultdict(lambda: defaultdict(list))
    for seed, text in enumerate(tqdm(texts.tolist(), f"{length} tokens", delay=2, leave=False)):
        prompt = make_prompt(text, tokenizer, topk, seed)
        for kind in KINDS:
            with attention(model, kind):
                for name, value in run_prompt(model, prompt, tokens.device).items():
                    found[name][kind].append(value)

    row: dict[str, Any] = {"tokens": length, "topk": topk, "prompts": len(texts)}
    for task in TASKS:
        means = {kind: fmean(each) for kind, each in found[task].items()}
        row[task] = means | {"gap_closed": gap_closed(means, LEAST_GAP)} if means else None
    for name, best in [("seconds_to_first_token", min), ("tokens_per_second", max)]:
        row[name] = {kind: best(each) for kind, each in found[name].items()}
    return row
