"""Records the layers' selections over a rollout, and replays them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._inputs.call import ModelCall


def _joined(steps: Sequence[Tensor]) -> Tensor:
    """Early steps have fewer keys to select from, and so fewer slots."""
    slots = max(step.shape[-1] for step in steps)
    pad = torch.nn.functional.pad
    return torch.cat([pad(step, (0, slots - step.shape[-1]), value=-1) for step in steps], -2)


def _shifted(indices: Tensor, by: int | Tensor) -> Tensor:
    return torch.where(indices < 0, -1, indices + by)


class Selections:
    """What `Indexers.record` collects. `selections[rows]` holds some sequences of the batch."""

    def __init__(self) -> None:
        self.input_ids: Tensor | None = None  # [B,S]: the tokens that the model was given
        self._left_padding = torch.zeros(0)  # [B]: how many of those are padding, at the start
        self._steps: dict[int, list[Tensor]] = {}  # each [B, groups, tokens, slots]

    @property
    def layers(self) -> dict[int, Tensor]:
        """By layer number, [B,S,K]; or [B,groups,S,K] where each group of heads has its own."""
        return {layer: _joined(steps).squeeze(1) for layer, steps in self._steps.items()}

    def __getitem__(self, rows: Any) -> "Selections":
        part, chosen = Selections(), [rows] if isinstance(rows, int) else rows
        if self.input_ids is not None:
            part.input_ids, part._left_padding = self.input_ids[chosen], self._left_padding[chosen]
        part._steps = {layer: [_joined(steps)[chosen]] for layer, steps in self._steps.items()}
        return part

    @torch.compiler.disable
    def _begin_step(self, input_ids: Tensor, past: int, real: Tensor | None) -> None:
        """A step without a cache starts again, and one after a cropped cache goes back."""
        known = input_ids[:, :0] if self.input_ids is None or past == 0 else self.input_ids
        if past > known.shape[1] or len(known) != len(input_ids):
            raise ValueError("fulmen.hf: record() should see a sequence from its first token on")
        if past == 0:
            self._steps = {}
        elif past < known.shape[1]:
            self._steps = {n: [_joined(x)[:, :, :past]] for n, x in self._steps.items()}
        self.input_ids = torch.cat([known[:, :past], input_ids], 1)
        self._left_padding = self._padding_with(input_ids, past, real)

    def _padding_with(self, input_ids: Tensor, past: int, real: Tensor | None) -> Tensor:
        """The left padding of the first `past` recorded tokens, followed by these."""
        real = torch.ones_like(input_ids) if real is None else real.to(input_ids.device)
        leading = (real.cumsum(1) == 0).sum(1)
        if past == 0:
            return leading
        earlier = self._left_padding.to(leading.device)
        return torch.where(earlier < past, earlier, past + leading)

    @torch.compiler.disable  # a CUDA graph would write its next step into the same buffer
    def _add(self, layer: int, batch: int, dropped: int | Tensor, indices: Tensor) -> None:
        step = _shifted(indices, dropped).int().unflatten(0, (batch, -1))
        self._steps.setdefault(layer, []).append(step)

    def _check(self, input_ids: Tensor, past: int, real: Tensor | None) -> None:
        """generate never feeds its last token to the model, so one more may follow."""
        if self.input_ids is None:
            raise ValueError("fulmen.hf: these selections are empty")
        known = self.input_ids[:, past : past + input_ids.shape[1]].to(input_ids.device)
        if len(known) != len(input_ids) or input_ids.shape[1] > known.shape[1] + 1:
            raise ValueError(
                f"fulmen.hf: the selections are for other tokens: {list(self.input_ids.shape)} "
                f"were recorded, got {[len(input_ids), past + input_ids.shape[1]]}"
            )
        differs = known != input_ids[:, : known.shape[1]]
        if (differs if real is None else differs & real[:, : known.shape[1]]).any():
            raise ValueError("fulmen.hf: the selections are for other tokens than these")
        end, padding = past + input_ids.shape[1], self._padding_with(input_ids, past, real)
        if ((padding != self._left_padding.to(padding.device)) & (padding < end)).any():
            raise ValueError(
                "fulmen.hf: the selections were recorded with other left padding: pass the "
                "rollout's attention_mask"
            )

    def _replay(
        self,
        layer: int,
        call: ModelCall,
        dropped: int | Tensor,
        q: Tensor,
        select: Callable[[int], Tensor],
    ) -> Tensor:
        if layer not in self._steps:
            raise ValueError(f"fulmen.hf: the selections lack layer {layer}")
        self._steps[layer] = [_joined(self._steps[layer])]
        past = int(call.past)
        known = self._steps[layer][0][:, :, past : past + call.length].flatten(0, 1).to(q.device)
        known = _shifted(known, -dropped)
        if known.shape[1] < call.length:
            known = _joined([known, select(known.shape[1])])
        if call.padding.real is None:
            return known
        # Padding attends to nothing, though generate went on after the end of that sequence.
        real = call.padding.real.to(q.device).repeat_interleave(len(known) // call.batch, 0)
        return known.where(real[..., None], -1)
