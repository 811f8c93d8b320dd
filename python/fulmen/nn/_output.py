"""What nn.SparseAttention returns."""

from typing import NamedTuple

from torch import Tensor

from ._candidates import Mask
from ._compiled_gradients import LossParameters, without_zero_gradients


class SparseAttentionOutput(NamedTuple):
    """What `SparseAttention` returns. Read it by name, and not by position.

    Attributes:
        out: Attention's result, `[B, Sq, Ha, Dv]`, which includes the tail.
        lse: Its log-sum-exp, `[B, Ha, Sq]`.
        loss: The indexer's loss. It is None in the dense stage, with a cache, or with no indexer.
        loss_rows: How many queries see a key, which is what a mean divides by.
        indices: The selected keys as token numbers, `[B, Sq, K]`, without the tail's. They are
            built when you ask, and are None if nothing was selected.
        recall: With `with_recall`, the mean over the queries that had to choose, or NaN if none.
        recall_rows: How many queries had to choose.
    """

    out: Tensor
    lse: Tensor
    selection: Mask | None = None
    raw_loss: Tensor | None = None
    loss_rows: Tensor | None = None
    recall: Tensor | None = None
    recall_rows: Tensor | None = None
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
