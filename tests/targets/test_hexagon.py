"""Against Qualcomm's emulator."""

import json

import onnx
import pytest
import torch
import torch.nn.functional as F
from edge_models import Decoder, Mobile, block
from language_cases import language_model, texts
from support import Lambda, Net, calibrated, images, is_near, sqnr
from torch import nn
from torch.utils._pytree import tree_leaves as leaves

import bittrue as bt
from bittrue.backends.onnx import qnn
from bittrue.verification.runner import Runner

emulator = pytest.mark.skipif(not qnn.is_installed(), reason="needs onnxruntime-qnn")


both_chips = pytest.mark.parametrize("target", ["qualcomm-htp", "qualcomm-htp-v73"])


def on_emulator(model, data, folder, target="qualcomm-htp", **options):
    qmodel = calibrated(model.eval(), data, target=target, **options)
    result = bt.verify(qmodel, bt.export(qmodel, folder / "model.onnx"), data, runtime="qnn-htp")
    assert result.runtime == "qnn-htp"
    # Agreement means nothing if both are far from the model, or constant.
    expected, actual = (
        torch.cat([y.flatten() for y in leaves(m(data[0]))]) for m in (model, qmodel)
    )
    assert sqnr(expected, actual) > (15 if options.get("weight_bits") == 4 else 22)
    return result


def after_conv(*layers):
    return nn.Sequential(block(3, 8, 3), *layers)


def with_dead_channel(conv):
    conv.weight.data[0] *= 1e-6
    return conv


def with_slopes(prelu):
    prelu.weight.data.normal_(0, 0.4)
    return prelu


EXACT = {
    "residual": Net,
    "pool": lambda: after_conv(nn.MaxPool2d(3, 2, 1), block(8, 8, 3, groups=8)),
    "relu6": lambda: after_conv(block(8, 8, 5, nn.ReLU6(), 2, groups=8), nn.Hardtanh(-1, 2)),
    "tables": lambda: after_conv(nn.Hardswish(), nn.LeakyReLU(0.2), nn.Tanh(), nn.Sigmoid()),
    "transposed": lambda: after_conv(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.ReLU()),
    "lone norm": lambda: after_conv(nn.ReLU(), block(8, 8, 1)[1], nn.Linear(24, 7)),
    "product": lambda: Lambda(
        lambda m, x: m.a(x) @ m.b(x), a=block(3, 4, 3), b=block(3, 4, 1, nn.ReLU())
    ),
    "shared relu": lambda: Lambda(
        lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 1)),
        a=block(3, 4, 3),
        b=block(3, 4, 1, nn.ReLU6()),
        c=block(8, 4, 1),
    ),
    "dense block": lambda: Lambda(
        lambda m, x: m.c(torch.cat([y := m.a(x), m.b(y) * 3], 1)),
        a=block(3, 8, 3, nn.Identity()),
        b=nn.Conv2d(8, 8, 1),
        c=nn.Conv2d(16, 8, 1),
    ),
    "concat of rearranged": lambda: Lambda(
        lambda m, x: m.c(torch.cat([*F.silu(m.b(x)).chunk(2, 1), (m.a(x) * 3.3).mT], 1)),
        a=nn.Conv2d(3, 32, 1),
        b=nn.Conv2d(3, 32, 1),
        c=nn.Conv2d(64, 8, 1),
    ),
    "concat onto a coarser grid": lambda: Lambda(
        lambda m, x: (m.c(torch.cat([F.silu(m.a(x) * 3.7), y := F.silu(m.b(x))], 1)), m.d(y)),
        a=nn.Conv2d(3, 8, 1),
        b=nn.Conv2d(3, 8, 1),
        c=nn.Conv2d(16, 8, 1),
        d=nn.Conv2d(8, 8, 1),
    ),
    "read with and without relu": lambda: Lambda(
        lambda m, x: (y := m.a(x.relu()), m.b(y.relu()), z := m.c(y.flatten(1)), z.relu()),
        a=nn.Conv2d(3, 8, 1),
        b=nn.Conv2d(8, 8, 1),
        c=nn.Linear(8 * 24 * 24, 500),
    ),
    "silu": lambda: after_conv(nn.SiLU(), nn.Conv2d(8, 8, 1), Lambda(lambda m, x: x.sigmoid() * x)),
    "dead channel": lambda: after_conv(with_dead_channel(nn.Conv2d(8, 8, 3, 2, groups=8))),
    "strides": lambda: after_conv(
        *(nn.Conv2d(8, 8, k, s, 3, groups=8) for k, s in ((3, (1, 2)), (9, 2), (3, 3), (2, 2)))
    ),
    "dilated and strided": lambda: after_conv(
        nn.Conv2d(8, 8, 5, 2, 4, dilation=2, groups=8), nn.Conv2d(8, 4, 3, 2, dilation=2)
    ),
    "output padding": lambda: after_conv(nn.ConvTranspose2d(8, 4, 2, 2, output_padding=1)),
    "tiles": lambda: after_conv(nn.AvgPool2d(6)),
    "padded windows": lambda: after_conv(
        nn.Conv2d(8, 8, 1), nn.AvgPool2d(3, 1), nn.AvgPool2d(3, 3, (0, 1)), nn.AvgPool2d(3, 1, 1)
    ),
    "long rows": lambda: after_conv(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(72, 4000)),
    "upsample": lambda: after_conv(nn.UpsamplingNearest2d(scale_factor=2), nn.ZeroPad2d(1)),
    "multiply": lambda: Lambda(
        lambda m, x: (y := m.a(x)) * m.b(y).sigmoid() + y.relu() * m.b(y),
        a=block(3, 8, 3, nn.Identity()),
        b=nn.Conv2d(8, 8, 1),
    ),
    "prelu": lambda: after_conv(with_slopes(nn.PReLU(8)), nn.Linear(24, 9), nn.LeakyReLU(0.3)),
    "bilinear": lambda: after_conv(
        *(nn.Upsample(scale_factor=factor, mode="bilinear") for factor in (0.5, 1.5, 2))
    ),
    "halving": lambda: after_conv(nn.Conv2d(8, 8, 1), nn.AvgPool2d(2)),
    "decoder": Decoder,
}


@emulator
@pytest.mark.parametrize(
    ("name", "weight_bits"), [*((name, 8) for name in EXACT), ("residual", 4), ("relu6", 4)]
)
@both_chips
@pytest.mark.sweep
def test_eval_equals_the_emulator(tmp_path, name, weight_bits, target):
    result = on_emulator(EXACT[name](), images(side=24), tmp_path, target, weight_bits=weight_bits)
    assert result.chip is None
    # A few values in 100,000 differ, where the emulator's float arithmetic rounds its own way.
    share = 0.997 if name == "read with and without relu" else 0.9999
    assert result.equal >= share * result.values and result.max_steps <= 1, result
    assert is_near(result) and not result.float_ops, result


@emulator
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("side", [7, 12])
def test_a_mean_is_exact(tmp_path, bits, side):
    mean, data = Lambda(lambda m, x: x.mean((2, 3))), images(rows=16, side=side)
    model = after_conv(nn.ReLU(), nn.Conv2d(8, 8, 1), mean) if bits == 8 else mean
    assert on_emulator(model, [x + 2 for x in data], tmp_path, activation_bits=bits).exact


WIDE = {"activation_bits": 16}
# The model, its options, the least share of equal outputs, and the most steps between them.
CLOSE = {
    "mobile": (Mobile, {}, 0.85, 1),
    "softmax": (lambda: after_conv(nn.PReLU(8), nn.Conv2d(8, 4, 1), nn.Softmax(-1)), {}, 0.97, 1),
    "float norm": (lambda: after_conv(nn.LayerNorm(24), nn.Linear(24, 3)), {}, 0.6, 4),
    "16 bits": (Mobile, WIDE, 0.5, 16),
    "16 bits, decoder": (Decoder, WIDE, 0.005, 256),
    "mixed": (Mobile, {"overrides": {"depthwise*": WIDE}}, 0.75, 1),
    "mixed, wide": (Mobile, WIDE | {"overrides": {"stem*": {"activation_bits": 8}}}, 0.4, 32),
}


@emulator
@pytest.mark.parametrize("name", CLOSE)
@pytest.mark.sweep
def test_other_kernels_stay_within_a_step(tmp_path, name):
    make, options, share, steps = CLOSE[name]
    result = on_emulator(make(), images(side=24), tmp_path, **options)
    assert is_near(result, steps), result  # each layer, given the same input
    assert result.equal >= share * result.values, result


@emulator
@both_chips
def test_sixteen_bit_layers_are_modelled(tmp_path, target):
    model = Lambda(lambda m, x: m.a(x) + m.b(x), a=nn.Conv2d(3, 32, 3), b=nn.Conv2d(3, 32, 3))
    result = on_emulator(model, images(side=16), tmp_path, target, activation_bits=16)
    # Rounding the true value would be some 20 steps off, and equal on one value in ten.
    assert result.equal >= 0.96 * result.values and result.max_steps <= 2, result


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2, dilation=2), nn.AvgPool2d(5, 2, 2, count_include_pad=False)]
)
def test_windows_that_the_emulator_cannot_do_are_listed(pool):
    result = bt.inspect(after_conv(pool), images(1, side=16)[0], target="qualcomm-htp")
    assert [finding.layer for finding in result.findings] == ["1"]


def test_the_two_chips_differ():
    qmodel = calibrated(after_conv(), data := images(), target="qualcomm-htp-v73")
    older = bt.Target.load("qualcomm-htp-v73").changed(arithmetic="hexagon")
    assert not torch.equal(calibrated(qmodel.model, data, target=older)(data[0]), qmodel(data[0]))


@emulator
def test_no_layer_falls_back_to_the_cpu_unnoticed(tmp_path, capfd):
    model = Lambda(lambda m, x: m.rnn(x.flatten(2))[0], rnn=nn.GRU(64, 4, batch_first=True))
    qmodel = calibrated(model, data := images(), target="qualcomm-htp")
    path = bt.export(qmodel, tmp_path / "model.onnx")
    for runtime in ("qnn-htp", None):
        with pytest.raises(bt.QuantizationError, match=r"cannot run all of .* at the node 'rnn"):
            bt.verify(qmodel, path, data, runtime=runtime)
    assert bt.verify(qmodel, path, data, runtime="onnxruntime").runtime == "onnxruntime"
    assert capfd.readouterr().out == ""


def test_without_the_package(tmp_path, monkeypatch):
    monkeypatch.setattr(qnn, "is_installed", lambda: False)
    qmodel, data = calibrated(target="qualcomm-htp"), images(20)
    path = bt.export(qmodel, tmp_path / "model.onnx")
    with pytest.raises(bt.QuantizationError, match="pip install onnxruntime-qnn"):
        bt.verify(qmodel, path, data, runtime="qnn-htp")
    result = bt.verify(qmodel, path, data)
    assert result.runtime == "onnxruntime" and result.rounding_only and result.max_steps <= 3


def test_fixed_ranges_survive_training_and_reach_the_encodings(tmp_path):
    model = after_conv(
        nn.Tanh(), nn.Conv2d(8, 4, 1), nn.Sigmoid(), nn.Conv2d(4, 4, 1), nn.Softmax(-1)
    )
    qmodel, x = calibrated(model, target="qualcomm-htp").train(), images(1)[0]
    optimizer = torch.optim.Adam(qmodel.parameters(), 0.1)
    qmodel(x).square().sum().backward()
    optimizer.step()
    graph = onnx.load(bt.export(qmodel, tmp_path / "model.onnx")).graph
    document = json.loads((tmp_path / "model.encodings").read_text())
    found = {e["name"]: e for e in document["activation_encodings"] + document["param_encodings"]}
    for name, scale, offset in (("1", 2 / 255, -128), ("3", 1 / 255, 0), ("5", 1 / 255, 0)):
        entry = found[f"{name}/output"]
        assert entry["scale"] == pytest.approx([scale]) and -entry["offset"][0] in (-offset, 127)
    quantized = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    biases = {"0.0.bias", "2.bias", "4.bias"}
    assert found.keys() == quantized | biases | {"0.0.weight", "2.weight", "4.weight"}
    assert {found[name]["bw"] for name in biases} == {32}  # the converter's own default is 8
    options = json.loads((tmp_path / "model.compile_options.json").read_text())
    assert options == {"backend_type": "htp", "offload_graph_io_quantization": "0"}


def test_sixteen_bits_are_more_precise():
    model, data = Net().eval(), images()
    narrow, wide = (
        calibrated(model, data, target="qualcomm-htp", activation_bits=b) for b in (8, 16)
    )
    assert sqnr(model(data[0]), wide(data[0])) > sqnr(model(data[0]), narrow(data[0])) + 3
    assert all("float" not in row.rule for row in wide.plan)


@emulator
@both_chips
@pytest.mark.parametrize("bias", [False, True])
def test_weights_in_blocks_are_exact(tmp_path, target, bias):
    model = nn.Sequential(nn.Linear(64, 64, bias), nn.ReLU(), nn.Linear(64, 8, bias))
    result = on_emulator(
        model, [torch.randn(4, 3, 64)], tmp_path, target, weight_bits=4, block_size=32
    )
    assert result.exact and not result.float_ops


@emulator
@pytest.mark.slow
def test_a_decoder_with_blocks_and_16_bits_runs_whole(tmp_path):
    model, data = language_model("llama", num_hidden_layers=1), texts(2, 1, 8)
    qmodel = calibrated(model, data, target="qualcomm-htp", weight_bits=4, block_size=32)
    runner = Runner(qmodel, bt.export(qmodel, tmp_path / "model.onnx"), "qnn-htp")
    call = qmodel.simulation.example.with_tensors(data[:1])
    assert not runner.float_nodes(call)
    assert sqnr(qmodel(data[0]).logits, runner.run(call)[0]) > 35


@emulator
@pytest.mark.parametrize("share", [0, 1e-7])
def test_a_dead_row_stays_zero_at_16_bits(tmp_path, share):
    model = nn.Linear(64, 32, bias=False)
    model.weight.data[0] *= share
    assert on_emulator(model, [torch.randn(8, 64)], tmp_path, activation_bits=16).max_steps <= 1.05


@emulator
@both_chips
@pytest.mark.parametrize("zero_point", [100, 200], ids=["negative", "positive"])
def test_an_adds_constant_at_a_tie(zero_point, target, tmp_path):
    """The first ratio has 13 fraction bits and is odd, so 128 times it is half of 256."""
    parts = {"a": nn.Conv2d(3, 8, 1), "b": nn.Conv2d(3, 8, 1), "relu": nn.ReLU()}
    model, data = Lambda(lambda m, x: m.a(x) + m.relu(m.b(x)), **parts), images()
    qmodel, scale = calibrated(model, data, target=target), 2**-6
    grids = {"a": (scale * 8195 / 8192, 128), "b": (scale * 0.7, 0), "add": (scale, zero_point)}
    for name, (step, zero) in grids.items():
        qmodel.encodings.set_range(name, -zero * step, (255 - zero) * step)
    path = bt.export(qmodel, tmp_path / "model.onnx")
    assert bt.verify(qmodel, path, data, runtime="qnn-htp").exact
