"""Integer and channels-last ends of an ONNX file."""

import json

import onnx
import pytest
import torch
from support import Lambda, calibrated, images, is_near, run_file, sqnr
from torch import nn

import bittrue as bt


@pytest.mark.parametrize("target", ["onnxruntime", "tidl-am68a"])
@pytest.mark.parametrize(("io", "last"), [("integer", True), ("integer", False), ("float", True)])
def test_ends(tmp_path, target, io, last):
    model = Lambda(lambda m, x: (y := m.a(x), m.b(y).view(x.shape[0], -1)), a=nn.Conv2d(3, 4, 3))
    model.b = nn.Conv2d(4, 2, 1)
    qmodel = calibrated(model, data := images(), target=target)
    plain = run_file(bt.export(qmodel, tmp_path / "plain.onnx"), x := data[0])
    path = bt.export(qmodel, tmp_path / "m.onnx", io=io, channels_last=last, input_names=["image"])
    file = onnx.load(path)
    ends = json.loads({entry.key: entry.value for entry in file.metadata_props}["bittrue.io"])
    if given := ends["inputs"][0]:
        x = ((x / given["scale"]).round() + given["zero_point"]).to(getattr(torch, given["type"]))
    results = run_file(path, x.permute(0, 2, 3, 1).contiguous() if last else x)
    for y, stored, expected in zip(results, ends["outputs"], plain, strict=True):
        assert y.is_floating_point() == (io == "float")
        y = (y.float() - stored["zero_point"]) * stored["scale"] if stored else y
        y = y.permute(0, 3, 1, 2) if last and y.dim() == 4 else y
        assert torch.equal(y, expected) or (target != "onnxruntime" and y.shape == expected.shape)
    result = bt.verify(qmodel, path, data)
    assert (result.exact or (target != "onnxruntime" and is_near(result))) and not result.float_ops
    assert file.graph.input[0].name == "image"


def test_an_input_that_is_read_in_float_is_refused(tmp_path):
    model = Lambda(lambda m, x: m.a(x) + m.a(x.sin()), a=nn.Conv2d(3, 4, 3))
    with pytest.raises(bt.QuantizationError, match="is read in float, by 'sin'"):
        bt.export(calibrated(model), tmp_path / "m.onnx", io="integer")


@pytest.mark.parametrize(
    ("target", "suffix"),
    [(t, "onnx") for t in ("tidl-tda4vm", "tidl-am68a", "qualcomm-htp")] + [("litert", "tflite")],
)
def test_a_model_of_bytes_is_integer_from_its_input_on(tmp_path, target, suffix):
    mean, std = torch.tensor([[124.0, 116, 104], [58, 57, 59]]).view(2, 3, 1, 1)
    model = Lambda(lambda m, x: m.a((x.float() - mean) / std), a=nn.Conv2d(3, 4, 3))
    data = list(torch.randint(256, (4, 2, 3, 8, 8), dtype=torch.uint8))
    qmodel = calibrated(model, data, target=target)
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / f"m.{suffix}"), data)
    assert is_near(result) and not result.float_ops, result
    assert sqnr(model(data[0]), qmodel(data[0])) > 25
