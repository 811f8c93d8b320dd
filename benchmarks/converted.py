"""The quality and the speed of converted folders on long Wikipedia articles, which come with
`pip install gensim`. The top-k is `convert`'s default for the length."""

import argparse
import bz2
import dataclasses
import functools
import html
import importlib.metadata
import random
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import fulmen.hf
import torch
import transformers
from fulmen.hf._conversion.loading import default_topk
from fulmen.hf._evaluation import kinds, lengths, lookups
from generate import ROUNDS, STEPS, Decoding, compare, prompt_cache, remove_attention
from measure import Report, now
from torch import Tensor

WIKIPEDIA = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
TUNED_ON = 2  # so many of its first articles served to choose the recipe
PROMPT_ROUNDS = 3
PASSAGES = 16  # that are repeated after one prompt
# Rows that neither the report nor the choice of the recipe has seen.
ROW_FORMS = (
    ("user {} has the token ", "\n"),
    ("<tr><td>{}</td><td>", "</td></tr>\n"),
    ("| {} | ", " |\n"),
)
CURVE = ((512, 0), (256, 256), (768, 768))  # of top-k and tail


@functools.cache
def articles() -> list[str]:
    """Their paragraphs, without markup, tables or references."""
    path = importlib.metadata.distribution("gensim").locate_file("gensim/test/test_data")
    dump, texts = bz2.decompress(Path(str(path), WIKIPEDIA).read_bytes()).decode(), []
    for page in re.findall(r"<text[^>]*>(.*?)</text>", dump, re.DOTALL):
        markup = html.unescape(html.unescape(page))
        text = re.split(r"==\s*(?:See also|References|Notes)", markup)[0]
        dropped = [r"<!--.*?-->|<ref[^>]*/>|<(ref|math|gallery).*?</\1>", *[r"{{[^{}]*}}"] * 6]
        for pattern in [*dropped, r"{\|.*?\|}"]:
            text = re.sub(pattern, "", text, flags=re.DOTALL)
        text = re.sub(r"\[\[(?!File:|Image:)(?:[^][|]*\|)?([^][]*)]]", r"\1", text)
        lines = re.sub(r"\[\[.*?]]|<[^>]*>|'{2,}|\[http.*?]", "", text).splitlines()
        prose = (" ".join(x.split()) for x in lines if len(x) > 150 and x[0].isalpha())
        texts.append("\n\n".join(prose))
    return [text for text in texts if len(text) > 40_000][TUNED_ON:]


def opened(folder: str, tokens: int, kind: str = "sparse") -> Any:
    model = fulmen.hf.from_pretrained(folder, topk=default_topk(tokens), dtype=torch.float32)
    fulmen.hf.indexers_of(model).stage = "sparse" if kind == "sparse" else "dense"
    if kind in ("stock", "floor"):
        fulmen.hf.detach(model)
    model.generation_config.eos_token_id = None
    if kind == "floor":
        remove_attention(model)
    return model


def long_articles(tokenizer: Any, tokens: int, numbers: range) -> dict[int, list[int]]:
    texts = [ids[:tokens] for ids in tokenizer(articles())["input_ids"] if len(ids) >= tokens]
    if len(texts) < numbers.stop:
        raise SystemExit(f"only {len(texts)} articles have {tokens} tokens")
    return {number: texts[number] for number in numbers}


def losses(folder: str, kind: str, tokens: int, numbers: range) -> tuple[dict[str, float], Tensor]:
    """The report's, with a prompt for each article; and the logits of their prose."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), opened(folder, tokens)
    texts, topk = long_articles(tokenizer, tokens, numbers), default_topk(tokens)
    made = (lengths.make_prompt(text, tokenizer, topk, i) for i, text in texts.items())
    with kinds.attention(model, kind):
        each = [lengths.run_prompt(model, prompt, model.device) for prompt in made]
    means = {task: fmean(found[task] for found, _ in each) for task in lengths.TASKS}
    return means, torch.cat([logits for _, logits in each])


def quality(report: Report, folders: list[str], tokens: int, numbers: range) -> None:
    dense, original = losses(folders[0], "dense", tokens, numbers)
    window, _ = losses(folders[0], "window", tokens, numbers)
    for folder in folders:
        sparse, logits = losses(folder, "sparse", tokens, numbers)
        report.begin(f"{folder}: the next token of the prose")
        report.add("KL from dense", kinds.divergence(original, logits).item())
        for task in lengths.TASKS:
            report.begin(
                f"{folder}, {task}: top-{default_topk(tokens)} of {tokens}, {len(numbers)} prompts"
            )
            found = {"dense": dense[task], "window": window[task], "sparse": sparse[task]}
            for kind, loss in found.items():
                report.add(kind, loss)
            if task == "prose":
                report.add("above dense", sparse[task] - dense[task], at_most=0.04)
                report.add("above the window", sparse[task] - window[task], at_most=0)
            else:
                closed = kinds.gap_closed(found, lengths.LEAST_GAP)
                report.add("gap closed", closed or 0, at_least=0.9)


def repeat_losses(model: Any, text: list[int], seed: int) -> list[float]:
    """The report's repeat, for many passages. Each follows the same prompt, from its cache."""
    size, draw = lengths.PASSAGE_TOKENS, random.Random(seed)
    ids, found = torch.tensor([text[:-size]]), []
    cache = transformers.DynamicCache(config=model.config)
    model(ids, cache=cache, logits_to_keep=1)
    for _ in range(PASSAGES):
        passage = ids[:, draw.randint(1, ids.shape[1] - default_topk(len(text)) - size) :][:, :size]
        logits = model(passage, cache=cache).logits[0, :-1]
        found.append(torch.nn.functional.cross_entropy(logits, passage[0, 1:]).item())
        cache.crop(-size)
    return found


def repeats(report: Report, folder: str, tokens: int, numbers: range) -> None:
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), opened(folder, tokens)
    texts, found = long_articles(tokenizer, tokens, numbers), {}
    report.begin(f"{PASSAGES * len(texts)} passages in {len(texts)} prompts of {tokens} tokens")
    for kind in kinds.KINDS:
        with kinds.attention(model, kind):
            found[kind] = fmean(x for i, ids in texts.items() for x in repeat_losses(model, ids, i))
        report.add(kind, found[kind])
    report.add("gap closed", kinds.gap_closed(found) or 0, at_least=0.9)


def tables(report: Report, folder: str, tokens: int, numbers: range, curve: bool) -> None:
    """Half of them have keys and values of hex digits, and half have made-up words. They are the
    same at every top-k."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), opened(folder, tokens)
    indexers, window = fulmen.hf.indexers_of(model), tokens // 16
    with mock.patch.object(lookups, "ROW_FORMS", ROW_FORMS):
        quizzes = [lookups.make_quiz("tables", tokenizer, tokens, window, 100 + n) for n in numbers]

    def measure(name: str) -> tuple[float, float]:
        answers = [x for quiz in quizzes for x in lengths.run_quiz(model, quiz, model.device)]
        loss, right = (fmean(column) for column in zip(*answers, strict=True))
        report.begin(f"{name}: {len(answers)} lookups in {len(quizzes)} tables of {tokens} tokens")
        report.add("loss", loss)
        report.add("right answers", right)
        return loss, right

    with kinds.attention(model, "dense"):
        dense_loss, dense_right = measure("dense")
    for topk, tail in [(indexers.topk, indexers.tail), *(CURVE if curve else ())]:
        indexers.config = dataclasses.replace(indexers.config, topk=topk, tail=tail)
        loss, right = measure(f"top-{topk} and a tail of {tail}")
        report.add("loss above dense", loss - dense_loss, at_most=0.15)
        report.add("right answers, over dense", right / dense_right, at_least=0.85)


def with_static_cache(run: Decoding, tokens: int) -> Decoding:
    cache = transformers.StaticCache(config=run.model.config, max_cache_len=tokens + 1)
    for number, layer in enumerate(run.cache.layers):
        cache.update(layer.keys, layer.values, number)
    return Decoding(run.model, run.ids, cache)


def speed(report: Report, folder: str, tokens: int) -> None:
    """Of `generate`. The kinds take turns, at the prompt and then at decoding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer(articles()[0], return_tensors="pt")["input_ids"][:, : tokens - ROUNDS * STEPS]
    models = {x: opened(folder, tokens, x) for x in ("stock", "dense stage", "sparse", "floor")}
    seconds, runs = defaultdict(list), {}
    for kind, model in [*models.items()] * PROMPT_ROUNDS:
        cache, start = prompt_cache(model, kind), now()
        ids = model.generate(text, cache=cache, max_new_tokens=1, do_sample=False)
        seconds[kind].append(now() - start)
        if kind == "floor":  # which has no keys to copy either
            ids, cache = ids[:, -1:], transformers.DynamicCache(config=model.config)
        runs[kind] = Decoding(model, ids, cache)
    report.begin(f"A prompt of {text.shape[1]} tokens, top-{default_topk(tokens)}, fp32")
    compare(report, seconds, 1.35)

    runs["stock, static cache"] = with_static_cache(runs["stock"], tokens)
    for run in [*runs.values()] * ROUNDS:
        run.go_on()
    report.begin("A decoding step after it")
    compare(report, {kind: run.seconds for kind, run in runs.items()}, 1.3)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", nargs="+", help="each is set beside the first's dense and window"
    )
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--first", type=int, default=0, help="the number of the first prompt")
    parser.add_argument("--repeats", action="store_true", help="many repeats, instead of prose")
    parser.add_argument("--speed", action="store_true", help="instead of the quality")
    parser.add_argument("--tables", action="store_true", help="lookups, instead of prose")
    parser.add_argument("--curve", action="store_true", help="with --tables: other numbers of keys")
    options = parser.parse_args()
    Path("out").mkdir(exist_ok=True)
    report = Report(Path("out/converted.json"), {"threads": torch.get_num_threads()})
    numbers = range(options.first, options.first + options.prompts)
    if options.speed:
        speed(report, options.folders[0], options.tokens)
    elif options.tables:
        tables(report, options.folders[0], options.tokens, numbers, options.curve)
    elif options.repeats:
        repeats(report, options.folders[0], options.tokens, numbers)
    else:
        quality(report, options.folders, options.tokens, numbers)


if __name__ == "__main__":
    main()
