"""Runs one layer's stage within a call of the model, whichever family it belongs to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._attention import merge_attention
from ..nn import _inference
from ..nn._candidates import Candidates
from ..nn._indexer import as_served
from ..nn._inference import select
from ..nn._mask import Mask
from ..nn._training import Teacher, indexer_loss
from ._run import LayerInputs, Run, Selection


class WithGradients(torch.autograd.Function):
    """A loss whose gradients in the parameters are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * grad for gradient in ctx.gradients)


@contextmanager
def _own_graph(enabled: bool) -> Iterator[None]:
    """The indexer's graph is apart from the model's, and hidden from activation checkpointing."""
    with torch.set_grad_enabled(enabled):
        if torch.compiler.is_compiling():
            yield
        else:
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                yield


def attend(
    run: Run,
    layer: int,
    indexer: nn.Module | None,
    project: Callable[[], tuple[Tensor, Tensor, Tensor]],
    qkv: tuple[Tensor, Tensor, Tensor],
    scale: float,
    key_range: Tensor | None,
    candidates: Candidates | None = None,
    sink: Tensor | None = None,
    value_dim: int | None = None,
    beside: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The output, for q, k and v as [B,S,heads,dim]. `project` runs `indexer`, and returns a key
    for each candidate. `beside` is the (out, lse) of another branch that shares the softmax."""
    candidates = candidates or Candidates(key_range, run.max_keys)
    owner = None if run.stage == "dense" else run.adapter.owners.get(layer)
    selection = Selection(None)
    if owner == layer and indexer is not None:
        selection = _select(run, layer, indexer, project, qkv, scale, candidates)
        if layer in run.adapter.shared_owners:
            run.shared[layer] = selection if run.wants_loss else Selection(selection.indices)
    elif owner is not None:
        selection = run.shared[owner]

    attended, scored = Mask(key_range), Mask(candidates.key_range)
    if run.stage == "sparse" and selection.indices is not None:
        selected = selection.indices.to(qkv[0].device)
        attended, scored = candidates.attended(selected), candidates.scored(selected)
    out, lse = _inference.attend(*qkv, attended, scale=scale, sink=sink, value_dim=value_dim)
    if beside is not None:
        out, lse = merge_attention(out, lse, *beside)
    if owner is not None and run.wants_loss and (owner == layer or run.settings["distill_shared"]):
        groups = len(qkv[0]) // run.layout.batch  # that an adapter has folded into the batch
        teacher = Teacher(qkv[0], qkv[1], scale, lse, run.adapter.head_group(layer, qkv[0]))
        loss = _loss(selection, teacher, candidates, scored, groups)
        run.losses.setdefault(owner, []).append(loss)
    return out


def _select(
    run: Run,
    layer: int,
    indexer: nn.Module,
    project: Callable[[], tuple[Tensor, Tensor, Tensor]],
    qkv: tuple[Tensor, Tensor, Tensor],
    scale: float,
    candidates: Candidates,
) -> Selection:
    settings, attn_q = run.settings, qkv[0]
    trains = run.wants_loss and run.wants_gradients
    parameters = tuple(p for p in indexer.parameters() if trains and p.requires_grad)
    with _own_graph(bool(parameters)):
        q, k, w = project()
        serving = settings["quantize"], settings["hadamard"]
        index = as_served(q.to(attn_q.dtype), *serving), as_served(k.to(attn_q.dtype), *serving), w

    kept = {key: settings[key] for key in ("keep_first", "keep_last")}
    candidates.topk_options = candidates.topk_options | kept
    topk, indices = settings["topk"] // run.adapter.topk_unit, None
    if run.interceptor is not None:
        with torch.no_grad():
            attn_k = candidates.teacher_keys(qkv[1])
            inputs = LayerInputs(layer, *index, attn_q, attn_k, scale, candidates.key_range)
            inputs.topk, inputs.topk_options = topk, candidates.topk_options
            inputs.loss_options = candidates.loss_options
            indices = run.interceptor(inputs)
    if run.stage != "sparse":
        return Selection(None, index, parameters)

    count = -(-k.shape[1] // candidates.topk_options.get("block_size", 1))
    # Dense attention needs no table of indices.
    is_dense = topk >= count and candidates.can_be_dense and run.recording is None
    dropped = run.layout.dropped(layer, k.shape[1]) if run.adapter.makes_indexers else 0
    if indices is None and run.replaying is not None:
        indices = run.replaying._replay(
            layer,
            run.layout,
            dropped,
            q,
            lambda first: select(index, candidates, topk, first_query=first),
        )
    elif indices is None and not is_dense:
        indices = select(index, candidates, topk)
    if run.recording is not None and indices is not None:
        run.recording._add(layer, run.layout, dropped, indices)
    return Selection(indices, index, parameters)


def _loss(
    selection: Selection, teacher: Teacher, among: Candidates, mask: Mask, groups: int
) -> Tensor:
    """Differentiated at once, so that a layer keeps gradients of its parameters' size rather than
    activations, and a recomputed layer needs no teacher. A compiled graph plans that itself."""
    parameters = selection.parameters
    with _own_graph(bool(parameters)):
        loss = indexer_loss(selection.operands, teacher, among, mask, "sum", by_rows=True) / groups
        if not parameters or torch.compiler.is_compiling():
            return loss
        # A layer that shares this indexer may come to the same graph.
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return WithGradients.apply(loss.detach(), gradients, *parameters)
