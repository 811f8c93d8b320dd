"""`fulmen evaluate`: measures a model's indexers on the start of the data."""

from argparse import Namespace
from pathlib import Path

import torch

from .. import hf
from . import folder, report
from .documents import documents
from .errors import one_line
from .loading import DEFAULT_TOKENS, open_tokenizer, sequence_length
from .sequences import Corpus, Packed


def run(options: Namespace) -> None:
    tokenizer = open_tokenizer(options)
    with one_line(f"cannot use {options.model}"):
        model = hf.from_pretrained(options.model).to("cuda" if torch.cuda.is_available() else "cpu")
        converted = folder.read_json(Path(options.model, folder.SETTINGS)) or {}
    tokens = sequence_length(
        options, model.config.get_text_config(), converted.get("--tokens", DEFAULT_TOKENS)
    )
    with one_line(f"cannot use {options.data}"):
        stream = documents(options.data, options.column, tokenizer)
        corpus = Corpus(stream, options.eval_sequences * tokens, None)
        if corpus.size < tokens:
            raise ValueError(
                f"it is too short: it has {corpus.size} tokens, and --tokens is {tokens}"
            )
    packed, indexers = Packed(corpus.ids, corpus.spans, tokens), hf.indexers_of(model)
    packed.are_apart = indexers.family.takes_packing
    batches = packed.batches()
    choices = options.topk or [indexers.topk]
    folders = [
        options.out and options.out / (f"top{k}" if len(choices) > 1 else "") for k in choices
    ]
    for path in filter(None, folders):
        with one_line(f"cannot write to {path}"):
            path.mkdir(parents=True, exist_ok=True)
            folder.check_report_may_be_written(path)
    for topk, path in zip(choices, folders, strict=True):
        indexers.topk = topk
        results = report.measure(model, batches)
        print(report.summary(results))
        if path:
            report.write(path, results)
