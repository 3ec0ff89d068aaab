"""Every argument of an operator reaches the file, at every size."""

import random

import pytest
import pytorch_samples
import torch
import torch.nn.functional as F
from support import Lambda, calibrated, run_file, sqnr
from torch import nn
from torch.export import Dim

import bittrue as bt

SIDES = {"input": {2: Dim("height"), 3: Dim("width")}}
CASES = {
    "adaptive average": (nn.AdaptiveAvgPool2d(2), [(8, 8), (9, 9), (16, 16), (3, 7)]),
    "adaptive maximum": (nn.AdaptiveMaxPool2d((2, 3)), [(8, 6), (9, 9), (16, 16)]),
    "to a size": (nn.Upsample(size=(224, 224)), [(16, 16), (52, 8)]),
    "to a size, smoothly": (nn.Upsample(size=(20, 9), mode="bilinear"), [(16, 16), (52, 8)]),
    "divisor": (nn.AvgPool2d(2, divisor_override=1), [(8, 8)]),
    "divisor and padding": (nn.AvgPool2d(3, 2, 1, True, divisor_override=5), [(8, 8), (9, 6)]),
    "rounded up": (nn.MaxPool2d(3, 2, ceil_mode=True), [(9, 9), (8, 8), (4, 7)]),
    "fraction": (nn.Upsample(scale_factor=1.05, mode="bilinear"), [(8, 32)]),
    "fraction, any size": (nn.Upsample(scale_factor=1.05, mode="bilinear"), [(8, 32), (40, 19)]),
    "fraction, nearest": (nn.Upsample(scale_factor=1.7), [(8, 32), (10, 30), (70, 90)]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_file_follows_the_arguments(tmp_path, name):
    layer, sizes = CASES[name]
    model, data = nn.Sequential(nn.Conv2d(4, 4, 1), layer), [torch.randn(2, 4, *s) for s in sizes]
    qmodel = calibrated(model, data, dynamic_shapes=SIDES if len(sizes) > 1 else None)
    path = bt.export(qmodel, tmp_path / "m.onnx")
    for x in data:
        assert sqnr(model(x), qmodel(x)) > 25
        torch.testing.assert_close(run_file(path, x)[0], qmodel(x), atol=1e-4, rtol=1e-4)


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x, mask=None, skip=None):
        y = self.conv(x if mask is None else x * mask)
        return y if skip is None else y + skip


def test_an_input_after_none_is_not_dropped(tmp_path):
    model, data = Skip(), [(torch.randn(2, 4, 5, 5), None, torch.randn(2, 4, 5, 5))] * 2
    (x, _, skip), qmodel = data[0], calibrated(model, data)
    assert sqnr(model(*data[0]), run_file(bt.export(qmodel, tmp_path / "m.onnx"), x, skip)[0]) > 25
    with pytest.raises(bt.QuantizationError, match="a tensor for 'mask'"):
        bt.calibrate(qmodel, [(x, x, skip)])


@pytest.mark.parametrize("soft", [False, True])
def test_a_loss_keeps_its_label_smoothing(tmp_path, soft):
    def forward(m, x, labels):
        return F.cross_entropy(m.a(x), labels, reduction="none", label_smoothing=0.3)

    labels = torch.randn(6, 5).softmax(1) if soft else torch.arange(6) % 5
    model, given = Lambda(forward, a=nn.Linear(4, 5)), (torch.randn(6, 4) * 3, labels)
    path = bt.export(calibrated(model, [given]), tmp_path / "m.onnx")
    assert sqnr(model(*given), run_file(path, *given)[0]) > 35


def test_a_float_result_that_is_returned_and_padded_loads(tmp_path):
    def forward(m, x):
        y = m.a(x)
        return y, F.avg_pool2d(y, 2, 2, 1, divisor_override=3)

    model, x = Lambda(forward, a=nn.Conv2d(4, 4, 1)), torch.randn(2, 4, 6, 6)
    path = bt.export(calibrated(model, [x], overrides={"*": "float"}), tmp_path / "m.onnx")
    torch.testing.assert_close(tuple(run_file(path, x)), model(x))


def test_padding_that_crops(tmp_path):
    model = Lambda(lambda m, x: F.pad(m.a(x), (3, -2, -1, 2), "reflect"), a=nn.Conv2d(4, 4, 1))
    qmodel = calibrated(model, data := [torch.randn(2, 4, 5, 5)])
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), data).exact


def after_conv(function, **parts):
    return Lambda(lambda m, x: function(m, m.conv(x)), conv=nn.Conv2d(4, 4, 1), **parts)


ODD = {
    "batch statistics": lambda: after_conv(
        lambda m, y: F.batch_norm(y, m.bn.running_mean, m.bn.running_var, training=True),
        bn=nn.BatchNorm2d(4),
    ),
    "a pool with no batch axis": lambda: after_conv(lambda m, y: F.max_pool3d(y, 2, 1, 0, 1, True)),
    "a stack of one": lambda: after_conv(lambda m, y: torch.stack([y], -1)),
    "an empty buffer": lambda: after_conv(lambda m, y: y, empty=nn.Buffer(torch.zeros(0).long())),
    "a scalar's slope": lambda: after_conv(lambda m, y: m.act(y.sum()), act=nn.PReLU()),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_uses(tmp_path, name):
    model, x = ODD[name]().eval(), torch.randn(3, 4, 5, 5)
    qmodel = calibrated(model, [x], method="minmax")
    (deployed,) = run_file(bt.export(qmodel, tmp_path / "m.onnx"), x)
    torch.testing.assert_close(deployed, qmodel(x), atol=1e-4, rtol=1e-4)
    assert sqnr(model(x), deployed) > 20


def test_slopes_beside_sixteen_bits(tmp_path):
    model = after_conv(lambda m, y: m.act(y), act=nn.PReLU(4, 0.31))
    qmodel = calibrated(model, [x := torch.randn(3, 4, 5, 5)], target="aimet", activation_bits=16)
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), [x]).max_steps <= 1


def test_a_transposed_convolution_at_sixteen_bits(tmp_path):
    model, x = nn.Sequential(nn.ConvTranspose2d(4, 4, 4, 2, 1)), torch.randn(3, 4, 5, 5)
    qmodel = calibrated(model, [x], activation_bits=16)
    (deployed,) = run_file(bt.export(qmodel, tmp_path / "m.onnx"), x)
    assert sqnr(qmodel(x), deployed) > 80 and sqnr(model(x), deployed) > 35


def test_a_grouped_transposed_convolution_needs_one_scale_in_a_standard_file(tmp_path):
    model, x = nn.Sequential(nn.ConvTranspose1d(4, 6, 3, groups=2)), torch.randn(3, 4, 5)
    with pytest.raises(bt.QuantizationError, match="per_channel"):
        bt.export(calibrated(model, [x]), tmp_path / "m.onnx", form="float")
    qmodel = calibrated(model, [x], overrides={"0": {"per_channel": False}})
    assert sqnr(model(x), run_file(bt.export(qmodel, tmp_path / "m.onnx", form="float"), x)[0]) > 30


def test_an_axis_that_is_fixed_in_one_place_is_named():
    model, side = after_conv(lambda m, y: y * torch.ones(5, 1)), Dim("side")
    with pytest.warns(bt.QuantizationWarning, match="fixes axis 2 of 'inputs_0' at 5"):
        bt.prepare(model, torch.randn(2, 4, 5, 5), dynamic_shapes=({2: side, 3: side},))


@pytest.mark.parametrize("part", range(4))
@pytest.mark.sweep
def test_a_slice_of_pytorchs_own_samples(part):
    """`make test-all` runs them all."""
    names, chooser, found = sorted(pytorch_samples.catalogue()), random.Random(part), []
    for name in names[part::16]:
        if samples := pytorch_samples.samples_of(name):
            index = chooser.randrange(len(samples))
            way = chooser.choice(pytorch_samples.ways(name, index))
            found.append((*(pytorch_samples.outcome(samples[index], way) or ["none"]), name, index))
    assert [each for each in found if each[0] == "wrong"] == []
    assert sum(each[0] == "right" for each in found) > len(found) / 2
