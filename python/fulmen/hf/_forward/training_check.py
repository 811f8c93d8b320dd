"""Notices training that leaves the indexers behind, and says so at the next pass or save."""

from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._families import Family

ADVICE = (
    "Call fulmen.hf.prepare(trainer), or in your own loop {}. If they should stand still, set "
    "indexers.track_loss = False."
)
NO_GRADIENT = "a training step gave the indexers no gradient. " + ADVICE.format(
    "add indexers.loss to your loss"
)
FROZEN = "the indexers are frozen, and were never trained. " + ADVICE.format(
    "call indexers.requires_grad_()"
)
UNMOVED = "the model's weights have changed, and the indexers' have not. " + ADVICE.format(
    "add indexers.loss to your loss, and make the optimizer after attach()"
)


class TrainingCheck:
    def __init__(self, family: Family) -> None:
        self.family = family
        # What backward passes have reached since the last check. The tensors' hooks hold only this
        # set: the garbage collector cannot see through them, so more would keep the model alive.
        self.reached: set[str] = set()
        # A compiled graph takes no hooks. This is added to its loss, and so gets the same gradient.
        device = family.model.device
        self.probe = torch.zeros(
            (), device="cpu" if device.type == "meta" else device, requires_grad=True
        )
        self.samples: tuple[Tensor, Tensor] | None = None  # of the model's weights, and of theirs
        self.missed_steps, self.have_moved, self.are_trained = 0, False, False

    def watch(self, hidden: Tensor, loss: Tensor, has_optimizer: bool) -> Tensor:
        """For a pass with gradients. Returns its loss."""
        is_compiled = torch.compiler.is_compiling()
        if not has_optimizer and (is_compiled or not self.have_moved):
            self.samples = self._sample()
        if is_compiled:
            return loss + self.probe.to(loss.device)
        model = "training" if self.family.decoder.training else "evaluation"
        for name, tensor in [(model, hidden), ("indexers", loss)]:
            if tensor.requires_grad:
                tensor.register_hook(partial(_note, self.reached, name))
        return loss

    def check(self, is_final: bool) -> None:
        reached, gradient, self.probe.grad = set(self.reached), self.probe.grad, None
        self.reached.clear()
        if gradient is not None:  # it is 0 if nothing used the loss
            reached.add("training" if self.family.decoder.training else "evaluation")
            reached.update(["indexers"] if gradient != 0 and self._trainable() else [])
            # Only its last step is seen, in which a schedule may have ended.
            self.samples = None if self.family.is_trained() else self.samples
        if problem := self._problem(reached, is_final or gradient is not None):
            self.samples, self.missed_steps = None, 0  # so that a second try can save
            raise RuntimeError(f"fulmen.hf: {problem}")

    def _problem(self, reached: set[str], is_final: bool) -> str | None:
        if reached and "indexers" not in reached:
            if not self._trainable():
                self.are_trained = self.are_trained or self.family.is_trained()
                self.samples = None if self.are_trained else self.samples
            if "training" in reached and self._trainable():
                return NO_GRADIENT
            if "training" in reached and not self.are_trained:
                return FROZEN
            self.have_moved = False  # in eval mode, only a step shows that the model trains
        before, self.samples = self.samples, None
        if before is not None and reached and (now := self._sample()) is not None:
            self.have_moved = not torch.equal(now[1].cpu(), before[1].cpu())
            is_missed = not torch.equal(now[0].cpu(), before[0].cpu())
            self.missed_steps = 0 if self.have_moved else self.missed_steps + is_missed
        # A schedule of the indexers' own may begin at a rate of 0.
        return UNMOVED if self.missed_steps >= (1 if is_final else 2) else None

    def _trainable(self) -> list[Tensor]:
        return [p for p in self.family.indexer_parameters() if p.requires_grad]

    def _sample(self) -> tuple[Tensor, Tensor] | None:
        named = self.family.model.named_parameters()
        # Small steps show best in a matrix, and FSDP holds a layer's alike at each look.
        own = [p for p in self.family.own_parameters() if p.requires_grad and p.dim() > 1]
        own = own or [p for name, p in named if p.requires_grad and ".indexer." not in name]
        theirs = self._trainable() or self.family.indexer_parameters()
        return (_starts(own[-1:]), _starts(theirs[-6:])) if own else None


def _starts(weights: list[Tensor]) -> Tensor:
    local = (w.to_local() if isinstance(w, DTensor) else w for w in weights)
    return torch.cat([w.detach().flatten()[:4096].to(weights[0].device).double() for w in local])


def _note(reached: set[str], name: str, gradient: Tensor) -> None:
    reached.add(name)
