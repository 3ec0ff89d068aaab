from unittest import mock

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from support import TESTS, Lambda, assert_exact, calibrated, images, run_file
from torch import nn

import bittrue as bt
from bittrue.backends.onnx import file as onnx_file


def test_the_file_is_valid_integer_and_named_after_the_layers(tmp_path):
    model = onnx.load(bt.export(calibrated(), tmp_path / "new/folder/m.onnx"))
    onnx.checker.check_model(model, full_check=True)
    tensors = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    assert (tensors["conv1.weight"].dtype, tensors["fc.bias"].dtype) == (np.int8, np.int32)
    assert all(t.ndim <= 1 for t in tensors.values() if t.dtype == np.float32)
    assert {"conv1", "conv2", "fc"} <= {node.name for node in model.graph.node}
    shaped = {value.name for value in (*model.graph.value_info, *model.graph.output)}
    assert all(node.output[0] in shaped for node in model.graph.node)


def test_the_file_holds_no_local_path(tmp_path):
    model = Lambda(lambda m, x: m.conv(x).cumsum(1), conv=nn.Conv2d(3, 3, 1))
    content = bt.export(calibrated(model), tmp_path / "m.onnx").read_bytes()
    assert not any(part.encode() in content for part in (str(TESTS), str(tmp_path), ".py"))


@pytest.mark.parametrize("layer", [nn.Conv2d(64, 8, 1, bias=False), nn.Linear(64, 8, bias=False)])
def test_the_largest_products_do_not_saturate(layer, tmp_path):
    nn.init.ones_(layer.weight)
    x = torch.ones(4, 64, 8, 8) if isinstance(layer, nn.Conv2d) else torch.ones(4, 64)
    deployed = run_file(bt.export(calibrated(layer, [x]), tmp_path / "m.onnx"), x)[0]
    torch.testing.assert_close(deployed, layer(x).detach())


def test_sums_beyond_float32s_integers_are_exact():
    model = nn.Conv2d(512, 4, 3)
    model.weight.data.uniform_(0.8, 1)
    data = [torch.rand(4, 512, 4, 4) * 0.2 + 0.8]
    assert_exact(calibrated(model, data, wide_outputs=True), data)


def test_sizes_at_8_and_4_bits(tmp_path):
    model, data, sizes = nn.Linear(512, 512), [torch.randn(8, 512)], {}
    for bits in (8, 4):
        qmodel = calibrated(model, data, weight_bits=bits)
        assert_exact(qmodel, data)
        sizes[bits] = bt.export(qmodel, tmp_path / "m.onnx").stat().st_size
    assert sizes[8] < 0.3 * 4 * 512**2 and sizes[4] < 0.15 * 4 * 512**2


def test_a_large_model_uses_external_data(tmp_path):
    model, data = nn.Sequential(nn.Linear(99, 99), nn.Linear(99, 99)), [torch.randn(8, 99)]
    qmodel = calibrated(model, data)
    with mock.patch.object(onnx_file, "INLINE_LIMIT", 1000):
        path = bt.export(qmodel, tmp_path / "m.onnx")
    assert path.stat().st_size < 99 * 99 < (tmp_path / "m.onnx.data").stat().st_size
    assert torch.equal(run_file(path, data[0])[0], qmodel(data[0]))


def test_plain_integer_arithmetic_on_the_safetensors_gives_eval(tmp_path):
    model, x = nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 5)), torch.randn(64, 20)
    qmodel = calibrated(model, [x])
    t = safetensors.numpy.load_file(bt.export(qmodel, tmp_path / "m.safetensors"))
    codes = np.clip(np.rint(x.numpy() / t["0.input_scale"]) + t["0.input_zero_point"], 0, 255)
    for n in "02":
        centred = codes.astype(np.int64) - t[f"{n}.input_zero_point"]
        total = centred @ t[f"{n}.weight"].astype(np.int64).T + t[f"{n}.bias"]
        factor = t[f"{n}.input_scale"] * t[f"{n}.weight_scale"] / t[f"{n}.output_scale"]
        codes = np.rint(total.astype(np.float32) * factor) + t[f"{n}.output_zero_point"]
        codes = np.clip(codes, *t[f"{n}.output_limits"])
    real = (codes - t["2.output_zero_point"]).astype(np.float32) * t["2.output_scale"]
    assert np.array_equal(real, qmodel(x).numpy())


def test_wrong_arguments(tmp_path):
    with pytest.raises(bt.QuantizationError, match=r"\.onnx or \.safetensors"):
        bt.export(calibrated(), tmp_path / "m.pt")
    with pytest.raises(bt.QuantizationError, match="takes a QuantizedModel"):
        bt.export(nn.Linear(2, 2), tmp_path / "m.onnx")


def test_export_leaves_a_training_model_as_it_was(tmp_path):
    qmodel, x = calibrated().train(), images()[0]
    deployed = run_file(bt.export(qmodel, tmp_path / "m.onnx"), x)[0]
    assert qmodel.training and torch.equal(deployed, qmodel.eval()(x))


@pytest.mark.parametrize(
    ("target", "options"),
    [("onnxruntime", {"encodings": "0.6.1"}), ("tidl-tda4vm", {}), ("vitis-dpu", {})],
)
def test_no_side_file_of_another_model_stays(tmp_path, target, options):
    bt.export(calibrated(target=target), tmp_path / "m.onnx", **options)
    assert len(list(tmp_path.iterdir())) == 2
    bt.export(calibrated(nn.Conv2d(3, 3, 1)), tmp_path / "m.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_a_side_file_from_elsewhere_is_kept_and_named(tmp_path):
    (tmp_path / "m.encodings").write_text("mine")
    with pytest.warns(bt.QuantizationWarning, match=r"m\.encodings' was not written with"):
        bt.export(calibrated(), tmp_path / "m.onnx")
    assert (tmp_path / "m.encodings").read_text() == "mine"


def test_odd_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert bt.export(calibrated(), "~model.onnx").samefile(tmp_path / "~model.onnx")
    for name in ("a\0.onnx", "a" * 300 + ".onnx", "~model.onnx/m.onnx"):
        with pytest.raises(bt.QuantizationError, match=r"not valid|too long|Cannot write"):
            bt.export(calibrated(), name)


def test_metadata(tmp_path):
    model = onnx.load(bt.export(calibrated(), tmp_path / "m.onnx", metadata={"run": "7"}))
    assert {entry.key: entry.value for entry in model.metadata_props}["run"] == "7"
    with pytest.raises(bt.QuantizationError, match="strings to strings"):
        bt.export(calibrated(), tmp_path / "m.onnx", metadata={"run": 7})
