"""Vitis AI's files, and its training flow."""

import json

import numpy as np
import onnx
import pytest
import torch
from support import Lambda, Net, images, is_near, sqnr
from torch import nn

import bittrue as bt
from bittrue.compat import vitis
from bittrue.compat.vitis import QatProcessor, dump_xmodel, torch_quantizer


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(model, batches):
    return [model(x) for x in batches]


def deployed(model, data):
    quantizer = torch_quantizer("calib", model, (data[0][:1],))
    quantizer.quantize(run, (quantizer.quant_model, data))
    return torch_quantizer("test", model, (data[0][:1],))


def test_the_xmodel_and_each_layers_values(tmp_path):
    quantizer = deployed(Net().eval(), data := images())
    with pytest.raises(bt.QuantizationError, match="Run one batch"):
        quantizer.export_xmodel(deploy_check=True)
    y = quantizer.quant_model(data[0])
    path = dump_xmodel("out", deploy_check=True)
    assert path.name == "Net_int.xmodel" and bt.verify(quantizer.quant_model, path, data).exact
    info = json.loads((tmp_path / "quantize_result/quant_info.json").read_text())
    assert info["param"]["fc.bias"][0][0] == 8
    dumped = [np.fromfile(f, np.int8) for f in tmp_path.glob("out/deploy_check_data_int/Net/*.bin")]
    codes = (y[0] * 2 ** info["output"]["fc"][0][1]).numpy()
    assert any(np.array_equal(values, codes) for values in dumped)


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
@pytest.mark.parametrize("fmt", ["xmodel", "onnx", "torch_script"])
@pytest.mark.sweep
def test_deploy(tmp_path, fmt):
    model, data = Net().eval(), images()
    quantizer = torch_quantizer("calib", model, data[0])
    quantizer.quantize(run, (quantizer.quant_model, data))
    result = quantizer.deploy(run, (quantizer.quant_model, data[:1]), fmt)
    if fmt == "torch_script":
        script = torch.jit.load(tmp_path / "quantize_result/Net_int.pt")
        assert torch.equal(script(data[1]), quantizer.quant_model(data[1]))
    else:
        assert result.suffix == f".{fmt}"
        verdict = bt.verify(quantizer.quant_model, result, data)
        assert verdict.exact or (fmt == "onnx" and is_near(verdict, 8))


def test_the_keywords_of_the_onnx_export(tmp_path):
    quantizer = deployed(Net().eval(), data := images())
    quantizer.quant_model(data[0])
    quantizer.export_onnx_model("out", check_model=True, opt_graph=True, dump_layers=True)
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {
        ".onnx",
        ".json",
        ".safetensors",
    }
    for option, value in {"dynamic_batch": True, "native_onnx": False, "opset_version": 9}.items():
        with pytest.raises(bt.QuantizationError, match=option):
            quantizer.export_onnx_model(**{option: value})


def test_the_onnx_file_has_the_batch_size_of_the_test_run():
    model, x = Net().eval(), images()[0]
    quantizer = torch_quantizer("calib", model, (x,))
    quantizer.quantize(run, (quantizer.quant_model, [x]))
    for size in (1, 2):
        file = onnx.load(torch_quantizer("test", model, (x[:size],)).export_onnx_model())
        assert file.graph.input[0].type.tensor_type.shape.dim[0].dim_value == size != len(x)


def test_a_list_of_inputs():
    model = Lambda(lambda m, a, b: m.conv(a + b), conv=nn.Conv2d(3, 4, 1)).eval()
    a, b = images(2)
    quantizer = torch_quantizer("calib", model, (a, b))
    quantizer.quant_model([a, b])
    quantizer.export_quant_config()
    assert torch.equal(quantizer.quant_model([a, b]), quantizer.quant_model(a, b))


class WithStubs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = vitis.nn.QuantStub(), vitis.nn.DeQuantStub()
        self.net, self.conv, self.add = Net(), nn.Conv2d(3, 3, 1), vitis.nn.functional.Add()

    def forward(self, x):
        x = self.first(x)
        return self.last(self.net(self.add(x, self.conv(x))))


@pytest.mark.parametrize("calib_dir", ["", "quantize_result"])
def test_training_from_the_first_call_to_the_xmodel(calib_dir):
    model, data = WithStubs().eval(), images(4)
    if calib_dir:
        deployed(model, data)
    processor = QatProcessor(model, data[0], bitwidth=8, device=torch.device("cpu"))
    trainable = processor.trainable_model(calib_dir).train()
    groups = trainable.quantizer_parameters(), trainable.non_quantizer_parameters()
    assert sum(map(len, groups)) == len(list(trainable.parameters()))
    optimizer, losses = torch.optim.Adam([{"params": group} for group in groups], 1e-2), []
    for x in data * 5:
        optimizer.zero_grad()
        losses.append((trainable(x) - 1).square().mean())
        penalty = sum(gain[0] ** 2 for gain in trainable.quantizer_parameters()).sqrt()
        (losses[-1] + 1e-4 * penalty).backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    again = QatProcessor(model, data[0]).trainable_model()
    again.load_state_dict(trainable.state_dict())
    y = processor.to_deployable(again, "qat")(data[0])
    assert torch.equal(y, trainable.eval()(data[0])) and sqnr(torch.ones_like(y), y) > 5
    later = QatProcessor(WithStubs(), data[0])
    deployable = later.deployable_model("qat", used_for_xmodel=True)
    assert torch.equal(deployable(data[0]), y)
    assert bt.verify(deployable, later.export_xmodel("qat"), data).exact
