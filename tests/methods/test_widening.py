from unittest import mock

import pytest
import torch
from support import Lambda, calibrated, sqnr
from torch import nn
from transformer_cases import Block, tokens

import bittrue as bt
from bittrue.methods.judging import Judge


def with_outliers():
    """A few tokens put a huge value into the residual stream."""
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)).eval()
    data = torch.randn(12, 8, 10, 16)
    data[:, :, 0, 3] = 300
    return model, list(data)


@pytest.mark.parametrize("target", ["litert", "qualcomm-htp"])
def test_the_default_effort_widens_what_needs_it_and_the_state_carries_that(target, tmp_path):
    model, data = with_outliers()
    narrow = calibrated(model, data, target=target, activation_bits=8)
    qmodel = bt.quantize(model, data, target=target)
    x = data[0]
    assert sqnr(model(x), qmodel(x)) > 22 > 15 > sqnr(model(x), narrow(x))
    assert qmodel.plan["input"].format.bits == qmodel.plan["0"].format.bits == 16
    calm = bt.quantize(model, [x[:, 1:] for x in data], target=target)
    assert calm.plan["input"].format.bits == calm.plan["0"].format.bits == 8
    narrow.load_state_dict(qmodel.state_dict())
    bt.save(qmodel, tmp_path / "m.safetensors")
    for twin in narrow, bt.load(tmp_path / "m.safetensors", model):
        assert torch.equal(twin(x), qmodel(x)) and twin.plan == qmodel.plan


@pytest.mark.parametrize(("loss", "bits"), [(0.1, 16), (2, 8)])
def test_widening_that_loses_narrowly_is_judged_with_float_weights(loss, bits):
    model, data = with_outliers()
    with (
        mock.patch.object(Judge, "__call__", side_effect=[30 - loss * n for n in range(9)]),
        mock.patch("bittrue.calibration.ranges.heavy_tailed", return_value=set()),
    ):
        qmodel = bt.quantize(model, data, target="litert")
    assert qmodel.plan["input"].format.bits == bits
    assert (sqnr(model(data[0]), qmodel(data[0])) > 20) == (bits == 16)


@pytest.mark.parametrize("target", ["litert", "qualcomm-htp"])
def test_calibration_alone_widens_what_a_few_huge_values_would_ruin(target):
    model, data = with_outliers()
    bt.calibrate(qmodel := bt.prepare(model, data[0], target=target), data)
    assert qmodel.plan["input"].format.bits == 16 and qmodel.plan["2"].format.bits == 8


def test_a_width_that_was_asked_for_stays():
    model, data = with_outliers()
    qmodel = bt.quantize(model, data, target="litert", overrides={"0": {"activation_bits": 8}})
    assert qmodel.plan["0"].format.bits == 8


def test_padding_has_no_say_in_what_is_fitted():
    model, data = Block().eval(), [tokens() for _ in range(4)]
    other = [x | {"input_ids": x["input_ids"].where(x["attention_mask"] == 1, 7)} for x in data]
    a, b = (calibrated(model, data + other) for _ in range(2))
    bt.correct_bias(a, data)
    bt.correct_bias(b, other)
    assert a.quantizers.bias_offset.any()
    assert torch.equal(a.quantizers.bias_offset, b.quantizers.bias_offset)


def test_a_tied_head_is_smoothed_and_its_table_stored_once(tmp_path):
    embed, norm, head = nn.Embedding(2000, 32), nn.LayerNorm(32), nn.Linear(32, 2000, bias=False)
    head.weight = embed.weight
    with torch.no_grad():
        norm.weight[3], norm.bias[5] = 40, 60
        embed.weight[:, [3, 5]] /= 20
    model = Lambda(lambda m, x: m.head(m.norm(m.embed(x))), embed=embed, norm=norm, head=head)
    data = list(torch.randint(2000, (4, 8, 12)))
    plain, qmodel = calibrated(model, data, transformers="float"), calibrated(model, data)
    assert sqnr(model(data[0]), qmodel(data[0])) > sqnr(model(data[0]), plain(data[0])) + 6
    path = bt.export(qmodel, tmp_path / "m.onnx")
    assert bt.verify(qmodel, path, data).exact and path.stat().st_size < 1.7 * embed.weight.numel()
    assert sqnr(qmodel(data[0]), qmodel.train()(data[0])) > 35


@pytest.mark.parametrize(("size", "bits"), [(1, 8), (12, 16)])
def test_calibration_widens_attention_whose_scores_are_large(size, bits, tmp_path):
    def forward(m, x):
        return nn.functional.scaled_dot_product_attention(m.q(x), m.k(x), x)

    model, data = Lambda(forward, q=nn.Linear(16, 16), k=nn.Linear(16, 16)), torch.randn(8, 9, 16)
    qmodel = calibrated(model, [data * size], transformers="integer")
    assert qmodel.plan["q"].format.bits == qmodel.plan["k"].format.bits == bits
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), [data * size]).exact


def test_smoothed_ranges_leave_room_for_channels_that_calibration_saw_quiet():
    def rare_features(count):
        return torch.randn(count, 4, 256) * 0.1 + 10 * (torch.rand(count, 1, 256) < 0.02)

    model = Lambda(
        lambda m, x: m.fc(m.norm(x).relu()), norm=nn.LayerNorm(256), fc=nn.Linear(256, 64)
    )
    data, new = list(rare_features(64).split(8)), rare_features(200)
    with torch.no_grad():
        model.norm.weight.copy_(torch.rand(256) + 0.5)
    qmodel = bt.quantize(model, data, transformers="integer")
    steps = [step.name for step in qmodel.improvements]
    plain = calibrated(model, data, transformers="integer")
    assert (
        "leave_room" in steps and sqnr(model(new), qmodel(new)) > sqnr(model(new), plain(new)) + 3
    )
