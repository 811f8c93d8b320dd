"""Makes transformers' Trainer, and TRL's trainers, train the indexers."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...nn._data_parallel import losses_through_ddp
from .. import _compat
from .._errors import refusal
from .._forward.total_loss import share_of_labels
from .._indexers import indexers_of
from .._parallel import is_sharded
from .long_range import LongRange
from .reference import match_reference, prepare_reference

AnyTrainer = TypeVar("AnyTrainer")
# The trainer's methods, and those of _Prepared that wrap them.
WRAPPED = {name: name for name in ("compute_loss", "training_step", "create_optimizer", "log")}
WRAPPED[_compat.CLIP_GRADIENTS] = "clip_gradients"
TOKEN_MEAN_LOSSES = ("cispo", "dapo", "vespo")  # GRPO's that are means over a step's tokens


def prepare(
    trainer: AnyTrainer, *, indexer_lr: float | None = None, train_indexers: bool = True
) -> AnyTrainer:
    """Makes a trainer train its model's indexers. The guide to transformers has an example.

    The indexers' loss is added to the trainer's, and under accumulation is scaled as the model's
    own is. It is logged as `indexer_loss` and `eval_indexer_loss`. The logged `loss` stays the
    model's, unless only the indexers train. They train in fp32 and in full, with no LoRA adapters
    of their own, and are clipped apart from the model. A reference model gets the indexers as they
    were at the start, under LoRA too.

    If the model is frozen, its output layer is skipped. In the warm-up stage its inputs are then
    changed too: three documents of four jump by up to `position_jump` positions, and each 512
    tokens repeat `repeats` passages of 24.

    Args:
        trainer: A `Trainer`, or TRL's `SFTTrainer`, `DPOTrainer` or `GRPOTrainer`.
        indexer_lr: The indexers' learning rate. The default is the trainer's.
        train_indexers: If false, they stay frozen and their loss is not computed.

    Returns:
        The same trainer.

    Raises:
        ValueError: For DeepSpeed, `DataParallel`, context parallelism or `model_init`, and for FSDP
            or tensor parallelism that the trainer would set up itself.
    """
    engine: Any = trainer
    indexers = indexers_of(engine.model)
    if indexer_lr is not None and not indexer_lr >= 0:
        raise ValueError(f"fulmen.hf: indexer_lr should be at least 0, got {indexer_lr}")
    for unsupported, what in [
        (engine.model_init is not None, "model_init, which makes a model without indexers,"),
        (engine.is_deepspeed_enabled, "DeepSpeed"),
        (
            engine.is_fsdp_enabled,
            "FSDP from its arguments (load the model with a DistributedConfig)",
        ),
        (engine.get_tp_size() > 1 and not is_sharded(engine), "accelerate's tensor parallelism"),
        (engine.get_cp_size() > 1, "context parallelism"),
        (engine.args.n_gpu > 1, "DataParallel (launch with torchrun, or show one GPU)"),
    ]:
        if unsupported:
            raise refusal(f"a trainer with {what}")

    indexers.take_out_of_peft()
    indexers.requires_grad_(train_indexers).track_loss = None if train_indexers else False
    if train_indexers:
        indexers.family.make_trainable(indexers.layers)
    prepare_reference(engine)

    prepared = _Prepared(engine, indexer_lr)
    for name, wrapper in WRAPPED.items():
        original = getattr(engine, name)
        if isinstance(getattr(getattr(original, "func", None), "__self__", None), _Prepared):
            original = original.args[0]  # an earlier call of prepare
        setattr(engine, name, partial(getattr(prepared, wrapper), original))
    return trainer


class _Prepared:
    """Each public method takes the trainer's own of that name, and then its arguments."""

    def __init__(self, trainer: Any, indexer_lr: float | None) -> None:
        self.trainer, self.indexer_lr = trainer, indexer_lr
        self.indexers = indexers_of(trainer.model)
        self.logged: dict[bool, list[Tensor]] = {True: [], False: []}  # in training, and not
        self.is_training = False
        self.long_range = LongRange(self.indexers.family.config, trainer.processing_class)

    def split_parameters(self) -> tuple[list[Any], list[Any]]:
        """The trainable ones of the model, and of the indexers."""
        ours = set(self.indexers.parameters())
        trainable = [p for p in self.trainer.model.parameters() if p.requires_grad]
        return [p for p in trainable if p not in ours], [p for p in trainable if p in ours]

    def training_step(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self.indexers.track_loss is not False and self.indexers.stage == "dense":
            raise ValueError(
                "fulmen.hf: the indexers are idle in the dense stage. Set indexers.stage, or call "
                "prepare with train_indexers=False."
            )
        self.is_training = True
        try:
            return original(*args, **options)
        finally:
            self.is_training = False

    def compute_loss(
        self,
        original: Callable[..., Any],
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        indexers, training = self.indexers, self.is_training
        match_reference(self.trainer, indexers)
        scale = self.scale(inputs, num_items_in_batch) if training else 0  # before labels are taken
        # DPO and GRPO have a use for the logits even then.
        only_indexers = (
            training and not self.split_parameters()[0] and not hasattr(self.trainer, "ref_model")
        )
        result: Any = None
        losses: list[Tensor] = []
        indexers.thread.collected, indexers.thread.is_evaluation = losses, not training
        try:
            with losses_through_ddp(model, losses.copy) as through_ddp:
                if only_indexers:
                    self.run_without_logits(model, inputs)
                else:
                    options = {
                        "return_outputs": return_outputs,
                        "num_items_in_batch": num_items_in_batch,
                    }
                    result = original(model, inputs, **options)
        finally:
            indexers.thread.collected, indexers.thread.is_evaluation = None, False
        if not losses:
            return result

        loss = torch.stack(
            [through_ddp.get(x, x) for x in losses[: None if training else 1]]
        ).mean()
        self.logged[training].append(loss.detach())
        if not training:
            return result
        added = indexers.loss_weight * loss * torch.as_tensor(scale).to(loss)
        if only_indexers:
            return added
        own = result[0] if return_outputs else result
        total = own + (added - added.detach()).to(own.device)  # the logged loss stays the model's
        return (total, *result[1:]) if return_outputs else total

    def run_without_logits(self, model: Any, inputs: Any) -> None:
        given = {
            key: value for key, value in inputs.items() if key not in ("labels", "shift_labels")
        }
        if self.indexers.stage == "warmup":
            seed = self.trainer.args.seed, self.trainer.state.global_step
            given = self.long_range.applied(given, self.indexers.settings, seed)
        if self.trainer.accelerator.num_processes > 1:  # DDP and FSDP must see the call
            model(**given | {"use_cache": False, "logits_to_keep": 1})
        else:
            with self.trainer.accelerator.autocast():
                self.indexers.family.entrance(**given | {"use_cache": False})

    def scale(self, inputs: Any, count: Any) -> Any:
        """What the trainer multiplies a micro-batch's mean loss by, within compute_loss."""
        trainer = self.trainer
        processes = trainer.accelerator.num_processes // trainer.get_tp_size()
        is_scaled = trainer.loss_is_scaled_for_ga
        if is_scaled is None:
            by_model = trainer.model_accepts_loss_kwargs and count is not None
            is_scaled = by_model or trainer.compute_loss_func is not None
        if not is_scaled:
            return 1.0
        steps = trainer.current_gradient_accumulation_steps
        if getattr(trainer, "loss_type", None) in TOKEN_MEAN_LOSSES:
            share = inputs["completion_mask"].sum() / inputs["num_items_in_batch"].clamp_min(1)
            return share * processes * trainer.args.steps_per_generation / steps
        if count is None:
            return 1 / steps
        return share_of_labels(self.indexers.family.model, inputs, count) * (
            processes if trainer.args.average_tokens_across_devices else 1
        )

    def create_optimizer(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        optimizer, ours = original(*args, **options), set(self.split_parameters()[1])
        if ours - {p for group in optimizer.param_groups for p in group["params"]}:
            raise ValueError(
                "fulmen.hf: the trainer's optimizer lacks the indexers' parameters. Make it after "
                "attach() and prepare(), or let the trainer make it."
            )
        if self.indexer_lr is None or any("indexers" in g for g in optimizer.param_groups):
            return optimizer
        if self.trainer.lr_scheduler is not None:
            raise ValueError(
                "fulmen.hf: with a scheduler of your own, give the indexers their rate in its "
                "optimizer, not by indexer_lr"
            )
        groups: tuple[list[Any], list[Any]] = [], []
        for group in optimizer.param_groups:
            groups[0].append(group | {"params": [p for p in group["params"] if p not in ours]})
            own = {"params": [p for p in group["params"] if p in ours], "indexers": True}
            groups[1].append(group | own | {"lr": self.indexer_lr})
        optimizer.param_groups = [group for group in groups[0] + groups[1] if group["params"]]
        return optimizer

    def clip_gradients(self, original: Callable[..., Any], model: Any) -> Tensor:
        """Returns the model's norm, unless only the indexers train."""
        (rest, ours), limit = self.split_parameters(), self.trainer.args.max_grad_norm
        if is_sharded(self.trainer):
            parts = [torch.nn.ParameterList(part) for part in (rest, ours) if part]
            return [_compat.clip_sharded_gradients(self.trainer, part, limit) for part in parts][0]
        # This also undoes fp16's loss scale, for both.
        norm = self.trainer.accelerator.clip_grad_norm_(rest or ours, limit)
        if rest and ours:
            torch.nn.utils.clip_grad_norm_(ours, limit)
        return norm

    def log(
        self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **options: Any
    ) -> None:
        prefixes = [key.removesuffix("runtime") for key in logs if key.endswith("_runtime")]
        training = "loss" in logs
        if self.logged[training] and (training or prefixes and prefixes != ["train_"]):
            mean = self.trainer.accelerator.reduce(
                torch.stack(self.logged[training]).mean(), "mean"
            )
            logs[f"{'' if training else prefixes[0]}indexer_loss"] = mean.item()
            self.logged[training].clear()
        original(logs, *args, **options)
