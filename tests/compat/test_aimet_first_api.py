"""The calls of AIMET 1.x."""

import copy
import io
import json

import pytest
import torch
from support import Net, images, run_file, sqnr
from torch import nn

import bittrue as bt
from bittrue.compat import aimet
from bittrue.compat.aimet import QcQuantizeOpMode, QcQuantizeRecurrent, QuantScheme, TfEncoding

VALUES = torch.tensor([-7, -5, -3, 0, 0.1, 2.5])


@pytest.mark.parametrize(
    ("symmetric", "low", "high", "codes"),
    [
        (False, -5.19, 2.23, [0, 6, 75, 178, 181, 255]),
        (True, -5.2, 5.19, [-128, -123, -74, 0, 2, 61]),
    ],
)
def test_known_codes(symmetric, low, high, codes):
    scheme = aimet.MAP_QUANT_SCHEME_TO_PYMO[QuantScheme.post_training_tf]
    quantizer = aimet.PostTrainingTensorQuantizer(8, "nearest", scheme, symmetric, True)
    with pytest.raises(bt.QuantizationError, match="no encoding"):
        quantizer.quantize(VALUES)
    quantizer.encoding = TfEncoding(low, high)
    assert quantizer.quantize(VALUES, aimet.MAP_ROUND_MODE_TO_PYMO["nearest"]).tolist() == codes
    quantizer.update_encoding_stats(VALUES)
    quantizer.compute_encoding()
    step = 7 / 127 if symmetric else 9.5 / 255
    assert quantizer.encoding.delta == pytest.approx(step)
    assert (quantizer.quantize_dequantize(VALUES) - VALUES).abs().max() <= step / 2


def test_the_wrapper_rounds_and_gates_gradients():
    layer, x = nn.Conv2d(3, 4, 1), images()[0]
    wrapper = aimet.QcPostTrainingWrapper(layer, 8, 4, "nearest", QuantScheme.post_training_tf)
    assert 35 < sqnr(layer(x), wrapper(x)) < 70
    wrapper.compute_encoding()
    wrapper.set_mode(QcQuantizeOpMode.ACTIVE)
    assert 10 < len(wrapper(x).unique()) <= 16
    wrapper.input_quantizer.enabled, wrapper.input_quantizer.encoding = True, TfEncoding(-1, 1.01)
    wrapper.output_quantizer.encoding = TfEncoding(-9, 9)
    y = wrapper(x.requires_grad_())
    wrapper.param_quantizers["weight"].encoding = TfEncoding(-0.2, 0.2)
    y.sum().backward()
    assert torch.equal(x.grad == 0, (x < -1) | (x > 1.01))
    assert torch.equal(layer.weight.grad == 0, layer.weight.abs() > 0.2)
    pool = aimet.QcPostTrainingWrapper(nn.MaxPool2d(2, return_indices=True), 8, 8, "nearest", "tf")
    assert pool(x)[1].dtype == torch.int64


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
@pytest.mark.sweep
def test_every_quantizer_of_a_recurrent_layer_can_be_enabled(kind):
    rnn, x = kind(4, 5, num_layers=2, bidirectional=True), torch.rand(6, 3, 4)
    layer = QcQuantizeRecurrent(rnn, 8, 8, "nearest", QuantScheme.post_training_tf_enhanced).eval()
    parameters = [layer.param_quantizers[name] for name, _ in layer.named_parameters(recurse=False)]
    for quantizer in (*layer.input_quantizers.values(), *parameters):
        quantizer.enabled, quantizer.encoding = True, TfEncoding(-2, 3, 1, 0.2, 8)
    for quantizer in layer.output_quantizers.values():
        quantizer.encoding = TfEncoding(-2, 3, 1, 0.2, 8)
    layer.set_mode(QcQuantizeOpMode.ACTIVE)
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
    layer.train()(x)[0].sum().backward()
    optimizer.step()
    y = layer.eval()(x)[0]
    for each in layer.simulation.simulation.layers():
        steps = each.bias() / (5 / 255)
        assert steps.any() and (steps - steps.round()).abs().max() < 1e-4
    torch.save(layer, file := io.BytesIO())
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(layer)):
        assert torch.equal(twin(x)[0], y)
        for name, quantizer in twin.param_quantizers.items():
            own = layer.param_quantizers[name]
            for key in ("round_mode", "quant_scheme", "bitwidth", "encoding"):
                assert getattr(quantizer, key) == getattr(own, key)
        twin.param_quantizers["bias_ih_l0"].enabled = False
        assert not torch.equal(twin(x)[0], y) and torch.equal(layer(x)[0], y)


def test_a_rounded_bias_reaches_the_file(tmp_path):
    x = torch.randn(5, 2, 4)
    sim = aimet.QuantizationSimModel(nn.Sequential(nn.GRU(4, 6)).eval(), x)
    sim.compute_encodings(lambda model: model(x))
    before, bias = sim.model(x)[0], sim.model[0].param_quantizers["bias_hh_l0"]
    bias.bitwidth, bias.enabled = 3, True
    sim.model[0].bias_hh_l0.data *= 1.01
    sim.export(tmp_path, "m", x)
    assert bt.verify(sim.model, tmp_path / "m.onnx", [x]).exact
    assert 10 < sqnr(before, sim.model(x)[0]) < 30


def test_a_width_of_32_is_float():
    rnn, x = nn.LSTM(4, 5), torch.rand(6, 3, 4)
    layer = QcQuantizeRecurrent(rnn, 32, 32, "nearest", "tf")
    layer.set_mode(QcQuantizeOpMode.ACTIVE)
    assert torch.equal(layer(x)[0], rnn(x)[0])


def test_an_export_with_only_some_encodings(tmp_path):
    model, x = Net().eval(), images()[0]
    sim = aimet.QuantizationSimModel(model, x)
    with pytest.raises(bt.QuantizationError, match="not calibrated"):
        sim.export(tmp_path, "m", x)
    sim.model.conv1.input_quantizer.encoding = TfEncoding(-5, 5.1)
    sim.model.fc.output_quantizer.encoding = TfEncoding(-1, 2)
    sim.model.fc.param_quantizers["weight"].encoding = TfEncoding(-0.64, 0.635)
    with pytest.warns(bt.QuantizationWarning, match="got no encoding"):
        sim.export(tmp_path, "m", x)
    found = json.loads((tmp_path / "m_torch.encodings").read_text())
    assert list(found["activation_encodings"]) == ["conv1", "fc"]
    assert found["activation_encodings"]["fc"]["output"]["0"]["max"] == pytest.approx(2)
    assert found["param_encodings"]["fc.weight"][0]["scale"] == pytest.approx(0.005)
    assert 20 < sqnr(model(x), run_file(tmp_path / "m.onnx", x)[0]) < 60
    assert sim.model.bn1.output_quantizer.enabled and not sim.model.calibrated
