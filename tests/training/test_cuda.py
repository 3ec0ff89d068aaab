"""These need a GPU."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
from edge_models import Decoder, Mobile
from imitated_device import never_waiting
from support import (
    Lambda,
    Net,
    calibrated,
    images,
    is_near,
    same_state,
    sqnr,
    state_of,
    train_steps,
    verified,
)
from torch import nn

import bittrue as bt
from bittrue.numerics import fake_quant
from bittrue.numerics.levels import Levels

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:The target .* approximates"),
]
TARGETS = (
    "onnxruntime",
    "qualcomm-htp",
    "tidl-tda4vm",
    "tidl-am68a",
    "vitis-dpu",
    "fbgemm",
    "qnnpack",
    "litert",
    "litert-micro",
    "ethos-u85",
    "executorch",
)


def encoder():
    layer = nn.TransformerEncoderLayer(24, 2, 48, batch_first=True)
    parts = {"layer": layer, "rnn": nn.LSTM(24, 8, batch_first=True)}
    return Lambda(lambda m, x: m.rnn(m.layer(x[:, 0]))[0], **parts)


MODELS = {"mobile": Mobile, "decoder": Decoder, "wide": lambda: Net(64, 0.1), "encoder": encoder}


@pytest.mark.parametrize("rounding", ["half_even", "half_up", "half_away", "half_down", "floor"])
@pytest.mark.parametrize("rows", [1, 7])
def test_triton_agrees_with_the_cpu(rounding, rows):
    assert fake_quant.gpu_kernels(torch.zeros(1, device="cuda"))
    scale = torch.tensor([0.25, 0.37, 1.0, 2.0, 0.01, 3.0, 0.5])[:rows]
    x, grad = (torch.randn(7, 9001) * 200).round() / 8, torch.randn(7, 9001)
    results = []
    for device in ("cpu", "cuda"):
        leaves = [t.to(device, copy=True).requires_grad_() for t in (x, scale)]
        ends = (torch.full_like(leaves[1], end) for end in (-128, 127))
        y, reach = fake_quant.fake_quantize(
            leaves[0], fake_quant.level_table(Levels(leaves[1], *ends)), rounding
        )
        y.backward(grad.to(device))
        results.append([t.cpu() for t in (y, reach, leaves[0].grad, leaves[1].grad)])
    assert all(map(torch.equal, results[0][:3], results[1][:3]))
    torch.testing.assert_close(results[0][3], results[1][3], rtol=1e-3, atol=0.1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["mobile", "decoder", "wide"])
def test_eval_gives_the_same_bits_on_both_devices(target, name):
    data = images(6, side=24)
    on_gpu = bt.quantize(MODELS[name]().cuda(), data, target=target)
    y = on_gpu(data[0].cuda()).cpu()
    on_cpu = copy.deepcopy(on_gpu).cpu()
    if in_float := any(row.format is None for row in on_cpu.plan):
        assert sqnr(on_cpu(data[0]), y) > 35
    else:
        assert torch.equal(on_cpu(data[0]), y)
    if on_gpu.target.abilities.suffix == ".onnx":  # the other runtimes may not be installed
        result = verified(on_gpu, data[:1])
        assert in_float or result == verified(on_cpu, data[:1])
        assert is_near(result), result


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mobile", {}),
        ("mobile", {"target": "vitis-dpu"}),
        ("decoder", {"target": "vitis-dpu"}),
        ("wide", {"overrides": {"fc": {"weight_bits": 4, "activation_bits": 6}}}),
        ("encoder", {}),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_training_step_never_waits_for_the_gpu(name, options, autocast):
    data = [x.cuda() for x in images(6, side=24)]
    qmodel = bt.quantize(MODELS[name]().cuda(), data, **options).train()
    optimizer, losses = torch.optim.SGD(qmodel.parameters(), 1e-2, momentum=0.9), []
    for step in range(12):
        with never_waiting() if step else nullcontext():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                losses.append((qmodel(data[0]).float() - 1).square().mean())
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0] and qmodel.quantizers.range_gain.any()


def test_gradients_agree_with_the_cpus(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu, x = calibrated(Net(64)).train(), images()[0]
    on_gpu = copy.deepcopy(on_cpu).cuda()
    for qmodel, batch in ((on_cpu, x), (on_gpu, x.cuda())):
        qmodel(batch).square().sum().backward()
    for name in ("conv1.weight", "conv2.weight", "fc.bias"):
        ours, theirs = (q.model.get_parameter(name).grad.cpu() for q in (on_cpu, on_gpu))
        assert sqnr(ours, theirs) > 30, name


def test_a_bad_batch_leaves_no_trace_and_is_reported():
    qmodel, data = calibrated(Net(64)).cuda().train(), [x.cuda() for x in images()]
    optimizer = torch.optim.SGD(qmodel.parameters(), 0.1)
    train_steps(qmodel, optimizer, data)
    before = state_of(qmodel)
    data[0][1, 1, 1, 1] = torch.nan
    with warnings.catch_warnings(record=True, action="always") as caught:
        (loss,) = train_steps(qmodel, optimizer, data[:1])
        qmodel.eval()
    assert loss != loss and same_state(before, state_of(qmodel))
    assert any("NaN in the input 'x'" in str(warning.message) for warning in caught)


def test_checkpoints_mixed_precision_and_analysis(tmp_path):
    data = images(6)
    qmodel = bt.quantize(Net().cuda(), data, effort="best")
    bt.mix_precision(qmodel, data, average_bits=6)
    qmodel.encodings.freeze("fc.weight")
    qmodel.encodings.set_range("fc", -2, 2)
    assert bt.analyze(qmodel, data).verdict.exact
    bt.save(qmodel, tmp_path / "a.safetensors")
    for device in ("cpu", "cuda"):
        loaded = bt.load(tmp_path / "a.safetensors", Net().to(device))
        assert torch.equal(loaded(data[0].to(device)).cpu(), qmodel(data[0].cuda()).cpu())
    for name in ("m.safetensors", "m.onnx"):
        assert bt.export(qmodel, tmp_path / name).exists()
