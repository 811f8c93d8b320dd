"""One or more sample calls of every public operator, for the tests that hold for them all."""

from collections.abc import Callable
from dataclasses import dataclass, field

import fulmen
import torch
from ranks import be_the_only_rank
from support import indexer_inputs, teacher_inputs, wide


@dataclass
class Sample:
    name: str
    variant: str
    # (length, dtype) -> (positional arguments, tensor options)
    make: Callable
    options: dict = field(default_factory=dict)
    differentiable: int = 3  # how many leading arguments
    second_derivative: bool = False
    is_smooth: bool = True  # or else its gradient is not its derivative
    operands: tuple = (0, 1)  # the arguments that autocast narrows

    def __str__(self):
        return f"{self.name}-{self.variant}"

    def call(self, length=6, dtype=torch.float32, grad=True):
        arguments, options = self.make(length, dtype)
        for argument in arguments[: self.differentiable]:
            argument.requires_grad_(grad)
        return arguments, options | self.options

    @property
    def has_forward_mode(self):
        return self.name.startswith(("matmul", "addmm", "feeds_repeat", "merge_attention"))

    @property
    def function(self):
        return getattr(fulmen, self.name)


def indexer(length, dtype):
    q, k, w = indexer_inputs(2, length, length + 1, 3, 4, dtype)
    # Odd multiples of 1/32 in one channel keep q·k away from the ReLU's corner.
    q[..., 0], k[..., 0] = 1 / 32, 1 / 16
    return [q, k, w], {}


def ranged(length, dtype):
    ranges = fulmen.key_ranges(length, length + 1, window=3)
    return indexer(length, dtype)[0], {"key_range": ranges}


def with_teacher(length, dtype):
    return [*indexer(length, dtype)[0], *teacher_inputs(2, length, length + 1, 4, 2, 5, dtype)], {}


def with_teacher_lse(length, dtype):
    lse = torch.randn(2, 4, length, dtype=wide(dtype))
    return with_teacher(length, dtype)[0], {"attn_lse": lse, **ranged(length, dtype)[1]}


def with_pools(length, dtype):
    teacher = teacher_inputs(2, length, 2 * length + 3, 4, 2, 5, dtype)
    return [*indexer(length, dtype)[0], *teacher], ranged(length, dtype)[1]


def with_target(length, dtype):
    target = torch.rand(2, length, length + 1, dtype=wide(dtype))
    return [*indexer(length, dtype)[0], target], {}


def with_target_ranged(length, dtype):
    ranges = fulmen.key_ranges(length, length + 1, window=3, query_offset=-1)
    return with_target(length, dtype)[0], {"key_range": ranges}


def selection(length):
    """Empty slots and repeats, but no empty row."""
    indices = torch.randint(-2, length + 3, (2, length, 5))
    indices[..., 0] = 1
    return indices


def with_indices(make):
    return lambda length, dtype: (make(length, dtype)[0], {"indices": selection(length)})


def with_listed_target(length, dtype):
    target = torch.rand(2, length, 5, dtype=wide(dtype))
    return [*indexer(length, dtype)[0], target], {"indices": selection(length)}


def attention(length, dtype):
    q, k = teacher_inputs(2, length, length + 1, 4, 2, 3, dtype)
    return [q, k, torch.randn_like(k), selection(length)], {
        "sink": torch.randn(4, dtype=wide(dtype))
    }


def dense_attention(length, dtype):
    return attention(length, dtype)[0][:3], {}


def ranged_attention(length, dtype):
    arguments, options = attention(length, dtype)
    return arguments[:3], options | ranged(length, dtype)[1]


def with_used_keys(length, dtype):
    ranges = torch.tensor([[[1, length]], [[0, length + 1]]])
    options = {"seqused_k": torch.tensor([length + 1, 2]), "key_range": ranges}
    return attention(length, dtype)[0][:3], options


def in_both(make):
    """The listed keys that lie in a range, which leaves each row a key."""

    def masked(length, dtype):
        arguments, options = make(length, dtype)
        ranges = torch.stack([torch.arange(length) % 2, length - torch.arange(length) % 3], 1)
        return arguments, options | {"key_range": ranges}

    return masked


def in_blocks(make):
    def masked(length, dtype):
        arguments, options = make(length, dtype)
        return arguments, options | {"block_start": torch.arange(length) % 3 - 2}

    return masked


def weighed(make):
    def with_weights(length, dtype):
        arguments, options = make(length, dtype)
        return arguments, options | {"row_weight": torch.rand(2, length, dtype=wide(dtype)) + 0.5}

    return with_weights


def with_block_target(length, dtype):
    arguments, options = with_listed_target(length, dtype)
    return [*arguments[:3], torch.rand(2, length, 10, dtype=wide(dtype))], options


def paged(make):
    """The keys are two pages, and each of three packed sequences has them in its own order."""

    def with_pages(length, dtype):
        arguments, options = make(length, dtype)
        for i in (0, -1):
            arguments[i] = arguments[i][:1].clone()
        table = torch.tensor([[0, 1], [1, -1], [1, 0]], dtype=torch.int32)
        sequences = {"seqused_k": torch.tensor([2 * length, length, length + 3])}
        sequences["cu_seqlens_q"] = torch.tensor([0, 1, 2, length])
        return arguments, options | sequences | {"page_table": table}

    return with_pages


def two_branches(length, dtype):
    outs, lse = torch.randn(2, 2, length, 3, 4).to(dtype), torch.randn(2, 2, 3, length)
    return [t.clone() for pair in zip(outs, lse.to(wide(dtype)), strict=True) for t in pair], {}


def cann_bsnd(length, dtype):
    q, k, w, target = with_target(length, dtype)[0]
    lse = torch.rand(2, 1, length, dtype=wide(dtype)) + 2
    arguments = [q, k[:, :, None].clone(), w, target[:, :, None].clone(), lse]
    return arguments, {"seqused_q": torch.tensor([length, 3])}


def cann_tnd(length, dtype):
    offsets = {"cu_seqlens_q": [0, 2, length], "cu_seqlens_k": [0, 3, length + 1]}
    arguments = [t[0].clone() for t in cann_bsnd(length, dtype)[0]]
    return arguments, {name: torch.tensor(values) for name, values in offsets.items()}


def product(length, dtype):
    return [
        torch.randn(2, length, length + 1, dtype=dtype),
        torch.randn(length + 1, 3, dtype=dtype),
    ], {}


def shared_left(length, dtype):
    a, b = torch.randn(1, 3, length, dtype=dtype), torch.randn(2, length, length + 1, dtype=dtype)
    return [a, b], {}


def with_bias(length, dtype):
    return [torch.randn(3, dtype=dtype), *product(length, dtype)[0]], {}


def with_vector(length, dtype):
    a, b = product(length, dtype)[0]
    return [torch.randn(length, dtype=dtype), a, b[:, 0].clone()], {}


def row_parallel(length, dtype):
    be_the_only_rank()
    added = {
        "bias": torch.randn(3, dtype=dtype),
        "residual": torch.randn(2, length, 3, dtype=dtype),
    }
    return product(length, dtype)[0], added


def with_sharded_teacher(length, dtype):
    be_the_only_rank()
    return with_teacher(length, dtype)


def feeds(length, dtype):
    return [torch.randn(length, 3, dtype=dtype), torch.randint(-1, 4, (length,))], {}


CANN = "dense_lightning_indexer_kl_loss_grad"
TND = {"layout_q": "TND", "layout_k": "TND", "mask_mode": 3}
ADDMM = {"operands": (0, 1, 2), "second_derivative": True}
BLOCKS = {"block_size": 2, "causal": False}
TEACHER = {"operands": (0, 1, 3, 4)}

SAMPLES = [
    Sample("indexer_kl_loss", "mean", with_teacher, {"attn_scale": 0.4}, **TEACHER),
    Sample(
        "indexer_kl_loss",
        "none",
        with_teacher_lse,
        {"attn_scale": 0.4, "reduction": "none"},
        **TEACHER,
    ),
    Sample("indexer_kl_loss_from_target", "mean", with_target_ranged, second_derivative=True),
    Sample(
        "indexer_kl_loss_from_target",
        "none",
        with_target,
        {"reduction": "none"},
        second_derivative=True,
    ),
    Sample(
        "indexer_kl_loss", "indices", with_indices(with_teacher), {"attn_scale": 0.4}, **TEACHER
    ),
    Sample("indexer_kl_loss_from_target", "indices", with_listed_target, second_derivative=True),
    Sample("indexer_lse", "indices", with_indices(indexer)),
    Sample("sparse_attention", "sink", attention, {"scale": 0.4}, operands=(0, 1, 2)),
    Sample("sparse_attention", "both", in_both(attention), {"scale": 0.4}, operands=(0, 1, 2)),
    Sample(
        "indexer_kl_loss_from_target", "both", in_both(with_listed_target), second_derivative=True
    ),
    Sample(
        "sparse_attention",
        "blocks",
        in_blocks(attention),
        BLOCKS | {"scale": 0.4},
        operands=(0, 1, 2),
    ),
    Sample(
        "indexer_kl_loss",
        "blocks",
        weighed(in_blocks(with_indices(with_teacher))),
        BLOCKS | {"attn_scale": 0.4},
        **TEACHER,
    ),
    Sample(
        "indexer_kl_loss_from_target",
        "blocks",
        weighed(in_blocks(with_block_target)),
        BLOCKS,
        second_derivative=True,
    ),
    Sample("sparse_attention", "pages", paged(attention), {"scale": 0.4}, 0, operands=()),
    Sample(
        "indexer_topk",
        "pages",
        in_blocks(paged(indexer)),
        {"topk": 3, "block_size": 2},
        0,
        operands=(),
    ),
    Sample("merge_attention", "two", two_branches, {}, 4, True, operands=(0, 2)),
    Sample("attention", "causal", dense_attention, {"scale": 0.4}, operands=(0, 1, 2)),
    Sample("attention", "used", with_used_keys, {"scale": 0.4, "value_dim": 2}, operands=(0, 1, 2)),
    Sample("attention", "ranged", ranged_attention, {"scale": 0.4}, operands=(0, 1, 2)),
    Sample(
        "indexer_kl_loss_from_target",
        "no-relu",
        with_target,
        {"relu": False},
        second_derivative=True,
    ),
    Sample(
        "indexer_kl_loss",
        "pools",
        with_pools,
        {"attn_scale": 0.4, "pool_size": 2, "pool": "max", "max_keys": 3},
        **TEACHER,
    ),
    Sample(
        "indexer_topk",
        "blocks",
        indexer,
        {"topk": 2, "block_size": 2, "keep_last": 1},
        differentiable=0,
    ),
    Sample(
        "fake_quantize",
        "fp8",
        lambda length, dtype: ([torch.randn(2, length, 5, dtype=dtype)], {}),
        {"format": "fp8"},
        1,
        second_derivative=True,
        is_smooth=False,
        operands=(),
    ),
    Sample("indexer_scores", "all", indexer, {"causal": False}),
    Sample("indexer_lse", "ranged", ranged),
    Sample("indexer_topk", "causal", indexer, {"topk": 4}, differentiable=0),
    Sample("indexer_topk_with_scores", "blocks", indexer, {"topk": 1, "block_size": 2}, 0),
    Sample(CANN, "bsnd", cann_bsnd, {"mask_mode": 3, "cmp_ratio": 2}, differentiable=5),
    Sample(CANN, "tnd", cann_tnd, TND, differentiable=5),
    Sample("matmul", "shared-right", product, differentiable=2, second_derivative=True),
    Sample("matmul", "shared-left", shared_left, differentiable=2, second_derivative=True),
    Sample("addmm", "bias", with_bias, **ADDMM),
    Sample("addmm", "vector", with_vector, {"beta": 0.5, "alpha": -2}, **ADDMM),
    Sample("matmul_all_reduce", "added", row_parallel, differentiable=2, second_derivative=True),
    Sample(
        "indexer_kl_loss",
        "head_group",
        with_sharded_teacher,
        {"attn_scale": 0.4, "head_group": "0"},
        **TEACHER,
    ),
    Sample("feeds_repeat", "rows", feeds, {"output_feeds_size": 9}, 1, True, operands=()),
]
