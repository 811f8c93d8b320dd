"""The options of a conversion, and Trainer's arguments, checked before any work."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
import transformers

# Upper limits that no real run reaches, and a mistyped number does.
MOST_STEPS, MOST_SEQUENCES, HIGHEST_RANK, LONGEST = 10**7, 1 << 16, 4096, 1 << 24
# Trainer's arguments that would undo what convert promises.
RESERVED = (
    *("output_dir", "max_steps", "num_train_epochs", "eval_strategy", "push_to_hub"),
    *("resume_from_checkpoint", "save_only_model", "load_best_model_at_end", "save_strategy"),
    *("train_sampling_strategy", "ignore_data_skip", "deepspeed", "fsdp", "auto_find_batch_size"),
)
# How the names begin of those that leave the weights as they are.
NEUTRAL = (
    *("save_", "logging_", "log_", "disable_tqdm", "report_to", "run_name", "project", "trackio_"),
    *("hub_", "dataloader_", "gradient_checkpointing", "activation_checkpointing", "ddp_"),
    *("skip_memory_metrics", "torch_empty_cache_steps", "include_num_input_tokens", "local_rank"),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_count(name: str, value: Any, least: int, most: int) -> None:
    if value is not None and not (type(value) is int and least <= value <= most):
        raise ValueError(f"{name} should be an integer from {least} to {most}, got {value!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """Of converting and of evaluating."""

    model: str
    data: Any
    column: str | None = None
    tokens: int | None = None
    context: int | None = None
    eval_sequences: int = 8
    dtype: Any = "auto"
    revision: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        check_count("--tokens", self.tokens, 1, LONGEST)
        check_count("--context", self.context, 1, LONGEST)
        check_count("--eval-sequences", self.eval_sequences, 1, MOST_SEQUENCES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(SharedOptions):
    out: Path
    eval_data: Any
    warmup_steps: int
    tune_steps: int
    lora: int | None
    indexer_lr: float | None
    fsdp: bool
    dry_run: bool
    training_arguments: dict[str, Any]
    indexer_settings: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("--warmup-steps", self.warmup_steps, 0, MOST_STEPS)
        check_count("--tune-steps", self.tune_steps, 0, MOST_STEPS)
        check_count("--lora", self.lora, 1, HIGHEST_RANK)
        given = self.training_arguments
        if taken := [name for name in given if name in RESERVED]:
            raise ValueError(f"--{taken[0]} is not supported by convert")
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            check_count(f"--{name}", given.get(name), 1, MOST_SEQUENCES)
        for name, value in given.items():
            if isinstance(value, float) and not (math.isfinite(value) and value >= 0):
                raise ValueError(f"--{name} should be finite and at least 0, got {value}")
        if self.indexer_lr is not None and not 0 < self.indexer_lr < 1:
            raise ValueError(f"--indexer-lr should lie between 0 and 1, got {self.indexer_lr}")
        if not 0 <= (rate := given.get("learning_rate", 0)) < 1:
            raise ValueError(f"--learning_rate should lie between 0 and 1, got {rate}")

    def defaults(self) -> dict[str, Any]:
        """Where they differ from Trainer's own."""
        given = self.training_arguments
        has_gpu = torch.cuda.is_available() and not given.get("use_cpu")
        return {
            "per_device_train_batch_size": 1,
            "learning_rate": 5e-5 if self.lora else 5e-6,
            "warmup_steps": 0.1,
            "adam_beta2": 0.95,
            "bf16": has_gpu and not given.get("fp16"),
            "use_cpu": not has_gpu,
            "logging_steps": 10,
            "save_steps": 100,
            "save_total_limit": 2,
            "disable_tqdm": False,
        }

    def arguments(self, folder: Path, steps: int, **changes: Any) -> Any:
        """Trainer's, for one stage."""
        fixed = {
            "max_steps": steps,
            "train_sampling_strategy": "sequential",
            "remove_unused_columns": False,
        }
        chosen: Any = self.defaults() | self.training_arguments | fixed | changes
        return transformers.TrainingArguments(str(folder), **chosen)

    def names_optimizer(self) -> bool:
        return any(name.startswith(("optim", "adam_")) for name in self.training_arguments)

    def decisive_arguments(self) -> dict[str, Any]:
        """Those of the user's that change the weights."""
        fields = dataclasses.fields(transformers.TrainingArguments)
        defaults = {field.name: field.default for field in fields} | self.defaults()
        return {
            f"--{name}": value
            for name, value in self.training_arguments.items()
            if not name.startswith(NEUTRAL) and value != defaults[name]
        }
