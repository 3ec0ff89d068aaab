"""The exported integers, run by PyTorch's own quantized kernels."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from edge_models import Mobile, block
from support import Lambda, calibrated, images, is_near, verified
from torch import nn

import bittrue as bt

ENGINES = [e for e in ("fbgemm", "qnnpack") if e in torch.backends.quantized.supported_engines]
pytestmark = [pytest.mark.parametrize("engine", ENGINES), pytest.mark.filterwarnings("ignore")]
OPS = torch.ops.quantized


class Kernels:
    def __init__(self, qmodel, x, folder):
        torch.backends.quantized.engine = qmodel.target.name
        path = bt.export(qmodel, folder / "model.safetensors", inputs=x)
        self.file = safetensors.torch.load_file(path)

    def grid(self, name):
        return float(self.file[f"{name}.output_scale"]), int(self.file[f"{name}.output_zero_point"])

    def checked(self, name, y):
        codes = y.int_repr().clamp(*self.file[f"{name}.output_limits"].tolist())
        assert torch.equal(codes, self.file[f"{name}.output"]), name
        assert (y.q_scale(), y.q_zero_point()) == self.grid(name)
        layout = torch.channels_last if y.dim() == 4 else torch.contiguous_format
        y = torch._make_per_tensor_quantized_tensor(codes, *self.grid(name))
        return y.contiguous(memory_format=layout)

    def enter(self, name, x):
        return self.checked(name, torch.quantize_per_tensor(x, *self.grid(name), torch.quint8))

    def parameters(self, name):
        codes, scale = self.file[f"{name}.weight"], self.file[f"{name}.weight_scale"]
        bias = self.file[f"{name}.bias"] * (scale * self.file[f"{name}.input_scale"])
        if len(scale) == 1:
            return torch._make_per_tensor_quantized_tensor(codes, float(scale), 0), bias
        zeros = torch.zeros(len(scale), dtype=torch.long)
        return torch._make_per_channel_quantized_tensor(codes, scale.double(), zeros, 0), bias

    def conv(self, name, x, stride=1, groups=1):
        weight, bias = self.parameters(name)
        geometry = [stride] * 2, [weight.shape[2] // 2] * 2, [1, 1], groups
        packed = OPS.conv2d_prepack(weight, bias, *geometry)
        return self.checked(name, OPS.conv2d(x, packed, *self.grid(name)))

    def apply(self, name, op, *inputs):
        return self.checked(name, op(*inputs, *self.grid(name)))


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.sweep
def test_a_whole_network(tmp_path, engine, effort):
    qmodel = bt.quantize(Mobile(), images(6, side=24), target=engine, effort=effort)
    x = torch.randn(64, 3, 24, 24)
    k = Kernels(qmodel, x, tmp_path)
    y = k.checked("max_pool2d", F.max_pool2d(k.conv("stem.0", k.enter("x", x)), 3, 2, 1))
    branch = k.conv("project.0", k.conv("depthwise.0", k.conv("expand.0", y), groups=16))
    y = k.apply("add", OPS.add_relu, y, branch)
    y = k.conv("down.0", k.apply("cat", OPS.cat, [y, k.conv("side.0", y)], 1), 2, 16)
    y = k.checked("avg_pool2d", F.avg_pool2d(y, 2))
    y = k.checked("adaptive_avg_pool2d", F.adaptive_avg_pool2d(y, 1)).flatten(1)
    y = k.apply("fc", OPS.linear, y, OPS.linear_prepack(*k.parameters("fc")))
    assert torch.equal(y.dequantize(), qmodel(x))
    result = verified(qmodel, [x])
    assert is_near(result, 4) and not result.float_ops, result


def test_gates(tmp_path, engine):
    model = Lambda(lambda m, x: m.a(x) * torch.sigmoid(m.b(x)), a=block(3, 8, 3), b=block(3, 8, 1))
    x = torch.randn(16, 3, 16, 16)
    k = Kernels(calibrated(model, [x], target=engine), x, tmp_path)
    y = k.enter("inputs_0", x)
    k.apply("mul", OPS.mul, k.conv("a.0", y), k.checked("sigmoid", k.conv("b.0", y).sigmoid()))


def test_formats(engine):
    plan = calibrated(nn.Sequential(block(3, 8, 3)), target=engine).plan
    server = engine == "fbgemm"
    assert (plan["0.0"].format.bits, plan["0.0.weight"].format.per_channel) == (8 - server, server)
