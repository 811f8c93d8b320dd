"""What the examples on a real model share: their flags, and the call of fulmen.hf.convert."""

import argparse
from pathlib import Path
from typing import Any

import datasets
import fulmen.hf
import transformers
from corpus import python_manual


def make_parser(description: str | None, out: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's manual)")
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--tokens", type=int, default=1024, help="the length of a sequence")
    parser.add_argument("--topk", type=int, default=128)
    parser.add_argument("--steps", type=int, default=steps, help="of the warm-up")
    return parser


def converted(options: argparse.Namespace, tune_steps: int) -> tuple[Any, Any]:
    """The sparse model and its tokenizer, opened from the folder as any user would."""
    if options.text:
        try:
            text = options.text.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise SystemExit(f"error: cannot read {options.text}: {error}") from None
    else:
        text = python_manual()
    try:
        fulmen.hf.convert(
            options.model,
            datasets.Dataset.from_dict({"text": [text]}),
            options.out,
            tokens=options.tokens,
            context=options.tokens,
            topk=options.topk,
            warmup_steps=options.steps,
            tune_steps=tune_steps,
        )
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.out)
    return fulmen.hf.from_pretrained(options.out), tokenizer
