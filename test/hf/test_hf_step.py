"""A plain decoding step on the CPU is one operator for each layer. Other steps keep their parts."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from fulmen import hf
from fulmen.hf._inference import call
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, seeds
from tiny_models import random_tokens, tiny
from torch.autograd import forward_ad
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.models


def sparse(family="llama", **changes):
    model = tiny(family)
    hf.attach(model, **{"num_heads": 4, "topk": 6, "stage": "sparse"} | changes)
    return model


def fused_calls(profiler):
    return sum(x.name() == "fulmen::_decode_token" for x in profiler.kineto_results.events())


@pytest.mark.usefixtures("backend")
@settings(max_examples=12)
@given(
    seeds,
    st.sampled_from(["llama", "gpt2", "qwen3"]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.fixed_dictionaries(
        {
            "block_size": st.sampled_from([2, 1, 3]),
            "keep_first": st.integers(0, 1),
            "keep_last": st.integers(0, 2),
            "head_dim": st.just(8),
            "rope_dim": st.sampled_from([4, 0]),
        }
    ),
)
@torch.no_grad()
def test_it_gives_the_bits_of_its_parts(seed, family, dtype, changes):
    """From fewer keys than the top-k, until the cache has moved to a larger buffer."""
    model = tiny(family).to(dtype)
    hf.attach(model, num_heads=4, topk=9, stage="sparse", **changes)
    torch.manual_seed(seed)
    ids = random_tokens(2, 28)

    def decode():
        cache = model(ids[:, :7]).past_key_values
        logits = [model(token, cache=cache).logits for token in ids[:, 7:].split(1, 1)]
        return [*logits, cache.layers[-1].index_keys.keys]

    with profile() as profiler:
        found = decode()
    assert fused_calls(profiler.profiler) >= 16 * model.config.num_hidden_layers
    with mock.patch.object(call, "plain_step_sizes", return_value=None):
        assert_same_bits(found, decode())


OTHER_STEPS = {
    "a window": {"family": "mistral"},
    "sinks": {"family": "gpt_oss"},
    "rounding": {"changes": {"quantize": "fp8"}},
    "the transform": {"changes": {"hadamard": True, "head_dim": 8}},
    "shared selections": {"changes": {"share_every": 2}},
    "the warm-up": {"changes": {"stage": "warmup"}},
    "every key kept": {"changes": {"topk": 20}},
    "padding": {"padding": 3},
    "a static cache": {"cache": lambda model: transformers.StaticCache(model.config, 30)},
    "an observer": {"within": lambda model: hf.indexers_of(model).intercept(lambda _: None)},
    "gradients": {"within": lambda _: torch.enable_grad()},
    "autocast": {"within": lambda _: torch.autocast("cpu")},
    "counting FLOPs": {"within": lambda _: FlopCounterMode(display=False)},
}


@pytest.mark.parametrize("name", ["plain", *OTHER_STEPS])
@torch.no_grad()
def test_a_step_with_more_to_it_is_left_to_its_parts(name):
    case = OTHER_STEPS.get(name, {})
    model, ids = (
        sparse(case.get("family", "llama"), **case.get("changes", {})),
        random_tokens(1, 20),
    )
    mask = (torch.arange(20) >= case.get("padding", 0))[None]
    cache = case.get("cache", lambda _: None)(model)
    cache = model(ids[:, :-1], attention_mask=mask[:, :-1], cache=cache).past_key_values
    with case.get("within", nullcontext)(model), profile() as profiler:
        model(ids[:, -1:], attention_mask=mask, cache=cache)
    assert fused_calls(profiler.profiler) == (0 if case else model.config.num_hidden_layers)


@torch.no_grad()
def test_a_cache_that_it_cannot_go_on_from_is_still_refused():
    model, ids = sparse(quantize="fp8"), random_tokens(1, 20)
    indexers, rounded = hf.indexers_of(model), model(ids).past_key_values
    indexers.quantize = None
    with pytest.raises(ValueError, match="filled under another quantize"):
        model(ids[:, :1], cache=rounded)

    behind, indexers.stage = model(ids).past_key_values, "dense"
    model(ids[:, :1], cache=behind)
    indexers.stage = "sparse"
    with pytest.raises(ValueError, match="the indexer's for only 20"):
        model(ids[:, :1], cache=behind)


@torch.no_grad()
def test_a_step_that_fails_leaves_no_unwritten_key():
    model, ids = sparse(), random_tokens(1, 20)
    cache, attention = model(ids).past_key_values, model.model.layers[-1].self_attn
    with mock.patch.object(attention, "scaling", torch.inf), pytest.raises(RuntimeError):
        model(ids[:, :1], cache=cache)
    with pytest.raises(ValueError, match="the indexer's for only 20"):
        model(ids[:, :1], cache=cache)


@torch.no_grad()
def test_forward_mode_raises():
    model = sparse()
    cache, x = (
        model(random_tokens(1, 20)).past_key_values,
        model.model.embed_tokens.weight[None, :1],
    )
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        model(inputs_embeds=forward_ad.make_dual(x.clone(), x.clone()), cache=cache)
