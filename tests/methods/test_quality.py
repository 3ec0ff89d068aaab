"""Outputs that one SQNR would pass though they are ruined, and the loop that mends them."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, calibrated, sqnr, verified
from torch import nn

import bittrue as bt
from bittrue.methods.measures import Measure
from bittrue.methods.output_kinds import kind_of

pytestmark = pytest.mark.filterwarnings("error::bittrue.QuantizationWarning")


def mlp(outputs=2, inputs=8):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs)).eval()


def rows(count=12, inputs=8):
    return list(torch.randn(count, 16, inputs))


def variation(expected, actual):
    """The worst column's SQNR about its mean."""
    pairs = zip(expected.T, actual.T, strict=True)
    return min(sqnr(f - f.mean(), y - f.mean()) for f, y in pairs)


@torch.no_grad()
def with_head(gain=1.0, offset=0.0, outputs=2):
    model = mlp(outputs)
    model[2].weight.mul_(torch.as_tensor(gain).view(-1, 1))
    model[2].bias.mul_(torch.as_tensor(gain)).add_(offset)
    return model


def poorly(make):
    with pytest.warns(bt.QuantizationWarning, match="far from the float one"):
        qmodel = make()
    assert not qmodel.quality.good and "POOR" in str(qmodel.quality)
    return qmodel


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "qualcomm-htp"])
@pytest.mark.parametrize("head", [{"gain": [2000.0, 1.0]}, {"offset": 1013.0, "outputs": 1}])
def test_a_large_column_or_an_offset_hides_nothing(head, target):
    model, x = with_head(**head), torch.randn(200, 8)
    assert variation(model(x), poorly(lambda: calibrated(model, rows(), target=target))(x)) < 6
    qmodel = bt.quantize(model, rows(), target=target)
    assert variation(model(x), qmodel(x)) > 20 and qmodel.quality.good
    assert qmodel.improvements[0].detail == "more activation bits for '2'"
    assert target != "onnxruntime" or verified(qmodel, [x]).exact


ENDS = {
    "alone": lambda m, h: (m.head(h),),
    "second head": lambda m, h: (m.head(h), m.other(h)),
    "argmax": lambda m, h: (m.head(h).argmax(1),),
    "randn": lambda m, h: ((y := m.head(h)) + 1e-3 * torch.randn_like(y),),
}


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
@pytest.mark.parametrize("end", ENDS)
def test_features_of_very_different_sizes(end, target):
    layers = {"body": nn.Linear(4, 32), "head": nn.Linear(32, 3), "other": nn.Linear(32, 2)}
    model = Lambda(lambda m, x: ENDS[end](m, F.relu(m.body(x))), **layers).eval()
    sizes = torch.tensor([1e4, 1, 1, 1])
    with torch.no_grad():
        model.body.weight.div_(sizes)
    data, x = [batch * sizes for batch in rows(inputs=4)], torch.randn(400, 4) * sizes
    poorly(lambda: calibrated(model, data, target=target))
    qmodel = bt.quantize(model, data, target=target)
    for f, y in zip(model(x), qmodel(x), strict=True):
        assert (f == y).float().mean() > 0.95 if end == "argmax" else variation(f, y) > 20
    assert len(qmodel.quality.outputs) == len(model(x))


def test_a_bounded_function_keeps_its_whole_range():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).eval()
    qmodel = calibrated(model, [0.6 * x for x in rows()])
    before, after = map(qmodel.encodings.get, "01")
    assert (*after.min, *after.max) == pytest.approx((-1, 1), abs=0.01)
    assert before.min[0] < -3 and before.max[0] > 3


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_a_waveform_gets_more_than_8_bits(target):
    def sound(count):
        steps = torch.arange(1024) * torch.rand(count, 1, 1) * 0.2
        return steps.sin() * torch.rand(count, 1, 1)

    model = nn.Sequential(nn.Conv1d(1, 8, 9, bias=False), nn.ReLU(), nn.Conv1d(8, 1, 9, bias=False))
    with torch.no_grad():  # it passes each sign through a half of its channels
        model[0].weight[4:], model[2].weight[:, 4:] = -model[0].weight[:4], -model[2].weight[:, :4]
    qmodel = bt.quantize(model.eval(), [sound(8) for _ in range(8)], target=target)
    assert qmodel.plan["input"].format.bits > 8
    assert len(qmodel(sound(8)).unique()) > 1000
    assert qmodel.quality.outputs[0].kind == "signal"


def test_an_lstms_two_states_in_one_input():
    def forward(m, x, state):
        h, c = m.cell(x, (state[:, 0], state[:, 1]))
        return m.head(h), torch.stack([h, c], 1)

    model = Lambda(forward, cell=nn.LSTMCell(8, 16), head=nn.Linear(16, 4)).eval()

    def batch():
        state = torch.stack([0.2 * torch.randn(16, 16), 40 * torch.randn(16, 16)], 1)
        return torch.randn(16, 8), state

    qmodel, x = bt.quantize(model, [batch() for _ in range(12)]), batch()
    (y, state), (ours, own_state) = model(*x), qmodel(*x)
    assert min(sqnr(y, ours), sqnr(state[:, 0], own_state[:, 0])) > 20


@pytest.mark.parametrize(
    "options", [{"activation_bits": 8}, {"overrides": {"2": {"activation_bits": 8}}}]
)
def test_widths_that_were_set_are_kept(options):
    qmodel = poorly(lambda: bt.quantize(with_head([2000.0, 1.0]), rows(), **options))
    assert qmodel.plan["2"].format.bits == 8


def test_noise_that_is_spread_over_many_tensors_is_mended(tmp_path):
    def chain(_, x):
        step = x.flip(-1) * 0.04
        for shift in range(120):
            x = x + step.roll(shift, -1)
        return x[:, 0] - x[:, 1]

    model = nn.Sequential(Lambda(chain))
    *data, unseen = torch.randn(7, 16, 1, 256) + 0.2 * torch.randn(7, 16, 2, 256)
    qmodel = bt.quantize(model, data)
    assert sqnr(model(unseen), qmodel(unseen)) > 15
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "model.onnx"), [unseen]).exact


def test_a_good_model_is_left_as_it_is():
    qmodel = bt.quantize(mlp(10), rows())
    assert {row.format.bits for row in qmodel.plan if row.kind != "bias"} == {8}
    assert qmodel.quality.good and qmodel.quality.samples == 32


def test_the_verdict_is_saved_and_goes_when_the_model_changes(tmp_path):
    model = with_head([2000.0, 1.0])
    qmodel, x = bt.quantize(model, rows()), torch.randn(4, 8)
    bt.save(qmodel, tmp_path / "m.safetensors")
    (fresh := bt.prepare(model, x)).load_state_dict(qmodel.state_dict())
    loaded = bt.load(tmp_path / "m.safetensors", model)
    assert loaded.quality == qmodel.quality and fresh.quality is None
    assert torch.equal(loaded(x), qmodel(x)) and torch.equal(fresh(x), qmodel(x))
    loaded.train()(x)
    bt.calibrate(qmodel, rows())
    assert loaded.quality is qmodel.quality is None


def test_wide_tensors_in_a_convolutional_net_stay_exact():
    def forward(m, x):
        x = m.a(x)
        return m.c((x + m.b(x)).mean((2, 3), keepdim=True)).flatten(1)

    parts = {
        "a": nn.Conv2d(3, 8, 3),
        "b": nn.Conv2d(8, 8, 3, padding=1, groups=8),
        "c": nn.Conv2d(8, 2, 1),
    }
    model = Lambda(forward, **parts).eval()
    data, x = list(100 + torch.randn(12, 8, 3, 6, 6)), 100 + torch.randn(64, 3, 6, 6)
    qmodel = bt.quantize(model, data)
    assert variation(model(x), qmodel(x)) > 18
    assert qmodel.plan["add"].format.bits > 8 and verified(qmodel, [x]).exact


def closeness(model, x):
    return lambda candidate: -float((candidate(x) - model(x)).abs().mean())


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_budget_raises_widths_until_it_is_met(effort):
    model, x = mlp(10), torch.randn(200, 8)
    metric, options = closeness(model, x), {"weight_bits": 3, "effort": effort}
    with warnings.catch_warnings(action="ignore"):
        loss = -metric(bt.quantize(model, rows(), **options))
    loose, tight = (
        bt.quantize(model, rows(), metric=metric, max_drop=share * loss, **options)
        for share in (2, 0.2)
    )
    assert {loose.plan[f"{name}.weight"].format.bits for name in "02"} == {3}
    assert metric(tight) >= -0.2 * loss and tight.plan["0.weight"].format.bits == 8


def test_with_no_metric_the_budget_counts_agreement():
    model, x = mlp(10), torch.randn(1000, 8)
    qmodel = bt.quantize(model, rows(60), weight_bits=2, max_drop=3)
    assert qmodel.quality.outputs[0].agreement >= 0.97
    assert (qmodel(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.93


def test_a_budget_that_nothing_meets_gives_the_best_that_was_reached():
    model = mlp(10)
    metric = closeness(model, torch.randn(200, 8))
    with pytest.raises(bt.QuantizationError, match=r"max_drop=0 of float.*best reached -0\.00"):
        bt.quantize(model, rows(), target="litert-micro", metric=metric, max_drop=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": len}, "no max_drop"),
        ({"metric": 3, "max_drop": 1}, "metric is a int"),
        ({"max_drop": -1}, "max_drop=-1"),
        ({"max_drop": float("nan")}, "max_drop=nan"),
        ({"metric": lambda model: None, "max_drop": 1}, "gives None for the float model"),
        ({"max_drop": 1}, "no output of this model has scores"),
    ],
)
def test_a_budget_that_cannot_be_used(options, message):
    with pytest.raises(bt.QuantizationError, match=message):
        bt.quantize(mlp(1), rows(), **options)


def test_analyze_tries_its_overrides_before_it_offers_them():
    model, data = mlp(10), rows()
    with warnings.catch_warnings(action="ignore"):
        qmodel = calibrated(model, data, overrides={"2": {"weight_bits": 2}})
    before, result = qmodel(data[0]), bt.analyze(qmodel, data)
    assert result.trial.after > result.trial.before + 10 and "Tried together" in str(result)
    better = calibrated(model, data, overrides=result.overrides)
    assert better.quality.outputs[0].sqnr == pytest.approx(result.trial.after, abs=3)
    assert torch.equal(qmodel(data[0]), before)


def detections(count=2):
    boxes, scores = 100 + 50 * torch.rand(count, 50, 4), torch.rand(count, 50, 6) ** 8
    return torch.cat([boxes, scores], 2)


def judged(name, expected, actual, inputs=()):
    measure = Measure(name, kind_of(name, expected, inputs, expected.shape, False))
    measure.add(expected, actual)
    return measure.result()


def test_large_boxes_do_not_hide_ruined_scores():
    expected = detections()
    for axes in (0, 1, 2), (0, 2, 1):
        ruined = torch.cat([expected[..., :4], expected[..., 4:].round()], 2)
        assert sqnr(expected, ruined) > 50
        result = judged("y", expected.permute(axes), ruined.permute(axes))
        assert result.kind == "boxes with scores" and not result.good


def test_nan_is_never_good():
    for expected in detections(), torch.randn(9, 3), 5 * torch.randn(9, 50), torch.rand(4, 2, 5, 5):
        actual = expected.clone()
        actual.view(-1)[4] = torch.nan
        assert judged("y", expected, expected).good and not judged("y", expected, actual).good


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.floats(-3, 3), st.floats(-100, 100), st.floats(5, 40))
def test_a_columns_unit_and_offset_do_not_change_the_verdict(exponent, offset, decibels):
    y, noise = torch.randn(2, 500, 3, generator=torch.Generator().manual_seed(0)).double()
    gain, shift = torch.tensor([[10**exponent, 1, 1], [offset * 10**exponent, 0, 0]])
    actual = y + noise * torch.tensor([10 ** (-decibels / 20), 0, 0])
    assert judged("y", y * gain + shift, actual * gain + shift).sqnr == pytest.approx(
        decibels, abs=1
    )


@pytest.mark.parametrize("limits", [{}, {"max_flash": 100_000}])
def test_batches_of_one_row_give_no_false_alarm_at_the_effort_fast(limits):
    model = nn.Linear(8, 4, bias=False)
    model.weight.data = torch.eye(4, 8)
    rows = torch.randn(40, 1, 8, generator=torch.Generator().manual_seed(0))
    rows[[0, -1], 0, 0] = 1e-4  # which rounds to 0
    qmodel = bt.quantize(model, list(rows), target="litert-micro", effort="fast", **limits)
    assert qmodel.quality.samples > 4
    assert qmodel.quality.outputs[0].sqnr > 25
