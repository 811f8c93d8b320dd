"""The fused projection gives what the indexer's modules give, or declines."""

import pytest
import torch
from fulmen.nn import LightningIndexer
from fulmen.nn._projection import project_tokens
from fulmen.nn._rotation import angles_at
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 4), st.integers(8, 24)),
    batch=st.integers(0, 3),
    length=st.sampled_from([1, 5, 300]),
    pairs=st.integers(0, 4),
    own_positions=st.booleans(),
    normalize_input=st.booleans(),
    weights_bias=st.booleans(),
    scale=st.sampled_from([0.0, 1e-6, 1.0, 30.0]),
)
@torch.no_grad()
def test_it_is_the_forward_pass(
    sizes, batch, length, pairs, own_positions, normalize_input, weights_bias, scale
):
    torch.manual_seed(0)
    options = {"normalize_input": normalize_input, "weights_bias": weights_bias}
    indexer = LightningIndexer(*sizes, rope_dim=2 * pairs, **options)
    for parameter in indexer.parameters():
        parameter.normal_()
    x = (scale * torch.randn(batch, length + 1, 2 * sizes[0]))[:, 1:, ::2]
    positions = torch.randint(9000, (batch, length) if own_positions else (length,))
    rope = angles_at(positions, pairs, 1e4, torch.float32) if pairs else None
    found, expected = project_tokens(indexer, x, rope), indexer(x, rope=rope)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * max(scale, 1) * sizes[0])


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "a hook": lambda m: m.register_forward_hook(lambda *_: None),
    "a part's hook": lambda m: m.wk.register_forward_pre_hook(lambda *_: None),
    "a replaced forward": lambda m: setattr(m.wq_b, "forward", m.wq_b.forward),
    "an adapter": lambda m: setattr(m, "wk", Doubled(8, 4, bias=False)),
    "a parametrization": lambda m: nn.utils.parametrizations.weight_norm(m.wk),
    "a bias on the keys": lambda m: setattr(m, "wk", nn.Linear(8, 4)),
    "a bias on the queries": lambda m: setattr(m, "wq_b", nn.Linear(8, 8)),
    "a norm with no bias": lambda m: setattr(m, "k_norm", nn.LayerNorm(4, bias=False)),
    "a part in fp64": lambda m: m.weights_proj.double(),
    "rounding": lambda m: setattr(m, "quantize", "fp8"),
    "the transform": lambda m: setattr(m, "hadamard", True),
    "interleaved pairs": lambda m: setattr(m, "rope_interleaved", True),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_it_leaves_a_changed_indexer_to_its_modules(change):
    indexer, x = LightningIndexer(8, 2, 4, rope_dim=0), torch.randn(1, 1, 8)
    assert project_tokens(indexer, x, None) is not None
    CHANGES[change](indexer)
    assert project_tokens(indexer, x, None) is None


def test_it_leaves_gradients_autocast_and_counting_to_the_modules():
    indexer, x = LightningIndexer(8, 2, 4, rope_dim=0), torch.randn(1, 2, 8)
    assert project_tokens(indexer, x[:, :1], None) is None
    with torch.no_grad():
        assert project_tokens(indexer, x, None) is not None
        with FlopCounterMode(display=False):
            assert project_tokens(indexer, x, None) is None
        with torch.autocast("cpu"):
            assert project_tokens(indexer, x[:, :1], None) is None
