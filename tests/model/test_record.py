"""A state dict carries its plan."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import Lambda, Net, calibrated, images
from torch import nn

import bittrue as bt
from bittrue.model.identity import RECORD
from bittrue.planning import planner


def uneven_parts():
    """Calibration leaves its concat in float."""
    torch.manual_seed(1)
    parts = {"a": nn.Conv2d(3, 4, 1), "b": nn.Conv2d(3, 4, 1)}
    return Lambda(lambda m, x: torch.cat([m.a(x) * 1e4, m.b(x)], 1), **parts).eval()


def test_a_revised_plan_loads_with_no_planning():
    qmodel = calibrated(uneven_parts(), data := images(), target="litert")
    fresh = bt.prepare(uneven_parts(), data[0], target="litert")
    assert fresh.plan.steps != qmodel.plan.steps
    with mock.patch.object(planner, "Draft", side_effect=AssertionError):
        fresh.load_state_dict(qmodel.state_dict())
    assert fresh.plan == qmodel.plan and torch.equal(fresh(data[0]), qmodel(data[0]))


def test_it_outlives_a_change_of_the_planner():
    qmodel = calibrated(Net().eval(), data := images())
    later = replace(qmodel.simulation.setup.options, overrides={"fc": "float"})
    fresh = bt.prepare(Net().eval(), data[0])
    fresh.simulation.adopt(qmodel.simulation.setup.options, fresh.simulation.planned(later))
    fresh.load_state_dict(qmodel.state_dict())
    assert torch.equal(fresh(data[0]), qmodel(data[0]))


@pytest.mark.parametrize(
    "change", [torch.Tensor.bfloat16, lambda x: (x + x + x) / 3, torch.zeros_like, None]
)
def test_tools_may_convert_average_ruin_or_drop_it(change):
    qmodel = calibrated(uneven_parts(), data := images(), target="litert")
    record = (state := qmodel.state_dict()).pop(RECORD)
    fresh = bt.prepare(uneven_parts(), data[0], target="litert")
    fresh.load_state_dict(state | ({RECORD: change(record)} if change else {}))
    assert torch.equal(fresh(data[0]), qmodel(data[0]))
