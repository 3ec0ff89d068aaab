import json
import warnings

import integer_reference
import numpy as np
import onnx
import pytest
import safetensors.numpy
import tidl_importer
import torch
import torch.nn.functional as F
from edge_models import Decoder, Mobile, block
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, calibrated, images, is_near, run_file, sqnr, train_steps
from torch import nn
from vendor_rules import File, check_dpu, check_tidl

import bittrue as bt

pytestmark = pytest.mark.filterwarnings("ignore:The target .* approximates")
CHECKS = {
    "tidl-tda4vm": lambda path: check_tidl(path, symmetric=True),
    "tidl-am68a": lambda path: check_tidl(path, symmetric=False),
    "vitis-dpu": check_dpu,
}


def assert_bit_true(qmodel, x, folder):
    path = bt.export(qmodel, folder / "model.onnx", batch_size=len(x))
    CHECKS[qmodel.target.name](path)
    if qmodel.target.name == "vitis-dpu":
        values = integer_reference.run(path, x.numpy())
    else:
        values, changed = tidl_importer.run(path, x.numpy(), qmodel.target.weights.per_channel)
        assert not changed
    assert np.array_equal(values["output"], qmodel.eval()(x).numpy())
    return path, values


@pytest.mark.parametrize("target", CHECKS)
@pytest.mark.parametrize(("model", "side"), [(Mobile, 24), (Decoder, 16)])
@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.sweep
def test_plain_integers_from_the_file_equal_eval(tmp_path, target, model, side, effort):
    model, data = model().eval(), images(6, side=side)
    assert bt.inspect(model, data[0], target=target).findings == []
    qmodel, x = bt.quantize(model, data, target=target, effort=effort), images(1, side=side)[0]
    path, values = assert_bit_true(qmodel, x * 1.5, tmp_path)
    assert sqnr(model(x), qmodel(x)) > 18
    dump = bt.export(qmodel, tmp_path / "layers.safetensors", inputs=x * 1.5)
    layers = {k: v for k, v in safetensors.numpy.load_file(dump).items() if k.endswith(".output")}
    assert len(layers) > 10
    for key, codes in layers.items():
        expected = values[key.removesuffix(".output") + "/codes"]
        assert codes.dtype == expected.dtype and np.array_equal(codes, expected), key
    result = bt.verify(qmodel, path, data)
    assert is_near(result, 16) and not result.float_ops, result


@pytest.mark.parametrize("target", CHECKS)
@pytest.mark.sweep
def test_training_follows_the_device_and_stays_bit_true(tmp_path, target):
    data = images(4, side=16)
    qmodel = calibrated(Decoder().eval(), data, target=target)
    exact = qmodel(data[0])
    qmodel.train().configure_training(freeze_batch_norm=True, ranges="frozen")
    assert sqnr(exact, qmodel(data[0])) > sqnr(exact, qmodel.model.eval()(data[0]))
    qmodel.configure_training(freeze_batch_norm=False, ranges="learned")
    losses = train_steps(qmodel, torch.optim.Adam(qmodel.parameters(), 1e-2), data * 4)
    assert losses[-1] < losses[0] / 2
    assert_bit_true(qmodel, data[0], tmp_path)
    bt.save(qmodel, tmp_path / "checkpoint.safetensors")
    loaded = bt.load(tmp_path / "checkpoint.safetensors", Decoder())
    assert loaded.target == qmodel.target and torch.equal(loaded.eval()(data[0]), qmodel(data[0]))


@settings(max_examples=12)
@given(st.lists(st.integers(-14, 7), min_size=6, max_size=6))
def test_shifts_stay_within_limits_at_any_magnitudes(tmp_path, exponents):
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.c(m.a(x) + m.b(x)) * m.a(x),
        **{name: nn.Conv2d(3, 3, 1) for name in "abc"},
    )
    with torch.no_grad():
        for parameter, exponent in zip(model.parameters(), exponents, strict=True):
            parameter *= 2.0**exponent
    data = images(1)
    assert_bit_true(calibrated(model, data, target="vitis-dpu"), data[0], tmp_path)


def test_verify_explains_ties_and_still_finds_a_stale_file(tmp_path):
    data = images(side=24)
    qmodel = calibrated(Mobile(), data, target="vitis-dpu")
    result = bt.verify(qmodel, path := bt.export(qmodel, tmp_path / "model.onnx"), data)
    assert not result.exact and result.rounding_only and "ties" in str(result)
    qmodel.model.project[0].weight.data[:2] *= -1
    result = bt.verify(qmodel, path, data)
    assert not result.rounding_only and result.first_difference == "project.0"


def test_amds_file_does_not_saturate_in_a_plain_session(tmp_path):
    """Large inputs meet large weights, whose pairs overflow the int8 kernels of AVX2."""
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    for layer in model[0], model[3]:
        layer.weight.data.uniform_(0.8, 0.99)
    data = [torch.rand(4, 8, 8, 8) / 10 + 0.89]
    qmodel = calibrated(model, data, target="vitis-dpu")
    assert sqnr(qmodel(data[0]), run_file(bt.export(qmodel, tmp_path / "m.onnx"), data[0])[0]) > 35


def test_a_fixed_batch_size_serves_batches_of_any_size(tmp_path):
    qmodel = calibrated(target="tidl-am68a")
    path = bt.export(qmodel, tmp_path / "model.onnx")
    assert File(path).shapes["x"] == [1, 3, 8, 8]
    result = bt.verify(qmodel, path, [*images(1, rows=7), *images(1, rows=1)])
    assert result.values == 8 * 5 and result.max_steps <= 1
    assert File(bt.export(qmodel, path, batch_size=4)).shapes["output"] == [4, 5]


@pytest.mark.parametrize(
    ("target", "values", "scale", "codes"),
    [
        ("vitis-dpu", [-2.5, -1.5, 1.5, 2.5, 127.4], 1.0, [-2, -1, 2, 3, 127]),
        ("vitis-dpu", [-1e-6, 1e-6], 2**-12, [0, 0]),
        ("tidl-tda4vm", [-1.0, 1.0], 2**-7, [-128, 127]),
        ("tidl-tda4vm", [0.0, 1.0], 2**-8, [0, 255]),
    ],
)
def test_documented_grids(tmp_path, target, values, scale, codes):
    x = torch.tensor([values] * 2)
    layer = nn.Linear(len(values), 1, bias=False)  # a narrow bias may need a coarser grid
    qmodel = calibrated(layer, [x], target=target, method="minmax")
    found = safetensors.numpy.load_file(bt.export(qmodel, tmp_path / "q.safetensors", inputs=x))
    assert found["input.output"][0].tolist() == codes
    assert (found["input.output_scale"], found["input.output_zero_point"]) == (scale, 0)


def test_dpu_weights_round_away_from_zero_and_the_table_gives_positions(tmp_path):
    layer = nn.Linear(5, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[-2.5, -1.5, 1.5, 2.5, 100]]), torch.ones(1)
    qmodel = calibrated(nn.Sequential(layer), [torch.eye(5) * 0.9], target="vitis-dpu")
    file = File(bt.export(qmodel, tmp_path / "model.onnx"))
    assert file.constants["0.weight"].tolist() == [[-3, -2, 2, 3, 100]]
    table = json.loads((tmp_path / "model.fix_positions.json").read_text())
    assert table["param"] == {"0.weight": [[8, 0]], "0.bias": [[8, 6]]}
    assert (table["input"], table["output"]) == ({"input": [[8, 7]]}, {"0/output": [[8, 0]]})
    assert {node.input[0] for node in file.quantizers} >= {"input", "0/output", "0.weight"}


def test_the_position_search_gives_up_an_outlier():
    layer = nn.Linear(4000, 1)
    layer.weight.data.uniform_(-0.99, 0.99)[0, 0] = 1.05
    data = [torch.randn(4, 4000)]

    def scale(method):
        qmodel = calibrated(nn.Sequential(layer), data, target="vitis-dpu", method=method)
        return float(qmodel.simulation.deployment().weight_of("0").scale)

    assert (scale("minmax"), scale("mse"), scale("auto")) == (2**-6, 2**-7, 2**-7)


def test_no_approximation_is_silent():
    def model(slope):
        return nn.Sequential(block(3, 4, 3, nn.LeakyReLU(slope)), nn.AvgPool2d(3), nn.Hardswish())

    x = images(1, side=9)[0]
    with pytest.warns(bt.QuantizationWarning, match="26/256 in place of 0.1.*7/64.*2731/16384"):
        qmodel = bt.prepare(model(0.1), x, target="vitis-dpu")
    assert "7/64 in place of 1/9" in qmodel.plan["1"].rule
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        assert list(bt.inspect(model(0.1), x, target="vitis-dpu").approximations) == [
            "0.2",
            "1",
            "2",
        ]
        (finding,) = bt.inspect(model(0.01), x, target="vitis-dpu").findings
    assert finding.layer == "0.2" and "0.01" in finding.reason and "0.1015625" in finding.fix


def test_equalization_keeps_a_relu6_that_saturates(tmp_path):
    model = nn.Sequential(block(3, 8, 3, nn.ReLU6()), block(8, 8, 3, groups=8)).eval()
    model[0][1].weight.data = torch.logspace(-2, 1.3, 8)
    model[0][1].bias.data.zero_()
    model[1][0].weight.data /= model[0][1].weight.data.view(-1, 1, 1, 1).clamp(max=1)
    data = images(6)
    qmodel = calibrated(model, data, target="vitis-dpu")
    before = sqnr(model(data[0]), qmodel(data[0]))
    bt.equalize(qmodel, data)
    assert sqnr(model(data[0]), qmodel(data[0])) > max(before + 10, 22)
    assert_bit_true(qmodel, data[0], tmp_path)


def test_the_clip_form_gives_tidl_the_same_integers(tmp_path):
    model, data = Mobile().eval(), images(side=24)
    model.fc.weight.data.clamp_(-0.2, 0.2)[0, 0] = 0.2505  # its code is 64
    qmodel = calibrated(model, data, target="tidl-tda4vm", method="minmax")
    integers = File(bt.export(qmodel, tmp_path / "qdq.onnx"))
    floats = File(path := bt.export(qmodel, tmp_path / "clip.onnx", form="clip"))
    assert not floats.quantizers and sqnr(qmodel(data[0]), run_file(path, data[0])[0]) > 25
    for node in integers.quantizers:
        scale, name = float(integers.scale(node)), node.input[0]
        if name.endswith(".weight"):  # TI's import: the range is the next power of two
            weight = floats.constants[name]
            step = 2.0 ** np.ceil(np.log2(np.abs(weight).max())) / 128
            again = np.clip(np.round(weight / step), -128, 127) * step
            assert np.array_equal(again, integers.constants[name] * scale), name
        elif name.endswith("/output") and name in floats.maker:
            clip = floats.maker[name]
            if clip.op_type == "Clip":
                low, high = (float(floats.constants[key]) for key in clip.input[1:])
                assert 2.0 ** np.ceil(np.log2(high)) / (128 if low else 256) == scale or (
                    low == 0 and integers.zero(node).dtype == np.int8
                )
            else:
                assert clip.op_type in ("MaxPool", "Reshape")
    options = [
        json.loads((tmp_path / f"{n}.compile_options.json").read_text()) for n in ("qdq", "clip")
    ]
    assert options[0]["advanced_options:prequantized_model"] == 1
    assert options[1] == {
        "tensor_bits": 8,
        "accuracy_level": 0,
        "advanced_options:quantization_scale_type": 1,
    }
    with pytest.raises(bt.QuantizationError, match="float graph"):
        bt.verify(qmodel, path, data)
    with pytest.raises(bt.QuantizationError, match="tidl-tda4vm"):
        bt.export(calibrated(target="tidl-am68a"), path, form="clip")


def test_float_layers_are_written_at_opset_17_and_denied_to_tidl(tmp_path):
    def forward(m, x):
        x = F.mish(F.gelu(m.norm(m.conv(x)), approximate="tanh")) + F.gelu(m.conv(x))
        return m.fc(m.rnn(x.amax(2).view(x.shape[0], 4, -1))[0].std(1))

    parts = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.GroupNorm(2, 4), "fc": nn.Linear(5, 2)}
    model, data = Lambda(forward, rnn=nn.GRU(6, 5, batch_first=True), **parts).eval(), images()
    qmodel = calibrated(model, data, target="tidl-am68a")
    path = bt.export(qmodel, tmp_path / "model.onnx")
    result = bt.verify(qmodel, path, data)
    assert is_near(result) and "norm" in result.float_layers, result
    assert onnx.load(path).opset_import[0].version == 17
    denied = json.loads((tmp_path / "model.compile_options.json").read_text())[
        "deny_list:layer_name"
    ]
    assert "norm/" in denied and "conv" not in denied


def around(*layers):
    return nn.Sequential(nn.Conv2d(3, 8, 1), *layers, nn.ReLU(), nn.LazyConv2d(4, 1))


@pytest.mark.parametrize(
    ("target", "layer", "reason"),
    [
        ("vitis-dpu", lambda: nn.Conv2d(8, 8, 17), "kernel at most 16, and it has 17"),
        ("vitis-dpu", lambda: nn.Conv2d(8, 8, 3, 9), "stride at most 8"),
        ("vitis-dpu", lambda: nn.Conv2d(8, 8, 3, padding=3), "excess_padding"),
        ("vitis-dpu", nn.Sigmoid, "no integer sigmoid"),
        ("vitis-dpu", nn.GELU, "no integer gelu"),
        ("vitis-dpu", lambda: nn.UpsamplingBilinear2d(scale_factor=2), "align_corners"),
        ("vitis-dpu", lambda: nn.ConvTranspose2d(8, 8, 3, 2, output_padding=1), "output_padding"),
        ("vitis-dpu", lambda: nn.ReflectionPad2d(1), "reflect"),
        ("tidl-tda4vm", lambda: nn.Conv2d(8, 8, 9, 2), "with stride 2, kernel at most 7"),
        ("tidl-tda4vm", lambda: nn.Conv2d(8, 8, 3, (1, 2)), "equal_strides"),
        ("tidl-tda4vm", lambda: nn.Conv2d(8, 8, 9, groups=8), "depthwise conv needs kernel"),
        ("tidl-j721e", lambda: nn.MaxPool2d(2, 1), "stride 2"),
        ("tidl-am68a", lambda: nn.AdaptiveAvgPool2d(1), "area at most 1024, and it has 1600"),
        ("tidl-am68a", lambda: nn.Upsample(scale_factor=3), "factor"),
        ("tidl-am67a", lambda: nn.Conv2d(8, 8, 3, 3), "stride 1 or 2"),
        ("tidl-am62a", nn.Mish, "no integer mish"),
        ("tidl-am68a", lambda: nn.GELU("tanh"), "mode none, and it has tanh"),
        ("DPUCVDX8G_ISA3_C32B3", lambda: nn.Conv2d(8, 8, 3, 9), "stride at most 8"),
        ("DPUCV2DX8G_ISA1_C20B14", lambda: nn.Conv2d(8, 8, 3, 17), "stride at most 16"),
        ("DPUCAHX8H_ISA2", lambda: nn.Conv2d(8, 8, 3, groups=8), "depthwise conv needs groups 1"),
        ("DPUCAHX8H_ISA2_DWC", lambda: nn.Conv2d(8, 8, 4, groups=8), "kernel 1 or 2 or 3 or 5"),
        ("DPUCAHX8H_ISA2_DWC", lambda: nn.MaxPool2d(9), "kernel at most 8"),
    ],
)
@pytest.mark.sweep
def test_inspect_names_what_a_chip_cannot_run(target, layer, reason):
    model, x = around(layer()), torch.zeros(1, 3, 40, 40)
    model(x)
    result = bt.inspect(model, x, target=target)
    (finding,) = result.findings
    assert (finding.layer, result.pieces) == ("1", 2) and reason in finding.reason and finding.fix


def test_channel_limits_follow_the_size_of_the_dpu():
    model, x = nn.Sequential(nn.Conv2d(3, 2560, 1)), torch.zeros(1, 3, 2, 2)
    sizes = [512, 800, 1024, 1152, 1600, 2304, 3136, 4096]
    refused = [n for n in sizes if bt.inspect(model, x, target=f"DPUCZDX8G_ISA1_B{n}").findings]
    assert refused == [512, 1024]


@pytest.mark.parametrize("name", ["DPUCVDX8H_ISA1_F2W2_8PE", "DPUCZDX8G_ISA0_B4096", "tidl-am62"])
def test_no_other_chip_is_suggested(name):
    with pytest.raises(bt.QuantizationError, match=r"Target\.names") as caught:
        bt.Target.load(name)
    assert not [n for n in bt.Target.names() if n in str(caught.value).replace(name, "")]


def keyword_spotter():
    def forward(m, x):
        x = F.max_pool1d(m.norm(m.stem(x)).relu(), 2)
        x = F.avg_pool1d(x + m.mix(m.depthwise(x).relu()), 2)
        return m.fc(F.adaptive_avg_pool1d(m.dilated(F.pad(x, (4, 0))).relu(), 1).flatten(1))

    layers = {
        "stem": nn.Conv1d(3, 8, 3, stride=2, padding=1),
        "norm": nn.BatchNorm1d(8),
        "depthwise": nn.Conv1d(8, 8, 3, padding=1, groups=8),
        "mix": nn.Conv1d(8, 8, 1),
        "dilated": nn.Conv1d(8, 8, 3, dilation=2),
        "fc": nn.Linear(8, 4),
    }
    return Lambda(forward, **layers).eval()


@pytest.mark.parametrize("target", CHECKS)
@pytest.mark.sweep
def test_1d_layers_are_lifted_to_2d(tmp_path, target):
    model, data = keyword_spotter(), list(torch.randn(6, 4, 3, 64))
    assert bt.inspect(model, data[0], target=target).findings == []
    qmodel = bt.quantize(model, data, target=target)
    path, _ = assert_bit_true(qmodel, data[0], tmp_path)
    assert sqnr(model(data[0]), qmodel(data[0])) > 20
    assert not bt.verify(qmodel, path, data).float_ops
    train_steps(qmodel.train(), torch.optim.SGD(qmodel.parameters(), 1e-3), data[:2])
    assert qmodel.model.depthwise.weight.grad.any()
    assert_bit_true(qmodel, data[0], tmp_path)
    bt.save(qmodel, tmp_path / "m.safetensors")
    loaded = bt.load(tmp_path / "m.safetensors", keyword_spotter()).eval()
    assert torch.equal(loaded(data[1]), qmodel(data[1]))
    if target == "vitis-dpu":
        result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.xmodel"), data)
        assert result.exact and not result.float_ops, result


@pytest.mark.parametrize(("offset", "scheme"), [(0, "symmetric"), (10, "unsigned")])
def test_the_plan_says_whether_a_grid_is_signed(offset, scheme):
    qmodel = calibrated(data=[x + offset for x in images()], target="tidl-am68a")
    assert next(iter(qmodel.plan)).format.scheme == scheme
