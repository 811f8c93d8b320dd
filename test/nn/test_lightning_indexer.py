import fulmen
import pytest
import torch
from fulmen.nn import LightningIndexer
from support import assert_close


def test_parameters_have_the_published_names():
    state = LightningIndexer(16, 3, 8, q_input_size=12).state_dict()
    assert {name: list(value.shape) for name, value in state.items()} == {
        "wq_b.weight": [24, 12],
        "wk.weight": [8, 16],
        "k_norm.weight": [8],
        "k_norm.bias": [8],
        "weights_proj.weight": [3, 16],
    }


@pytest.mark.parametrize("interleaved", [False, True])
def test_against_complex_rotation(interleaved):
    module = LightningIndexer(16, 3, 8, rope_base=100.0, rope_interleaved=interleaved).double()
    x, positions = torch.randn(2, 5, 16).double(), torch.randint(1000, (2, 5))
    angles = positions[..., None] * torch.tensor([1, 0.1], dtype=torch.float64)

    def rotate(t, angles):
        real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
        turned = torch.complex(t[..., real], t[..., imaginary]) * (1j * angles).exp()
        t = t.clone()
        t[..., real], t[..., imaginary] = turned.real, turned.imag
        return t

    expected = (
        rotate(module.wq_b(x).view(2, 5, 3, 8), angles[:, :, None]),
        rotate(module.k_norm(module.wk(x)), angles),
        module.weights_proj(x) / 24**0.5,
    )
    assert_close(module(x, positions=positions), expected)
    for given in (angles, angles.repeat(1, 1, 2)):
        assert_close(module(x, rope=(given.cos(), given.sin())), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.slow
def test_a_table_may_hold_each_angle_twice_in_either_order(interleaved):
    module, x = LightningIndexer(16, 2, 16, rope_interleaved=interleaved), torch.randn(1, 9, 16)
    angles = torch.arange(9)[:, None] / 10000 ** (torch.arange(4) / 4)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for table in (angles, angles.repeat(1, 2), angles.repeat_interleave(2, 1)):
        assert_close(module(x, rope=(table.cos(), table.sin())), module(x))
        assert_close(compiled(x, rope=(table.cos(), table.sin())), module(x))
    too_many = torch.arange(9)[:, None] / 10000 ** (torch.arange(8) / 8)
    for function in (module, compiled):
        with pytest.raises(RuntimeError, match="should hold each of rope_dim / 2 angles twice"):
            function(x, rope=(too_many.cos(), too_many.sin()))


def test_it_is_built_on_meta_and_initialised_later():
    module = LightningIndexer(16, 2, 8, device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in module.parameters()} == {("meta", torch.float64)}
    module.to_empty(device="cpu")
    torch.manual_seed(3)
    module.reset_parameters()
    torch.manual_seed(3)
    assert_close(module.state_dict(), LightningIndexer(16, 2, 8, dtype=torch.float64).state_dict())


def test_without_rotation_positions_change_nothing():
    module, x = LightningIndexer(16, 2, 8, rope_dim=0), torch.randn(1, 4, 16)
    assert_close(module(x, positions=torch.arange(4) * 9), module(x))


def test_a_decoding_step_matches_the_whole_sequence():
    module, x = LightningIndexer(16, 2, 8), torch.randn(2, 6, 16)
    assert_close(module(x[:, 5:], positions=torch.tensor([5])), [t[:, 5:] for t in module(x)])


@pytest.mark.parametrize(("head_dim", "rope_dim"), [(7, None), (1, None), (8, 0), (8, 8)])
def test_any_head_size(head_dim, rope_dim):
    q, k, w = LightningIndexer(16, 2, head_dim, rope_dim=rope_dim)(torch.randn(1, 4, 16))
    assert (q.shape, k.shape, w.shape) == ((1, 4, 2, head_dim), (1, 4, head_dim), (1, 4, 2))


def test_dtypes_under_autocast_and_in_bf16():
    module, x = LightningIndexer(16, 2, 8), torch.randn(1, 4, 16)
    expected = [torch.bfloat16, torch.bfloat16, torch.float32]
    with torch.autocast("cpu"):
        assert [t.dtype for t in module(x)] == expected
    assert [t.dtype for t in module.bfloat16()(x.bfloat16())] == expected


def test_training_follows_the_reference_and_spares_the_model():
    x, latent = (torch.randn(2, 24, size, requires_grad=True) for size in (16, 12))
    teacher = x.view(2, 24, 2, 8), x.view(2, 24, 2, 8)

    def curve(loss_function, wrap=lambda step: step):
        torch.manual_seed(1)
        module = LightningIndexer(16, 2, 8, q_input_size=12)
        optimizer = torch.optim.SGD(module.parameters(), 0.5)
        step = wrap(lambda: loss_function(*module(x, latent), *teacher, attn_scale=0.35))
        losses = []
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(step())
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    expected = curve(fulmen.reference.indexer_kl_loss)
    assert expected[-1] < 0.8 * expected[0]
    assert_close(curve(fulmen.indexer_kl_loss), expected, rtol=1e-3, atol=0)
    compiled = curve(fulmen.indexer_kl_loss, torch.compile(fullgraph=True, dynamic=True))
    assert_close(compiled, expected, rtol=1e-3, atol=0)
    assert x.grad is None and latent.grad is None


def test_bad_arguments():
    module, x = LightningIndexer(16, 2, 8), torch.randn(2, 4, 16)
    rope = torch.ones(4, 3), torch.ones(4, 3)
    for message, call in {
        "rope_dim should be even": lambda: LightningIndexer(16, 2, 8, rope_dim=3),
        r"lie in \[0, 8\], got 10": lambda: LightningIndexer(16, 2, 8, rope_dim=10),
        "should be at least 1, got 0": lambda: LightningIndexer(16, 0, 8),
        r"x should have shape \[B, S, 16\], got \[4, 16\]": lambda: module(x[0]),
        r"q_input should have shape \[2, 4, 16\]": lambda: module(x, x[:1]),
        "positions should have shape": lambda: module(x, positions=torch.arange(5)),
        "rope should have shape": lambda: module(x, rope=rope),
        "not both": lambda: module(x, positions=torch.arange(4), rope=rope),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_vmap_takes_a_table_that_holds_each_angle_twice():
    indexer, x = fulmen.nn.LightningIndexer(16, 2, 8), torch.randn(3, 1, 5, 16)
    angles = torch.randn(3, 5, 2).repeat(1, 1, 2)

    def keys(x, angles):
        return indexer(x, rope=(angles.cos(), angles.sin()))[1]

    assert_close(torch.vmap(keys)(x, angles), torch.stack([*map(keys, x, angles)]))
    assert torch.vmap(keys)(x, torch.randn(3, 5, 4)).isnan().any()
