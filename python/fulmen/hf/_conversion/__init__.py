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

    `model` is a folder or a hub name. `data` and `eval_data` may also be data sets of `datasets`.
    Other keywords, such as `topk`, are IndexerConfig's. Returns the report, or None after a dry run
    and on ranks other than 0. The same call resumes in `out`.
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
