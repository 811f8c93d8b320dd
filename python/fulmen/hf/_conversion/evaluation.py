"""`fulmen evaluate`: the report of a saved model, on data that it did not train on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._format.folders import CONVERSION, optional_file
from .._indexers import indexers_of
from .._opening.pretrained import from_pretrained
from . import folder, record, report, summary
from .data.corpus import Corpus
from .data.sources import HELD_OUT_SPLITS, TRAINING_SPLITS, open_source
from .errors import one_line
from .loading import for_short_sequences, hub_options, lengths_for, open_tokenizer
from .options import SharedOptions
from .plan import check_filled, name_of
from .verdict import figures, verdict


def run(options: SharedOptions, topks: Sequence[int], out: Path | None) -> list[dict[str, Any]]:
    """Each of the `topks` holds at every length. Without any, it measures as `convert` did."""
    with one_line(f"cannot use {options.model}"):
        tokenizer = open_tokenizer(options)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = from_pretrained(options.model, dtype=options.dtype, **hub_options(options))
        indexers = indexers_of(model.to(device))
        found = optional_file(options.model, CONVERSION, {"revision": options.revision})
        converted = record.flat(found and folder.read_json(Path(found)))
        tokens, context = _lengths(model.config, options, converted)
        choices = [(replace(indexers.config, topk=topk),) * 2 for topk in topks]
        choices = choices or [(for_short_sequences(indexers, tokens), indexers.config)]
    paths = [out and out / (f"top{x.topk}" if len(choices) > 1 else "") for x, _ in choices]
    for each in filter(None, paths):
        with one_line(f"cannot write to {each}"):
            folder.check_report_may_be_written(each)
    with one_line(f"cannot use {name_of(options.data)}"):
        held_out = _held_out(options, tokenizer, converted, tokens, context)
        check_filled(held_out, tokens)

    reports = []
    for (short, saved), path in zip(choices, paths, strict=True):
        sizes: Any = {"tokens": tokens, "context": context, "most": options.eval_sequences}
        results = report.measure(
            model, tokenizer, held_out, short=short, saved=saved, known={}, **sizes
        )
        print(*figures(results), *verdict(results), sep="\n")
        if path:
            with one_line(f"cannot write to {path}"):
                path.mkdir(parents=True, exist_ok=True)
                report.write(path, results)
        if not math.isfinite(results["perplexity"]["sparse"]):
            raise ValueError("fulmen.hf: the sparse model's perplexity is not finite")
        reports.append(results)
    return reports


def _lengths(config: Any, options: SharedOptions, converted: dict[str, Any]) -> tuple[int, int]:
    """The conversion's, as far as they fit with those that are given."""
    tokens, context = options.tokens, options.context
    if tokens is None and "--tokens" in converted:
        tokens = min(converted["--tokens"], context or converted["--tokens"])
    if context is None and "--context" in converted:
        context = max(converted["--context"], tokens or 0)
    return lengths_for(config, tokens, context)


def _held_out(
    options: SharedOptions, tokenizer: Any, converted: dict[str, Any], tokens: int, context: int
) -> np.ndarray:
    wanted, seed = options.eval_sequences * context, converted.get("--seed", 42)
    size = converted.get("the held-out size", 0)
    # For data with splits, `convert` read the first of these.
    source = open_source(options.data, seed, TRAINING_SPLITS + HELD_OUT_SPLITS)
    length = converted.get("--tokens", tokens)
    reading = {"length": length, "seed": seed, "training": 0, "held_out": max(wanted, size)}
    corpus = Corpus(source, options.column, tokenizer, **reading)
    is_known = corpus.checksum == converted.get("the documents' checksum")
    if is_known and not size:
        raise ValueError("the model was trained on it, with other data held out")
    held_out = corpus.hold_out(size if is_known else wanted, from_training=is_known)
    part = "that convert held out" if is_known else "from all of it"
    summary.show([*summary.of_data(corpus), ("measured", f"on {len(held_out):,} tokens {part}")])
    return held_out
