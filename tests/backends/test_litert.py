"""Against LiteRT's two sets of kernels, tflite-micro and Vela."""

import json
import os
import sys

import numpy as np
import other_cpus
import pytest
import torch
import torch.nn.functional as F
from edge_models import Mobile
from mobile_cases import CASES, after_conv, on_random_grids, recurrent
from support import Lambda, Net, calibrated, images, is_near, run_file_on, sqnr, train_steps
from torch import nn
from torch.utils._pytree import tree_leaves

import bittrue as bt

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
RUNTIMES = {"litert": "litert", "litert-micro": "tflite-micro", "ethos-u55": "litert-reference"}
ARM = os.environ.get("OTHER_CPUS", "").split()
INTEGER = {"io": "integer", "channels_last": True}


def model_in(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def operators(path):
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    codes = (model := model_in(path)).operatorCodes
    listed = (codes[op.opcodeIndex] for op in model.subgraphs[0].operators)
    return [(names[code.builtinCode], code.version) for code in listed]


def assert_exact(model, folder, target, least=28, **options):
    data = images(2, side=12)
    qmodel = calibrated(model.eval(), data, target=target, **options)
    for expected, y in zip(tree_leaves(model(data[0])), tree_leaves(qmodel(data[0])), strict=True):
        assert sqnr(expected, y) > least
    path, x = bt.export(qmodel, folder / "model.tflite"), images(1, 1, side=12)[0] * 1.3
    for runtime in (None, "litert-reference") if target == "litert-micro" else (None,):
        result = bt.verify(qmodel, path, [*data, x], runtime=runtime)
        assert result.exact and not result.float_ops, result
        assert result.runtime == (runtime or RUNTIMES[target])
    for cpu in ARM * (target == "litert"):
        assert all(map(torch.equal, tree_leaves(qmodel(x)), run_file_on(cpu, path, x))), cpu
    return path


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (name, t)
        for name in CASES
        for t in ("litert", "litert-micro")
        if (name, t) != ("softmax", "litert")
    ],
)
@pytest.mark.sweep
def test_each_operator(tmp_path, name, target):
    assert_exact(CASES[name](), tmp_path, target)


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {"activation_bits": 16})
            for name in ("residual", "transposed", "curves", "product")
        ),
        *((name, {"weight_bits": 4}) for name in ("convolutions", "linear")),
        ("squeeze and excite", {"overrides": {"conv": {"activation_bits": 16}}}),
    ],
)
@pytest.mark.sweep
def test_other_widths(tmp_path, name, options, target):
    least = 44 if "activation_bits" in options else 14
    assert_exact(CASES[name](), tmp_path, target, least, **options)


@pytest.mark.parametrize(
    ("target", "bits"), [("litert", 8), ("litert-micro", 8), ("ethos-u55", 16)]
)
@pytest.mark.slow
def test_the_formulas_on_random_grids(tmp_path, target, bits):
    for qmodel, inputs in on_random_grids(target, bits, 4):
        path = bt.export(qmodel, tmp_path / "model.tflite", check=False)
        result = bt.verify(qmodel, path, [inputs])
        assert result.exact or (result.float_ops == ["SOFTMAX"] and result.max_steps < 0.01), result
        for cpu in ARM * (target == "litert"):
            pairs = zip(
                qmodel.simulation.graph.outputs,
                qmodel(*inputs),
                run_file_on(cpu, path, *inputs),
                strict=True,
            )
            assert {name for name, a, b in pairs if not torch.equal(a, b)} <= {"softmax"}


@pytest.mark.parametrize("cpu", other_cpus.ARM[:1])
def test_a_multiply_on_arm64(tmp_path, cpu):
    if not other_cpus.is_available(cpu):
        pytest.skip("qemu is not installed; run make other-cpus")
    # Scales of few bits put many products on ties, which the two CPUs round apart.
    x = torch.arange(256.0).expand(1, 256, 256) / 16
    qmodel = bt.prepare(Lambda(lambda m, x: x * x.mT), x, target="litert").eval()
    for name, scale in (("inputs_0", 2**-4), ("mul", 1.0)):
        qmodel.encodings.set_range(name, 0, 255 * scale)
    path = bt.export(qmodel, tmp_path / "model.tflite")
    assert torch.equal(run_file_on(cpu, path, x)[0], qmodel(x)) and bt.verify(qmodel, path, [x])


def test_the_file_in_the_plain_runtime(tmp_path):
    qmodel = calibrated(Mobile().eval(), data := images(side=24), target="litert")
    path = bt.export(qmodel, tmp_path / "m.tflite", output_names=["logits"], metadata={"by": "me"})
    run = litert.Interpreter(str(path)).get_signature_runner()
    assert np.array_equal(run(x=data[0][:1].numpy())["logits"], qmodel(data[0][:1]))
    found, content = operators(path), path.read_bytes()
    assert [kind for kind, _ in found].count("TRANSPOSE") == 1
    assert {("CONV_2D", 3), ("FULLY_CONNECTED", 4), ("ADD", 2), ("QUANTIZE", 1)} <= set(found)
    root = schema.Model.GetRootAs(content, 0)
    start = np.frombuffer(content, np.uint8).ctypes.data
    buffers = (root.Buffers(i).DataAsNumpy() for i in range(1, root.BuffersLength()))
    assert all((data.ctypes.data - start) % 16 == 0 for data in buffers)
    assert b"by" in [entry.name for entry in model_in(path).metadata]


@pytest.mark.parametrize("name", ["convolutions", "linear", "heads", "squeeze and excite"])
def test_integer_images_need_no_transpose(tmp_path, name):
    model = CASES[name]() if name != "linear" else after_conv(nn.Flatten(), nn.Linear(8 * 144, 9))
    qmodel = calibrated(model.eval(), data := images(side=12), target="litert-micro")
    path = bt.export(qmodel, tmp_path / "m.tflite", **INTEGER)
    assert not {kind for kind, _ in operators(path)} & {"TRANSPOSE", "QUANTIZE", "DEQUANTIZE"}
    runtime = micro.Interpreter.from_file(str(path), arena_size=2**20)
    rules = [
        side(0)["quantization_parameters"]
        for side in (runtime.get_input_details, runtime.get_output_details)
    ]
    (scale, zero), (step, offset) = ((r["scales"][0], r["zero_points"][0]) for r in rules)
    x = data[0][:1]
    runtime.set_input((x.permute(0, 2, 3, 1) / scale + zero).round().char().numpy(), 0)
    runtime.invoke()
    expected = tree_leaves(qmodel(x))[0]
    expected = expected.permute(0, 2, 3, 1) if expected.dim() == 4 else expected
    assert np.array_equal((runtime.get_output(0).astype(np.float32) - int(offset)) * step, expected)
    assert bt.verify(qmodel, path, data).exact


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_results_far_smaller_than_their_operands(tmp_path, target):
    def forward(m, x):
        y = m.conv(x)
        return m.conv(x).clamp(0, 1e-6), y + y * -0.999, (y * y).clamp(0, 1e-7)

    qmodel = calibrated(Lambda(forward, conv=nn.Conv2d(3, 4, 1)), data := images(), target=target)
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.tflite"), data).exact


def test_four_bits_take_half_the_room(tmp_path):
    model, sizes = after_conv(nn.Flatten(), nn.Linear(8 * 144, 64)), []
    for target in ("litert", "litert-micro"):
        for bits in (8, 4):
            qmodel = calibrated(model, images(side=12), target=target, weight_bits=bits)
            sizes.append(bt.export(qmodel, tmp_path / "m.tflite").stat().st_size)
    assert sizes[1] < 0.56 * sizes[0] and sizes[3] < 0.56 * sizes[2]


@pytest.mark.parametrize("target", RUNTIMES)
@pytest.mark.sweep
def test_training_and_checkpoints(tmp_path, target):
    model = Net() if target != "litert-micro" else recurrent(nn.GRU)
    qmodel = calibrated(model, data := images(4, side=12), target=target).train()
    losses = train_steps(qmodel, torch.optim.Adam(qmodel.parameters(), 2e-2), data * 8)
    assert losses[-1] < losses[0] / 2
    bt.save(qmodel.eval(), tmp_path / "q.safetensors")
    path = bt.export(
        bt.load(tmp_path / "q.safetensors", model), tmp_path / "m.tflite", batch_size=4
    )
    assert bt.verify(qmodel, path, data).exact


@pytest.mark.parametrize("target", RUNTIMES)
def test_verify_finds_the_first_layer_that_differs(tmp_path, target):
    qmodel = calibrated(Mobile().eval(), data := images(side=24), target=target)
    path = bt.export(qmodel, tmp_path / "m.tflite", **INTEGER if target != "litert" else {})
    qmodel.model.project[0].weight.data[:2] *= -1
    result = bt.verify(qmodel, path, data)
    assert not result.rounding_only and result.first_difference == "project.0"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(bt.QuantizationError, match="no whole LiteRT file"):
        bt.verify(qmodel, path, data)


def test_the_wrong_kernels_are_not_passed_off_as_rounding(tmp_path):
    qmodel = calibrated(Mobile().eval(), data := images(8, side=24), target="litert")
    result = bt.verify(
        qmodel, bt.export(qmodel, tmp_path / "m.tflite"), data, runtime="tflite-micro"
    )
    assert not result.exact and not result.rounding_only


def test_a_float_layer_is_reported_or_refused(tmp_path):
    model, data = after_conv(nn.LayerNorm(12), nn.Conv2d(8, 4, 1), nn.Softmax(1)), images(side=12)
    qmodel = calibrated(model.eval(), data, target="litert", transformers="float")
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.tflite"), data)
    assert is_near(result, in_float=True) and set(result.float_layers) == {"1", "3"}
    with pytest.raises(bt.QuantizationError, match="'output' comes from a float layer"):
        bt.export(qmodel, tmp_path / "m.tflite", io="integer")
    for target in ("litert-micro", "ethos-u55", "ethos-u85"):
        with pytest.raises(bt.QuantizationError, match="integers only, and cannot run '1'"):
            bt.prepare(model, data[0], target=target, transformers="float")
    with pytest.raises(bt.QuantizationError, match="cannot hold the operation erf, at '1"):
        model = after_conv(torch.erf)
        bt.export(calibrated(model, data, target="litert"), tmp_path / "other.tflite")
    assert [file.name for file in tmp_path.iterdir()] == ["m.tflite"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(
            nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True), nn.RMSNorm(12)
        ),
        lambda: nn.Sequential(nn.Mish(), nn.Softplus(2), nn.Hardsigmoid(), nn.PReLU(8), nn.ELU()),
        lambda: nn.Sequential(
            nn.Flatten(2), nn.TransformerEncoderLayer(144, 4, 16, batch_first=True)
        ),
        lambda: lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda: lambda x: x.masked_fill(torch.eye(12, dtype=torch.bool), -torch.inf).softmax(-1),
        lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv3d(2, 3, (2, 3, 3), (1, 2, 2), 1)),
        lambda: nn.AdaptiveAvgPool2d((5, 7)),
        lambda: lambda x: (x.argmax(1), x.argmin(3, keepdim=True)),
        *(CASES[name] for name in ("convolutions", "transposed", "uneven averages", "bilinear")),
    ],
)
@pytest.mark.parametrize("form", ["float", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_float_layers(tmp_path, make, form):
    model = make() if make in CASES.values() else after_conv(make())
    options = {"target": "litert", "overrides": {"*": "float"}, "transformers": form}
    qmodel = calibrated(model.eval(), data := images(1, side=12), **options)
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.tflite"), data)
    assert result.max_steps < 0.005 and result.float_ops, result


def test_a_channel_shuffle_takes_one_transpose(tmp_path):
    model = after_conv(
        lambda x: x.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2), nn.Conv2d(8, 2, 1)
    )
    path = bt.export(
        calibrated(model, images(side=12), target="litert"), tmp_path / "m.tflite", **INTEGER
    )
    assert [kind for kind, _ in operators(path)].count("TRANSPOSE") == 1


def test_a_format_that_does_not_suit_names_those_that_do(tmp_path):
    for target, name, other in (("litert", "m.onnx", "tflite"), ("onnxruntime", "m.pte", "onnx")):
        with pytest.raises(bt.QuantizationError, match=rf"End the name in \.{other} or"):
            bt.export(calibrated(target=target), tmp_path / name)


@pytest.mark.parametrize(
    ("module", "extra"),
    [("tflite_micro.python.tflite_micro.runtime", "micro"), ("ethosu", "ethos-u")],
)
def test_a_missing_runtime_gives_the_install_line(tmp_path, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(bt.QuantizationError, match=rf'pip install "bittrue\[{extra}\]"'):
        bt.inspect(Net(), images()[0], target="ethos-u55")
        bt.export(calibrated(target="litert-micro"), tmp_path / "m.tflite")


@pytest.mark.parametrize(("target", "bits"), [("ethos-u55", 4), ("ethos-u85", 8)])
def test_vela_takes_a_convolutional_net_whole(target, bits):
    result = bt.inspect(Mobile(), images(side=24)[0], target=target, weight_bits=bits).vela
    assert result.npu_operators > 10 and not (result.cpu_operators or result.fallbacks)
    assert min(result.sram_bytes, result.flash_bytes, result.cycles) > 1000
    assert target[-2:] in result.accelerator


def test_vela_says_what_falls_to_the_cpu():
    result = bt.inspect(after_conv(lambda x: x.mean(1)), images(side=12)[0], target="ethos-u55")
    assert "depth" in result.vela.fallbacks["1"] and "on the CPU: 1" in str(result)


def test_the_metadata_gives_the_integer_ends(tmp_path):
    qmodel = calibrated(target="litert")
    model = model_in(bt.export(qmodel, tmp_path / "m.tflite", **INTEGER))
    entries = {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
    (given,), graph = json.loads(entries[b"bittrue.io"])["inputs"], model.subgraphs[0]
    own = graph.tensors[graph.inputs[0]].quantization
    assert given == {"type": "int8", "zero_point": own.zeroPoint[0], "scale": own.scale[0]}
