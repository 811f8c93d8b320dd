"""`generate` reads a long prompt in chunks, wherever that leaves its result as it is."""

import copy
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from fulmen import hf
from fulmen.hf import _long_prompts
from support import assert_close
from tiny_models import random_tokens, tiny

pytestmark = pytest.mark.models
OUTPUTS = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
SCALED = {"rope_theta": 1e4, "factor": 4.0}
LONG_ROPE = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


def sparse(family="llama", **sizes):
    model = tiny(family, **sizes)
    hf.attach(model, stage="sparse", num_heads=16, topk=8, tail=4)
    return model


def generated(model, ids, **options):
    """And how many tokens each call of the model was given."""
    lengths, layer = [], next(iter(hf.indexers_of(model).family.layers.values())).q_proj
    with layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        return model.generate(ids, **OUTPUTS | options), lengths


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(_long_prompts, "CHUNK_VALUES", 0)
    monkeypatch.setattr(_long_prompts, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(_long_prompts, "SHORTEST_CHUNK", 1)


@pytest.mark.parametrize(
    ("width", "rows", "tokens", "calls"),
    [
        (576, 1, 4096, [4096]),
        (576, 1, 4098, [4096, 2]),
        (2048, 2, 1030, [1024, 6]),
        (2048, 16, 260, [256, 4]),
    ],
)
def test_the_size_of_a_chunk(width, rows, tokens, calls):
    sizes = {"hidden_size": width, "max_position_embeddings": 8192, "num_hidden_layers": 1}
    model, ids = sparse(**sizes), random_tokens(rows, tokens)
    output, lengths = generated(model, ids)
    assert lengths == [*calls, 1]
    assert_close(output.logits[0], model(ids).logits[:, -1].detach(), rtol=2e-4, atol=2e-4)
    assert model.generation_config.prefill_chunk_size is None


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_it_gives_what_the_whole_prompt_gives(family, options):
    model, ids = copy.deepcopy(sparse(family)), random_tokens(1, 40)
    chunked, lengths = generated(model, ids, **options)
    whole, own_lengths = generated(model, ids, prefill_chunk_size=64, **options)
    assert lengths[0] <= 16 and own_lengths == [40, 1]
    assert_close(torch.stack(chunked.logits), torch.stack(whole.logits), rtol=2e-4, atol=2e-4)


@pytest.mark.usefixtures("short_chunks")
def test_the_cache_never_moves():
    model, cache, places = sparse(), transformers.DynamicCache(), set()

    def note(*_):
        layer = cache.layers[0]
        places.add((layer.keys.data_ptr(), layer.index_keys.keys.data_ptr()))

    model.register_forward_hook(note)
    assert len(generated(model, random_tokens(1, 60), cache=cache)[1]) == 5
    assert len(places) == 1


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize(
    "case", ["hidden states", "no cache", "static", "dynamic", "longrope", "peft", "intercept"]
)
def test_a_prompt_that_chunks_could_change_stays_whole(case):
    rope = SCALED | {"rope_type": case} | (LONG_ROPE if case == "longrope" else {})
    model = sparse(**{"rope_parameters": rope} if case in ("dynamic", "longrope") else {})
    if case == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"]))
    options = {
        "hidden states": {"output_hidden_states": True},
        "no cache": {"use_cache": False},
        "static": {"cache_implementation": "static"},
    }.get(case, {})
    with hf.indexers_of(model).intercept(lambda _: None) if case == "intercept" else nullcontext():
        assert generated(model, random_tokens(1, 40), **options)[1][0] == 40


@pytest.mark.usefixtures("short_chunks")
def test_a_prompt_that_goes_on_from_a_cache_stays_whole():
    model, ids = sparse(), random_tokens(1, 50)
    with torch.no_grad():
        cache = model(ids[:, :10]).past_key_values
    assert generated(model, ids, cache=cache)[1] == [40, 1]
