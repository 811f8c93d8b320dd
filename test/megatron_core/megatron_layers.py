"""Builds and runs Megatron-Core's DSAttention or fulmen's, with or without a GPU."""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # of the optional packages that it does without
    import fulmen.megatron
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.tensor_parallel import random as megatron_random
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.experimental_attention_variant import dsa
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_config import MLATransformerConfig

OURS, THEIRS = fulmen.megatron.DSAttention, dsa.DSAttention
HIDDEN, Q_RANK, HEADS, LATENT, ROPE, KEY, VALUE = 24, 12, 6, 16, 4, 12, 10
ALONE = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
LOSS_SCALE = 3.0


@contextmanager
def running():
    """Gives Megatron a fresh log and loss scale. Without a GPU, answers its requests for one."""
    with ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        patch(dsa.DSAIndexerLossLoggingHelper, "tracker", {})
        patch(dsa.DSAIndexerLossAutoScaler, "main_loss_backward_scale", torch.tensor(LOSS_SCALE))
        if torch.empty(0).is_cpu:
            tensor = torch.tensor
            patch(torch.cuda, "current_device", lambda: "cpu")
            patch(torch.Tensor, "cuda", lambda self, **_: self)
            patch(torch, "tensor", lambda *args, pin_memory=False, **more: tensor(*args, **more))
            patch(megatron_random, "_get_all_rng_states", tuple)
            patch(megatron_random, "_set_all_rng_states", lambda: None)
        yield


class Linear(torch.nn.Linear):
    """In place of Transformer Engine's, which Megatron's indexer is written for."""

    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return super().forward(x), None


class Norm(torch.nn.LayerNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)


def config_of(**settings):
    defaults = {
        "num_layers": 4,
        "hidden_size": HIDDEN,
        "num_attention_heads": HEADS,
        "q_lora_rank": Q_RANK,
        "kv_lora_rank": LATENT,
        "qk_head_dim": KEY - ROPE,
        "qk_pos_emb_head_dim": ROPE,
        "v_head_dim": VALUE,
        "rope_type": "rope",
        "add_bias_linear": False,
        "experimental_attention_variant": "dsa",
        # With few heads, the ReLU makes many scores 0, and the two break those ties differently.
        "dsa_indexer_n_heads": 24,
        "dsa_indexer_head_dim": 8,
        "dsa_indexer_topk": 7,
        "dsa_indexer_loss_coeff": 0.5,
        "dsa_indexer_rotate_activation": False,  # needs a CUDA package
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")  # of its own default
        return MLATransformerConfig(**defaults | settings)


def spec_of(kind):
    indexer = ModuleSpec(
        dsa.DSAIndexer, submodules=dsa.DSAIndexerSubmodules(Linear, Linear, Norm, Linear)
    )
    return ModuleSpec(kind, submodules=dsa.DSAttentionSubmodules(indexer))


def layers_of(kind, count=1, tp=ALONE, cp=ALONE, cp_comm_type="allgather", **settings):
    """The same weights on every call."""
    config = config_of(**settings)
    # Set afterwards, since the config would ask for Transformer Engine.
    config.tensor_model_parallel_size, config.context_parallel_size = tp.size(), cp.size()
    options = {
        "config": config,
        "attn_mask_type": AttnMaskType.causal,
        "attention_type": "self",
        "softmax_scale": 0.4,
        "cp_comm_type": cp_comm_type,
        "pg_collection": SimpleNamespace(tp=tp, cp=cp),
    }
    torch.manual_seed(1)
    return torch.nn.ModuleList(spec_of(kind)(layer_number=n + 1, **options) for n in range(count))


@dataclass
class Batch:
    """One micro-batch. Its tensors are [S,B,...], apart from up_v_weight."""

    tensors: dict
    upstream: torch.Tensor
    bounds: tuple | None = None
    real: torch.Tensor | None = None

    def arguments(self):
        """New leaves, and the rest of a call. Packed attention has no batch dimension."""
        leaves = {name: t.detach().clone().requires_grad_() for name, t in self.tensors.items()}
        rest = {"value": None, "attention_mask": None, "attn_mask_type": AttnMaskType.causal}
        if self.bounds is not None:
            longest = max(end - start for start, end in pairwise(self.bounds))
            bounds = torch.tensor(self.bounds, dtype=torch.int32)
            rest["packed_seq_params"] = packed = PackedSeqParams(
                "thd", bounds, bounds.clone(), max_seqlen_q=longest, max_seqlen_kv=longest
            )
            packed.real_token_mask_q = self.real
        squeezed = ("query", "key", "value", "qr") if self.bounds else ()
        return leaves, rest | {n: t[:, 0] if n in squeezed else t for n, t in leaves.items()}


def batch_of(absorbed=False, bounds=None, tokens=24, kv_heads=HEADS, seed=2):
    torch.manual_seed(seed)
    shape = (bounds[-1], 1) if bounds else (tokens, 2)
    if absorbed:
        sizes = {"query": (HEADS, LATENT + ROPE), "key": (1, LATENT + ROPE)}
    else:
        sizes = {"query": (HEADS, KEY), "key": (kv_heads, KEY), "value": (kv_heads, VALUE)}
    sizes |= {"x": (HIDDEN,), "qr": (Q_RANK,)}
    tensors = {name: torch.randn(*shape, *size) for name, size in sizes.items()}
    if absorbed:
        tensors["up_v_weight"] = torch.randn(HEADS, VALUE, LATENT)
    return Batch(tensors, torch.randn(*shape, HEADS * VALUE), bounds)


def through(layers, arguments):
    """Each layer gets its own x and its own weight in the sum, so none can stand in for another."""
    outs = []
    for layer in layers:
        n = layer.layer_number
        outs.append(n * layer(**arguments | {"x": arguments["x"].roll(n - 1, -1)}))
    return sum(outs)


def recomputed(layers, arguments, together=1):
    """The same under Megatron's checkpoint, with so many layers in each."""
    names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]

    def chunk(first):
        def forward(*tensors):
            given = dict(zip(names, tensors, strict=True))
            return through(layers[first : first + together], arguments | given)

        return megatron_random.checkpoint(forward, False, *(arguments[name] for name in names))

    return sum(chunk(first) for first in range(0, len(layers), together))


def results_of(layers, batch, forward=through, **overrides):
    """The output, the logged losses, and every gradient that there is."""
    leaves, arguments = batch.arguments()
    out = forward(layers, arguments | overrides)
    out.backward(batch.upstream.to(out))
    return {"out": out.detach(), **gradients_and_log(layers, leaves)}


def gradients_and_log(layers, leaves):
    named = leaves | dict(layers.named_parameters())
    results = {name: t.grad for name, t in named.items() if t.grad is not None}
    tracker = dsa.DSAIndexerLossLoggingHelper.tracker
    return results | ({"logged": tracker.pop("values")} if "values" in tracker else {})


def assert_matches(actual, expected, share=2e-5):
    """Each tensor is right to a `share` of its largest value."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
        assert (actual[name] - value).abs().max() <= share * value.abs().max(), name
