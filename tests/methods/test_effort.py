"""What the default effort leaves out or holds at half size, and what makes its files fast."""

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, sqnr, verified
from torch import nn

import bittrue as bt
from bittrue.methods import moments, reconstruction
from bittrue.methods.parking import Parking


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(-30, 30), st.sampled_from([255, 2048, 2049, 65535]))
def test_parking_keeps_integers_and_11_bits_of_floats(exponent, most):
    whole = torch.linspace(-most, most, 2**14).round()
    real, shared = torch.randn(2**14) * 2.0**exponent, torch.randn(2**14)
    values = {"whole": whole, "real": real, "shared": shared}
    parking = Parking(values, {"shared"}, 0)
    with parking.awake():
        pass
    assert (values["whole"].dtype == torch.half) == (most <= 2048)
    with parking.awake():
        assert torch.equal(values["whole"], whole) and values["shared"] is shared
        assert values["real"].dtype == torch.float32 and sqnr(real, values["real"]) > 66


def test_parked_samples_round_the_weights_as_well(monkeypatch):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1))
    *data, x = torch.randn(7, 4, 8, 32, 32)
    whole = bt.quantize(model, data, weight_bits=4, narrow_all=True)
    monkeypatch.setattr(reconstruction, "_WHOLE_BYTES", 0)
    parked = bt.quantize(model, data, weight_bits=4, narrow_all=True)
    assert sqnr(model(x), parked(x)) == pytest.approx(sqnr(model(x), whole(x)), abs=0.5)


@pytest.mark.parametrize(("groups", "is_fitted"), [(1, True), (16, False)])
def test_a_covariance_is_bounded_over_all_its_groups(monkeypatch, groups, is_fitted):
    monkeypatch.setattr(moments, "_MOST_ENTRIES", 2 * 32**2)
    x = torch.randn(4, 4 * groups, 64)
    (layer,) = bt.prepare(nn.Conv1d(4 * groups, 16, 8, groups=groups), x).simulation.layers()
    assert (moments.moments(layer, [(x, x)], 1, 1000) is not None) == is_fitted


def test_an_encoder_that_is_near_float_skips_rounding_and_gets_signed_weights(tmp_path):
    model = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    qmodel = bt.quantize(model, data := list(torch.randn(6, 4, 10, 64)))
    tried = {x.name for x in qmodel.improvements}
    assert "correct_bias" in tried and tried.isdisjoint({"widen", "round_weights"})
    stored = onnx.load(bt.export(qmodel, tmp_path / "m.onnx")).graph.initializer
    kinds = {x.data_type for x in stored if x.name.endswith(".weight") and len(x.dims) == 2}
    assert kinds == {onnx.TensorProto.INT8} and verified(qmodel, data).exact


def test_a_mean_that_keeps_its_axes_is_not_reshaped(tmp_path):
    model = Lambda(lambda m, x: m.conv(x).mean((2, 3), keepdim=True), conv=nn.Conv2d(3, 4, 1))
    qmodel = bt.quantize(model, data := [torch.randn(2, 3, 5, 5)], effort="fast")
    nodes = onnx.load(bt.export(qmodel, tmp_path / "m.onnx")).graph.node
    assert "Reshape" not in {node.op_type for node in nodes} and verified(qmodel, data).exact
