"""`export` runs its own file. The faults are planted in the graph just before it is written."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from support import Lambda, Net, calibrated
from torch import nn
from torch.export import Dim

import bittrue as bt


@pytest.fixture
def plant(monkeypatch):
    """Takes a function that edits each ONNX model as it is saved."""

    def install(edit):
        check = onnx.checker.check_model

        def edited(path):
            edit(model := onnx.load(path))
            del model.graph.value_info[:]
            onnx.save(model, path)
            check(path)

        monkeypatch.setattr(onnx.checker, "check_model", edited)

    return install


def reverse(name):
    def edit(model):
        tensor = next(t for t in model.graph.initializer if t.name == name)
        flipped = onnx.numpy_helper.to_array(tensor)[::-1]
        tensor.CopyFrom(onnx.numpy_helper.from_array(flipped, name))

    return edit


def retype(old, new):
    def edit(model):
        next(node for node in model.graph.node if node.op_type == old).op_type = new

    return edit


@pytest.mark.parametrize("target", ["onnxruntime", "qualcomm-htp", "tidl-am68a", "vitis-dpu"])
@pytest.mark.sweep
def test_a_wrong_layer_is_named_and_the_earlier_files_stay(tmp_path, plant, target):
    path = bt.export(calibrated(target=target), tmp_path / "m.onnx")
    earlier, qmodel = {f: f.read_bytes() for f in tmp_path.iterdir()}, calibrated(target=target)
    plant(reverse("conv2.weight"))
    with pytest.raises(bt.QuantizationError, match=r"fails its check.*first at 'conv2'"):
        bt.export(qmodel, path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == earlier
    assert bt.export(qmodel, path, check=False).read_bytes() != earlier[path]


def test_a_difference_of_one_step_is_refused_too(tmp_path, plant):
    def nudged(model):
        tensor = next(t for t in model.graph.initializer if t.name == "fc.weight")
        codes = onnx.numpy_helper.to_array(tensor).copy()
        codes.flat[0] ^= 1
        tensor.CopyFrom(onnx.numpy_helper.from_array(codes, tensor.name))

    plant(nudged)
    with pytest.raises(bt.QuantizationError, match=r"fails its check.*first at 'fc'"):
        bt.export(calibrated(), tmp_path / "m.onnx")


def test_a_wrong_float_layer_is_no_rounding(tmp_path, plant):
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 2))
    plant(retype("Softmax", "Hardmax"))
    with pytest.raises(bt.QuantizationError, match="first at '1'"):
        bt.export(calibrated(model), tmp_path / "m.onnx")


def test_a_file_that_is_right_at_one_size_only(tmp_path, plant):
    def bake_in_the_size(model):
        node = next(node for node in model.graph.node if node.op_type == "GlobalAveragePool")
        node.op_type = "AveragePool"
        node.attribute.extend(onnx.helper.make_attribute(key, [8, 8]) for key in keys)

    keys, sides = ("kernel_shape", "strides"), {"x": {2: Dim("height"), 3: Dim("width")}}
    plant(bake_in_the_size)
    bt.export(calibrated(), tmp_path / "fixed.onnx")
    with pytest.raises(bt.QuantizationError, match=r"fails its check.*dynamic_shapes"):
        bt.export(calibrated(dynamic_shapes=sides), tmp_path / "m.onnx")


def test_float_rounding_passes_without_a_word(tmp_path):
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    qmodel = calibrated(nn.Sequential(block, nn.Linear(32, 5)), [torch.randn(4, 40, 32)])
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        assert bt.export(qmodel, tmp_path / "m.onnx").is_file()


def test_no_valid_input_means_unchecked(tmp_path):
    model = Lambda(lambda m, x, n: m.fc(x) + (n - 1000.0).sqrt(), fc=nn.Linear(4, 4))
    qmodel = calibrated(model, [(torch.randn(3, 4), torch.full((3, 4), 2000))])
    with pytest.warns(bt.QuantizationWarning, match="is unchecked.*NaN.*bittrue.verify"):
        assert bt.export(qmodel, tmp_path / "m.onnx").is_file()


def test_a_file_that_its_own_runtime_cannot_load_is_refused(tmp_path, plant):
    def unknown_operator(model):
        model.opset_import.add(domain="vendor", version=1)
        next(node for node in model.graph.node if node.name == "fc").domain = "vendor"

    plant(unknown_operator)
    with pytest.raises(bt.QuantizationError, match="cannot load it at the node 'fc'"):
        bt.export(calibrated(), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_random_layer_is_unchecked(tmp_path):
    model = Lambda(lambda m, x: m.conv(x + torch.bernoulli(x.sigmoid())), conv=nn.Conv2d(3, 3, 1))
    with pytest.warns(bt.QuantizationWarning, match="unchecked at 'bernoulli'.*random numbers"):
        bt.export(calibrated(model), tmp_path / "m.onnx")


def test_the_check_leaves_random_numbers_alone(tmp_path):
    qmodel, before = calibrated(Net()), (torch.get_rng_state(), np.random.get_state()[1].copy())
    bt.export(qmodel, tmp_path / "m.onnx")
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


@pytest.mark.filterwarnings("error:.*unchecked")
def test_signed_weights_of_a_transformer_pass_on_any_cpu(tmp_path):
    layers = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Flatten(2), *layers)
    qmodel = calibrated(model, data := [torch.randn(4, 3, 8, 8)], target="onnxruntime-vnni")
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), data)
    assert result.exact or "kernels overflow" in result.cause  # as they do without VNNI
