"""The command's flags. One that is not given is left out, so that fulmen.hf's default holds."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any, NoReturn

import transformers

from ..hf import IndexerConfig
from .secrets import flags_only, redacted

PARSING: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SystemExit(f"error: {redacted(flags_only(message))}")


class TrainerParser(Parser, transformers.HfArgumentParser):
    pass


def make_parser() -> Parser:
    parser = Parser("fulmen", description="Alone, it prints versions and runs a self-check.")
    commands = parser.add_subparsers(dest="command", required=True)
    epilog = "Most other flags go to transformers' Trainer, such as the tuning's --learning_rate."
    convert = commands.add_parser(
        "convert", help="give a model sparse attention", epilog=epilog, **PARSING
    )
    evaluate = commands.add_parser("evaluate", help="measure a sparse model", **PARSING)
    for command in (convert, evaluate):
        add = command.add_argument
        add("model", help="a folder or a hub name")
        add("--data", required=True, help="a file, a folder, a glob or a hub name")
        add("--column", help="of the data (default: text, or else a conversation)")
        add("--tokens", type=int, help="the length to train at (default: 512, or the context)")
        add("--context", type=int, help="the length of use (default: the model's, up to 32768)")
        add("--eval-sequences", type=int, help="the most to measure on, by length (default: 8)")
        add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="of the model")
        add("--revision", help="of a model on the hub")
        add("--trust-remote-code", action="store_true", help="run the code in the model's folder")
        add("--debug", action="store_true", help="show an error's traceback")

    add = convert.add_argument
    add("--out", type=Path, required=True, help="the same command resumes there")
    add("--eval-data", help="to measure on (default: a part of --data)")
    add("--warmup-steps", type=int, help="on the frozen model (default: 400)")
    add("--tune-steps", type=int, help="of self-distillation (default: 0; 200 with --lora)")
    add("--lora", type=int, metavar="RANK", help="tune with LoRA, and merge it at the end")
    add("--indexer-lr", type=float, help="the warm-up's peak rate; the tuning may take less")
    add("--fsdp", action="store_true", help="under torchrun, shard the model with FSDP2")
    add("--dry-run", action="store_true", help="time a few steps, and write nothing")

    add = convert.add_argument_group("the settings of fulmen.hf.IndexerConfig").add_argument
    for field in dataclasses.fields(IndexerConfig):
        flag, kind = "--" + field.name.replace("_", "-"), field.metadata["kind"]
        if kind is bool:
            add(flag, action=argparse.BooleanOptionalAction, help=field.metadata["help"])
        else:
            add(flag, type=kind, metavar=kind.__name__.upper(), help=field.metadata["help"])
    add("--no-repeats", dest="repeats", action="store_const", const=0, help="as --repeats 0")

    evaluate.add_argument("--topk", type=int, nargs="+", help="default: the model's own")
    evaluate.add_argument("--out", type=Path, help="a folder for report.json and report.png")
    return parser


def training_arguments(arguments: list[str]) -> dict[str, Any]:
    """Those of Trainer's that the user gave."""
    parser = TrainerParser(transformers.TrainingArguments, allow_abbrev=False)  # type: ignore[arg-type]
    absent = {field.name: None for field in dataclasses.fields(transformers.TrainingArguments)}
    parsed = vars(parser.parse_args(arguments, namespace=argparse.Namespace(**absent)))
    return {name: value for name, value in parsed.items() if value is not None and name in absent}
