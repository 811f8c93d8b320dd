"""Runs each attention layer of a forward pass through the sparse step.

A layer keeps its own forward, and reaches this file through transformers' AttentionInterface.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...nn._config import SelectionConfig
from ...nn._step import Indexing, Operands, Selection, sparse_step
from .._errors import refusal
from .._families import IMPLEMENTATION, VARIANTS, Family, LayerPlan
from .._inputs.call import CALL, LAYER, LayerCall, ModelCall
from .._inputs.masks import key_ranges_of_mask
from .._peft import in_effect
from .fused_step import FusedStep
from .layer_losses import LayerLosses
from .observers import Observers


class ForwardPass(ModelCall):
    """A layer that is recomputed later gets the same one again, and so the same selections."""

    family: Family
    selection: SelectionConfig
    shared: dict[int, Selection | None]  # by the number of the layer that made each
    observers: Observers | None = None
    reference: dict[int, nn.Module] | None = None  # indexers that run in place of the model's
    losses: LayerLosses | None = None  # until the pass ends, so that no recomputation adds any
    fused_step: FusedStep | None = None

    def run_layer(self, layer: LayerCall) -> Tensor:
        number, plan = layer.number, self.family.plan(layer, self.selection)
        owner = None if self.stage == "dense" else self.family.owners.get(number)
        indexing = self._indexing(layer, plan) if owner == number else None
        shared = None if owner is None or owner == number else self.shared.get(owner)
        step = sparse_step(plan.operands, plan.candidates, indexing, shared, self.stage == "sparse")
        if owner == number and number in self.family.shared_owners:
            self.shared[number] = step.selection
        teaches = owner == number or self.config.distill_shared
        if self.losses is not None and owner is not None and teaches:
            self.losses.add(owner, plan, step, self.family.head_group(number, plan.operands.q))
        return step.out if plan.finish is None else plan.finish(step.out)

    def indexer(self, number: int) -> nn.Module:
        if self.reference is not None:
            return self.reference[number]
        return in_effect(self.family.holder(number).indexer)  # PEFT may have put a copy there

    def _indexing(self, layer: LayerCall, plan: LayerPlan) -> Indexing:
        number, observers, losses = layer.number, self.observers, self.losses
        indexer = self.indexer(number)
        is_shared = self.stage == "sparse" and number in self.family.shared_owners
        return Indexing(
            partial(self.family.project, indexer, layer),
            plan.cache,
            torch.no_grad if losses is None else losses.grad_mode_for(number, indexer),
            is_wanted=is_shared or observers is not None or losses is not None,
            choose=None if observers is None else partial(observers.choose, layer, plan),
        )


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if LAYER not in options:
        raise ValueError(
            "fulmen.hf: a model has fulmen's attention but no indexers. Call fulmen.hf.attach on "
            "it, or fulmen.hf.prepare(trainer) if it is a trainer's reference model."
        )
    for option, name in VARIANTS.items():
        if options.get(option) is not None:
            raise refusal(name)
    if options.get("is_causal") is False:
        raise refusal("attention that is not causal")
    forward: ForwardPass = options[CALL]
    layer: LayerCall = options[LAYER]
    scale, sink = query.shape[-1] ** -0.5 if scaling is None else scaling, options.get("s_aux")
    if dropout and not any(p.requires_grad for p in forward.family.own_parameters()):
        dropout = 0.0
    if forward.fused_step is not None and attention_mask is None and sink is None and not dropout:
        out = forward.fused_step.run(layer, forward.indexer(layer.number), query, key, value, scale)
        if out is not None:
            return out, None
    device, dtype = value.device.type, value.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)  # it leaves what is rotated or normalised in fp32
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not q.dtype == k.dtype == v.dtype == dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    layer.operands = Operands(q, k, k if value is key else v, scale, sink=sink, dropout=dropout)
    layer.mask = attention_mask
    return forward.run_layer(layer).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, key_ranges_of_mask)
