"""Files for microcontrollers avoid the forms that CMSIS-NN and ESP-NN get wrong.

The faults are those of CMSIS-NN 99f736a6, of tflite-micro 90b983c2b under `kernels/cmsis_nn`, and
of ESP-NN d45b843. Each check names the file that has it.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, calibrated, images
from torch import nn

import bittrue as bt

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
pytest.importorskip("tflite_micro")
KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items()}
FOUR, WIDE = {"weight_bits": 4}, {"activation_bits": 16}


def assert_safe(path):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    graph = model.subgraphs[0]
    for op in graph.operators:
        kind = KINDS[model.operatorCodes[op.opcodeIndex].builtinCode]
        x, *others, y = (graph.tensors[index] for index in (*op.inputs, *op.outputs))
        # transpose.cc, pad.cc, maximum_minimum.cc, add.cc, mul.cc and batch_matmul.cc
        if kind in (
            "TRANSPOSE",
            "PAD",
            "PADV2",
            "MAXIMUM",
            "MINIMUM",
            "ADD",
            "MUL",
            "BATCH_MATMUL",
        ):
            assert len(y.shape) <= 4, kind
        if kind == "DEPTHWISE_CONV_2D":  # arm_depthwise_conv_s4.c and arm_depthwise_conv_s4_opt.c
            assert others[0].type == schema.TensorType.INT8
        if kind != "CONV_2D":
            continue
        assert x.shape[3] == others[0].shape[3]  # only arm_convolve_s8.c has groups
        assert max(x.shape) < 2**16  # esp_nn_conv_ansi.c
        assert (
            others[0].shape[1:].prod() < 2**16 or not y.shape[1:3].prod() % 2
        )  # arm_convolve_s8.c
        width, stride = others[0].shape[2], op.builtinOptions.strideW
        if x.shape[1] == others[0].shape[1] == 1 < width:  # arm_convolve_1_x_n_s8.c
            padding = (y.shape[2] - 1) * stride + width - x.shape[2]
            assert padding == 0 or (padding > 0 and stride == 1)


def exported(model, shape, folder, **options):
    data = [torch.randn(2, *shape) for _ in range(2)]
    qmodel = calibrated(model.eval(), data, target="litert-micro", **options)
    path = bt.export(qmodel, folder / "model.tflite", io="integer", c_source=True)
    assert bt.verify(qmodel, path, data).exact
    assert_safe(path)
    return path


def on_five_axes(function):
    return Lambda(lambda m, x: function(m.conv(x).view(-1, 2, 3, 4, 5)), conv=nn.Conv2d(3, 6, 1))


FIVE_AXES = {
    "shuffle": lambda y: y.transpose(1, 2).flatten(1, 2),
    "pad": lambda y: F.pad(y, (1, 0, 0, 2, 1, 1, 1, 0, 1, 0)),
    "clamp": lambda y: y.tanh().clamp(-0.2, 0.3),
    "slice": lambda y: y[:, 1:, :, ::2, 1:4],
    "join": lambda y: torch.cat([y, y[:, :, 1:]], 2),
    "largest": lambda y: y * y.amax(2, keepdim=True),
    "mean": lambda y: y.mean((1, 3)),
    "add": lambda y: y + y[:, :1],
    "multiply": lambda y: y * y[:, :, :1].sigmoid(),
    "product": lambda y: y @ y[:, :1].transpose(-1, -2),
}


@pytest.mark.parametrize("name", FIVE_AXES)
def test_five_axes(name, tmp_path):
    exported(on_five_axes(FIVE_AXES[name]), (3, 4, 5), tmp_path)


@settings(max_examples=6)
@given(st.permutations(range(6)))
def test_any_order_of_six_axes(tmp_path, order):
    model = on_five_axes(lambda y: y.view(-1, 2, 3, 2, 2, 5).permute(*order).flatten())
    exported(model, (3, 4, 5), tmp_path)


@pytest.mark.parametrize("options", [{}, FOUR, WIDE], ids=str)
def test_groups_and_depthwise_layers(options, tmp_path):
    layers = nn.Conv2d(8, 24, 3, groups=8), nn.Conv2d(24, 36, 1, groups=12), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2d(36, 36, 3, groups=36), nn.Conv2d(36, 4, 1, groups=2))
    exported(model, (8, 7, 7), tmp_path, **options)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "length"), [(3, 2, 0, 50), (5, 2, 2, 49), (8, 4, 0, 203)]
)
def test_a_strided_signal(kernel, stride, padding, length, tmp_path):
    exported(nn.Conv1d(4, 8, kernel, stride, padding), (4, length), tmp_path)


def test_more_than_16_bits_can_count(tmp_path):
    exported(nn.Linear(70_001, 2), (70_001,), tmp_path)
    exported(nn.Conv2d(7_400, 2, 3, 2, 1), (7_400, 5, 5), tmp_path)
    with pytest.raises(bt.QuantizationError, match="70,002 products of 16 bits"):
        exported(nn.Linear(70_001, 2), (70_001,), tmp_path, **WIDE)
    with pytest.raises(bt.QuantizationError, match=r"axis of 70,000.*count to 65,535"):
        exported(nn.Conv1d(1, 2, 3), (1, 70_000), tmp_path)


def spotter():
    def separable():
        return nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU(), nn.Conv2d(64, 64, 1)

    first = nn.Conv2d(1, 64, (10, 4), 2, (5, 1))
    return nn.Sequential(first, *separable(), *separable(), nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize(
    ("make", "shape", "tensors", "scratch"),
    [
        # arm_depthwise_conv_get_buffer_sizes_s8.c, with Helium
        (spotter, (1, 49, 10), 2 * 25 * 5 * 64, 4 * 124 * 3 * 3),
        # arm_convolve_get_buffer_sizes_s8.c
        (lambda: nn.Conv2d(128, 128, 3, padding=1), (128, 4, 4), 2 * 16 * 128, 4 * 128 * 3 * 3),
        # arm_transpose_conv_get_buffer_sizes_s8.c, which holds the whole kernel reversed
        (lambda: nn.ConvTranspose2d(64, 64, 2, 2), (64, 2, 2), 20 * 64, 64 * 64 * 4 + 4 * 64 * 4),
    ],
)
def test_the_arena_holds_cmsis_nns_scratch_memory(make, shape, tensors, scratch, tmp_path):
    header = exported(make(), shape, tmp_path).with_suffix(".h").read_text()
    kept = 2 * 4 * sum(len(m.bias) for m in make().modules() if hasattr(m, "bias"))
    least = tensors + scratch + kept  # each channel has a multiplier and a shift
    assert least < int(re.search(r"ARENA_SIZE (\d+)", header)[1]) < least + 10_000


def test_the_arena_holds_what_preparing_a_wide_layer_takes(tmp_path):
    path = exported(nn.Linear(4, 3000), (4,), tmp_path)
    size = int(re.search(r"ARENA_SIZE (\d+)", path.with_suffix(".h").read_text())[1])
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=size).invoke()


@pytest.mark.parametrize("function", [torch.sigmoid, torch.tanh])
def test_curves_are_exact_at_every_scale(function, tmp_path):
    model = Lambda(lambda m, x: (function(x), x + x))
    qmodel = bt.prepare(model, torch.zeros(1, 1024), target="litert-micro")
    for low, high in [(-300, 760), *((-0.4 * 3**n, 3**n) for n in range(-4, 9))]:
        bt.calibrate(qmodel, [x := torch.linspace(low, high, 1024)[None]], method="minmax")
        assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.tflite", check=False), x).exact


def test_threads_export_at_once(tmp_path):
    qmodels, before = [calibrated(target="litert-micro") for _ in range(2)], os.fstat(2)

    def export(index):
        qmodel = qmodels[index % 2]
        path = bt.export(qmodel, tmp_path / f"m{index}.tflite", c_source=True)
        return bt.verify(qmodel, path, images()).exact

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(export, range(8)))
    assert os.path.samestat(os.fstat(2), before)
