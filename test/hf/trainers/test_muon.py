"""The optimizer for new indexers, and the weights that it starts from."""

import pytest
import torch
from fulmen import hf
from fulmen.hf._trainers.muon import MOMENTUM
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import tiny


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-5, 1.0, 1e4]), st.booleans())
def test_its_steps_are_those_of_torchs_muon(rows, columns, size, is_vector):
    torch.manual_seed(0)
    rows, columns = 1 if is_vector else rows, columns + rows * (columns % 2)
    start, rates = torch.randn(rows, columns), {"lr": 0.1, "weight_decay": 0.5}
    ours, theirs = (start[0] if is_vector else start).clone(), start.clone()
    optimizers = (
        hf.Muon([{"params": [ours], **rates}], lr=1),
        torch.optim.Muon([theirs], momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw", **rates),
    )
    for _ in range(4):
        theirs.grad = size * torch.randn(rows, columns)
        ours.grad = theirs.grad.view_as(ours).clone()
        for optimizer in optimizers:
            optimizer.step()
    # torch's iterates in bf16.
    assert (ours - theirs).norm() < 0.1 * (theirs - start * 0.95**4).norm()


def test_no_gradient_makes_no_step():
    zero, absent = torch.ones(3, 4, requires_grad=True), torch.ones(4, requires_grad=True)

    def closure():
        (0 * zero.sum()).backward()
        return 7

    assert hf.Muon([zero, absent], lr=1).step(closure) == 7
    assert (zero == 1).all() and (absent == 1).all()


@pytest.mark.parametrize(
    ("shape", "lr", "cause"),
    [((2,), -1, "lr should be"), ((), 1, "only matrices"), ((2, 2, 2), 1, "only matrices")],
)
def test_what_it_refuses(shape, lr, cause):
    with pytest.raises(ValueError, match=cause):
        hf.Muon([torch.ones(shape)], lr=lr)


def test_new_indexers_start_small():
    indexer = hf.attach(tiny("llama")).layers["0"]
    assert 0.08 < indexer.wq_b.weight.abs().max() * 32**0.5 <= 0.1
    assert (indexer.weights_proj.bias == 1).all() and (indexer.k_norm.weight == 1).all()
