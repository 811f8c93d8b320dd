"""Shared selections, the options of the selection, replay, and vision-language models."""

import copy

import fulmen
import pytest
import torch
import transformers
from accelerate.utils import send_to_device
from fulmen import hf
from support import assert_close, assert_same_bits
from tiny_models import GQA, SIZES, random_tokens, tiny
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("backend")]
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def sharing(family, **options):
    model = tiny(family, **({"num_hidden_layers": 3} if family == "llama" else {})).train()
    more = {"share_every": 2, "topk": 5} if family == "llama" else {}
    return model, hf.attach(model, **more | {"stage": "sparse"} | options)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa"])
@pytest.mark.parametrize("stage", ["warmup", "sparse"])
def test_a_layer_that_reuses_a_selection_teaches_only_under_distill_shared(
    family, stage, monkeypatch
):
    (model, indexers), ids = sharing(family, stage=stage), random_tokens()
    assert list(indexers.layers) == ["0", "2"] and indexers.distill_shared == (family == "llama")
    calls = []

    def loss(*arguments, **options):
        calls.append((arguments, options))
        return fulmen.indexer_kl_loss(*arguments, **options)

    monkeypatch.setattr(fulmen.nn._training, "indexer_kl_loss", loss)
    indexers.distill_shared = True
    model(ids)
    (own, _), (shared, options), _ = calls
    assert shared[0] is own[0] and shared[3] is not own[3]
    assert options.get("indices") is calls[0][1].get("indices")
    each = [fulmen.reference.indexer_kl_loss(*a, **o) / ids.numel() for a, o in calls]
    parameters = list(indexers.parameters())
    for indexers.distill_shared, first in [(True, (each[0] + each[1]) / 2), (False, each[0])]:
        expected = (first + each[2]) / 2
        model(ids)
        assert_close(indexers.loss, expected, **CLOSE)
        wanted = torch.autograd.grad(expected, parameters, retain_graph=True)
        assert_close(torch.autograd.grad(indexers.loss, parameters), wanted, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa", "glm5_next_text"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_each_recomputation_uses_its_own_selection(family, reentrant):
    model, indexers = sharing(family)
    indexers.distill_shared = True
    twin, batches = copy.deepcopy(model), random_tokens(4).split(2)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, twin):
        for loss in [each(ids, labels=ids, use_cache=False).loss for ids in batches]:
            loss.backward()
    assert_close(gradients(twin), gradients(model), **CLOSE)


def test_the_options_act_and_are_saved(tmp_path):
    options = {"keep_first": 1, "keep_last": 2, "quantize": "fp4", "hadamard": True}
    (model, indexers), ids, seen = sharing("llama", **options), random_tokens(), []
    with indexers.record() as selections, indexers.intercept(seen.append):
        logits = model(ids).logits
    assert_same_bits(fulmen.fake_quantize(seen[0].q, "fp4"), seen[0].q)
    rows = selections.layers[2][:, 5:]
    assert (rows[..., 0] == 0).all() and (rows[..., -2] == torch.arange(4, 19)).all()

    indexers.save(tmp_path / "indexers")
    model.save_pretrained(tmp_path / "model")
    loaded = tiny("llama", num_hidden_layers=3)
    hf.load(loaded, tmp_path / "indexers")
    for reopened in (loaded, hf.from_pretrained(tmp_path / "model")):
        assert_same_bits(reopened(ids).logits, logits)
        assert hf.indexers_of(reopened).distill_shared


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"share_every": 0}, "share_every should be at least 1"),
        ("gpt_oss", {"share_every": 2}, "different windows"),
        ("deepseek_v32", {"share_every": 2}, "has its own indexers"),
        ("llama", {"topk": 4, "keep_first": 2, "keep_last": 3}, "at most 4, got 5"),
        ("llama", {"quantize": "int8"}, "'fp8' or 'fp4'"),
    ],
)
def test_bad_options(family, options, message):
    with pytest.raises(ValueError, match=message):
        hf.attach(tiny(family), **options)


@pytest.mark.parametrize("family", ["qwen4_text", "deepseek_v4"])
def test_pools_refuse_packed_input(family):
    model = tiny(family)
    hf.attach(model)
    with pytest.raises(ValueError, match=f"packed input to {family} is not supported"):
        model(random_tokens(1), position_ids=torch.arange(20)[None] % 10)


@pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_replay_under_a_sliding_window(cache):
    model, ids = tiny("mistral"), random_tokens(2, 3)
    indexers = hf.attach(model, topk=4, stage="sparse")
    with indexers.record() as selections:
        rollout = model.generate(
            ids, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **cache
        )
    for parameter in indexers.parameters():
        torch.nn.init.normal_(parameter)
    with indexers.replay(selections):
        logits = model(rollout.sequences).logits[:, 2:-1]
        assert_close(logits, torch.stack(rollout.logits, 1), **CLOSE)
        again = model.generate(
            ids, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **cache
        )
        assert_close(again.logits, rollout.logits, **CLOSE)
        for other in (
            rollout.sequences.flip(0),
            rollout.sequences[:1],
            rollout.sequences.repeat(1, 2),
        ):
            with pytest.raises(ValueError, match="the selections are for other tokens"):
                model(other)


@pytest.mark.parametrize("cache", [{}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_replay_under_other_left_padding_is_an_error(cache):
    model, ids = tiny("llama"), random_tokens(2, 12)
    indexers = hf.attach(model, topk=4, stage="sparse")

    def mask(pads, length):
        return (torch.arange(length) >= torch.tensor([[0], [pads]])).long()

    with indexers.record() as selections:
        tokens = model.generate(ids, attention_mask=mask(5, 12), max_new_tokens=3, **cache)
    with indexers.replay(selections):
        model.generate(ids, attention_mask=mask(5, 12), max_new_tokens=3, **cache)
        for pads in (5, 15):  # a sequence may be masked as a whole
            model(tokens, attention_mask=mask(pads, 15))
        for other in (None, mask(0, 15), mask(4, 15), mask(6, 15)):
            with pytest.raises(ValueError, match="recorded with other left padding"):
                model(tokens, attention_mask=other)
    with indexers.replay(selections[0]):
        model(tokens[:1])
    with indexers.replay(selections[1]), pytest.raises(ValueError, match="other left padding"):
        model(tokens[1:])


def test_replayed_tokens_after_a_sequences_end_add_no_loss():
    """generate goes on feeding a finished sequence, and the trainer then masks those tokens."""
    model, ids = tiny("llama").train(), random_tokens()
    indexers = hf.attach(model, topk=4, stage="sparse")
    with indexers.record() as selections, torch.no_grad():
        model(ids)
    mask = torch.ones_like(ids)
    mask[0, 9:] = 0
    model(ids, attention_mask=mask)
    expected = indexers.loss
    with indexers.replay(selections):
        model(ids, attention_mask=mask)
    assert_close(indexers.loss, expected)


def test_llava_gets_indexers_in_its_language_model_alone(tmp_path):
    eye = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16}
    eye |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12, "patch_size": 4}
    text = SIZES | GQA | {"model_type": "llama"}
    config = transformers.LlavaConfig(text_config=text, vision_config=eye, image_token_index=255)
    model, ids = (
        transformers.LlavaForConditionalGeneration(config).eval(),
        random_tokens().clamp(max=254),
    )
    ids[:, 2:11] = 255
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 12, 12)}
    dense = model(**inputs).logits
    indexers = hf.attach(model, num_heads=16, topk=5)
    assert_close(model(**inputs).logits, dense, **CLOSE)
    assert not any("indexer" in name for name, _ in model.model.vision_tower.named_modules())

    indexers.stage = "sparse"
    model.train()(**inputs, labels=ids).loss.backward()
    assert all(p.grad.any() for p in indexers.parameters())
    text_only = {"max_new_tokens": 4, "suppress_tokens": [255]}  # LLaVA refuses a new image token
    cached = model.eval().generate(**inputs, **text_only)
    assert torch.equal(cached, model.generate(**inputs, **text_only, use_cache=False))
    model.save_pretrained(tmp_path)
    assert_same_bits(hf.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)
    hf.detach(model)
    assert_same_bits(model(**inputs).logits, dense)


class ZerosFromMeta(TorchDispatchMode):
    """Lets the meta device stand for a second GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and args[0].is_meta and "device" in kwargs:
            return args[0].new_zeros(args[0].shape, device=kwargs["device"])
        return op(*args, **kwargs)


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa"])
@pytest.mark.backends("cpu")
def test_a_layer_on_another_device_reuses_a_selection(family, stage, monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _="cpu": False)  # meta has none
    (model, indexers), ids = sharing(family, stage=stage, distill_shared=True), random_tokens()
    layer = model.model.layers[1].self_attn.to("meta")
    layer.register_forward_pre_hook(
        lambda _, *inputs: send_to_device(inputs, "meta"), with_kwargs=True, prepend=True
    )
    layer.register_forward_hook(lambda _, __, output: send_to_device(output, "cpu"))
    with ZerosFromMeta():
        model(ids, labels=ids, attention_mask=(torch.arange(20) > 2).expand(2, -1)).loss.backward()
        with torch.no_grad():
            model.eval()(ids)
    assert all(p.grad is not None for p in indexers.parameters())
