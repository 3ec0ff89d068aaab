"""Weights in blocks, and rotations."""

import json

import numpy as np
import onnx
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, Net, assert_exact, calibrated, images, sqnr, verified
from torch import nn

import bittrue as bt
from bittrue.ir import ops
from bittrue.numerics import blocks, kernels
from bittrue.numerics import hadamard_rotation as rotation
from bittrue.numerics.formats import Format


def mlp(width=96):
    model = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 10)).eval()
    model[0].weight.data[:, :32] *= 6
    return model


def vectors(width=96):
    scales = torch.where(torch.arange(width) < 32, 1 / 6, 1.0)
    return [torch.randn(64, width) * scales for _ in range(8)]


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([2, 4, 8]), st.integers(2, 40), st.integers(1, 70))
def test_each_block_takes_its_best_multiplier(seed, bits, size, width):
    fmt, half = Format(bits, "symmetric", True, block=size), 2 ** (bits - 1)
    generator = torch.Generator().manual_seed(seed)
    steps = (torch.randn(3, width, generator=generator) * half * 80).round() / 16
    chosen = blocks.multipliers(steps, fmt)
    for row, multipliers in zip(steps.tolist(), chosen.tolist(), strict=True):
        for index, multiplier in enumerate(multipliers):
            part = row[index * size : (index + 1) * size]
            errors = [
                sum((x - m * min(max(round(x / m), -half), half - 1)) ** 2 for x in part)
                for m in range(1, 17)
            ]
            assert errors[int(multiplier) - 1] == min(errors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "usable", lambda _: False)
        assert torch.equal(blocks.multipliers(steps, fmt), chosen)
    # Rounding methods store only the values, so those must give themselves again.
    whole = blocks.rounded(steps, chosen, fmt)
    assert torch.equal(blocks.rounded(whole, blocks.multipliers(whole, fmt), fmt), whole)


@pytest.mark.parametrize("size", [2, 8, 32])
def test_a_rotation_is_hadamards_and_its_own_inverse(size):
    x = torch.randn(5, 2 * size)
    matrix = torch.from_numpy(np.kron(np.eye(2), scipy.linalg.hadamard(size))).float()
    assert torch.allclose(rotation.turned(x, size), x @ matrix / size**0.5, atol=1e-5)
    assert torch.allclose(rotation.turn_weight(rotation.turned(x, size), size), x, atol=1e-5)


@pytest.mark.parametrize(("bits", "width"), [(4, 96), (8, 96), (3, 70), (6, 70)])
def test_blocks_are_exact_and_finer_than_channels(bits, width):
    model, data = mlp(width), vectors(width)
    options = {"weight_bits": bits, "wide_outputs": True, "method": "minmax"}
    qmodel, plain = (calibrated(model, data, block_size=size, **options) for size in (32, None))
    assert_exact(qmodel, data[:2], {"Mul"})
    ours, theirs = (
        next(op for op in q.program if isinstance(op, ops.Linear)).weight for q in (qmodel, plain)
    )
    assert sqnr(model[0].weight, ours.real) > sqnr(model[0].weight, theirs.real) + 2
    assert torch.equal(
        ours.packed.real, ours.codes.float()
    ) and ours.packed.codes.int().abs().max() <= 2 ** (bits - 1)
    assert sqnr(qmodel(data[0]), qmodel.train()(data[0])) > 30


@pytest.mark.parametrize("bits", [4, 8])
def test_convolutions_and_recurrences_take_blocks(bits):
    qmodel = calibrated(Net(16).eval(), weight_bits=bits, block_size=4)
    assert qmodel.plan["conv2.weight"].format.block == 4
    assert_exact(qmodel, images(), {"Mul"})
    if bits == 4:
        model, data = Lambda(lambda m, x: m.gru(x)[0], gru=nn.GRU(8, 16)), [torch.randn(5, 4, 8)]
        assert verified(calibrated(model, data, weight_bits=4, block_size=8), data).exact


def test_the_file_holds_four_bits_a_weight_and_four_a_block(tmp_path):
    model, data = nn.Linear(1024, 512, bias=False), [torch.randn(8, 1024)]
    path = bt.export(calibrated(model, data, weight_bits=4, block_size=32), tmp_path / "m.onnx")
    assert 4.125 < 8 * path.stat().st_size / model.weight.numel() < 4.35


@pytest.mark.parametrize("effort", ["default", "best"])
def test_rounding_keeps_to_the_blocks(effort):
    model, data = mlp(), [x + x.roll(1, 1) for x in vectors()]
    plain, rounded = (
        bt.quantize(model, data, weight_bits=4, block_size=16, effort=e) for e in ("fast", effort)
    )
    assert sqnr(model(data[0]), rounded(data[0])) > sqnr(model(data[0]), plain(data[0])) + 1
    for layer in rounded.simulation.layers():
        assert (
            sqnr(
                layer.rounded_from(),
                rounded.simulation.deployment().weight_of(layer.step.name).real,
            )
            > 80
        )


def test_qualcomms_form_and_its_encodings_give_the_same_weight(tmp_path):
    qmodel = calibrated(mlp(), vectors(), target="qualcomm-htp", weight_bits=4, block_size=32)
    path = bt.export(qmodel, tmp_path / "m.onnx")
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
    entries = json.loads(path.with_suffix(".encodings").read_text())["param_encodings"]
    entry = next(e for e in entries if e["name"] == "0.weight")
    assert (entry["enc_type"], entry["bw"], entry["compressed_bw"], entry["block_size"]) == (
        "LPBQ",
        8,
        4,
        32,
    )
    scales = np.reshape(entry["per_block_int_scale"], (64, 3)) * np.c_[entry["scale"]]
    weight = next(op for op in qmodel.program if isinstance(op, ops.Linear)).weight
    assert np.allclose(stored["0.weight"].astype(float).T * scales.repeat(32, 1), weight.real)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"block_size": 0}, "block_size=0"),
        ({"block_size": True}, "block_size=True"),
        ({"overrides": {"0": {"block_size": 1.5}}}, "override '0' sets block_size=1.5"),
        ({"block_size": 32, "target": "litert"}, "has no weights in blocks"),
        ({"block_size": 32, "weight_bits": 16}, "blocks take 2, 3"),
        ({"block_size": 32, "target": "qualcomm-htp"}, "blocks take 4 bits"),
        ({"block_size": 64, "target": "qualcomm-htp", "weight_bits": 4}, "does not divide its 96"),
        (
            {"block_size": 32, "overrides": {"0": {"per_channel": False}}},
            "one scale for the tensor",
        ),
        ({"overrides": {"1": {"block_size": 32}}}, "no deployed layer"),
    ],
)
def test_bad_blocks_are_refused(options, cause):
    with pytest.raises(bt.QuantizationError, match=cause):
        bt.prepare(mlp(), vectors()[0], **options)


def test_overrides_give_blocks_and_take_them_away():
    overrides = {"0": {"block_size": None}, "2": {"block_size": 8}}
    plan = bt.prepare(mlp(), vectors()[0], block_size=32, overrides=overrides).plan
    assert [row.format.block for row in plan if row.kind == "weight"] == [0, 8]
    with pytest.raises(bt.QuantizationError, match="no layer of this model takes blocks"):
        bt.prepare(nn.ConvTranspose2d(3, 4, 2), images()[0], block_size=32)
