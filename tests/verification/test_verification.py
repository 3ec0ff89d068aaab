import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from support import Lambda, calibrated, images, verified
from torch import nn

import bittrue as bt


@pytest.fixture
def exported(tmp_path):
    qmodel = calibrated()
    return qmodel, bt.export(qmodel, tmp_path / "m.onnx")


def test_an_untouched_file_is_exact(exported):
    result = bt.verify(*exported, images())
    assert (result.exact, result.max_steps, result.float_ops) == (True, 0, [])
    assert "60 of 60" in str(result)


@pytest.mark.parametrize("name", ["conv1.weight", "conv2.weight", "fc.bias"])
def test_an_altered_file_fails_at_the_altered_layer(exported, name):
    model = onnx.load(exported[1])
    tensor = next(t for t in model.graph.initializer if t.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[::-1], name))
    onnx.save(model, exported[1])
    result = bt.verify(*exported, images())
    assert not result and result.max_steps >= 1 and not result.float_rounding_only
    assert result.first_difference == name.split(".")[0]


def test_what_cannot_be_checked_is_an_error(exported, tmp_path):
    qmodel, path = exported
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:500])
    for file, data, message in [
        (path, [], "empty"),
        (path, images(side=9), "dynamic_shapes"),
        (tmp_path / "none.onnx", images(), "does not exist"),
        (tmp_path / "cut.onnx", images(), "cannot load"),
    ]:
        with pytest.raises(bt.QuantizationError, match=message):
            bt.verify(qmodel, file, data)


def replace_output(path, kind, shape, element=onnx.TensorProto.FLOAT, extra=(), **attributes):
    model = onnx.load(path)
    graph, old = model.graph, model.graph.output.pop()
    graph.initializer.extend(extra)
    inputs = [old.name, *(tensor.name for tensor in extra)]
    graph.node.append(onnx.helper.make_node(kind, inputs, ["changed"], "last", **attributes))
    graph.output.append(onnx.helper.make_tensor_value_info("changed", element, shape))
    onnx.save(model, path)


def test_equal_values_in_another_shape_are_not_exact(exported):
    shape = onnx.numpy_helper.from_array(np.array([5, -1]), "shape")
    replace_output(exported[1], "Reshape", [5, None], extra=[shape])
    result = bt.verify(*exported, images())
    assert not (result.exact or result.rounding_only) and "(5, 4)" in result.cause


def test_equal_values_of_another_type_are_not_exact(exported):
    replace_output(exported[1], "Cast", [None, 5], onnx.TensorProto.DOUBLE, to=11)
    result = bt.verify(*exported, images())
    assert not (result.exact or result.rounding_only) and "float64" in result.cause


@pytest.mark.parametrize("target", ["onnxruntime", "tidl-tda4vm", "tidl-am68a", "vitis-dpu"])
def test_float_weights_are_found_in_the_file(tmp_path, target):
    qmodel = calibrated(target=target)
    model = onnx.load(path := bt.export(qmodel, tmp_path / "m.onnx"))
    assert not bt.verify(qmodel, path, images()).float_ops
    weight = qmodel.model.conv2.weight.detach().numpy()
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "float"))
    next(node for node in model.graph.node if node.name == "conv2").input[1] = "float"
    onnx.save(model, path)
    result = bt.verify(qmodel, path, images())
    assert ("Conv", "conv2") in zip(result.float_ops, result.float_layers, strict=True)


def test_a_fresh_file_is_never_blamed_for_float_rounding():
    def upscale(m, x):
        return F.pixel_shuffle(m.conv(x), 2) + F.interpolate(x, scale_factor=2, mode="bilinear")

    for seed in range(4):
        torch.manual_seed(seed)
        qmodel = calibrated(Lambda(upscale, conv=nn.Conv2d(3, 12, 3, padding=1)), data := images())
        result = verified(qmodel, data)
        assert result.exact or (result.float_rounding_only and result.max_steps == 1), result
        assert result.exact or "upsample" in result.first_difference


def test_a_node_that_the_runtime_refuses_is_named(exported):
    replace_output(exported[1], "Not", [None, 5])
    with pytest.raises(bt.QuantizationError, match=r"cannot load .* 'last'"):
        bt.verify(*exported, images())
