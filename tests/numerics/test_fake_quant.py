from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bittrue.numerics import kernels
from bittrue.numerics.fake_quant import fake_quantize, level_table
from bittrue.numerics.levels import Levels


def table_of(scale, low, high):
    return level_table(Levels(scale, torch.full_like(scale, low), torch.full_like(scale, high)))


def both_passes(x, scale, bits, rounding, grad):
    x, scale = x.clone().requires_grad_(), scale.clone().requires_grad_()
    y, reach = fake_quantize(x, table_of(scale, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1), rounding)
    y.backward(grad)
    return y, reach, x.grad, scale.grad


@settings(max_examples=60)
@given(
    shape=st.sampled_from([(1,), (5, 7), (3, 9001), (2, 3, 5, 4)]),
    per_row=st.booleans(),
    channels_last=st.booleans(),
    bits=st.integers(2, 16),
    rounding=st.sampled_from(["half_even", "half_up", "half_away", "half_down", "floor"]),
    seed=st.integers(0, 999),
)
def test_fused_and_plain_paths_agree(shape, per_row, channels_last, bits, rounding, seed):
    torch.manual_seed(seed)
    scale = 2.0 ** torch.randint(-6, 2, (shape[0] if per_row else 1,)) * (1 + seed % 2 * 0.37)
    x = (torch.randn(shape) * 2**bits).round() * scale[0] / 4  # full of ties
    if channels_last and len(shape) == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    arguments = x, scale, bits, rounding, torch.randn(shape)
    fused = both_passes(*arguments)
    with mock.patch.object(kernels, "usable", return_value=False):
        plain = both_passes(*arguments)
    for a, b in zip(fused[:3], plain[:3], strict=True):
        assert torch.equal(a, b)
    torch.testing.assert_close(fused[3], plain[3], rtol=1e-3, atol=2**bits * 1e-4 + 0.05)


def test_values_and_gradients_match_pytorchs_learnable_kernel():
    x, grad = torch.randn(4000) * 3, torch.randn(4000)
    x = x[((x / 0.5 - 7).abs() > 0.5) & ((x / 0.5 + 8).abs() > 0.5)]  # conventions differ there
    y, _, grad_x, grad_scale = both_passes(x, torch.tensor([0.5]), 4, "half_even", grad[: len(x)])
    x, scale = x.requires_grad_(), torch.tensor([0.5], requires_grad=True)
    theirs = torch._fake_quantize_learnable_per_tensor_affine(x, scale, torch.zeros(1), -8, 7)
    theirs.backward(grad[: len(x)])
    assert torch.equal(y, theirs) and torch.equal(grad_x, x.grad)
    assert grad_scale.item() == pytest.approx(scale.grad.item(), abs=0.3)


def test_gradient_is_zero_outside_the_range():
    x = torch.tensor([-9.0, -0.3, 0.0, 2.2, 9.0])
    assert both_passes(x, torch.ones(1), 3, "half_even", torch.ones(5))[2].tolist() == [
        0,
        1,
        1,
        1,
        0,
    ]


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_reach_reveals_any_value_that_is_not_finite(bad):
    x = torch.randn(30_000)
    x[20_001] = bad
    assert not fake_quantize(x, table_of(torch.ones(1), -8, 7))[1].isfinite().all()
