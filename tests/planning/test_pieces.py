"""Norms, magnitudes, activations and gates that a model writes out itself."""

import pytest
import torch
from support import Lambda, sqnr, verified
from torch import nn

import bittrue as bt


def plain(model, data):
    return bt.quantize(model.eval(), data, effort="fast")


def test_a_norm_from_two_sums():
    def forward(m, x):
        x = m.first(x) + 4
        mean, square = x.sum(1, keepdim=True) / 64, (x * x).sum(1, keepdim=True) / 64
        return m.second((x - mean) / (square - mean * mean + 1e-6).sqrt())

    model = Lambda(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    data = [torch.randn(16, 64, 8) * torch.logspace(-1, 0, 16).view(-1, 1, 1) for _ in range(3)]
    qmodel = plain(model, data)
    assert sqnr(model(data[0]), qmodel(data[0])) > 22 and verified(qmodel, data).exact


def test_a_quiet_magnitude_is_not_lost_in_its_square():
    def forward(m, x):
        real, imaginary = m.basis(x).chunk(2, 1)
        return m.head((real**2 + imaginary**2).sqrt())

    basis, head = nn.Conv1d(1, 16, 8, 4, bias=False), nn.Conv1d(8, 4, 1, bias=False)
    model, data = Lambda(forward, basis=basis, head=head), list(torch.randn(3, 8, 1, 64))
    qmodel, quiet = plain(model, data), data[0] / 8
    assert sqnr(model(quiet), qmodel(quiet)) > 15 and verified(qmodel, data).exact


def test_a_gelu_is_one_function_outside_a_transformer_too():
    def forward(m, x):
        x = m.conv(x)
        return x * (0.5 * (1 + (0.7978846 * (x + 0.044715 * x * x * x)).tanh()))

    qmodel = plain(Lambda(forward, conv=nn.Conv2d(3, 4, 1)), list(torch.randn(2, 4, 3, 5, 5)))
    assert len(qmodel.plan.grids) == 3


def test_a_state_that_the_caller_feeds_back_is_not_rounded():
    def forward(m, x, state):
        i, f, g, o = (m.ih(x) + m.hh(state[:, 0])).chunk(4, 1)
        cell = (f + 4).sigmoid() * state[:, 1] + i.sigmoid() * g.tanh()
        return torch.stack([o.sigmoid() * cell.tanh(), cell], 1)

    def streamed(model):
        states = [torch.zeros(8, 2, 16)]
        for x in frames:
            states.append(model(x, states[-1]).detach())
        return states

    model = Lambda(forward, ih=nn.Linear(4, 64), hh=nn.Linear(16, 64))
    frames = list(torch.randn(60, 8, 4))
    expected = streamed(model)
    qmodel = plain(model, data := list(zip(frames, expected, strict=False)))
    assert sqnr(expected[-1], streamed(qmodel)[-1]) > 35
    assert verified(qmodel, data[-3:]).exact


@pytest.mark.parametrize("axis", [2, 3])
def test_a_sequence_as_flax_writes_it_keeps_its_quiet_samples(axis):
    """Its norm is two sums, and its convolution is over a picture of one row or column."""

    def forward(m, x):
        mean, square = x.sum(1, keepdim=True) / 32, (x * x).sum(1, keepdim=True) / 32
        x = (x - mean) * (square - mean * mean + 1).rsqrt()
        return m.conv(x.mT.unsqueeze(axis)).squeeze(axis)

    sizes = [(3, 1), (2, 1), (1, 0)] if axis == 3 else [(1, 3), (1, 2), (0, 1)]
    model, data = (
        Lambda(forward, conv=nn.Conv2d(8, 6, *sizes, bias=False)),
        torch.randn(3, 4, 32, 8),
    )
    qmodel, quiet = plain(model, list(data)), data[0] / 100
    assert sqnr(model(quiet), qmodel(quiet)) > 35 and verified(qmodel, [quiet]).exact
