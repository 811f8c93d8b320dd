"""Where a layer leaves its losses for collect_losses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ._compiled_gradients import LossParameters
from ._output import SparseAttentionOutput

# A compiled checkpoint otherwise refuses to let the layer leave its loss.
ALLOW_SIDE_EFFECTS = "skip_fwd_side_effects_in_bwd_under_checkpoint"


def _is_recomputed() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_traced_for_collecting() -> bool:
    return getattr(torch._dynamo.config, ALLOW_SIDE_EFFECTS) or _is_recomputed()


# What torch.compiler.assume_constant_result does, without importing the compiler.
vars(_is_traced_for_collecting)["_dynamo_marked_constant"] = True


@dataclass(eq=False)
class KeptLoss:
    loss: Tensor
    rows: Tensor
    parameters: LossParameters | None
    earlier: "KeptLoss | None"  # a chain, since each length of a list would be compiled anew


class KeptLosses:
    def __init__(self) -> None:
        self.last: KeptLoss | None = None
        self.is_collecting = self.wants_gradients = False
        self.model_has_grad: bool | None = None  # the grad mode of the model's call, while it runs

    @property
    def losses(self) -> list[KeptLoss]:
        found, entry = [], self.last
        while entry is not None:
            found.append(entry)
            entry = entry.earlier
        return found[::-1]

    def overrides_no_grad(self) -> bool:
        """In a reentrant checkpoint, which is an autograd Function and so also turns forward mode
        off. A compiled pass cannot see that, and goes by the model's call."""
        if not self.wants_gradients or self.model_has_grad is False:
            return False
        if not torch.compiler.is_compiling():
            return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if self.model_has_grad is None:
            raise RuntimeError(
                "fulmen.nn.collect_losses: a compiled layer runs without gradients outside the "
                "model's call. Call the model itself, or validate outside the `with` block"
            )
        return True

    def add(self, result: SparseAttentionOutput, trains: bool) -> None:
        """A checkpoint runs a compiled block again after the collecting has ended, and needs the
        same graph then. So a compiled training pass reads no flag, unless a loss is here."""
        earlier = self.last if self.last is not None and self.is_collecting else None
        if torch.compiler.is_compiling():
            is_traced_for_it = torch.is_grad_enabled() and _is_traced_for_collecting()
            counts = is_traced_for_it or self.is_collecting and (trains or not self.wants_gradients)
        else:
            is_wanted = trains or not self.wants_gradients
            counts = self.is_collecting and is_wanted and not _is_recomputed()
        if counts:
            assert result.raw_loss is not None and result.loss_rows is not None
            self.last = KeptLoss(result.raw_loss, result.loss_rows, result.loss_parameters, earlier)

    def clear(self, *_: object) -> None:
        self.last = None
