"""The owner of the indexers' loss. It applies that loss once, or raises."""

import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._tracing import is_exporting
from .._inference.call import CALL
from .._parallel import reduce_gradients_after
from .lesson import Lesson

ADVICE = (
    "Call fulmen.hf.prepare(trainer), or in your own loop {}. If they should stand still, set "
    "indexers.track_loss = False."
)
NO_GRADIENT = "fulmen.hf: a training step gave the indexers no gradient. " + ADVICE.format(
    "add indexers.loss to your loss"
)
FROZEN = "fulmen.hf: the indexers are frozen, and were never trained. " + ADVICE.format(
    "call indexers.requires_grad_()"
)
NO_OPTIMIZER = (
    "fulmen.hf: the model's optimizer lacks the indexers' parameters, and no other has stepped "
    "them. Make it after attach(), or call fulmen.hf.prepare(trainer)."
)
TWICE = (
    "fulmen.hf: the model's loss includes indexers.loss, and the two were differentiated apart, "
    "which would count it twice. Call backward() on the model's loss, or once on their sum."
)


class IndexerLoss:
    def __init__(self, indexers: Any) -> None:
        self.indexers, self.family = indexers, indexers.family
        self.model_names = list(inspect.signature(type(self.family.model).forward).parameters)[1:]
        self.is_due = False  # a pass has given a loss, and no step has been checked since
        self.reached_model = self.reached_indexers = False  # in a backward pass since then
        self.was_compiled = self.has_trained = False
        self.has_optimizer = False
        self.unmoved: Any = None  # a weight and its copy, after a step that lacked the indexers
        # Holds `loss` for users, `automatic` for fulmen to add, and what `collecting` sets.
        self.thread = threading.local()

    def register(self) -> list[Any]:
        decoder = self.family.decoder
        _watched().add(self)
        return [
            decoder.register_forward_pre_hook(self.begin, with_kwargs=True),
            decoder.register_forward_hook(self.end, with_kwargs=True),
            self.family.model.register_forward_hook(self.add_to_output, with_kwargs=True),
        ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"thread": None, "is_due": False, "unmoved": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, thread=threading.local())
        _watched().add(self)

    def value(self) -> Tensor | None:
        return getattr(self.thread, "loss", None)

    @contextmanager
    def collecting(self, is_evaluation: bool) -> Iterator[list[Tensor]]:
        """For a trainer that adds the losses of the passes within by itself."""
        self.thread.collected, self.thread.is_evaluation = [], is_evaluation
        try:
            yield self.thread.collected
        finally:
            self.thread.collected, self.thread.is_evaluation = None, False

    def begin(self, decoder: Any, args: Any, options: dict[str, Any]) -> None:
        call = options.get(CALL)
        self.thread.loss = self.thread.automatic = None
        if call is not None and self._is_wanted(call):
            if not torch.compiler.is_compiling():
                self.check_optimizer()
                if self.is_due and self.reached_model:
                    self.check()
            call.lesson = Lesson(call)

    def _is_wanted(self, call: Any) -> bool:
        track = self.indexers.track_loss
        if call.stage == "dense" or call.reference is not None or not (track or track is None):
            return False
        if torch.is_grad_enabled():
            return bool(track) or not is_exporting()
        return not call.has_cache and (track or getattr(self.thread, "is_evaluation", False))

    def end(self, decoder: Any, args: Any, options: dict[str, Any], output: Any) -> Any:
        call = options[CALL]
        if getattr(call, "lesson", None) is None:
            return None
        loss, call.lesson = call.lesson.finish(), None
        reduce_gradients_after(loss, self.family.model)
        self.thread.loss, automatic = _OneRoute.apply(loss, torch.compiler.is_compiling())
        if torch.is_grad_enabled() and call.settings.loss_weight != 0:
            self.is_due, self.was_compiled = True, torch.compiler.is_compiling()
            if decoder.training and not self.was_compiled and output[0].requires_grad:
                output[0].register_hook(self._note_model)
            if not self.was_compiled and loss.requires_grad:
                loss.register_hook(self._note_indexers)
        collected = getattr(self.thread, "collected", None)
        if collected is None:
            self.thread.automatic = automatic
            return None
        collected.append(automatic)
        return _with_first(output, "last_hidden_state", _SeenByDDP.apply(output[0], loss))

    def add_to_output(self, model: Any, args: Any, options: dict[str, Any], output: Any) -> Any:
        automatic = getattr(self.thread, "automatic", None)
        if automatic is None or not model.training:
            return None
        own = output[0] if isinstance(output, tuple) else output.get("loss")
        if own is None or own.dim() > 0:
            return None
        given = dict(zip(self.model_names, args, strict=False)) | options
        share = torch.as_tensor(share_of_labels(model, given, given.get("num_items_in_batch"))).to(
            own
        )
        added = self.indexers.settings.loss_weight * automatic.to(own.device) * share
        return _with_first(output, "loss", own + added)

    def _note_model(self, grad: Tensor) -> None:
        """The next pass then checks, for a loop that has no torch optimizer."""
        self.reached_model = self.is_due

    def _note_indexers(self, grad: Tensor) -> None:
        self.reached_indexers = True

    def _trainable(self) -> list[Any]:
        holders = (self.family.holder(int(number)) for number in self.indexers.layers)
        return [p for each in holders for p in each.indexer.parameters() if p.requires_grad]

    def before_step(self, optimizer: Any) -> None:
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        if stepped.isdisjoint(self.family.model.parameters()):
            return
        trainable, was_due = self._trainable(), self.is_due
        if not stepped.isdisjoint(trainable):
            self.has_optimizer, self.unmoved = True, None
        if was_due:
            self.check()
            if trainable and not self.has_optimizer:
                self.unmoved = trainable[-1], trainable[-1].detach().clone()

    def check_optimizer(self) -> None:
        """By the next pass or save, a second optimizer or the user has had time to move them."""
        unmoved, self.unmoved = self.unmoved, None
        if unmoved is not None:
            if torch.equal(*unmoved):
                raise RuntimeError(NO_OPTIMIZER)
            self.has_optimizer = True

    def check(self) -> None:
        """Raises unless the backward pass has reached the indexers, or they may stand still."""
        was_reached = self.reached_indexers
        self.is_due = self.reached_model = self.reached_indexers = False
        if was_reached:
            return
        trainable = self._trainable()
        if not trainable:
            if not (self.has_trained or self.family.is_trained()):
                raise RuntimeError(FROZEN)
            self.has_trained = True
            return
        gradients = [p.grad for p in trainable if p.grad is not None]
        if not gradients:
            raise RuntimeError(NO_GRADIENT)
        # A compiled graph gives zeros instead. Reading them waits for the device, so once will do.
        if self.was_compiled and not self.has_trained and self.value() != 0:
            if not any(gradient.any() for gradient in gradients):
                raise RuntimeError(NO_GRADIENT)
            self.has_trained = True


@cache
def _watched() -> weakref.WeakSet[IndexerLoss]:
    """Each is checked before an optimizer steps its model, and so before any checkpoint."""
    losses: weakref.WeakSet[IndexerLoss] = weakref.WeakSet()

    def before_step(optimizer: Any, *_: Any) -> None:
        for loss in () if torch.compiler.is_compiling() else list(losses):
            if loss.is_due or loss.unmoved is not None:
                loss.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
    return losses


class _OneRoute(torch.autograd.Function):
    """The loss for the user, and for fulmen to add, which counts only without the first."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, is_compiled: bool) -> tuple[Tensor, Tensor]:
        ctx.routes = None if is_compiled else set()
        if not is_compiled:
            ctx.set_materialize_grads(False)
        return loss.clone(), loss.clone()

    @staticmethod
    def backward(ctx: Any, by_hand: Any, automatic: Any) -> tuple[Tensor, None]:
        if ctx.routes is not None:
            ctx.routes.add(by_hand is None)
            if len(ctx.routes) > 1:
                raise RuntimeError(TWICE)
            if by_hand is None or automatic is None:
                return automatic if by_hand is None else by_hand, None
        # A compiled graph gives zeros where nobody used the loss.
        return torch.where(by_hand != 0, by_hand, automatic), None


class _SeenByDDP(torch.autograd.Function):
    """Lets DDP see from a model's output that the loss's parameters were used."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _with_first(output: Any, name: str, value: Tensor) -> Any:
    if isinstance(output, tuple):
        return value, *output[1:]
    output[name] = value
    return output


def share_of_labels(model: Any, inputs: Any, count: Any) -> Tensor | float:
    """A micro-batch's part of the `count` labels that Trainer accumulates."""
    if count is None:
        return 1.0
    labels = inputs.get("shift_labels")
    if labels is None:  # a language model predicts no first token
        labels = inputs["labels"][..., 1:] if model.can_generate() else inputs["labels"]
    return (labels != -100).sum() / torch.as_tensor(count).to(labels.device).clamp_min(1)
