"""Runs the private operators on DTensors, by the rule of einsum.

Each tensor's dimensions carry labels, and each mesh dimension shards one label. A tensor without
that label is replicated, and a result without it is a partial sum. Inputs placed in any other way
are redistributed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._library import ops
from .._ranges import count_nonempty_rows, divided_by_rows
from .arguments import by_name, library

Labels = dict[str, str]  # one letter for each leading dimension of an argument; "." is unlabelled


class ShardedCall:
    """An operator's arguments, cut to this rank's shards along the labels in `shardable`."""

    def __init__(self, op: OpOverload, given: dict[str, Any], labels: Labels, shardable: str):
        self.op, self.labels = op, labels
        # Checks the whole call, so that every rank raises alike, and gives the results' shapes.
        whole = op(*(_on_meta(value) for value in given.values()))
        self.whole: Sequence[Tensor] = [whole] if isinstance(whole, Tensor) else whole

        distributed = {name: t for name, t in given.items() if isinstance(t, DTensor)}
        self.mesh = next(iter(distributed.values())).device_mesh
        for name, value in given.items():
            plain = isinstance(value, Tensor) and name not in distributed and value.requires_grad
            if plain or (name in distributed and value.device_mesh != self.mesh):
                raise ValueError(
                    f"fulmen.{op.__name__.strip('_').split('.')[0]}: {name} should be a DTensor "
                    f"on the other arguments' mesh, got {'a Tensor' if plain else 'another mesh'}"
                )

        self.sharded: list[str | None] = []
        for mesh_dim in range(self.mesh.ndim):  # one of them at most shards the heads
            still = shardable.replace("h", "") if "h" in self.sharded else shardable
            even = heads_split_evenly(given, self.mesh.size(mesh_dim))
            self.sharded.append(
                self._choose(distributed, mesh_dim, still if even else still.replace("h", ""))
            )
        self.local = {name: self._cut(name, value) for name, value in given.items()}

    def _choose(self, tensors: dict[str, DTensor], mesh_dim: int, shardable: str) -> str | None:
        """Follows the largest sharded tensor, so that the smaller ones move."""
        best, size = None, -1
        for name, tensor in tensors.items():
            placement = tensor.placements[mesh_dim]
            if type(placement) is Shard:
                label = self.labels.get(name, "").ljust(tensor.dim(), ".")[placement.dim]
                if label in shardable and tensor.numel() > size:
                    best, size = label, tensor.numel()
        return best

    def _placements(self, labels: str, otherwise: Placement) -> list[Placement]:
        return [
            Replicate() if s is None else Shard(labels.index(s)) if s in labels else otherwise
            for s in self.sharded
        ]

    def _cut(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not isinstance(value, DTensor):  # such as a table of key ranges, the same on every rank
            value = DTensor.from_local(value, self.mesh, [Replicate()] * self.mesh.ndim)
        placements = self._placements(self.labels.get(name, "")[: value.dim()], Replicate())
        # Under no_grad, torch 2.11 cannot redistribute a tensor that requires a gradient.
        return value.detach().redistribute(placements=placements).to_local()

    def run(self) -> list[Tensor]:
        results = self.op(*self.local.values())
        return [results] if isinstance(results, Tensor) else list(results)

    def wrap(self, local: Tensor, whole: Tensor, labels: str, otherwise: Placement) -> DTensor:
        placements = self._placements(labels[: local.dim()], otherwise)
        return DTensor.from_local(
            local, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    def total(self, local: Tensor, whole: Tensor, labels: str) -> DTensor:
        """Adds up a partial sum, in fp32 at least."""
        if any(s is not None and s not in labels[: local.dim()] for s in self.sharded):
            wide = local.to(torch.promote_types(local.dtype, torch.float32))
            partial = self.wrap(wide, whole, labels, Partial())
            placements = [Replicate() if p.is_partial() else p for p in partial.placements]
            local = partial.redistribute(placements=placements).to_local().to(local.dtype)
        return self.wrap(local, whole, labels, Replicate())


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def register(packet: OpOverloadPacket, rule: Callable[..., Sequence[Tensor]]) -> None:
    def handler(
        cls: type, op: OpOverload, types: Any, arguments: Sequence[Any], options: Any
    ) -> Any:
        with torch.no_grad():
            results = rule(op, by_name(packet, arguments))
        return results[0] if len(results) == 1 else tuple(results)

    torch.library.register_torch_dispatch(packet.default, DTensor, handler, lib=library)


# b is the batch, t the query, and h attention's head.
ROWS: Labels = {
    **dict.fromkeys(
        ["q", "w", "indices", "key_range", "block_start", "target", "row_weight"], "bt"
    ),
    **dict.fromkeys(["grad", "dq", "dw", "grad_dq", "grad_dw", "grad_softmax"], "bt"),
    **dict.fromkeys(["k", "dk", "grad_dk", "seqused_k"], "b"),
    **dict.fromkeys(["attn_q", "out", "out_a", "out_b", "grad_out"], "bth"),
    **dict.fromkeys(["attn_k", "v"], "b.h"),
    **dict.fromkeys(["attn_lse", "grad_lse", "lse", "lse_a", "lse_b"], "bht"),
    "sink": "h",
}
GRADIENTS = ("bt", "b", "bt")
WITH_HEAD_GROUP = {
    ops._indexer_kl_loss.default: ops._sharded_kl_loss.default,
    ops._indexer_kl_loss_backward.default: ops._sharded_kl_loss_backward.default,
}


def attention_operands(given: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    if "attn_q" in given:
        return given["attn_q"], given["attn_k"]
    if "out_a" in given:
        return given["out_a"], given["out_b"]
    return (given["q"], given["k"]) if "v" in given else None


def heads_split_evenly(given: dict[str, Any], ranks: int) -> bool:
    """Whether each rank's query heads belong to its own key heads."""
    if (operands := attention_operands(given)) is None:
        return False
    heads, kv_heads = (t.shape[2] for t in operands)
    return heads >= ranks and (kv_heads in (1, heads) or kv_heads % ranks == 0)


def by_rows(*results: str, sums: bool = True) -> Callable[..., Sequence[Tensor]]:
    """The rule of an operator whose queries are independent, given its results' labels."""

    def rule(op: OpOverload, given: dict[str, Any]) -> Sequence[Tensor]:
        # These have one dimension fewer in some calls.
        short = {"key_range": "t", "lse": "bt"}
        labels = ROWS | {k: v for k, v in short.items() if getattr(given.get(k), "ndim", 0) == 2}
        labels |= {"block_start": "t"} if getattr(given.get("block_start"), "ndim", 0) == 1 else {}
        labels |= {"q": "bth", "k": "b.h"} if "v" in given else {}
        if getattr(given.get("key_range"), "ndim", 0) == 3:  # a size of 1 is shared
            sizes = zip("bt", given["key_range"].shape, strict=False)
            labels |= {"key_range": "".join("." if n == 1 else label for label, n in sizes)}
        operands = attention_operands(given)
        # One key head serves every rank.
        shared = {"b.h": "b"} if operands and operands[1].shape[2:3] == (1,) else {}
        labels = {name: shared.get(own, own) for name, own in labels.items()}
        # A causal shard would not know where its rows stand, and any query may need any page.
        shardable = (
            "h" if given.get("page_table") is not None else "bh" if given.get("causal") else "bth"
        )
        call = ShardedCall(op, given, labels, shardable)
        if "attn_q" in given and "h" in call.sharded:
            share_teacher(call)
        local = mean_over_all_rows(call) if given.get("reduction") == "mean" else call.run()
        return [
            call.total(result, whole, shared.get(own, own))
            if sums and whole.numel() > 0
            else call.wrap(
                result, whole, shared.get(own, own) if whole.dim() > 1 else "", Replicate()
            )
            for result, whole, own in zip(local, call.whole, results, strict=True)
        ]

    return rule


def share_teacher(call: ShardedCall) -> None:
    """The loss is no sum over heads. Its `head_group` gives each of those ranks the whole."""
    mesh_dim = call.sharded.index("h")
    call.op, call.sharded[mesh_dim] = WITH_HEAD_GROUP[call.op], None
    known = call.local | {"head_group": call.mesh.get_group(mesh_dim).group_name}
    call.local = {argument.name: known[argument.name] for argument in call.op._schema.arguments}


def mean_over_all_rows(call: ShardedCall) -> list[Tensor]:
    a = call.local
    names = "indices", "key_range", "causal", "block_size", "block_start", "row_weight"
    own = count_nonempty_rows(a["q"], a["k"].shape[1], *(a[name] for name in names)).double()
    count = call.total(own, own, "").to_local()
    a["reduction"] = "sum"
    if "grad" in a:
        a["grad"] = divided_by_rows(a["grad"], count)
        return call.run()
    return [divided_by_rows(result, count) for result in call.run()]


def product(op: OpOverload, given: dict[str, Any]) -> Sequence[Tensor]:
    a, b, shape = given["a"], given["b"], given["shape"]
    rank = max(a.dim(), b.dim(), len(shape or ()))
    letters = "".join(chr(ord("A") + d) for d in range(rank - 2))
    rows, columns = "m" * (a.dim() > 1), "n" * (b.dim() > 1)

    def labelled(shape: Sequence[int], matrix: str) -> str:
        full = (letters + matrix)[len(letters + matrix) - len(shape) :]
        # A dimension of size 1 may be broadcast, or summed into.
        return "".join("." if size == 1 else label for size, label in zip(shape, full, strict=True))

    op(*map(_on_meta, given.values()))  # shapes that do not fit have no labels
    labels = {"a": labelled(a.shape, rows + "k"), "b": labelled(b.shape, "k" + columns)}
    shardable = "".join(labels.values()).replace(".", "")
    if given["input"] is not None:
        labels["input"] = labelled(given["input"].shape, rows + columns)
    call = ShardedCall(op, given, labels, shardable)
    result = labelled(call.whole[0].shape, rows + columns)

    sizes = {
        label: size
        for name in "ab"
        for label, size in zip(labels[name], call.local[name].shape, strict=True)
        if label != "."
    }
    if shape is not None:
        call.local["shape"] = [sizes.get(label, n) for label, n in zip(result, shape, strict=True)]
    summed_over = [d for d, s in enumerate(call.sharded) if s is not None and s not in result]
    if any(call.mesh.get_local_rank(d) > 0 for d in summed_over):
        call.local["input"] = None  # one term of the sum has it already
    return [call.wrap(call.run()[0], call.whole[0], result, Partial())]


def quantized(op: OpOverload, given: dict[str, Any]) -> Sequence[Tensor]:
    """Any dimension but the last may stay sharded."""
    labels = "".join(chr(ord("A") + d) for d in range(given["x"].dim() - 1))
    call = ShardedCall(op, given, {"x": labels}, labels)
    return [call.wrap(call.run()[0], call.whole[0], labels, Replicate())]


def replicated(op: OpOverload, given: dict[str, Any]) -> Sequence[Tensor]:
    call = ShardedCall(op, given, {}, "")
    return [call.wrap(call.run()[0], call.whole[0], "", Replicate())]


def refused(op: OpOverload, given: dict[str, Any]) -> Sequence[Tensor]:
    raise ValueError(
        "fulmen: matmul_all_reduce and head_group take each rank's own tensors, got a DTensor"
    )


for packet, rule in {
    ops._indexer_scores: by_rows("bt"),
    ops._indexer_scores_backward: by_rows(*GRADIENTS),
    ops._indexer_lse: by_rows("bt"),
    ops._indexer_lse_backward: by_rows(*GRADIENTS),
    ops._indexer_topk: by_rows("bt"),
    ops._indexer_kl_loss: by_rows("bt", *GRADIENTS),
    ops._indexer_kl_loss_backward: by_rows(*GRADIENTS),
    ops._indexer_kl_loss_from_target: by_rows("bt", *GRADIENTS),
    ops._indexer_kl_loss_from_target_backward: by_rows(*GRADIENTS),
    ops._scale_saved_gradients: by_rows(*GRADIENTS, sums=False),
    ops._kl_gradients: by_rows(*GRADIENTS, "bt"),
    ops._kl_gradients_backward: by_rows(*GRADIENTS, "bt", "bt"),
    ops._attention: by_rows("bth", "bht"),
    ops._attention_backward: by_rows("bth", "b.h", "b.h", "h"),
    ops._merge_attention: by_rows("bth", "bht"),
    ops._merge_attention_backward: by_rows("bth", "bht", "bth", "bht"),
    ops._fake_quantize: quantized,
    ops._product: product,
    ops._cann_key_ranges: replicated,
    ops._key_ranges: replicated,
    ops._tail_keys: replicated,
    ops._listed_keys: by_rows("bt"),
    ops._feeds_repeat: replicated,
    ops._feeds_repeat_backward: replicated,
    ops._matmul_all_reduce: refused,
    ops._replicated: refused,
    ops._sharded_kl_loss: refused,
    ops._sharded_kl_loss_backward: refused,
}.items():
    register(packet, rule)
