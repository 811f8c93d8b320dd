"""Prompts that ask for exact answers, after RULER's tasks (Hsieh et al., 2024).

Their lines all look alike, so a head may spread its attention over thousands of keys, and a top-k
drops most of it. Prose does not show that. One prompt asks dozens of questions.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MOST_QUESTIONS = 48
# A row of a table, up to its value and after it.
ROW_FORMS = (('{{"id": "{}", "value": "', '"}\n'), ("key={} value=", "\n"), ("GET /{} -> ", "\n"))


class Question(NamedTuple):
    facts: list[str]  # lines that may stand anywhere, in this order
    question: str
    answer: str
    end: str = "\n"


class Quiz(NamedTuple):
    ids: list[int]
    answers: list[range]  # the places of each one's tokens


def _word(draw: random.Random) -> str:
    return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3))


def _tables(draw: random.Random, number: int) -> Iterator[Question]:
    before, after = ROW_FORMS[number % len(ROW_FORMS)]
    while True:
        key, value = (
            f"{_word(draw)}-{_word(draw)}" if number % 2 else f"{draw.getrandbits(32):08x}"
            for _ in range(2)
        )
        start = before.format(key)
        asked = start.rstrip()  # a space belongs to the token after it
        yield Question([start + value + after], asked, start[len(asked) :] + value, after)


def _chain(draw: random.Random, number: int) -> Iterator[Question]:
    while True:
        first, second, value = _word(draw), _word(draw), f" {draw.randrange(10**4, 10**5)}"
        facts = [f"{first} ={value}\n", f"{second} = {first}\n"]
        yield Question(facts, f"assert {second} ==", value)


def _frequent_words(draw: random.Random, number: int) -> Iterator[Question]:
    while True:
        common, rare = _word(draw), _word(draw)
        pair = " and ".join(draw.sample([common, rare], 2))
        facts = [f" {common}"] * 8 + [f" {rare}"] * 2
        yield Question(facts, f"Of {pair}, the more frequent word is", f" {common}")


LOOKUPS: dict[str, Callable[[random.Random, int], Iterator[Question]]] = {
    "tables": _tables,
    "chain": _chain,
    "frequent_words": _frequent_words,
}


def make_quiz(task: str, tokenizer: Any, length: int, topk: int, number: int) -> Quiz:
    """At most `length` tokens. The facts that it asks about lie beyond a window's reach."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    draw = random.Random(f"{task} {length} {number}")
    start = tokenizer("")["input_ids"][:1]  # many models rest their attention on a first token
    ending = encode("\n\n")
    answers: list[range] = []
    room = length - len(start) - len(ending)
    far: list[tuple[float, list[int]]] = []  # lines, each with its depth
    near: list[int] = []
    for facts, question, answer, end in LOOKUPS[task](draw, number):
        told, whole = [encode(fact) for fact in facts], encode(question + answer)
        size = sum(map(len, told))
        if len(answers) < MOST_QUESTIONS and room - size - len(whole + encode(end)) > length // 2:
            answers.append(range(len(ending) + len(encode(question)), len(ending) + len(whole)))
            ending += whole + encode(end)
            room -= len(whole + encode(end))
        elif size > room:
            break
        elif len(near) < min(topk, length // 4):
            near, told = near + [token for line in told for token in line], []
        room -= size
        far += zip(sorted(draw.random() for _ in told), told, strict=True)
    ids = [*start, *(token for _, line in sorted(far) for token in line), *near]
    return Quiz(ids + ending, [range(len(ids) + at.start, len(ids) + at.stop) for at in answers])
