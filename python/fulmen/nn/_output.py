"""What nn.SparseAttention returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._compiled_gradients import Trained
from ._mask import Mask


class SparseAttentionOutput(NamedTuple):
    """`loss` and `indices` are properties, beside these fields."""

    out: Tensor  # [B,Sq,Ha,Dv]
    lse: Tensor  # [B,Ha,Sq]
    selection: Mask | None = None
    raw_loss: Tensor | None = None
    loss_rows: Tensor | None = None  # the queries that see a key, which a mean divides by
    recall: Tensor | None = None  # NaN if no query had to choose
    recall_rows: Tensor | None = None  # the queries that had to
    trained: Trained | None = None  # only from a compiled layer

    @property
    def loss(self) -> Tensor | None:
        """The indexer's. None in the dense stage, with a cache, or without an indexer."""
        if self.trained is not None and not torch.compiler.is_compiling():
            self.trained.spare_the_rest(self.raw_loss)
        return self.raw_loss

    @property
    def indices(self) -> Tensor | None:
        """The selected keys as token numbers [B,Sq,K], where keys were selected."""
        return None if self.selection is None else self.selection.tokens()
