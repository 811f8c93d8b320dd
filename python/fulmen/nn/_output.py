"""What nn.SparseAttention returns."""

from typing import NamedTuple

from torch import Tensor

from ._candidates import Mask
from ._compiled_gradients import LossParameters, without_zero_gradients


class SparseAttentionOutput(NamedTuple):
    """`loss` and `indices` are properties, beside these fields."""

    out: Tensor  # [B,Sq,Ha,Dv]
    lse: Tensor  # [B,Ha,Sq]
    selection: Mask | None = None
    raw_loss: Tensor | None = None
    loss_rows: Tensor | None = None  # the queries that see a key, which a mean divides by
    recall: Tensor | None = None  # NaN if no query had to choose
    recall_rows: Tensor | None = None  # the queries that had to
    loss_parameters: LossParameters | None = None

    @property
    def loss(self) -> Tensor | None:
        """The indexer's. None in the dense stage, with a cache, or without an indexer."""
        return (
            None
            if self.raw_loss is None
            else without_zero_gradients(self.raw_loss, self.loss_parameters)
        )

    @property
    def indices(self) -> Tensor | None:
        """The selected keys as token numbers [B,Sq,K], where keys were selected."""
        return None if self.selection is None else self.selection.tokens()
