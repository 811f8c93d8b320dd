"""Counts the matrix products that run, from shapes alone: a key_range counts as all pairs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverloadPacket
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

from .._library import ops
from .arguments import Arguments, by_name


def teach_running_counters() -> None:
    """A counter copies the formulas when it is made, which may be before this module is loaded."""
    for mode in _get_current_dispatch_mode_stack():
        counter = getattr(mode, "counter", None)
        if isinstance(counter, FlopCounterMode) and ops._product not in counter.flop_registry:
            counter.flop_registry = flop_registry | counter.flop_registry


def register_per_pair(packet: OpOverloadPacket, per_pair: Callable[[Arguments], int]) -> None:
    def formula(*shapes: Any, out_shape: Any) -> int:
        a = by_name(packet, shapes)
        (batch, queries), keys = a["q"][:2], a["k"][1]
        keys = keys if a["page_table"] is None else keys * a["page_table"][1]
        pairs = queries * (keys if a["indices"] is None else a["indices"][2] * a["block_size"])
        if a["causal"] and a["indices"] is None and a["seqused_k"] is None:
            rows = torch.sym_min(queries, keys)
            pairs = rows * keys - rows * (rows - 1) // 2
        return batch * pairs * per_pair(a)

    register_flop_formula(packet)(formula)


def of_indexer(products: int, a: Arguments) -> int:
    own = a["q"][2] * a["q"][3] * (3 if a.get("save_gradients") else products)
    return 2 * (own + (a["attn_q"][2] * a["attn_q"][3] if "attn_q" in a else 0))


@register_flop_formula(ops._product)
def of_product(a: torch.Size, b: torch.Size, *rest: Any, out_shape: torch.Size) -> int:
    batch = math.prod(torch.broadcast_shapes(a[:-2], b[:-2]))
    return 2 * batch * math.prod(a[-2:]) * (b[-1] if len(b) > 1 else 1)


@register_flop_formula(ops._project_tokens)
def of_projection(*shapes: Any, out_shape: Any) -> int:
    a = by_name(ops._project_tokens, shapes)
    weights = [a["wk"]] if a["wq"] is None else [a["wq"], a["wk"], a["ww"]]
    return 2 * math.prod(a["x"][:2]) * sum(map(math.prod, weights))


@register_flop_formula(ops._matmul_all_reduce)
def of_all_reduce(x1: torch.Size, x2: torch.Size, *rest: Any, out_shape: torch.Size) -> int:
    return 2 * math.prod(x1) * x2[1]


for name, (forward, backward) in {
    "_indexer_scores": (1, 3),
    "_indexer_lse": (1, 3),
    "_indexer_kl_loss": (1, 3),
    "_sharded_kl_loss": (1, 3),
    "_indexer_kl_loss_from_target": (1, 3),
    "_kl_gradients": (3, 7),
}.items():
    register_per_pair(getattr(ops, name), partial(of_indexer, forward))
    register_per_pair(getattr(ops, f"{name}_backward"), partial(of_indexer, backward))
register_per_pair(ops._indexer_topk, partial(of_indexer, 1))
register_per_pair(ops._attention, lambda a: 2 * a["q"][2] * (a["q"][3] + a["v"][3]))
register_per_pair(
    ops._attention_backward, lambda a: 2 * a["q"][2] * (3 * a["q"][3] + 2 * a["v"][3])
)
