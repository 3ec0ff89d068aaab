import copy

import onnx
import pytest
import torch
from support import assert_exact, calibrated, run_file, sqnr
from torch import nn

import bittrue as bt


class Causal(nn.Module):
    def __init__(self, in_place, length=2):
        super().__init__()
        self.conv, self.head, self.in_place = nn.Conv1d(3, 8, 3), nn.Conv1d(8, 2, 1), in_place
        self.register_buffer("past", torch.zeros(1, 3, length))

    def forward(self, x):
        x = torch.cat([self.past, x], 2)
        if self.in_place:
            self.past.copy_(x[..., -2:].detach())
        else:
            self.past = x[..., -2:].detach()
        return self.head(self.conv(x).relu())


def chunks(count=6):
    return [torch.randn(1, 3, 5) for _ in range(count)]


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_buffer_that_changes_is_an_input_and_an_output(tmp_path, in_place, effort):
    model = Causal(in_place).eval()
    qmodel = bt.quantize(model, chunks(20), effort=effort)
    assert not model.past.any() and not qmodel.model.past.any()
    path, state = bt.export(qmodel, tmp_path / "m.onnx"), torch.zeros(1, 3, 2)
    graph = onnx.load(path).graph
    assert [x.name for x in graph.input] == ["x", "state_past"]
    assert [x.name for x in graph.output] == ["output", "next_state_past"]
    for x in chunks():
        y, state = run_file(path, x, state)
        assert torch.equal(qmodel(x), y) and sqnr(model(x), y) > 20
    assert_exact(qmodel, chunks())
    bt.save(qmodel, tmp_path / "m.safetensors")
    twins = bt.load(tmp_path / "m.safetensors", Causal(in_place)).eval(), copy.deepcopy(qmodel)
    for x in chunks(2):
        y = qmodel(x)
        assert all(torch.equal(twin(x), y) for twin in twins)


def test_training_carries_the_state():
    qmodel = calibrated(Causal(False).eval(), chunks(20)).train()
    for x in chunks(2):
        qmodel(x).sum().backward()
        assert sqnr(x[..., -2:], qmodel.model.past) > 25
    assert qmodel.model.conv.weight.grad.any()


def test_a_state_that_changes_its_shape_is_refused():
    with pytest.raises(bt.QuantizationError, match=r"'past' carries state.*\(1, 3, 0\)"):
        calibrated(Causal(False, length=0).eval(), chunks())
