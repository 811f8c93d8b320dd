"""How the indexers' loss joins the model's: once, and scaled as that one is."""

from typing import Any

import torch
from torch import Tensor

TWICE = (
    "fulmen.hf: the model's loss includes indexers.loss, and the two were differentiated apart, "
    "which would count it twice. Call backward() on the model's loss, or once on their sum."
)


class CountedOnce(torch.autograd.Function):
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


def share_of_labels(model: Any, inputs: Any, count: Any) -> Tensor | float:
    """A micro-batch's part of the `count` labels that Trainer accumulates."""
    if count is None:
        return 1.0
    labels = inputs.get("shift_labels")
    if labels is None:  # a language model predicts no first token
        labels = inputs["labels"][..., 1:] if model.can_generate() else inputs["labels"]
    return (labels != -100).sum() / torch.as_tensor(count).to(labels.device).clamp_min(1)
