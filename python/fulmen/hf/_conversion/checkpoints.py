"""What a stage's checkpoints hold, and when one is whole."""

import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from .._evaluation.kinds import divergence
from .._indexers import indexers_of
from .._trainers.long_range import LongRange
from .folder import write_json

WEIGHTS, SIZES = "trained.safetensors", "sizes.json"


def _sizes(checkpoint: Path) -> dict[str, int]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and SIZES not in path.name)
    return {str(path.relative_to(checkpoint)): path.stat().st_size for path in files}


def last_checkpoint(folder: Path) -> str | None:
    """The last one whose files still have the sizes that they were written with."""
    for path in sorted(folder.glob("checkpoint-*"), key=lambda p: -int(p.name.partition("-")[2])):
        with suppress(OSError, ValueError):
            if json.loads((path / SIZES).read_bytes()) == _sizes(path):
                return str(path)
    return None


class StageTrainer(transformers.Trainer):
    """Its checkpoints hold only what trains, which in the warm-up is a small part of the model."""

    model: Any
    original: Any = None  # in the tuning, the frozen model whose predictions are learnt
    saved_config: Any = None  # and the indexers' settings at the full context

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        # On plain, short text the model would drift in what it does far away.
        indexers, seed = indexers_of(model), ("tuning", self.args.seed, self.state.global_step)
        inputs = self.long_range.applied(inputs, indexers.settings, seed)
        with torch.no_grad(), self.accelerator.autocast():
            wanted = self.original(**inputs, use_cache=False).logits
        # A loss over a short sequence's few selected keys would undo some of the warm-up.
        indexers.thread.dense_loss = self.saved_config
        try:
            return divergence(wanted, model(**inputs, use_cache=False).logits)
        finally:
            indexers.thread.dense_loss = None

    @cached_property
    def long_range(self) -> LongRange:
        return LongRange(self.original.config, self.processing_class)

    def trained(self) -> dict[str, Any]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        if self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            weights = {name: p.detach().contiguous() for name, p in self.trained().items()}
            safetensors.torch.save_file(weights, Path(output_dir, WEIGHTS))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        weights = safetensors.torch.load_file(Path(resume_from_checkpoint, WEIGHTS))
        for name, parameter in self.trained().items():
            parameter.detach().copy_(weights[name])


class NoteSizes(transformers.TrainerCallback):
    """Marks a checkpoint as whole, once every rank has written its part."""

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.distributed_state.wait_for_everyone()
        if args.should_save:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}")
            write_json(path / SIZES, _sizes(path))
