import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
import xir
import xmodel_reference
from edge_models import Decoder, Mobile
from support import TESTS, Lambda, calibrated, images, sqnr
from torch import nn

import bittrue as bt
from bittrue.backends.xmodel import layers

pytestmark = [
    pytest.mark.filterwarnings("ignore:The target .* approximates"),
    pytest.mark.filterwarnings("error:.*unchecked"),
]
SplitNet = runpy.run_path(str(TESTS.parent / "examples/split_and_residuals.py"))["SplitNet"]


def assert_xir_agrees(path):
    if not xir.is_available():
        pytest.skip("AMD's library is not installed; run make other-cpus")
    assert xir.shapes(path) == {op.name: op.shape for op in xmodel_reference.load(path)}


def channels_last(x):
    return (x.permute(0, 2, 3, 1) if x.dim() == 4 else x).numpy()


def assert_bit_true(model, shape, folder, float_ops=()):
    data = [torch.randn(2, *shape) for _ in range(2)]
    qmodel, x = calibrated(model.eval(), data, target="vitis-dpu"), torch.randn(1, *shape) * 1.3
    path, expected = bt.export(qmodel, folder / "model.xmodel"), qmodel(x)
    expected = expected if isinstance(expected, tuple) else [expected]
    outputs = xmodel_reference.run(path, channels_last(x))[1]
    for ours, theirs in zip(expected, outputs, strict=True):
        assert ours.unique().numel() > 3 and np.array_equal(channels_last(ours), theirs)
    result = bt.verify(qmodel, path, data)
    assert result.exact and set(result.float_ops) == set(float_ops), result
    assert_xir_agrees(path)
    return [op.kind for op in xmodel_reference.load(path)]


def with_statistics(model):
    """Random weights give all-zero outputs until batch norm has seen data."""
    for module in model.modules():
        module.momentum = None
    model.train()(torch.randn(4, 3, 64, 64))
    return model


@pytest.mark.parametrize(
    ("make", "side"),
    [
        (Mobile, 24),
        (Decoder, 16),
        (lambda: with_statistics(torchvision.models.resnet18()), 64),
        (lambda: with_statistics(torchvision.models.mobilenet_v2()), 64),
    ],
)
@pytest.mark.slow
def test_whole_networks_need_no_transpose(tmp_path, make, side):
    assert "transpose" not in assert_bit_true(make(), (3, side, side), tmp_path)


def test_slices_and_a_swish_on_the_cpu(tmp_path):
    assert_bit_true(SplitNet(), (3, 32, 32), tmp_path, ["sigmoid"])


def after_a_layer(function, **parts):
    return Lambda(lambda m, x: function(m, m.first(x)), first=nn.Conv2d(3, 8, 1), **parts)


def layer(module):
    return after_a_layer(lambda m, x: m.layer(x), layer=module)


ON_THE_DPU = {
    "uneven conv": lambda: layer(nn.Conv2d(8, 4, (3, 2), (1, 2), (2, 1), (2, 1))),
    "same padding": lambda: layer(nn.Conv2d(8, 4, (2, 4), padding="same", bias=False)),
    "uneven depthwise": lambda: layer(nn.Conv2d(8, 8, (1, 3), (2, 1), (0, 1), groups=8)),
    "uneven transposed": lambda: layer(nn.ConvTranspose2d(8, 4, (3, 4), (1, 2), (0, 1))),
    "depthwise transposed": lambda: layer(nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8)),
    "grouped transposed": lambda: layer(nn.ConvTranspose2d(8, 4, 2, 2, groups=2)),
    "rounded-up pool": lambda: layer(nn.MaxPool2d((3, 2), (2, 3), (1, 0), ceil_mode=True)),
    "uneven average": lambda: layer(nn.AvgPool2d((3, 2), (1, 2), (1, 0))),
    "adaptive average": lambda: layer(nn.AdaptiveAvgPool2d((2, 5))),
    "global mean": lambda: after_a_layer(lambda m, x: x.mean((2, 3))),
    "mean of rows": lambda: after_a_layer(lambda m, x: x.mean(3, keepdim=True)),
    "flatten": lambda: layer(nn.Sequential(nn.Flatten(), nn.Linear(480, 9), nn.ReLU6())),
    "pad and crop": lambda: after_a_layer(lambda m, x: F.pad(x, (1, 2, 0, -1, 0, 3))),
    "strided slices": lambda: after_a_layer(lambda m, x: x[:, 1:-2, ::2, -7::3]),
    "chunks": lambda: after_a_layer(lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 3)),
    "pixel shuffle": lambda: layer(nn.PixelShuffle(2)),
    "nearest": lambda: layer(nn.Upsample(scale_factor=(2, 3))),
    "bilinear": lambda: layer(nn.Upsample(scale_factor=4, mode="bilinear")),
    "lone relu": lambda: after_a_layer(lambda m, x: x.relu() + x),
    "lone leaky relu": lambda: after_a_layer(lambda m, x: F.leaky_relu(x, 0.1) * x),
    "shifted": lambda: after_a_layer(lambda m, x: (x + x) * 0.3 + 1),
    "read and returned": lambda: after_a_layer(lambda m, x: (x, F.max_pool2d(x, 2), x)),
}


@pytest.mark.parametrize("name", ON_THE_DPU)
@pytest.mark.sweep
def test_every_operator_of_the_dpu(tmp_path, name):
    assert "transpose" not in assert_bit_true(ON_THE_DPU[name](), (3, 6, 10), tmp_path)


def test_heads_that_put_channels_last_cost_nothing(tmp_path):
    def heads(m, x):
        parts = [y.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4) for y in (x, F.max_pool2d(x, 2))]
        return torch.cat(parts, 1)

    assert "transpose" not in assert_bit_true(after_a_layer(heads), (3, 6, 10), tmp_path)


ON_THE_CPU = {
    "softmax": lambda m, x: x.softmax(1) + x.tanh(),
    "functions": lambda m, x: F.gelu(x) - F.leaky_relu(x, 0.3).exp() / 3 + (2 - x).clamp(-1, 2),
    "prelu": lambda m, x: F.prelu(x, torch.linspace(0, 1, 8)),
    "grouped": lambda m, x: F.conv2d(x, torch.linspace(-1, 1, 32).view(8, 4, 1, 1), groups=2),
    "sequence": lambda m, x: F.max_pool1d(F.conv1d(x.flatten(2), torch.ones(2, 4, 3), groups=2), 2),
    "attention": lambda m, x: x.flatten(2).transpose(1, 2) @ x.flatten(2),
    "shuffle": lambda m, x: x.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2)[:, :, 1],
    "reductions": lambda m, x: x.amax(1) + x.sum(1) + x.mean((1, 2), keepdim=True)[:, 0],
    "reflect": lambda m, x: F.pad(F.pad(x, (2, 1, 0, 1), "reflect"), (1, 1, 1, 0), "replicate"),
    "corners": lambda m, x: F.interpolate(x, (9, 13), mode="bilinear", align_corners=True),
    "uneven average": lambda m, x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_what_stays_float_is_written_for_the_cpu(tmp_path, name):
    data = [torch.randn(2, 3, 6, 10)]
    qmodel = calibrated(after_a_layer(ON_THE_CPU[name]), data, target="vitis-dpu")
    result = bt.verify(qmodel, path := bt.export(qmodel, tmp_path / "model.xmodel"), data)
    assert (result.exact or result.float_rounding_only) and result.max_steps < 0.01, result
    assert bool(result.float_ops) == (name != "shuffle")
    assert_xir_agrees(path)


def test_verify_says_what_it_ran_and_finds_a_stale_file(tmp_path):
    model, data = Mobile().eval(), images(side=24)
    qmodel = calibrated(model, data, target="DPUCZDX8G_ISA1_B512")
    path = bt.export(qmodel, tmp_path / "model.xmodel", batch_size=3)
    assert xmodel_reference.load(path)[0].shape == [3, 24, 24, 3]
    result = bt.verify(qmodel, path, data)
    assert result.exact and "reader" in result.runtime and "AMD's compiler" in str(result)
    assert sqnr(model(data[0]), qmodel(data[0])) > 18
    qmodel.model.project[0].weight.data[:2] *= -1
    result = bt.verify(qmodel, path, data)
    assert not result.rounding_only and result.first_difference == "project.0"
    with pytest.raises(bt.QuantizationError, match="Leave runtime out"):
        bt.verify(qmodel, path, data, runtime="onnxruntime")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(bt.QuantizationError, match="damaged"):
        bt.verify(qmodel, path, data)


def test_refusals_leave_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "model.xmodel").write_text("earlier")
    with pytest.raises(bt.QuantizationError, match=r"'onnxruntime' cannot .* \.onnx .*vitis-dpu"):
        bt.export(calibrated(), path)
    with pytest.raises(bt.QuantizationError, match=r"the operation group_norm, at 'layer'"):
        bt.export(calibrated(layer(nn.GroupNorm(2, 8)), target="vitis-dpu"), path)
    monkeypatch.setattr(layers, "sides", lambda before, after: [0, 2 * before[0]] * 2)
    with pytest.raises(bt.QuantizationError, match=r"differs from eval\(\) first at 'conv1'"):
        bt.export(calibrated(target="vitis-dpu"), path)
    assert path.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 1
