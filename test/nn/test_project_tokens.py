import pytest
import torch
from fulmen.nn import LightningIndexer, Linear
from fulmen.nn._projection import projection_arguments
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, assert_close, assert_same_bits, error, threads
from torch import nn
from torch.profiler import profile

pytestmark = pytest.mark.kernels


def is_fused(indexer, x):
    with profile() as run:
        indexer(x)
    return any(event.name == "fulmen::_project_tokens" for event in run.events())


@pytest.mark.usefixtures("backend", "poisoned_memory")
@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 4), st.integers(8, 24)),
    batch=st.integers(0, 3),
    length=st.sampled_from([1, 5, 70]),
    pairs=st.integers(0, 4),
    switches=st.tuples(*[st.booleans()] * 6),
    scale=st.sampled_from([0.0, 1e-6, 1.0, 30.0]),
)
def test_it_is_the_forward_pass(sizes, batch, length, pairs, switches, scale):
    torch.manual_seed(0)
    own_positions, own_input, keys_only, *flags = switches
    options = dict(zip(["normalize_input", "weights_bias", "rope_interleaved"], flags, strict=True))
    indexer = LightningIndexer(
        *sizes, rope_dim=2 * pairs, q_input_size=7 if own_input else None, **options
    )
    for parameter in indexer.parameters():
        parameter.data.normal_()
    x = (scale * torch.randn(batch, length + 1, 2 * sizes[0]))[:, 1:, ::2]
    inputs = x, torch.randn(batch, length, 7) if own_input else None
    positions = torch.randint(9000, (batch, length) if own_positions else (length,))
    expected = indexer(*inputs, positions=positions, keys_only=keys_only)
    with torch.no_grad():
        found = indexer(*inputs, positions=positions, keys_only=keys_only)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * max(scale, 1) * sizes[0])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_never_rounded(dtype, gradients):
    indexer, x = LightningIndexer(96, 4, 16, dtype=dtype), torch.randn(2, 9, 96).to(dtype)
    with torch.set_grad_enabled(gradients):
        found = indexer(x)
    exact = indexer.double()(x.double())
    assert error(found[2], exact[2]) < 1e-5 * exact[2].norm()
    assert_close([t.double() for t in found], exact, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", FLOATS)
@torch.no_grad()
def test_a_token_has_the_same_bits_alone_and_in_a_prompt(dtype):
    indexer = LightningIndexer(1100, 3, 20, normalize_input=True, dtype=dtype)
    x, positions = torch.randn(2, 300, 1100).to(dtype), torch.arange(300)
    whole = indexer(x)
    assert is_fused(indexer, x) and whole[0].dtype == whole[1].dtype == dtype
    for rows, count in [(slice(7, 8), 1), (slice(290, 293), 2), (slice(100, 140), 3)]:
        with threads(count):
            part = indexer(x[:1, rows], positions=positions[rows])
        assert_same_bits(part, [t[:1, rows] for t in whole])


@torch.no_grad()
def test_a_large_fp16_input_is_normalised_without_overflow():
    indexer = LightningIndexer(64, 2, 8, normalize_input=True, dtype=torch.half)
    indexer.wk.weight.fill_(1).tril_(20)
    x = torch.rand(1, 3, 64).half()
    assert_close(indexer(x * 2**15), indexer(x), rtol=2e-3, atol=2e-3)


@pytest.mark.usefixtures("backend", "poisoned_memory")
@pytest.mark.parametrize("tokens", [5, 32, 33])
@torch.no_grad()
def test_keys_go_to_their_slots_and_padding_nowhere(tokens):
    indexer, x = LightningIndexer(300, 3, 8, rope_dim=0), torch.randn(1, tokens, 300).bfloat16()
    cache, slots = torch.zeros(10, 4, 8, dtype=x.dtype), torch.randperm(40)[:tokens]
    slots[1], slots[3] = -1, 40
    arguments = projection_arguments(indexer, x, None, None, may_widen=True)
    found = torch.ops.fulmen._project_into_cache(*arguments, cache, slots)
    q, k, w = indexer(x.float())
    expected = torch.zeros(42, 8, dtype=x.dtype).index_put([slots], k[0].bfloat16())[:40]
    assert_same_bits([*found, cache.flatten(0, 1)], [q.bfloat16(), w, expected])


class Doubled(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "a hook": lambda m: m.wk.register_forward_pre_hook(lambda *_: None),
    "a replaced forward": lambda m: setattr(m.wq_b, "forward", m.wq_b.forward),
    "an adapter": lambda m: setattr(m, "wk", Doubled(8, 4, bias=False)),
    "a parametrization": lambda m: nn.utils.parametrizations.weight_norm(m.wk),
    "a bias on the keys": lambda m: setattr(m, "wk", Linear(8, 4)),
    "a bias on the queries": lambda m: setattr(m, "wq_b", Linear(8, 8)),
    "a norm with no bias": lambda m: setattr(m, "k_norm", nn.LayerNorm(4, bias=False)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_it_leaves_a_changed_indexer_to_its_modules(change):
    indexer, x = LightningIndexer(8, 2, 4, rope_dim=0), torch.randn(1, 1, 8)
    assert is_fused(indexer, x)
    CHANGES[change](indexer)
    assert not is_fused(indexer, x)


def test_it_leaves_gradients_and_autocast_to_the_modules():
    indexer, x = LightningIndexer(8, 2, 4, rope_dim=0), torch.randn(1, 2, 8)
    assert not is_fused(indexer, x)
    with torch.no_grad(), torch.autocast("cpu"):
        assert not is_fused(indexer, x)
