"""`fulmen.hf.convert`. Its modules need the extra `fulmen[convert]`, and so load when it runs."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .errors import one_line

LORA_STEPS = 200  # asking for LoRA asks for a tuning
NEEDED = ("accelerate", "datasets", "matplotlib", "peft", "trl")


def require_extra() -> None:
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        raise ImportError(
            f"fulmen.hf: this needs {', '.join(missing)}: pip install 'fulmen[convert]'"
        )


def convert(
    model: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    eval_data: Any = None,
    column: str | None = None,
    tokens: int | None = None,
    context: int | None = None,
    warmup_steps: int = 400,
    tune_steps: int | None = None,
    lora: int | None = None,
    indexer_lr: float | None = None,
    eval_sequences: int = 8,
    dtype: Any = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    fsdp: bool = False,
    dry_run: bool = False,
    training_arguments: Mapping[str, Any] | None = None,
    **indexer_settings: Any,
) -> dict[str, Any] | None:
    """The command `fulmen convert`: warms up indexers, tunes the model if asked, and measures it.

    The guide to converting explains the data and the report. The same call resumes after a kill.

    Args:
        model: A folder or a hub name.
        data: A file, a folder, a glob, a hub name, or a data set of `datasets`.
        out: The folder for the model, its tokenizer, its card and the report.
        eval_data: The text to measure on. The default is a held-out part of `data`.
        column: The data's column. The default is `text`, or else a conversation.
        tokens: The length to train at. The default is 512, or the context if that is shorter.
        context: The length that you will use the model at. The default is the model's limit, up to
            32,768.
        warmup_steps: The steps on the frozen model. A step is one sequence on each device.
        tune_steps: The steps of self-distillation. The default is 0, or 200 with `lora`.
        lora: Tunes with LoRA of this rank, and merges it at the end.
        indexer_lr: The warm-up's peak rate. The default is 4e-3. Trained indexers take 1e-3
            under Muon and otherwise 1e-4, which is also the most that they take in the tuning.
        eval_sequences: The most sequences to measure on, at each length.
        dtype: The model's, as in transformers' `from_pretrained`.
        revision: The same.
        trust_remote_code: The same.
        fsdp: Under torchrun, shards the model with FSDP2.
        dry_run: Prints the summary, times three steps of each stage, and writes nothing.
        training_arguments: Go to transformers' `TrainingArguments`, such as `seed`.
        **indexer_settings: Any of `IndexerConfig`'s, such as `topk`. If the top-k is over a quarter
            of `tokens`, the training and the figures at that length use an eighth of `tokens`.

    Returns:
        The report. It is None after a dry run, and on ranks other than 0.
    """
    require_extra()
    from .options import Options
    from .run import run

    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"fulmen.hf: model should be a folder or a hub name, got {type(model).__name__}"
        )
    with one_line("cannot use these arguments"):
        options = Options(
            model=os.fspath(model),
            data=data,
            out=Path(out),
            eval_data=eval_data,
            column=column,
            tokens=tokens,
            context=context,
            warmup_steps=warmup_steps,
            tune_steps=(LORA_STEPS if lora else 0) if tune_steps is None else tune_steps,
            lora=lora,
            indexer_lr=indexer_lr,
            eval_sequences=eval_sequences,
            dtype=dtype,
            revision=revision,
            trust_remote_code=trust_remote_code,
            fsdp=fsdp,
            dry_run=dry_run,
            training_arguments=dict(training_arguments or {}),
            indexer_settings={k: v for k, v in indexer_settings.items() if v is not None},
        )
    return run(options)
