"""fulmen.hf: what a model computes with indexers attached, and what is refused."""

import copy

import accelerate
import fulmen
import pytest
import torch
import transformers
from fulmen import hf
from support import assert_close
from tiny_models import FAMILIES, NATIVE, random_tokens, tiny

every_family = pytest.mark.parametrize("family", FAMILIES)
pytestmark = [pytest.mark.models, pytest.mark.usefixtures("backend")]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@every_family
@pytest.mark.parametrize("stage", ["dense", "warmup", "sparse"])
def test_with_every_key_selected_the_logits_are_the_models_own(family, stage):
    model, ids = tiny(family, **({"index_topk": 20} if family in NATIVE else {})), random_tokens()
    expected = model(ids).logits
    indexers = hf.attach(model, topk=20, stage=stage)
    indexers.track_loss = True
    assert_close(model(ids).logits, expected, **CLOSE)
    assert (indexers.loss is None) == (stage == "dense")
    indexers.topk = 3
    assert torch.allclose(model(ids).logits, expected, **CLOSE) == (stage != "sparse")


@every_family
def test_detach_leaves_the_model_as_it_was(family):
    def describe():
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
        names = [sorted(vars(m)) for m in model.modules()]
        return repr(model), model.config.to_dict(), model.config._attn_implementation, hooks, names

    model, other, ids = tiny(family), tiny(family), random_tokens()
    expected, before = model(ids).logits, describe()
    hf.attach(model, topk=3, stage="sparse")
    assert torch.equal(other(ids).logits, expected)
    attached, twin = model(ids).logits, copy.deepcopy(model)
    hf.detach(model)
    assert describe() == before and torch.equal(model(ids).logits, expected)
    assert torch.equal(twin(ids).logits, attached)


@pytest.mark.parametrize("family", NATIVE)
def test_native_selection_and_logits_match_transformers(family):
    model, ids, theirs, ours = tiny(family), random_tokens(), [], []
    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.register_forward_hook(lambda m, a, out: theirs.append(out))
    expected, names = model(ids).logits, list(model.state_dict())
    with hf.attach(model).intercept(ours.append):
        assert_close(model(ids).logits, expected, **CLOSE)
    assert list(model.state_dict()) == names and len(ours) == 2
    for x, selected in zip(ours, theirs, strict=True):
        assert x.attn_k.shape[2] == 1  # absorbed
        assert torch.equal(fulmen.indexer_topk(*x[1:4], 6)[:, 6:], selected[:, 6:].sort().values)


@every_family
@pytest.mark.parametrize("stage", ["warmup", "sparse"])
@pytest.mark.parametrize("form", ["left", "right", "packed"])
def test_a_batch_equals_its_documents(family, stage, form):
    model, documents = tiny(family), [random_tokens(1, n) for n in (20, 13)]
    indexers = hf.attach(model, topk=5, stage=stage)
    indexers.track_loss = True
    alone = [(model(ids).logits[0], indexers.loss * ids.numel()) for ids in documents]
    if form == "packed":
        positions = torch.cat([torch.arange(20), torch.arange(13)])[None]
        logits = model(torch.cat(documents, 1), position_ids=positions, use_cache=False).logits[0]
    else:
        ids = torch.nn.utils.rnn.pad_sequence([d[0] for d in documents], True, padding_side=form)
        mask = (ids > 0).long()
        positions = (mask.cumsum(1) - 1).clamp_min(0)
        logits = model(ids, attention_mask=mask, position_ids=positions).logits
        assert logits.isfinite().all()
        logits = logits[ids > 0]
    assert_close(logits, torch.cat([each for each, _ in alone]), **CLOSE)
    assert_close(indexers.loss * 33, sum(loss for _, loss in alone), **CLOSE)


@every_family
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_gives_the_same_tokens_with_and_without_the_cache(family, beams):
    model, ids = tiny(family), random_tokens(2, 12)
    ids[1, :4] = 0
    options = {"attention_mask": (ids > 0).long(), "max_new_tokens": 8, "num_beams": beams}
    indexers = hf.attach(model, num_heads=16, topk=5, stage="sparse")
    queries = []
    with indexers.intercept(lambda x: queries.append(x.q.shape[1])):
        cached = model.generate(ids, **options)
    assert set(queries) == {12, 1}
    assert torch.equal(cached, model.generate(ids, use_cache=False, **options))
    indexers.stage = "dense"
    assert not torch.equal(cached, model.generate(ids, **options))


@pytest.mark.parametrize(
    ("family", "message"),
    [("bert", "not causal"), ("gemma2", "softcap"), ("bloom", "AttentionInterface")],
)
def test_a_model_is_refused_by_name(family, message):
    with pytest.raises(ValueError, match=message):
        hf.attach(tiny(family))


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_a_call_is_refused_by_name(family):
    model, ids = tiny(family), random_tokens(1, 4)
    indexers = hf.attach(model, stage="dense")
    cache = model(ids).past_key_values
    indexers.stage = "sparse"
    for message, options in {
        "a 4-D attention_mask": {"attention_mask": torch.ones(1, 1, 4, 4)},
        r"should have shape \[1, 4\]": {"attention_mask": torch.ones(1, 3)},
        "a Cache, rather than": {"cache": transformers.Cache(layers=[])},
        "filled in the dense stage": {"cache": cache},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(ids, **options)


def test_a_models_own_indexers_refuse_padding_between_tokens():
    model = tiny("deepseek_v32")
    hf.attach(model)
    with pytest.raises(ValueError, match="padding between tokens"):
        model(random_tokens(1, 4), attention_mask=torch.tensor([[1, 0, 1, 1]]))


def test_misuse():
    model = tiny("llama")
    for options in ({"stage": "fast"}, {"topk": 0}, {"num_heads": 0}):
        with pytest.raises(ValueError, match="should be"):
            hf.attach(model, **options)
    with pytest.raises(ValueError, match="no indexers attached"):
        hf.detach(model)
    hf.attach(model)
    with pytest.raises(ValueError, match="has indexers already"):
        hf.attach(model)
    with pytest.raises(ValueError, match="the model's own indexers, 16 and 12"):
        hf.attach(tiny("deepseek_v32"), num_heads=4)


def test_a_model_built_from_the_same_config_is_untouched():
    config, ids = tiny("llama").config, random_tokens()
    first, second = (transformers.LlamaForCausalLM(config) for _ in range(2))
    expected = second(ids).logits
    indexers = hf.attach(first, topk=3, stage="sparse")
    assert torch.equal(second(ids).logits, expected)
    indexers.track_loss = True
    first(ids)
    assert indexers.loss > 0


@pytest.mark.parametrize("family", ["deepseek_v4", "kolibri1_1"])
def test_an_unknown_indexer_is_refused_wherever_it_sits(family, monkeypatch):
    monkeypatch.delitem(hf._families.FAMILIES, "deepseek_v4")
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(ValueError, match=f"own kind of indexer \\({family}: .*indexer"):
        hf.attach(model)


@pytest.mark.parametrize("family", NATIVE)
def test_a_cache_that_the_stock_model_filled(family):
    model, ids = tiny(family, index_topk=20), random_tokens()
    expected, cache = model(ids).logits[:, 12:], model(ids[:, :12]).past_key_values
    hf.attach(model, stage="dense")
    assert_close(model(ids[:, 12:], cache=cache).logits, expected, **CLOSE)


def test_positions_that_restart_begin_a_document_even_under_a_mask():
    model, ids = tiny("llama"), random_tokens(1)
    options = {"position_ids": torch.arange(20)[None] % 10, "attention_mask": torch.ones(1, 20)}
    stock, apart = model(ids, **options).logits, model(ids.view(2, 10)).logits.view(1, 20, -1)
    hf.attach(model, stage="dense")
    assert_close(model(ids, **options).logits, apart, **CLOSE)
    assert not torch.allclose(stock, apart, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa"])
def test_a_top_k_beyond_the_length_is_dense_attention(family):
    model, ids = tiny(family), random_tokens()
    indexers = hf.attach(model, topk=2**28, stage="warmup")
    indexers.track_loss = True
    expected = model(ids).logits, indexers.loss
    indexers.stage = "sparse"
    with torch.profiler.profile(profile_memory=True) as profile:
        assert_close((model(ids).logits, indexers.loss), expected, **CLOSE)
    assert not any("topk" in event.name for event in profile.events() if "fulmen" in event.name)


@pytest.mark.backends("cpu")
def test_offloading_is_refused_at_once(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    offloaded = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
    with pytest.raises(ValueError, match="a device_map that offloads"):
        hf.attach(offloaded)

    hf.attach(model)
    cache = transformers.DynamicCache()
    cache.offloading = True  # asking for it outright needs a GPU
    with pytest.raises(ValueError, match="an offloaded cache"):
        model(random_tokens(), cache=cache)
    with pytest.raises(ValueError, match="a device_map that offloads"):
        accelerate.cpu_offload(model, "cpu")(random_tokens())


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gpt_oss", *NATIVE])
@pytest.mark.parametrize("stage", ["dense", "sparse"])
def test_generate_with_a_static_cache(family, stage):
    model, ids = tiny(family), random_tokens(2, 7)
    ids[1, :3] = 0
    hf.attach(model, num_heads=16, topk=5, stage=stage)
    options = {"attention_mask": (ids > 0).long(), "max_new_tokens": 8}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).logits
    assert_close(
        model.generate(ids, cache_implementation="static", **options).logits, expected, **CLOSE
    )


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_steps_over_a_static_cache_compile_once(family):
    dense = {"mlp_layer_types": ["dense"] * 2} if family in NATIVE else {}
    model, ids = tiny(family, **dense), random_tokens(2, 12)
    hf.attach(model, topk=5, stage="sparse")
    expected, cache = model(ids).logits, transformers.StaticCache(model.config, 16)
    model(ids[:, :8], cache=cache)
    torch.compiler.reset()
    step = torch.compile(model, backend="aot_eager", fullgraph=True)
    for t in range(8, 12):
        with torch.compiler.set_stance("default" if t == 8 else "fail_on_recompile"):
            assert_close(
                step(ids[:, t, None].clone(), cache=cache).logits, expected[:, t, None], **CLOSE
            )
