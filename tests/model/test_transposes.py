"""Each name for a transpose gives the same plan, and models that were stored before still open."""

import pytest
import safetensors.torch
import torch
from support import TESTS, Lambda, calibrated
from torch import nn

import bittrue as bt

STORED = TESTS / "data/swapdims-v7.safetensors"


def attention(name="swapdims"):
    def forward(m, x):
        swap = getattr(torch, name)
        q, k, v = (swap(part(m.norm(x)).unflatten(2, (2, 4)), 1, 2) for part in m.parts)
        shares = swap((k @ swap(q, 2, 3) / 2).softmax(-2), 2, 3)
        return (shares @ v).flatten(1)

    return Lambda(
        forward, norm=nn.LayerNorm(8), parts=nn.ModuleList(nn.Linear(8, 8) for _ in "qkv")
    )


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_the_name_makes_no_difference(target):
    def formats(name):
        torch.manual_seed(0)
        qmodel = calibrated(attention(name), [x := torch.randn(4, 5, 8)], target=target)
        return [(row.kind, row.format) for row in qmodel.plan], qmodel(x).tolist()

    assert formats("swapdims") == formats("swapaxes") == formats("moveaxis")


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_what_was_stored_with_the_other_plan_keeps_its_numbers(as_state_dict, tmp_path):
    x, y = map(safetensors.torch.load_file(STORED.with_stem("swapdims-outputs")).get, "xy")
    qmodel = today = bt.prepare(attention(), x).eval()
    rows = list(today.plan)
    if as_state_dict:
        qmodel.load_state_dict(safetensors.torch.load_file(STORED))
    else:
        qmodel = bt.load(STORED, attention())
    assert list(qmodel.plan) != rows
    bt.save(qmodel, tmp_path / "again")
    assert torch.equal(qmodel(x), y) and torch.equal(bt.load(tmp_path / "again", attention())(x), y)
