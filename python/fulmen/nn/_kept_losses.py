"""Where a layer leaves its losses for collect_losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._compiled_gradients import Trained
from ._output import SparseAttentionOutput


class KeptLoss(NamedTuple):
    loss: Tensor
    rows: Tensor
    trained: Trained | None


class KeptLosses:
    def __init__(self) -> None:
        self.losses: tuple[KeptLoss, ...] = ()
        self.is_collecting = self.wants_gradients = False

    def add(self, result: SparseAttentionOutput) -> None:
        """A checkpoint runs a compiled block again after the collecting has ended, and needs the
        same graph then. So a compiled training pass reads no flag, unless a loss is here."""
        if not (torch.compiler.is_compiling() and torch.is_grad_enabled() or self.is_collecting):
            return
        assert result.raw_loss is not None and result.loss_rows is not None
        earlier = self.losses if self.losses and self.is_collecting else ()
        self.losses = (*earlier, KeptLoss(result.raw_loss, result.loss_rows, result.trained))

    def clear(self, *_: object) -> None:
        self.losses = ()
