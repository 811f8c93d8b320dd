"""Those who watch or replace the layers' selections: intercept(), record() and replay()."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...nn._step import Index, Selection, select
from .._errors import refusal
from .._families import LayerPlan
from .._inputs.call import LayerCall, ModelCall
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
    """What `Indexers.intercept` shows of one layer, as fulmen's operators take it.

    For new indexers everything counts single tokens, even if the layer selects blocks.

    Attributes:
        layer: The layer's number.
        q: The indexer's queries.
        k: Its keys.
        w: Its heads' weights.
        attn_q: Attention's queries.
        attn_k: Attention's keys.
        attn_scale: Attention's scale.
        key_range: The indexer's keys that each query sees. None is causal.
        topk: For `indexer_topk`.
        topk_options: Its other keywords.
        loss_options: The other keywords of `indexer_kl_loss`.
        selection: A function that gives the layer's own selection.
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

    def begin(self, call: ModelCall, input_ids: Tensor | None) -> None:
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
    def choose(self, layer: LayerCall, plan: LayerPlan, index: Index) -> Selection | None:
        """If an observer gives the selection, or needs it."""
        (q, k, w), call, in_tokens = index, layer.call, plan.shows_tokens

        def own(first_query: int = 0) -> Tensor:
            rows = slice(first_query, None)
            part = plan.candidates.of_rows(rows, q, k.shape[1])
            chosen = select(plan.operands, part, (q[:, rows], k, w[:, rows]))
            tokens = part.attended(chosen).tokens() if in_tokens else None
            return chosen if tokens is None else tokens

        indices = None
        if self.interceptor is not None:
            indices = self.interceptor(_inputs(layer.number, plan, index, own))
        if call.stage != "sparse":
            return None
        dropped = layer.dropped if in_tokens else 0
        if indices is None and self.replaying is not None:
            indices = self.replaying._replay(layer.number, call, dropped, q, own)
        if self.recording is not None:
            indices = own() if indices is None else indices
            self.recording._add(layer.number, call.batch, dropped, indices)
        return None if indices is None else Selection(indices, in_tokens)


def _inputs(number: int, plan: LayerPlan, index: Index, own: Callable[[], Tensor]) -> LayerInputs:
    operands, candidates, config = plan.operands, plan.candidates, plan.candidates.config
    teacher = operands.q, candidates.teacher_keys(operands.k), operands.scale
    inputs = LayerInputs(number, *index, *teacher, candidates.key_range)
    in_tokens = config.topk, config.keep_first, config.keep_last
    inputs.topk, first, last = in_tokens if plan.shows_tokens else config.in_blocks()
    inputs.selection, inputs.loss_options = own, {} if candidates.relu else {"relu": False}
    inputs.topk_options = inputs.loss_options | {"keep_first": first, "keep_last": last}
    if config.block_size > 1 and not plan.shows_tokens:
        inputs.topk_options.update(block_size=config.block_size, block_start=candidates.block_start)
    if not candidates.can_be_dense:
        inputs.loss_options.update(pool_size=candidates.pool_size, pool=candidates.pool)
    return inputs
