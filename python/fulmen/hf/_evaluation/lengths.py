"""Quality and speed on prompts of one length.

A prompt is prose with codes hidden in it, then a question for each code, and then a distant
passage of the prose again. So one pass over it gives all three losses, and the times. The lookups
have prompts of their own.
"""

import random
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._indexers import indexers_of
from .kinds import KINDS, attention, divergence, gap_closed
from .lookups import LOOKUPS, Quiz, make_quiz
from .speed import timed_generation

TASKS = ("prose", "repeat", "codes")
PROSE_TOKENS, PASSAGE_TOKENS, CODES = 512, 48, 4  # the most that a prompt scores
PLACES = ("harbour", "orchard", "library", "bakery", "station", "museum", "garden", "theatre")
PROMPTS_FOR_A_QUIZ = 4  # as one quiz asks dozens of questions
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


def run_prompt(model: Any, prompt: Prompt, device: torch.device) -> tuple[dict[str, float], Tensor]:
    """The loss on each task that fits in the prompt, and the speed; and the prose's logits."""
    ids, first = torch.tensor(prompt.ids, device=device), prompt.scored["prose"][0]
    logits, to_first_token, per_step = timed_generation(model, ids, len(ids) - first)
    each = torch.nn.functional.cross_entropy(logits.float(), ids[first:], reduction="none").tolist()
    losses = {task: fmean(each[i - first] for i in at) for task, at in prompt.scored.items() if at}
    speed = {"seconds_to_first_token": to_first_token, "tokens_per_second": 1 / per_step}
    return losses | speed, logits[: len(prompt.scored["prose"])]


def answer_logits(model: Any, quiz: Quiz, device: torch.device) -> Tensor:
    """Those that predict the answers' tokens."""
    ids, places = torch.tensor([quiz.ids], device=device), [i for at in quiz.answers for i in at]
    logits = model(ids, use_cache=False, logits_to_keep=len(quiz.ids) - places[0] + 1).logits
    return logits[0, [i - 1 - len(quiz.ids) for i in places]].float()


def run_quiz(model: Any, quiz: Quiz, device: torch.device) -> list[tuple[float, bool]]:
    """Each answer's loss for a token, and whether greedy decoding would give all of it."""
    logits, sizes = answer_logits(model, quiz, device), [len(at) for at in quiz.answers]
    wanted = torch.tensor([quiz.ids[i] for at in quiz.answers for i in at], device=device)
    losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none").split(sizes)
    hits = (logits.argmax(1) == wanted).split(sizes)
    return [(loss.mean().item(), bool(hit.all())) for loss, hit in zip(losses, hits, strict=True)]


def quiz_figures(model: Any, quizzes: list[Quiz], device: torch.device) -> dict[str, Any] | None:
    found: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for quiz in (quiz for quiz in quizzes if quiz.answers):
        for kind in KINDS:
            with attention(model, kind):
                found[kind] += run_quiz(model, quiz, device)
    if not found:
        return None
    means = {kind: fmean(loss for loss, _ in each) for kind, each in found.items()}
    right = {kind: fmean(is_right for _, is_right in each) for kind, each in found.items()}
    closed, answers = gap_closed(means, LEAST_GAP), len(found["dense"])
    return means | {"gap_closed": closed, "right": right, "answers": answers}


def at_length(model: Any, tokens: Tensor, length: int, tokenizer: Any) -> dict[str, Any]:
    """On as many prompts as the tokens fill. A task that does not fit in a prompt is None."""
    topk = indexers_of(model).topk_tokens
    texts = tokens[: len(tokens) // length * length].view(-1, length)
    found: dict[str, Any] = defaultdict(lambda: defaultdict(list))
    for seed, text in enumerate(tqdm(texts.tolist(), f"{length} tokens", delay=2, leave=False)):
        prompt, logits = make_prompt(text, tokenizer, topk, seed), {}
        for kind in KINDS:
            with attention(model, kind):
                figures, logits[kind] = run_prompt(model, prompt, tokens.device)
            figures["kl"] = divergence(logits["dense"], logits[kind]).item()
            for name, value in figures.items():
                found[name][kind].append(value)

    row: dict[str, Any] = {"tokens": length, "topk": topk, "prompts": len(texts)}
    for task in TASKS:
        means = {kind: fmean(each) for kind, each in found[task].items()}
        row[task] = means | {"gap_closed": gap_closed(means, LEAST_GAP)} if means else None
    numbers = range(0 if tokenizer is None else -(-len(texts) // PROMPTS_FOR_A_QUIZ))
    for task in LOOKUPS:
        quizzes = [make_quiz(task, tokenizer, length, topk, number) for number in numbers]
        row[task] = quiz_figures(model, quizzes, tokens.device)
    for name, best in [("kl", fmean), ("seconds_to_first_token", min), ("tokens_per_second", max)]:
        row[name] = {kind: best(each) for kind, each in found[name].items()}  # type: ignore[operator]
    return row
