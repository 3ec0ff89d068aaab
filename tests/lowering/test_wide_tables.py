"""Functions of one variable beside a wide grid, on ONNX Runtime."""

import pytest
import torch
from support import sqnr, verified
from torch import nn

import bittrue as bt
from bittrue.methods.escalation import override
from bittrue.methods.samples import collect

FUNCTIONS = nn.Tanh(), nn.Sigmoid(), nn.Hardswish(), nn.GELU(), nn.ELU(), nn.Mish()


@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
@pytest.mark.parametrize(("before", "after"), [(12, 16), (10, 8), (8, 16)])
def test_up_to_12_bits_are_looked_up(function, before, after):
    model, data = nn.Sequential(nn.Conv1d(2, 3, 3), function), list(3 * torch.randn(3, 4, 2, 500))
    qmodel = bt.quantize(model, data, effort="fast")
    widths = {"0": {"activation_bits": before}, "1": {"activation_bits": after}}
    with torch.no_grad():
        override(qmodel, widths.items(), collect(qmodel, data, False))
    result = verified(qmodel, [*data, 5 * data[0][:1]])
    assert result.exact and type(function).__name__.lower() not in str(result.float_ops).lower()
    assert sqnr(model(data[0]), qmodel(data[0])) > 25


def test_the_loop_widens_what_a_last_tanh_reads():
    """Most of the sound is far quieter than its peaks."""
    model = nn.Sequential(nn.Conv1d(4, 1, 1, bias=False), nn.Tanh())
    loudness = torch.full((2048,), 0.02).index_fill(0, torch.tensor(9), 3.0)
    waves = (torch.arange(2048) * torch.rand(6, 2, 4, 1) / 5 + 1).sin() * loudness
    qmodel = bt.quantize(model, data := list(waves))
    assert qmodel.quality.good and verified(qmodel, data).exact
    assert 12 in [grid.format.bits for grid in qmodel.plan.grids.values()]
