"""A decoding step takes few operators, and agrees with the full pass."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import fields
from unittest import mock

import pytest
import torch
import transformers
from fulmen import hf
from fulmen.hf import _hooks
from fulmen.nn._config import SelectionConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_same_bits, seeds
from tiny_models import random_tokens, tiny
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.models
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def sparse(family="llama", **changes):
    model = tiny(family, max_position_embeddings=256)
    hf.attach(model, **{"num_heads": 4, "topk": 6, "stage": "sparse"} | changes)
    return model


def in_steps(model, ids, prompt):
    output = model(ids[:, :prompt])
    steps = [model(x, cache=output.past_key_values).logits for x in ids[:, prompt:].split(1, 1)]
    return torch.cat([output.logits, *steps], 1)


def fused_calls(profiler):
    return sum(x.name() == "fulmen::_decode_token" for x in profiler.kineto_results.events())


@pytest.mark.usefixtures("backend")
@settings(max_examples=12)
@given(
    seeds,
    st.sampled_from([0, 3]),
    st.sampled_from(["llama", "gpt2", "qwen3"]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.fixed_dictionaries(
        {
            "block_size": st.sampled_from([2, 1, 3]),
            "keep_first": st.integers(0, 1),
            "keep_last": st.integers(0, 2),
            "tail": st.sampled_from([0, 4]),
            "head_dim": st.just(8),
            "rope_dim": st.sampled_from([4, 0]),
        }
    ),
)
def test_it_gives_the_bits_of_its_parts(seed, padding, family, dtype, changes):
    """From fewer keys than the top-k, until the cache has moved to a larger buffer."""
    model = tiny(family).to(dtype)
    hf.attach(model, num_heads=4, topk=9, stage="sparse", **changes)
    torch.manual_seed(seed)
    ids, mask = random_tokens(2, 28), torch.arange(28) >= torch.tensor([[0], [padding]])

    def decode():
        cache = model(ids[:, :7], attention_mask=mask[:, :7]).past_key_values
        steps = ((ids[:, end - 1 : end], mask[:, :end]) for end in range(8, 29))
        logits = [model(x, attention_mask=real, cache=cache).logits for x, real in steps]
        return [*logits, cache.layers[-1].index_keys.keys]

    with profile() as profiler:
        found = decode()
    assert fused_calls(profiler.profiler) >= 16 * model.config.num_hidden_layers
    with mock.patch.object(_hooks, "fused_step_for", return_value=None):
        assert_same_bits(found, decode())


@pytest.mark.parametrize("setting", [each.name for each in fields(SelectionConfig)])
def test_it_heeds_every_selection_setting(setting):
    """Its operator takes them one by one, so a new one could be forgotten."""
    plain = {"topk": 9, "block_size": 1, "keep_first": 0, "keep_last": 0}
    ids = random_tokens(1, 30)
    logits = []
    for changes in ({}, {setting: 3}):
        torch.manual_seed(0)
        model = sparse(**plain | changes)
        logits.append(in_steps(model, ids, 20))
    assert_close(logits[1], model(ids).logits, **CLOSE)
    assert not torch.allclose(logits[0][:, 20:], logits[1][:, 20:], **CLOSE)


OTHER_STEPS = {
    "a window": {"family": "mistral"},
    "sinks": {"family": "gpt_oss"},
    "rounding": {"changes": {"quantize": "fp8"}},
    "the transform": {"changes": {"hadamard": True, "head_dim": 8}},
    "shared selections": {"changes": {"share_every": 2}},
    "the warm-up": {"changes": {"stage": "warmup"}},
    "every key kept": {"changes": {"topk": 20}},
    "an observer": {"within": lambda model: hf.indexers_of(model).intercept(lambda _: None)},
    "gradients": {"within": lambda _: torch.enable_grad()},
    "autocast": {"within": lambda _: torch.autocast("cpu")},
    "counting FLOPs": {"within": lambda _: FlopCounterMode(display=False)},
}


@pytest.mark.parametrize("name", ["plain", "padded", "static", *OTHER_STEPS])
def test_a_step_with_more_to_it_is_left_to_its_parts(name):
    case = OTHER_STEPS.get(name, {})
    model, ids = (
        sparse(case.get("family", "llama"), **case.get("changes", {})),
        random_tokens(1, 20),
    )
    mask = (torch.arange(20) >= 3 * (name == "padded"))[None]
    cache = transformers.StaticCache(model.config, 30) if name == "static" else None
    cache = model(ids[:, :-1], attention_mask=mask[:, :-1], cache=cache).past_key_values
    with case.get("within", nullcontext)(model), profile() as profiler:
        model(ids[:, -1:], attention_mask=mask, cache=cache)
    assert fused_calls(profiler.profiler) == (0 if case else model.config.num_hidden_layers)


@pytest.mark.parametrize("form", ["static", "compiled", "window", "rounded"])
def test_a_step_is_one_operator_or_else_three(form):
    changes = {"quantize": "fp8", "hadamard": True} if form == "rounded" else {}
    model, ids = sparse("mistral" if form == "window" else "llama", **changes), random_tokens(2, 20)
    mask = (torch.arange(20) >= torch.tensor([[0], [3]])).long()
    cache = transformers.StaticCache(model.config, 20) if form in ("static", "compiled") else None
    cache = model(ids[:, :-2], attention_mask=mask[:, :-2], cache=cache).past_key_values
    torch.compiler.reset()
    step = (
        torch.compile(model, backend="aot_eager", fullgraph=True) if form == "compiled" else model
    )
    step(
        ids[:, -2:-1].clone(),
        attention_mask=mask if cache.is_compileable else mask[:, :-1],
        cache=cache,
    )
    with profile() as run:
        step(ids[:, -1:].clone(), attention_mask=mask, cache=cache)
    calls = Counter(event.name() for event in run.profiler.kineto_results.events())
    names = "_project_tokens", "_indexer_topk", "_attention", "_decode_token"
    expected = [0, 0, 0, 2] if cache.is_compileable else [2, 2, 2, 0]
    assert [calls[f"fulmen::{name}"] for name in names] == expected


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("gap", [False, True])
def test_generate_compiles_its_static_steps(gap):
    """As it does unasked on a GPU, where a failed assertion in the graph would end the process."""
    model, ids = sparse(tail=3, rope_dim=2), random_tokens(2, 14)
    mask = torch.ones_like(ids)
    mask[1, 4 * gap : 7] = 0
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    alone = [
        model.generate(x[real > 0][None], **options) for x, real in zip(ids, mask, strict=True)
    ]
    torch.compiler.reset()
    config = hf.cpu_compile_config()
    config.fullgraph, config.backend, config.options = (
        True,
        "aot_eager" if gap else "inductor",
        None,
    )
    options |= {"cache_implementation": "static", "compile_config": config}
    found = model.generate(ids, attention_mask=mask, **options)
    assert hasattr(model, "_compiled_call")
    expected = torch.cat([torch.stack(each.logits) for each in alone], 1)
    assert_close(torch.stack(found.logits), expected, **CLOSE)


def test_a_step_has_few_operators_more_than_the_stock_one():
    def operators(layers, is_sparse):
        model = tiny("llama", num_hidden_layers=layers).bfloat16()
        if is_sparse:
            hf.attach(model, topk=6, tail=4, rope_dim=2, stage="sparse")
        cache = model(random_tokens(1, 20)).past_key_values
        with profile() as run:
            model(random_tokens(1, 1), cache=cache)
        return sum(event.cpu_parent is None for event in run.events())

    stock, ours = (operators(2, is_sparse) - operators(1, is_sparse) for is_sparse in (False, True))
    assert ours <= stock + 5


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("distinct", [2, 3, 5])
@pytest.mark.parametrize(
    "changes", [{}, {"topk": 16, "tail": 16}, {"topk": 16, "hadamard": True}], ids=str
)
def test_the_keys_of_repeated_tokens_tie_in_any_batch(family, distinct, changes):
    model, ids = tiny(family, max_position_embeddings=256), random_tokens(2, 200) % distinct + 1
    hf.attach(model, stage="sparse", **changes)
    assert_close(in_steps(model, ids, 140), model(ids).logits, **CLOSE)


@pytest.mark.parametrize("watcher", ["global hook", "function mode"])
def test_what_changes_a_projection_changes_it_in_a_step_too(watcher):
    class Negate(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return -result if function is torch.nn.functional.layer_norm else result

    def negate(module, inputs, output):
        return -output if isinstance(module, torch.nn.LayerNorm) else None

    model, ids = sparse(rope_dim=2), random_tokens(1, 30)
    plain = model(ids).logits
    register = torch.nn.modules.module.register_module_forward_hook
    with register(negate) if watcher == "global hook" else Negate():
        expected, found = model(ids).logits, in_steps(model, ids, 20)
    assert_close(found, expected, **CLOSE)
    assert not torch.allclose(found, plain, **CLOSE)


def test_a_cache_that_it_cannot_go_on_from_is_refused():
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


def test_a_step_that_fails_leaves_no_unwritten_key():
    model, ids = sparse(), random_tokens(1, 20)
    cache, attention = model(ids).past_key_values, model.model.layers[-1].self_attn
    with mock.patch.object(attention, "scaling", torch.inf), pytest.raises(RuntimeError):
        model(ids[:, :1], cache=cache)
    with pytest.raises(ValueError, match="the indexer's for only 20"):
        model(ids[:, :1], cache=cache)


def test_forward_mode_raises():
    model = sparse()
    cache = model(random_tokens(1, 20)).past_key_values
    x = model.model.embed_tokens.weight[None, :1]
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        model(inputs_embeds=forward_ad.make_dual(x.clone(), x.clone()), cache=cache)
