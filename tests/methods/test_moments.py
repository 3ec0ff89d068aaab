import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bittrue as bt
from bittrue.methods import moments, samples
from bittrue.methods.clipping import harms
from bittrue.methods.gptq import Curvature
from bittrue.numerics import kernels, pairs
from bittrue.numerics.levels import Levels


@pytest.mark.parametrize("by_images", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (2, 3), "padding": (2, 0)},
        {"kernel_size": 3, "padding": 4, "dilation": 4},
        {"kernel_size": 3, "padding": 1, "stride": 2, "groups": 2},
    ],
)
def test_moments_are_those_of_the_unfolded_input(monkeypatch, by_images, options):
    monkeypatch.setattr(moments, "_WIDE", 0 if by_images else 99)
    monkeypatch.setattr(moments, "_BAND", 7)
    monkeypatch.setattr(moments, "_BATCH", 50)
    conv = nn.Conv2d(4, 6, **options)
    exact = [torch.rand(2, 4, 5, 7), torch.rand(3, 4, 5, 7), torch.rand(1, 4, 3, 4)]
    rounded = [(x * 4).round() / 4 for x in exact]
    (layer,) = bt.prepare(conv, exact[0]).simulation.layers()
    found = moments.moments(layer, zip(exact, rounded, strict=True), 3, 10**6)

    window = conv.kernel_size, conv.dilation, conv.padding, conv.stride
    a, b = (
        torch.cat([F.unfold(x, *window).transpose(0, 1).flatten(1) for x in each], 1)
        .unflatten(0, (conv.groups, -1))
        .double()
        for each in (exact, rounded)
    )
    errors = conv.weight.detach().double().view(conv.groups, -1, a.shape[1]) @ (a - b)
    b, errors = (x - x.mean(2, keepdim=True) for x in (b, errors))
    assert found.vectors == b.shape[2]
    torch.testing.assert_close(found.covariance, (b @ b.mT / found.vectors).float())
    torch.testing.assert_close(found.cross, (b @ errors.mT / found.vectors).float())


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([(3, 3, 3), (140,), (6, 5), (1,)]), st.booleans())
def test_both_rounding_loops_agree_and_keep_pairs_safe(seed, row, paired):
    torch.manual_seed(seed)
    shape = torch.Size([300, *row])
    x, weight = torch.randn(2, 400, shape[1:].numel()), torch.randn(2, 150, shape[1:].numel())
    curvature = Curvature(x.mT @ x, 0.05, pairs.partners(shape) if paired else None)
    levels = Levels(*(torch.full((2, 150), value) for value in (0.02, -127.0, 127.0)))
    codes, loss = curvature.round(weight, levels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "available", lambda: False)
        plain_codes, plain_loss = curvature.round(weight, levels)
    assert (codes == plain_codes).float().mean() > 0.995
    assert loss.sum().item() == pytest.approx(plain_loss.sum().item(), rel=1e-3)
    for each in (codes, curvature.polish(weight, codes, levels, 1)):
        assert pairs.cannot_saturate(each.reshape(shape)) == (paired or row == (1,))


def test_only_many_large_images_are_thinned():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU())

    def kept(side, count):
        qmodel = bt.prepare(model, torch.zeros(2, 3, side, side))
        every = [samples.Sample(qmodel.simulation.graph, [], 8)] * count
        return len(samples.thinned(qmodel, every, 3))

    assert (kept(128, 30), kept(128, 7), kept(16, 30)) == (10, 7, 30)


@settings(max_examples=20)
@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_the_harm_of_clipping_is_what_the_gradient_predicts(seed, fused, one_sided):
    torch.manual_seed(seed)
    x, grad = torch.randn(3, 40, 5).mul(3).round(), torch.randn(3, 40, 5)
    gain, shift = torch.rand(5) + 0.5, torch.rand(5)
    limits = torch.rand(2, 6).cumsum(1) * torch.tensor([[not one_sided], [1]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "available", lambda: fused)
        rounding, found = harms(x, grad, gain, shift, limits)
    values, weights = (x - shift) * gain, grad / gain
    assert rounding == pytest.approx(weights[x != 0].square().sum().item(), rel=1e-4)
    for side, sign in enumerate((-1, 1)):
        lost = (sign * values - limits[side, :, None, None, None]).relu()
        expected = (lost * weights).sum((2, 3)).square().sum(1) * (limits[side, -1] > 0)
        torch.testing.assert_close(found[side].float(), expected, rtol=1e-3, atol=1e-3)
