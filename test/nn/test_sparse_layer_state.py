"""What nn.SparseAttention keeps: its settings in the state dict, and its cache."""

import copy
from pathlib import Path

import fulmen
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_same_bits
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
VERSION_1 = Path(__file__).parents[1] / "state_dict_v1"
VERSION_2 = Path(__file__).parents[1] / "state_dict_v2"
VERSION_3 = Path(__file__).parents[1] / "state_dict_v3"
SETTINGS = {"stage": "sparse", "topk": 11, "keep_first": 1, "keep_last": 3, "block_size": 2}


def layer_with(topk=4, **options):
    return fulmen.nn.SparseAttention(fulmen.nn.LightningIndexer(16, 2, 8), topk, **options)


def tokens(length, dtype=torch.float32):
    shapes = [(16,), (4, 8), (2, 8), (2, 8)]
    return [torch.randn(2, length, *shape, dtype=dtype) for shape in shapes]


def settings_of(layer):
    return {name: getattr(layer, name) for name in SETTINGS}


def by_torch(saved, new, path):
    torch.save(saved.state_dict(), path / "a")
    new.load_state_dict(torch.load(path / "a"))


def by_safetensors(saved, new, path):
    safetensors.torch.save_model(saved, path / "a")
    safetensors.torch.load_model(new, path / "a")


def by_dcp(saved, new, path):
    dcp.save(get_model_state_dict(saved), checkpoint_id=path)
    dcp.load(state := get_model_state_dict(new), checkpoint_id=path)
    set_model_state_dict(new, state)


def cast_to_bf16(saved, new, path):
    new.load_state_dict({name: t.bfloat16() for name, t in saved.state_dict().items()})


@pytest.mark.parametrize("transfer", [by_torch, by_safetensors, by_dcp, cast_to_bf16])
def test_a_resumed_layer_is_the_one_that_was_saved(transfer, tmp_path):
    saved, new = (
        torch.nn.ModuleDict({"a": x}) for x in (layer_with(6, stage="sparse"), layer_with())
    )
    transfer(saved.bfloat16().float(), new, tmp_path)
    inputs = tokens(24)
    assert_same_bits(new.a(*inputs, scale=0.3).out, saved.a(*inputs, scale=0.3).out)


@pytest.mark.parametrize("form", ["layer.safetensors", "layer.pt", "dcp"])
def test_a_state_dict_without_settings_loads_strictly(form, tmp_path):
    load = safetensors.torch.load_file if form.endswith("safetensors") else torch.load
    state, layer = load(VERSION_1 / form.replace("dcp", "layer.pt")), layer_with(6, stage="sparse")
    if form == "dcp":  # as the changelog says
        dcp.save(state, checkpoint_id=tmp_path)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(state := layer.state_dict(), checkpoint_id=tmp_path, planner=planner)
    layer.load_state_dict(state, strict=True)
    call = safetensors.torch.load_file(VERSION_1 / "call.safetensors")
    result = layer(*(call[name] for name in "xqkv"), scale=0.3)
    assert_close(
        [result.out, result.loss, result.indices], [call[n] for n in ("out", "loss", "indices")]
    )


def test_a_state_dict_with_settings_loads():
    layer = layer_with()
    layer.load_state_dict(safetensors.torch.load_file(VERSION_2 / "layer.safetensors"))
    assert settings_of(layer) == SETTINGS and layer.tail == 0
    layer.load_state_dict(safetensors.torch.load_file(VERSION_3 / "layer.safetensors"))
    assert settings_of(layer) == SETTINGS and layer.tail == 7


@pytest.mark.parametrize("text", [b"", b"[1]", b'{"stage": "sparse", "later": 1}', b"\xff"])
def test_settings_that_cannot_be_read_are_refused(text):
    state = layer_with().state_dict() | {"_extra_state": torch.tensor([*text], dtype=torch.uint8)}
    with pytest.raises(ValueError, match="_extra_state is damaged, or is from a later release"):
        layer_with().load_state_dict(state)


def in_steps(layer, inputs, sizes, cache, **options):
    steps = zip(*(t.split(sizes, 1) for t in inputs), strict=True)
    results = [layer(*step, scale=0.3, cache=cache, **options) for step in steps]
    assert all(result.loss is None for result in results)
    return torch.cat([result.out for result in results], 1)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([1, 1, 2, 7, 300]), min_size=1, max_size=6),
    st.sampled_from(["dense", "warmup", "sparse", "sparse"]),
    st.sampled_from([{}, {"block_size": 3}, {"keep_first": 1, "keep_last": 2, "block_size": 2}]),
    st.sampled_from([0, 8]),
)
def test_steps_give_what_the_full_pass_gives(sizes, stage, options, capacity):
    torch.manual_seed(0)
    layer, inputs = (
        layer_with(5, stage=stage, **options).double(),
        tokens(sum(sizes), torch.float64),
    )
    cache, sink = fulmen.nn.SparseCache(capacity), torch.randn(4).double()
    expected = layer(*inputs, scale=0.3, sink=sink).out
    assert_close(in_steps(layer, inputs, sizes, cache, sink=sink), expected)
    assert cache.position == sum(sizes)


def test_a_latent_is_kept_once_and_padding_stays_unseen():
    layer, (x, q, k, _), cache = layer_with(stage="sparse"), tokens(20), fulmen.nn.SparseCache()
    positions = torch.arange(20) - torch.tensor([[0], [5]])
    ranges = fulmen.key_ranges(position_ids=positions)
    options = {"scale": 0.3, "value_dim": 6}
    expected = layer(x, q, k, k, key_range=ranges, positions=positions, **options).out
    for rows in (slice(0, 12), slice(12, 13), slice(13, 20)):
        latent, own = k[:, rows], {"key_range": ranges[:, rows], "positions": positions[:, rows]}
        out = layer(x[:, rows], q[:, rows], latent, latent, cache=cache, **own, **options).out
        assert_close(out, expected[:, rows])
    assert len(cache._buffers) == 2


@torch.no_grad()
def test_a_step_copies_no_cache():
    layer, cache, written = layer_with(stage="sparse"), fulmen.nn.SparseCache(), []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            leaves = [] if op.is_view else torch.utils._pytree.tree_leaves(result)
            written.extend(t.numel() for t in leaves if isinstance(t, torch.Tensor))
            return result

    layer(*tokens(1000), scale=0.3, cache=cache)
    with Record():
        for _ in range(20):
            layer(*tokens(1), scale=0.3, cache=cache)
    assert 0 < max(written) < 100


@torch.no_grad()
def test_compiled_steps_write_in_place_and_compile_for_few_lengths():
    torch.compiler.reset()
    layer, inputs, cache = layer_with(stage="sparse"), tokens(40), fulmen.nn.SparseCache(100_000)
    expected, compiled = layer(*inputs, scale=0.3).out, torch.compile(layer, fullgraph=True)
    first = in_steps(compiled, [t[:, :14] for t in inputs], [10, 1, 1, 1, 1], cache)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile(profile_memory=True) as run,
    ):
        rest = in_steps(compiled, [t[:, 14:] for t in inputs], 1, cache)
    assert_close(torch.cat([first, rest], 1), expected)
    assert max(event.cpu_memory_usage for event in run.events()) < 100_000


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
@pytest.mark.slow
def test_a_prompt_and_its_steps_take_two_graphs_with_the_cache_in_a_module(dynamic):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.cache = layer_with(stage="sparse"), fulmen.nn.SparseCache()

        def forward(self, *inputs):
            return self.layer(*inputs, scale=0.3, cache=self.cache).out

    torch.compiler.reset()
    decoder, inputs, found = Decoder(), tokens(20), []
    decoder.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for step in zip(*(t.split([3] + [1] * 17, 1) for t in inputs), strict=True):
        with torch.compiler.set_stance("default" if len(found) < 2 else "fail_on_recompile"):
            found.append(decoder(*step))
    assert_close(torch.cat(found, 1), decoder.layer(*inputs, scale=0.3).out)


@pytest.mark.parametrize("shared", [(True, False, True), (False, True, False)])
@torch.no_grad()
def test_keys_and_values_may_be_one_tensor_in_some_steps(shared):
    layer, (x, q, k, _), cache = layer_with(stage="sparse"), tokens(12), fulmen.nn.SparseCache()
    v, found = torch.randn_like(k), []
    for rows, is_one in zip((slice(0, 8), slice(8, 9), slice(9, 12)), shared, strict=True):
        keys = k[:, rows]
        values = keys if is_one else v[:, rows]
        found.append(layer(x[:, rows], q[:, rows], keys, values, scale=0.3, cache=cache).out)
        v[:, rows] = values
    assert_close(torch.cat(found, 1), layer(x, q, k, v, scale=0.3).out)


def test_a_bad_step_leaves_the_cache_as_it_was():
    layer, cache, inputs = layer_with(stage="sparse"), fulmen.nn.SparseCache(), tokens(9)
    x, q, k, v = step = [t[:, 8:] for t in inputs]
    layer(*(t[:, :8] for t in inputs), scale=0.3, cache=cache)
    for message, bad in {
        "each layer needs a cache of its own": lambda: layer_with()(*step, scale=1, cache=cache),
        "v should have the .B, heads": lambda: layer(x, q, k, v[..., :4], scale=1, cache=cache),
        "v should be .B, S, heads, dim.": lambda: layer(x, q, k, v[0], scale=1, cache=cache),
        "scale should be finite": lambda: layer(*step, scale=float("nan"), cache=cache),
        "capacity should lie in": lambda: fulmen.nn.SparseCache(2**31),
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            bad()
    expected = layer(*inputs, scale=0.3).out[:, 8:]
    with torch.no_grad():
        assert_close(layer(*step, scale=0.3, cache=copy.copy(cache)).out, expected)


def test_a_state_dict_on_meta_leaves_the_settings():
    layer = fulmen.nn.SparseAttention(None, 7)
    layer.load_state_dict({"_extra_state": layer.state_dict()["_extra_state"].to("meta")})
    assert layer.topk == 7
