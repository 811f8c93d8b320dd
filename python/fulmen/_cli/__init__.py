"""The `fulmen` command. docs/convert.md is the guide."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from .secrets import flags_only, redacted

NEEDED = ("transformers", "accelerate", "datasets", "matplotlib")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SystemExit(f"error: {redacted(flags_only(message))}")


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def make_parser() -> Parser:
    parser = Parser("fulmen", description="Alone, it prints versions and runs a self-check.")
    commands = parser.add_subparsers(dest="command")
    convert = commands.add_parser(
        "convert",
        help="give a model sparse attention",
        epilog="Other arguments go to transformers' Trainer, such as the tuning's --learning_rate.",
        allow_abbrev=False,
    )
    evaluate = commands.add_parser("evaluate", help="measure a model's indexers")
    for command in (convert, evaluate):
        add = command.add_argument
        add("model", help="a folder or a hub name")
        add("--data", required=True, help="text, JSON Lines, CSV, Parquet, a folder, or a hub name")
        add("--column", help="of the data (default: text, or else messages)")
        add("--tokens", type=positive, help="in a sequence (default: 4096, or the model's limit)")
        add(
            "--eval-sequences", type=positive, default=8, help="the most to measure on (default: 8)"
        )

    add = convert.add_argument
    add("--out", type=Path, required=True, help="the same command resumes there")
    add("--topk", type=positive, help="default: an eighth of --tokens, at most 2048")
    add("--warmup-steps", type=count, default=1000, help="on the frozen model (default: 1000)")
    add("--tune-steps", type=count, default=200, help="with sparse attention (default: 200)")
    add("--lora", type=positive, metavar="RANK", help="tune with LoRA, and merge it at the end")
    add("--num-heads", type=positive, help="of an indexer")
    add(
        "--head-dim", type=positive, help="default: what makes it a quarter of the attention's cost"
    )
    add(
        "--indexer-lr",
        type=float,
        help="the warm-up's peak learning rate; the tuning takes a tenth",
    )
    add("--fsdp", action="store_true", help="under torchrun, shard the model with FSDP2")
    add("--no-repeats", action="store_true", help="repeat no passages in the warm-up's sequences")
    evaluate.add_argument("--topk", type=positive, nargs="+", help="default: the model's own")
    evaluate.add_argument("--out", type=Path, help="a folder for report.json and report.png")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and options.command != "convert":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command is None:
        return import_module(".self_check", __name__).run()
    needed = (*NEEDED, "peft") if getattr(options, "lora", None) else NEEDED
    if missing := [name for name in needed if find_spec(name) is None]:
        parser.error(
            f"fulmen {options.command} needs {', '.join(missing)}: pip install 'fulmen[convert]'"
        )
    options.trainer_arguments = rest
    try:
        return import_module(f".{options.command}", __name__).run(options)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
