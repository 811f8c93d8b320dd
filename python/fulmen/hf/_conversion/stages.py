"""Runs the warm-up and the tuning on transformers' Trainer."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._indexers import indexers_of
from .._parallel import is_sharded
from .._trainers.muon import Muon, orthogonalized
from .._trainers.trainer import prepare
from .checkpoints import NoteSizes, StageTrainer, last_checkpoint
from .errors import one_line
from .plan import Plan
from .sharded import ShardedTrainer, merged, reshard

Log = list[dict[str, float]]
RANDOM_RATE = re.compile(r"drop|jitter")  # in the name of a module's or a config's number
SET_BY_TRAINER = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id")
LEAST_CHANGE = 1e-6  # of a weight, on average, in a warm-up that did anything


class TrainingFailed(ValueError):
    """The stage's result is of no use, so other settings may take its place."""


class OrthogonalGradients(transformers.TrainerCallback):
    """Gives the indexers most of Muon's gain in the tuning, where the optimizer is the model's."""

    def on_pre_optimizer_step(self, *_: Any, **parts: Any) -> None:
        for p in indexers_of(parts["model"]).parameters():
            if p.grad is not None and p.dim() == 2:
                p.grad.copy_(orthogonalized(p.grad))


@contextmanager
def _for_training(model: Any) -> Iterator[None]:
    """Dropout would blur the teacher, and eval mode would turn checkpointing off too. What is
    changed here, or by Trainer, must not be saved."""
    configs = {id(m.config): m.config for m in model.modules() if "config" in vars(m)}.values()
    rates = [(m, "p") for m in model.modules() if isinstance(m, torch.nn.Dropout)]
    for owner in (*model.modules(), *configs):
        numbers = (name for name, value in vars(owner).items() if isinstance(value, float))
        rates += [(owner, name) for name in numbers if RANDOM_RATE.search(name)]
    others = [(config, name) for config in configs for name in SET_BY_TRAINER]
    absent = [(owner, name) for owner, name in others if not hasattr(owner, name)]
    before = [(o, name, getattr(o, name)) for o, name in rates + others if hasattr(o, name)]
    generation = copy.deepcopy(model.generation_config)
    for owner, name in rates:
        setattr(owner, name, 0.0)
    try:
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)
        for owner, name in absent:
            vars(owner).pop(name, None)
        model.generation_config = generation


def _trainer(plan: Plan, model: Any, arguments: Any, data: Any, indexer_lr: float) -> Any:
    reshard(model)
    uses_muon = plan.uses_muon and data is plan.warm_up
    trainer = (ShardedTrainer if is_sharded(model) else StageTrainer)(
        model,
        arguments,
        train_dataset=data,
        data_collator=transformers.default_data_collator,
        processing_class=plan.tokenizer,
        callbacks=[NoteSizes()],
        optimizer_cls_and_kwargs=(Muon, {"lr": indexer_lr}) if uses_muon else None,
    )
    return prepare(trainer, indexer_lr=indexer_lr)


def _train(trainer: Any, callbacks: list[Any]) -> Log:
    """From the last whole checkpoint, which for a finished stage is its end."""
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train(last_checkpoint(Path(trainer.args.output_dir)))
    reshard(trainer.model)
    logs = [log for log in trainer.state.log_history if "indexer_loss" in log]
    return [{key: log[key] for key in ("step", "loss", "indexer_loss")} for log in logs]


def _total(t: Tensor) -> float:
    total = t.detach().float().abs().sum()
    return float(total.full_tensor() if isinstance(total, DTensor) else total)


def rehearse(plan: Plan, folder: Path) -> None:
    """Raises whatever Trainer would raise as it starts, such as for a missing optimizer."""
    with _for_training(plan.model):
        arguments = plan.options.arguments(folder, 1)
        trainer = _trainer(plan, plan.model, arguments, plan.warm_up, plan.indexer_lr)
        trainer.create_optimizer_and_scheduler(1)


def warm_up(plan: Plan, arguments: Any, *callbacks: Any) -> Log:
    model, indexers = plan.model, indexers_of(plan.model)
    # Nothing is selected yet, so the loss can skip the keys that the saved model always keeps.
    indexers.configure(plan.config, "warmup")
    with one_line("the warm-up stopped"), _for_training(model):
        trainer = _trainer(plan, model, arguments, plan.warm_up, plan.indexer_lr)
        before = [p.detach().clone() for p in indexers.parameters()]
        log = _train(trainer, [*callbacks])
    indexers.configure(plan.short_config, "sparse")
    change = sum(_total(p - old) for p, old in zip(indexers.parameters(), before, strict=True))
    if not change < float("inf"):
        raise TrainingFailed("fulmen.hf: the warm-up diverged: try a lower --indexer-lr")
    if change < LEAST_CHANGE * sum(old.numel() for old in before):
        raise TrainingFailed(
            "fulmen.hf: the indexers did not train: raise --warmup-steps or --indexer-lr"
        )
    return log


def tune(plan: Plan, arguments: Any, *callbacks: Any) -> Log:
    """By self-distillation, which reads no label. LoRA's weights are merged at the end."""
    model, rank = plan.model, plan.options.lora
    indexers_of(model).stage = "sparse"
    reshard(model)
    transformers.set_seed(arguments.seed)
    with one_line("the tuning stopped"), _for_training(model):
        if rank:
            options: Any = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, **options)
            )
        else:
            model.requires_grad_()
        trainer = _trainer(
            plan, model, arguments, plan.tuning, min(plan.indexer_lr, plan.trained_lr)
        )
        original = plan.open_original().requires_grad_(False).eval()
        if not is_sharded(original):
            original.to(arguments.device)
        trainer.original = original.float() if arguments.device.type == "cpu" else original
        trainer.saved_config = plan.config.resolved()
        steering = [OrthogonalGradients()] if plan.uses_muon else []
        log = _train(trainer, [*callbacks, *steering])
        if rank:
            merged(model) if is_sharded(model) else model.merge_and_unload()
    return log


@contextmanager
def discarded_if_failed(folder: Path, arguments: Any) -> Iterator[None]:
    try:
        yield
    except TrainingFailed:
        if arguments.should_save:
            shutil.rmtree(folder, ignore_errors=True)
        # torchrun ends every rank as soon as one of them fails.
        arguments.distributed_state.wait_for_everyone()
        raise
