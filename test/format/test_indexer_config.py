"""IndexerConfig, and the settings as attributes of Indexers."""

import dataclasses

import pytest
import torch
import transformers
from fulmen import hf
from fulmen._format import entry
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close
from tiny_models import random_tokens, tiny

SIZES = {"num_heads": 2, "head_dim": 8, "topk": 16}


@pytest.mark.parametrize(
    ("heads", "dim", "context", "expected"),
    [
        (12, 64, 1024, (3, 64, 128)),  # GPT-2
        (9, 64, 8192, (2, 64, 512)),  # SmolLM2-135M
        (16, 128, 40960, (4, 64, 2048)),  # Qwen3-0.6B
        (32, 128, 131072, (4, 64, 2048)),
        (64, 128, 131072, (8, 64, 2048)),
    ],
)
def test_the_recommended_sizes(heads, dim, context, expected):
    sizes = {"hidden_size": heads * dim, "num_attention_heads": heads}
    config = hf.IndexerConfig.recommended(
        transformers.LlamaConfig(**sizes, max_position_embeddings=context)
    )
    assert (config.num_heads, config.head_dim, config.topk) == expected
    assert config.num_heads * config.head_dim <= heads * 2 * dim / (16 if heads >= 16 else 8)


def test_indexers_rotate_only_if_the_warm_up_shows_every_distance():
    def rotation(model_config, **options):
        config = hf.IndexerConfig.recommended(model_config, **options)
        return config.rope_dim and (config.rope_dim, config.rope_base, config.position_jump)

    rope = {"rope_type": "default", "rope_theta": 1e5}
    plain = transformers.LlamaConfig(rope_parameters=rope)
    scaled, linear = (
        transformers.LlamaConfig(rope_parameters=rope | {"rope_type": kind, "factor": 4.0})
        for kind in ("yarn", "linear")
    )
    assert rotation(plain, context=2048) == (32, 1e5, 2048)
    assert rotation(scaled, context=2048, head_dim=10) == (4, 4e5, 2048)
    assert not rotation(plain) and not rotation(plain, context=2048, position_jump=2047)
    assert rotation(plain, context=512) == (32, 1e5, 2048)  # it may be used up to its limit
    assert not rotation(plain, context=512, position_jump=512)
    assert hf.IndexerConfig.recommended(plain, context=512, rope_dim=0).position_jump == 512
    assert not rotation(plain, context=2048, rope_dim=0) and not rotation(linear, context=2048)
    assert not rotation(transformers.GPT2Config(), context=1024)


def test_a_conversion_s_tail_follows_its_top_k():
    config = hf.IndexerConfig.recommended(transformers.LlamaConfig(), 512, context=8192)
    assert [dataclasses.replace(config, topk=n).resolved().tail for n in (512, 9)] == [512, 9]
    saved = entry.written(config, "sparse")
    assert saved["format_version"] == 3 and entry.read(saved, "")[0] == config
    plain = hf.IndexerConfig.recommended(transformers.LlamaConfig())
    assert plain.tail == 0 and entry.written(plain, "sparse")["format_version"] == 2


def test_a_query_selects_at_least_256_blocks():
    configs = (hf.IndexerConfig(**SIZES | {"topk": n}) for n in (511, 512, 1023, 1024, 8192))
    assert [config.resolved().block_size for config in configs] == [1, 2, 2, 4, 4]


@given(st.integers(1, 2**31 - 1) | st.integers(1, 200), st.data())
def test_any_top_k_is_valid_and_is_saved_as_it_is(topk, data):
    name = data.draw(st.sampled_from(["keep_first", "keep_last"]))
    kept = {name: data.draw(st.none() | st.integers(0, min(topk, 16384)))}
    config = hf.IndexerConfig(**SIZES | {"topk": topk}, **kept)
    values = config.resolved()
    assert values.keep_first + values.keep_last <= topk
    assert entry.read(entry.written(config, "sparse"), "") == (config, "sparse")


def test_a_saved_value_outlives_the_rule_that_chose_it():
    saved = entry.written(hf.IndexerConfig(**SIZES), "sparse") | {"keep_last": 7}
    assert entry.read(saved, "")[0].resolved().keep_last == 7


def test_settings_follow_the_top_k_unless_they_are_set():
    indexers = hf.attach(tiny("llama"), topk=512, keep_first=2)
    assert (indexers.block_size, indexers.keep_first, indexers.keep_last) == (2, 2, 128)
    indexers.topk = 12
    assert (indexers.block_size, indexers.keep_first, indexers.keep_last) == (1, 2, 3)
    with pytest.raises(ValueError, match="at most 1, got 2"):
        indexers.topk = 1
    with pytest.raises(ValueError, match="head_dim shapes the weights"):
        indexers.head_dim = 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        indexers.config.topk = 3
    assert indexers.topk == 12


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("num_heads", 1024, 1025),
        ("head_dim", 8192, 8193),
        ("topk", 1, 0),
        ("topk", 2**31 - 1, 2**31),
        ("topk", 3, 3.0),
        ("topk", 1, True),
        ("block_size", 8192, 8193),
        ("keep_last", 16, 17),
        ("rope_dim", 8, 10),
        ("rope_dim", 2, 3),
        ("loss_weight", 0, -1),
        ("loss_weight", 2.5, float("nan")),
        ("loss_skips_last", 4, 5),
        ("hadamard", True, "no"),
    ],
)
def test_each_side_of_a_limit(name, good, bad):
    assert getattr(hf.IndexerConfig(**SIZES | {name: good}), name) == good
    with pytest.raises(ValueError, match=name):
        hf.IndexerConfig(**SIZES | {name: bad})


def test_the_width_is_limited():
    hf.IndexerConfig(num_heads=8, head_dim=8192, topk=1)
    with pytest.raises(ValueError, match="num_heads times head_dim should be at most 65536"):
        hf.IndexerConfig(num_heads=9, head_dim=8192, topk=1)


def test_attach_takes_a_config_and_changes_to_it():
    config = hf.IndexerConfig(**SIZES, rope_dim=4, block_size=2)
    indexers = hf.attach(tiny("llama"), config, topk=6)
    assert indexers.config == dataclasses.replace(config, topk=6)
    assert indexers.layers["1"].rope_dim == 4
    with pytest.raises(ValueError, match="another block_size for a model that has its own"):
        hf.attach(tiny("deepseek_v32"), block_size=2)


@torch.no_grad()
def test_scaled_positions_select_the_same_keys():
    scaling, ids, logits = {"rope_type": "linear", "factor": 4.0}, random_tokens(), []
    for step, rope in [(1, {"rope_type": "default"}), (4, scaling)]:
        model = tiny("llama", rope_parameters=rope | {"rope_theta": 1e4})
        hf.attach(model, num_heads=16, topk=5, stage="sparse")
        positions, mask = step * torch.arange(20)[None], torch.ones_like(ids)
        logits.append(model(ids, position_ids=positions, attention_mask=mask).logits)
    assert_close(*logits, rtol=1e-4, atol=1e-4)
