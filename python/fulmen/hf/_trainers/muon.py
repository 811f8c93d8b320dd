"""The optimizer for new indexers.

torch's own Muon takes only matrices, and iterates in bf16, which many CPUs are slow in.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.7  # low, for a run of a few hundred steps
STEP_RMS = 0.2  # of an entry's step, over the learning rate; about AdamW's
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5


def orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.mT).mT
    x, (a, b, c) = matrix / matrix.norm().clamp_min(1e-12), NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """The optimizer with which `convert` warms up new indexers, after Jordan et al. (2024).

    The few heads that copy distant text have a small share of the gradient, and AdamW learns them
    last. Muon steps equally far in every direction. A vector counts as a matrix of one row.

    Args:
        params: The indexers' parameters, or groups of them. A group may have a `weight_decay`.
        lr: The learning rate, on the same scale as AdamW's.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> optimizer = fulmen.hf.Muon(fulmen.hf.attach(model).parameters(), lr=4e-3)
    """

    def __init__(self, params: Any, lr: float) -> None:
        if not lr >= 0:
            raise ValueError(f"fulmen.hf: lr should be at least 0, got {lr}")
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        if any(p.dim() not in (1, 2) for group in self.param_groups for p in group["params"]):
            raise ValueError("fulmen.hf: Muon takes only matrices and vectors")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Takes one step, and returns what `closure` returns."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                if not self.state[p]:
                    self.state[p]["exp_avg"] = torch.zeros_like(p)
                mean = self.state[p]["exp_avg"]
                ahead = p.grad.lerp(mean.lerp_(p.grad, 1 - MOMENTUM), MOMENTUM)
                direction = orthogonalized(torch.atleast_2d(ahead)).reshape(p.shape)
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.sub_(direction, alpha=group["lr"] * STEP_RMS * max(p.shape) ** 0.5)
        return loss
