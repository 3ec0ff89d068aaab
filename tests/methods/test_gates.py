"""Equalization through gated activations, concats and slices."""

import copy

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import TESTS, Lambda, calibrated, is_near, sqnr, train_steps
from torch import nn

import bittrue as bt

GATES = {
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "by hand": lambda x: x * F.relu6(x + 3) / 6,
    "quick": lambda x: x * torch.sigmoid(1.702 * x),
}


def uneven(first, second):
    """Two of the channels between the layers are 60 times the others, and count as much."""
    with torch.no_grad():
        first.weight[:2] *= 60
        second.weight[:, :2] /= 60


def gated(gate):
    def forward(m, x):
        x = gate(m.a(x))
        return m.b(x * torch.sigmoid(m.excite(x.mean((2, 3), keepdim=True))))

    model = Lambda(
        forward, a=nn.Conv2d(3, 12, 3), excite=nn.Conv2d(12, 12, 1), b=nn.Conv2d(12, 8, 1)
    )
    uneven(model.a, model.b)
    with torch.no_grad():
        model.excite.weight[:, :2] /= 60
    return model.eval()


def pictures(count=12):
    return list(torch.randn(count, 8, 3, 10, 10))


def quantized(model, **options):
    """With the widths given, so that only equalization can help."""
    return bt.quantize(model, pictures(), weight_bits=8, activation_bits=8, **options)


def check(qmodel, tmp_path):
    path = bt.export(qmodel, tmp_path / f"m{qmodel.target.abilities.suffix}")
    assert is_near(
        bt.verify(qmodel, path, pictures(1)), 0 if qmodel.target.abilities.runtime else 2
    )


@pytest.mark.parametrize("gate", GATES)
def test_channel_scales_pass_through_a_gate(gate, tmp_path):
    model, (x,) = gated(GATES[gate]), pictures(1)
    plain, qmodel = calibrated(model, pictures()), quantized(model)
    assert sqnr(model(x), qmodel(x)) > max(sqnr(model(x), plain(x)) + 10, 25)
    assert "for 1 of the gated activations" in qmodel.improvements[0].detail
    check(qmodel, tmp_path)


@pytest.mark.parametrize("gate", ["silu", "hardswish"])
@pytest.mark.parametrize(
    "target", ["litert", "litert-micro", "qualcomm-htp", "tidl-tda4vm", "vitis-dpu", "executorch"]
)
def test_they_do_so_on_devices(gate, target, tmp_path):
    model, (x,) = gated(GATES[gate]), pictures(1)
    plain, qmodel = calibrated(model, pictures(), target=target), quantized(model, target=target)
    assert sqnr(model(x), qmodel(x)) > sqnr(model(x), plain(x)) + 4
    check(qmodel, tmp_path)


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "qualcomm-htp", "tidl-tda4vm"])
def test_an_excitation_that_is_nearly_shut_gets_scales_of_its_own(target, tmp_path):
    def forward(m, x):
        x = F.relu(m.a(x))
        return m.b(x * F.hardsigmoid(m.excite(x.mean((2, 3), keepdim=True))))

    parts = {"a": nn.Conv2d(3, 8, 3), "excite": nn.Conv2d(8, 8, 1), "b": nn.Conv2d(8, 8, 1)}
    model, (x,) = Lambda(forward, **parts).eval(), pictures(1)
    with torch.no_grad():  # four gates lie near 0.02, and the others are open
        model.excite.weight *= 0.3
        model.excite.bias[:4], model.excite.bias[4:] = -2.85, 4
        model.b.weight[:, :4] *= 40
    qmodel = quantized(model, target=target)
    assert "hardsigmoid fused" in qmodel.plan["excite"].rule
    plain = calibrated(model, pictures(), target=target)
    assert sqnr(model(x), qmodel(x)) > sqnr(model(x), plain(x)) + 8
    assert sqnr(qmodel(x), copy.deepcopy(qmodel).train()(x)) > 30
    check(qmodel, tmp_path)


def test_a_gate_that_gains_nothing_stays_whole():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.SiLU(), nn.Conv2d(8, 8, 1)
    )
    uneven(model[0], model[2])
    names = [row.name for row in quantized(model.eval()).plan]
    assert "0.unscaled" in names and "2.unscaled" not in names


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_they_pass_through_concats_and_slices(target, tmp_path):
    def forward(m, x):
        left, right = F.silu(m.a(x)).chunk(2, 1)
        return m.c(torch.cat([right, F.max_pool2d(left, 3, 1, 1), F.relu(m.b(right))], 1))

    model = Lambda(
        forward, a=nn.Conv2d(3, 12, 3), b=nn.Conv2d(6, 6, 1), c=nn.Conv2d(18, 8, 1)
    ).eval()
    with torch.no_grad():
        model.a.weight[:2] *= 60
        model.c.weight[:, 6:8] /= 60
    (x,), qmodel = pictures(1), quantized(model, target=target)
    plain = calibrated(model, pictures(), target=target)
    assert sqnr(model(x), qmodel(x)) > max(sqnr(model(x), plain(x)) + 10, 25)
    assert sqnr(qmodel(x), copy.deepcopy(qmodel).train()(x)) > 35
    check(qmodel, tmp_path)


def test_a_split_model_is_stored_trained_and_hooked_like_any_other(tmp_path):
    model, (x,) = gated(F.hardswish), pictures(1)
    qmodel = quantized(model)
    bt.save(qmodel, tmp_path / "m.safetensors")
    (fresh := bt.prepare(model, x)).load_state_dict(qmodel.state_dict())
    for twin in fresh, bt.load(tmp_path / "m.safetensors", model):
        assert torch.equal(twin(x), qmodel(x)) and twin.plan == qmodel.plan
    seen = []
    with qmodel.model.a.register_forward_hook(lambda *call: seen.append(call[2])):
        qmodel(x)
    assert sqnr(model.a(x).clamp(min=-3), seen[0].clamp(min=-3)) > 25
    qmodel.train().configure_training(ranges="tracked")
    train_steps(qmodel, torch.optim.SGD(qmodel.parameters(), 1e-7), pictures(30))
    assert sqnr(model(x), qmodel.eval()(x)) > 25


def test_equalize_splits_gates_too_and_keeps_an_optimizer():
    model, (x,) = gated(F.silu), pictures(1)
    qmodel = calibrated(model, pictures())
    before, held = sqnr(model(x), qmodel(x)), set(map(id, qmodel.parameters()))
    bt.equalize(qmodel, pictures())
    assert sqnr(model(x), qmodel(x)) > before + 10
    assert set(map(id, qmodel.parameters())) == held


def test_a_version_9_checkpoint_opens_whole():
    """It has a split gate, a wide output and a verdict."""
    qmodel = bt.load(TESTS / "data/checkpoint-v9.safetensors", gated(F.silu))
    recorded = safetensors.torch.load_file(TESTS / "data/checkpoint-v9-outputs.safetensors")
    assert torch.equal(qmodel(recorded["x"]), recorded["y"]) and qmodel.quality.good
    assert [x.name for x in qmodel.improvements if x.detail] == ["widen_ends", "equalize"]
