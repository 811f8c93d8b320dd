"""fulmen.hf without gradients: the cache, blocks, masks, and what a step may cost."""

import copy
import pickle

import fulmen
import peft
import pytest
import torch
import transformers
from fulmen import hf, reference
from fulmen.nn import _step
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close
from tiny_models import GQA, SIZES, random_tokens, tiny
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("backend")]
CLOSE = {"rtol": 2e-4, "atol": 2e-4}
BLOCKS = {"num_heads": 16, "topk": 8, "block_size": 2, "keep_first": 0, "keep_last": 2}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def sparse(family, sizes=None, **changes):
    model = tiny(family, **sizes or {})
    own = BLOCKS if hf._families.family_of(model).makes_indexers else {}
    return model, hf.attach(model, stage="sparse", **own | changes)


class Operators(TorchDispatchMode):
    """The operators that ran, and the most elements that one of them wrote."""

    def __init__(self):
        super().__init__()
        self.names, self.most = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.names.append(op.name())
        if not op.is_view and not op.name().startswith(("aten::index_copy_", "aten::index_put_")):
            for t in torch.utils._pytree.tree_leaves(result):
                self.most = max(self.most, t.numel() if isinstance(t, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"quantize": "fp8", "hadamard": True}),
        ("gpt_neox", {}),
        ("deepseek_v32", {"quantize": "fp8"}),
        ("qwen4_text", {}),
    ],
)
def test_a_step_copies_no_cache_and_runs_no_teacher(family, changes, cache_kind):
    (model, indexers), ids = sparse(family, **changes), random_tokens(1, 1500)
    cache = transformers.StaticCache(model.config, 1600) if cache_kind == "static" else None
    cache = model(ids[:, :-2], cache=cache).past_key_values
    model(ids[:, -2:-1], cache=cache)
    with Operators() as step:
        logits = model(ids[:, -1:], cache=cache).logits
    assert step.most < 2000  # a count for each token, at most
    assert indexers.loss is None and not any("loss" in name for name in step.names)
    assert_close(logits, model(ids).logits[:, -1:], **CLOSE)


def test_an_adapter_on_the_latents_expansion_costs_a_step_no_new_identity():
    (model, _), ids = sparse("deepseek_v32"), random_tokens()
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    )
    with torch.inference_mode():
        model(ids)
    with torch.enable_grad(), Operators() as run:
        logits = model(ids).logits
    assert not any("eye" in name for name in run.names)
    assert_close(logits, model.merge_and_unload()(ids).logits, **CLOSE)


@pytest.mark.slow
def test_a_recording_outlives_the_buffers_of_a_graph():
    def as_cuda_graph(graph, inputs):
        buffers = []

        def run(*arguments):
            outputs = graph(*arguments)
            if not buffers:
                buffers.extend(outputs)
            for buffer, output in zip(buffers, outputs, strict=True):
                buffer.copy_(output)
            return buffers

        return run

    (model, indexers), ids = sparse("llama", {"num_hidden_layers": 1}), random_tokens(1, 24)
    with indexers.record() as expected:
        model(ids)
    torch.compiler.reset()
    cache, step = (
        transformers.StaticCache(model.config, 24),
        torch.compile(model, backend=as_cuda_graph),
    )
    with indexers.record() as selections:
        model(ids[:, :20], cache=cache)
        for token in ids[:, 20:].split(1, 1):
            step(token.clone(), cache=cache)
    assert torch.equal(selections.layers[0], expected.layers[0])


def test_the_teacher_follows_the_gradient_mode():
    (model, indexers), ids = sparse("llama"), random_tokens()
    model(ids)
    assert indexers.track_loss is None and indexers.loss is None
    with torch.enable_grad():
        model(ids)
    expected, indexers.track_loss = indexers.loss, True
    model(ids)
    assert_close(indexers.loss, expected)
    model.generate(ids, max_new_tokens=2)
    assert indexers.loss is None


def test_blocks_are_the_references_and_users_see_tokens():
    (model, indexers), ids, seen = sparse("llama", keep_first=2), random_tokens(2, 31), []
    with Operators() as run:
        logits = model(ids).logits
    assert not any("block_keys" in name for name in run.names)
    with indexers.intercept(seen.append), indexers.record() as selections:
        assert_close(model(ids).logits, logits, **CLOSE)
    for x in seen:
        blocks = reference.indexer_topk(*x[1:4], 4, block_size=2, keep_first=1, keep_last=1)
        tokens = fulmen.block_keys(blocks, 2, 31, key_range=fulmen.key_ranges(31))
        assert torch.equal(selections.layers[x.layer], tokens.int())
        assert torch.equal(x.selection(), tokens.int())
    with indexers.intercept(lambda x: selections.layers[x.layer]):
        assert_close(model(ids).logits, logits, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v32", "qwen4_text"])
def test_a_long_prompt_goes_in_chunks(family, monkeypatch):
    (model, _), ids = sparse(family), random_tokens(2, 40)
    mask = (torch.arange(40) >= torch.tensor([[0], [3]])).long()
    for options in ({}, {"attention_mask": mask}):
        with Operators() as whole:
            expected = model(ids, **options).logits
        with monkeypatch.context() as patch, Operators() as parts:
            patch.setattr(_step, "MOST_SLOTS", 60)
            assert_close(model(ids, **options).logits[:, 3:], expected[:, 3:], **CLOSE)
        counts = [sum("topk" in n and "fulmen" in n for n in x.names) for x in (whole, parts)]
        assert counts[1] >= 3 * counts[0] > 0


@settings(max_examples=25)
@given(
    st.sampled_from(["llama", "mistral", "deepseek_v32"]),
    st.lists(
        st.sampled_from([1, 1, 5, 19, "crop", "swap", "copy", "grad"]), min_size=2, max_size=8
    ),
)
def test_any_use_of_a_cache_gives_the_uncached_logits(family, moves):
    (model, _), ids, length = sparse(family), random_tokens(2, 160), 3
    with torch.inference_mode():
        cache = model(ids[:, :length]).past_key_values
    cache.activate_past_recording() if "crop" in moves else None
    for move in [*moves, 1]:
        if move == "swap":
            cache.reorder_cache(torch.tensor([1, 0]))
            ids = ids.flip(0)
        if move == "copy":
            other, cache = cache, pickle.loads(pickle.dumps(copy.deepcopy(cache)))
            model(ids[:, :2].flip(0), cache=other)
        count = move if isinstance(move, int) else 2
        with torch.set_grad_enabled(move == "grad" and family != "deepseek_v32"):
            logits = model(ids[:, length : length + count], cache=cache).logits
        length += count
        assert_close(logits, model(ids[:, :length]).logits[:, -count:], **CLOSE)
        for each in cache.layers if move == "grad" else ():
            each.keys, each.values = each.keys.detach(), each.values.detach()
        if move == "crop":
            cache.crop(-1)
            ids, length = torch.cat([ids[:, : length - 1], ids[:, length:]], 1), length - 1


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_tail_depends_on_no_padding_packing_or_cache(family, cache):
    sizes = {"sliding_window": 30} if family == "mistral" else {}
    (model, indexers), ids = sparse(family, sizes, tail=3), random_tokens(2, 45)
    ids[1, :7] = 0
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    batch = model.generate(ids, attention_mask=ids > 0, cache_implementation=cache, **options)
    alone = model(batch.sequences[1:, 7:-1], use_cache=False).logits
    assert_close(torch.stack(batch.logits)[:, 1], alone[0, -4:], **CLOSE)
    packed = torch.cat([ids[:1, :9], batch.sequences[1:, 7:-1]], 1)
    positions = torch.cat([torch.arange(9), torch.arange(41)])[None]
    assert_close(model(packed, position_ids=positions).logits[:, 9:], alone, **CLOSE)
    indexers.tail = 0
    assert not torch.allclose(model(batch.sequences[1:, 7:-1]).logits, alone, **CLOSE)


def test_a_window_drops_the_indexers_keys_too():
    model, _ = sparse("mistral", topk=4)
    output = model.generate(random_tokens(1, 300), max_new_tokens=60, return_dict_in_generate=True)
    for held in output.past_key_values.layers:
        keys = held.index_keys.keys
        assert keys.shape[2] == 8 and keys.untyped_storage().nbytes() <= 25 * keys[0, 0, 0].nbytes


def test_assisted_generation():
    (model, _), ids = sparse("llama"), random_tokens(1, 30).repeat(1, 2)
    expected = model.generate(ids, max_new_tokens=12)
    assert torch.equal(model.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=3), expected)


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize("cache_kind", ["dynamic", "static", None])
def test_a_padded_batchs_second_turn(stage, cache_kind):
    (model, indexers), ids = sparse("llama"), random_tokens(2, 30)
    ids[0, 14:19], ids[1, :4], indexers.stage = 0, 0, stage
    mask, cache = (ids > 0).long(), None
    if cache_kind:
        cache = transformers.StaticCache(model.config, 40) if cache_kind == "static" else None
        first = {"attention_mask": mask[:, :14], "position_ids": (mask.cumsum(1) - 1)[:, :14]}
        cache = model(ids[:, :14], cache=cache, **first).past_key_values
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    logits = model.generate(ids, attention_mask=mask, cache=cache, **options).logits
    for row, tokens in enumerate(ids):
        alone = model.generate(tokens[None, tokens > 0], **options).logits
        assert_close(torch.stack(logits)[:, row], torch.cat(alone), **CLOSE)


@pytest.mark.parametrize("positions", [torch.arange(20) // 2, torch.arange(20).clamp(max=7)])
def test_a_repeated_position_beside_a_mask_is_no_boundary(positions):
    model, ids = tiny("llama"), random_tokens()
    options = {"position_ids": positions[None], "attention_mask": torch.ones_like(ids)}
    expected = model(ids, **options).logits
    hf.attach(model, topk=20, stage="sparse")
    assert_close(model(ids, **options).logits, expected, **CLOSE)


def test_caches_that_cannot_go_on_are_refused():
    (model, indexers), ids = sparse("llama"), random_tokens(1)
    packed = model(ids, position_ids=torch.arange(20)[None] % 12).past_key_values
    with pytest.raises(ValueError, match="a cache of packed documents"):
        model(ids[:, :1], position_ids=torch.tensor([[8]]), cache=packed)
    packed.reset()
    cache = model(ids, cache=packed).past_key_values
    with pytest.raises(ValueError, match="rebuilt from its keys and values"):
        model(ids, cache=transformers.DynamicCache(list(cache), config=model.config))
    indexers.hadamard = True
    with pytest.raises(ValueError, match="filled under another quantize or hadamard"):
        model(ids, cache=cache)


def test_a_document_may_begin_with_a_call():
    (model, _), ids = sparse("llama"), random_tokens(1)
    cache, positions = model(ids).past_key_values, torch.arange(20)[None]
    assert_close(model(ids, position_ids=positions, cache=cache).logits, model(ids).logits, **CLOSE)


def test_another_attention_implementation_is_an_error():
    (model, _), ids = sparse("llama"), random_tokens()
    expected = model(ids).logits
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="fulmen.hf: the model's attention was set to 'sdpa'"):
        model(ids)
    model.set_attn_implementation("fulmen")
    assert torch.equal(model(ids).logits, expected)


def test_a_model_from_a_sparse_models_config():
    (model, indexers), ids = sparse("llama"), random_tokens()
    twin = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    twin.load_state_dict(model.state_dict())
    mask = (torch.arange(20) >= 4).long().expand(2, -1)
    assert hf.indexers_of(twin).config == indexers.config
    assert torch.equal(*(m(ids, attention_mask=mask).logits for m in (twin, model)))
    with pytest.raises(ValueError, match="no indexers. Call fulmen.hf.attach"):
        type(model)(model.config)(ids)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_has_no_loss_and_takes_any_length():
    model, _ = sparse("llama")
    shapes = {"input_ids": {1: torch.export.Dim("length", max=64)}, "use_cache": None}
    with torch.enable_grad():
        program = torch.export.export(
            model, (random_tokens(),), {"use_cache": False}, dynamic_shapes=shapes
        )
    assert "loss" not in str([node.target for node in program.graph.nodes])
    for ids in (random_tokens(2, 3), random_tokens(2, 41)):
        assert_close(program.module()(ids, use_cache=False).logits, model(ids).logits, **CLOSE)


@pytest.mark.filterwarnings("ignore")
def test_exporting_with_a_cache_is_refused():
    model, _ = sparse("llama")
    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 16},
    )
    with pytest.raises(Exception, match="exporting a model with a cache is not supported"):
        transformers.convert_and_export_with_cache(model)


def test_gemma_3_sees_its_images_whole():
    eye = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    eye |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    text = (
        SIZES | GQA | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    )
    config = transformers.Gemma3Config(
        text_config=text, vision_config=eye, mm_tokens_per_image=4, image_token_index=255
    )
    model, ids = (
        transformers.Gemma3ForConditionalGeneration(config).eval(),
        random_tokens() % 254 + 1,
    )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    ids[:, 5:9], ids[1, :3] = 255, 0
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    inputs |= {"token_type_ids": (ids == 255).long(), "pixel_values": torch.randn(2, 3, 16, 16)}
    expected = model(**inputs).logits[ids > 0]
    indexers = hf.attach(model, **BLOCKS | {"topk": 20}, stage="sparse")
    assert_close(model(**inputs).logits[ids > 0], expected, **CLOSE)
    indexers.topk = 6
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options, use_cache=False).logits
    for cache in ("dynamic", "static"):
        logits = model.generate(**inputs, **options, cache_implementation=cache).logits
        assert_close(logits, expected, **CLOSE)
