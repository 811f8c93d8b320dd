"""Those who watch or replace the layers' selections: intercept(), record() and replay()."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...nn._inference import Index, select
from .._errors import refusal
from .selections import Selections


class _Operands(NamedTuple):
    layer: int
    q: Tensor
    k: Tensor
    w: Tensor
    attn_q: Tensor
    attn_k: Tensor
    attn_scale: float
    key_range: Tensor | None  # of the indexer's keys; None is causal


class LayerInputs(_Operands):
    """What a layer selects from, as fulmen's operators take it. `indexer_topk` also takes `topk`
    and `topk_options`, and `indexer_kl_loss` takes `loss_options`.

    For new indexers these count single tokens. `selection()` is the layer's own choice in the
    same unit, which it may make in blocks.
    """

    topk: int
    topk_options: dict[str, Any]
    loss_options: dict[str, Any]
    selection: Callable[[], Tensor]


Interceptor = Callable[[LayerInputs], Tensor | None]


class Observers(NamedTuple):
    interceptor: Interceptor | None = None
    recording: Selections | None = None
    replaying: Selections | None = None

    def begin(self, call: Any, input_ids: Tensor | None) -> None:
        if self.recording is None and self.replaying is None:
            return
        if input_ids is None or call.stage != "sparse":
            raise ValueError("fulmen.hf: record() and replay() need input_ids and the sparse stage")
        if call.padding.real_keys is not None:
            raise refusal("record() or replay() with padding between tokens")
        if self.replaying is not None:
            self.replaying._check(input_ids, int(call.past), call.padding.real)
        if self.recording is not None:
            self.recording._begin_step(input_ids, int(call.past), call.padding.real)

    @torch.no_grad()
    def select(self, layer: Any, operands: Any, index: Index) -> tuple[Tensor | None, bool]:
        """The indices, if an observer gives or needs them, and whether they are token numbers."""
        call, among = layer.call, operands.among
        in_tokens = call.family.makes_indexers

        def own(first_query: int = 0) -> Tensor:
            rows = slice(first_query, None)
            part = among.of_rows(rows, index[0], index[1].shape[1])
            chosen = select((index[0][:, rows], index[1], index[2][:, rows]), part, operands.topk)
            return part.attended(chosen).tokens() if in_tokens else chosen

        indices = None
        if self.interceptor is not None:
            indices = self.interceptor(_inputs(layer, operands, index, own))
        if call.stage != "sparse":
            return None, False
        dropped = layer.dropped if in_tokens else 0
        if indices is None and self.replaying is not None:
            indices = self.replaying._replay(layer.number, call, dropped, index[0], own)
        if self.recording is not None:
            indices = own() if indices is None else indices
            self.recording._add(layer.number, call.batch, dropped, indices)
        return indices, in_tokens


def _inputs(layer: Any, operands: Any, index: Index, own: Callable[[], Tensor]) -> LayerInputs:
    among, settings = operands.among, layer.call.settings
    teacher = operands.q, among.teacher_keys(operands.k), layer.scale
    inputs = LayerInputs(layer.number, *index, *teacher, among.key_range)
    inputs.topk, inputs.topk_options = operands.topk, among.topk_options
    if layer.call.family.makes_indexers:
        kept = {"keep_first": settings.keep_first, "keep_last": settings.keep_last}
        inputs.topk, inputs.topk_options = settings.topk, kept
    inputs.loss_options, inputs.selection = among.loss_options, own
    return inputs
