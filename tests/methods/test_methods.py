import itertools
import warnings
from unittest import mock

import pytest
import torch
import trained
from support import TESTS, Net, assert_exact, calibrated, images, same_state, sqnr, state_of
from torch import nn

import bittrue as bt
from bittrue.methods import range_tuning, recipe
from bittrue.quantizing import one_call

PER_TENSOR = {"*": {"per_channel": False}}
FAMILIES = [
    "onnxruntime", "aimet", "fbgemm", "qualcomm-htp", "tidl-tda4vm", "tidl-am68a", "vitis-dpu",
    "litert", "litert-micro", "ethos-u55", "executorch",
]  # fmt: skip


def smooth(count, rows=8):
    """Neighbouring pixels are alike, as in photographs."""
    return [
        nn.functional.interpolate(x, 12, mode="bilinear") + 0.5 for x in images(count, rows, side=3)
    ]


def plain():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 24, 3), nn.ReLU(), nn.Conv2d(24, 8, 1)
    ).eval()


def uneven(activation):
    """An inverted residual's layers, whose channels are 300 times apart."""
    model = nn.Sequential(
        nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12), activation(),
        nn.Conv2d(12, 12, 3, groups=12), activation(), nn.Conv2d(12, 6, 1),
    ).eval()  # fmt: skip
    model[1].weight.data = torch.logspace(-1.5, 1, 12)
    model[3].weight.data *= 3 / model[1].weight.data.view(-1, 1, 1, 1)
    return model


def score(model, qmodel):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        x = smooth(1, 32)[0]
    return sqnr(model(x), qmodel(x))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
@pytest.mark.parametrize("with_data", [True, False])
@pytest.mark.sweep
def test_equalization_rescues_per_tensor_weights(activation, with_data):
    model, data = uneven(activation), smooth(8)
    qmodel = calibrated(model, data, overrides=PER_TENSOR)
    before = score(model, qmodel)
    bt.equalize(qmodel, data if with_data else None)
    assert score(model, qmodel) > before + 10
    assert_exact(qmodel, data[:2])


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_equalization_keeps_the_float_function(activation):
    model, data = uneven(activation), smooth(8)
    model[1].bias.data[-3:] = torch.tensor([3.0, 30.0, 50.0])
    assert (model[:2](data[0]) > 6).any()
    qmodel = bt.prepare(model, data[0], weight_bits=16, activation_bits=16)
    bt.equalize(qmodel)
    bt.calibrate(qmodel, data, method="minmax")
    assert qmodel.quantizers.is_scaled() and sqnr(model(data[0]), qmodel(data[0])) > 65


def test_bias_correction_removes_the_mean_error():
    model, data = plain(), smooth(8)
    qmodel, x = calibrated(model, data, weight_bits=3), torch.cat(data)

    def drift():
        return (model(x) - qmodel(x)).mean((0, 2, 3)).norm()

    before = drift()
    bt.correct_bias(qmodel, data)
    assert drift() < before / 10
    assert_exact(qmodel, data[:2])


@pytest.mark.parametrize("target", ["onnxruntime", TESTS / "data/target-v1.toml"])
def test_adaround_beats_nearest_rounding_on_other_data(target):
    model, data = plain(), smooth(12)
    qmodel = calibrated(model, data, weight_bits=4, target=target)
    before = score(model, qmodel)
    bt.adaround(qmodel, data)
    assert score(model, qmodel) > before + 6
    assert same_state(state_of(model), state_of(qmodel.model))
    assert_exact(qmodel, data[:2])


def test_gradients_alone_learn_the_rounding():
    model, data, x = trained.classifier(), trained.batches(), trained.unseen()[0]
    qmodel = bt.quantize(model, data, weight_bits=2, activation_bits=4, effort="fast")
    before = sqnr(model(x), qmodel(x))
    with mock.patch("bittrue.methods.adaround.learning.reconstruct"):
        bt.adaround(qmodel, data, steps=200)
    assert sqnr(model(x), qmodel(x)) > max(before + 6, 18)
    assert_exact(qmodel, [x[:50]])


def test_the_best_effort_ends_by_learning_blocks():
    model, data, x = trained.classifier(), trained.batches(), trained.unseen()[0]
    default, best = (
        bt.quantize(model, data, weight_bits=2, activation_bits=4, effort=effort)
        for effort in ("default", "best")
    )
    assert best.improvements[-1].name == "adaround"
    assert sqnr(model(x), best(x)) > sqnr(model(x), default(x))


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.sweep
def test_blocks_are_learned_for_every_target(target, tmp_path):
    model, data, x = trained.classifier(), trained.batches()[:8], trained.unseen()[0]
    qmodel = bt.quantize(model, data, target=target, effort="fast")
    before = sqnr(model(x), qmodel(x))
    bt.adaround(qmodel, data, steps=20)
    assert sqnr(model(x), qmodel(x)) > before
    path = bt.export(qmodel, tmp_path / f"model{qmodel.target.abilities.suffix}")
    assert (result := bt.verify(qmodel, path, [x[:4]])).exact or result.rounding_only


def test_more_effort_does_better_and_is_repeatable():
    model, data = plain(), smooth(12)
    fast, default, again, best = (
        bt.quantize(model, data, weight_bits=4, effort=effort)
        for effort in ("fast", "default", "default", "best")
    )
    assert score(model, fast) + 6 < min(score(model, default), score(model, best))
    assert same_state(state_of(default), state_of(again))
    assert not fast.improvements and "round_weights" in [
        s.name for s in default.improvements if s.kept
    ]


def test_a_harmful_step_is_undone():
    model, data = plain(), smooth(8)
    with mock.patch.object(range_tuning, "tuned_ranges", lambda q, *_: q.quantizers.ranges * 0.01):
        qmodel = bt.quantize(model, data)
    step = next(s for s in qmodel.improvements if s.name == "tune_ranges")
    assert not step.kept and step.after < step.before and score(model, qmodel) > 30


@pytest.mark.parametrize("tuned_is_better", [True, False])
def test_tuning_that_loses_narrowly_is_judged_with_float_weights(tuned_is_better):
    seen, calibrate = {}, one_call.apply_statistics

    def too_wide(qmodel, *options):
        calibrate(qmodel, *options)
        qmodel.quantizers.ranges.mul_(4)

    def tune(qmodel, *_):
        seen[False] = qmodel.quantizers.ranges.clone()
        seen[True] = seen[False] * (1 / 4 if tuned_is_better else 4)
        return seen[True]

    with (
        mock.patch.object(one_call, "apply_statistics", too_wide),
        mock.patch("bittrue.methods.method.apply_statistics", too_wide),
        mock.patch.object(range_tuning, "tuned_ranges", tune),
        # As if the weights' noise decided the score, and each step lost a little.
        mock.patch.object(recipe.Judge, "__call__", side_effect=itertools.count(30, -0.1)),
    ):
        qmodel = bt.quantize(plain(), smooth(8))
    assert [s.name for s in qmodel.improvements if s.kept] == ["tune_ranges"] * tuned_is_better
    assert torch.equal(qmodel.quantizers.ranges, seen[tuned_is_better])


@pytest.mark.parametrize("method", [bt.equalize, bt.adaround, bt.correct_bias])
def test_bad_data_changes_nothing(method):
    qmodel = calibrated(plain(), smooth(2))
    before = state_of(qmodel)
    with pytest.raises(bt.QuantizationError, match="Batch 2 has NaN"):
        method(qmodel, [*smooth(2), smooth(1)[0] * torch.nan])
    assert same_state(before, state_of(qmodel))


def average_bits(qmodel):
    layers = {
        name: m.weight.numel() for name, m in qmodel.model.named_children() if hasattr(m, "weight")
    }
    return sum(qmodel.plan[f"{n}.weight"].format.bits * k for n, k in layers.items()) / sum(
        layers.values()
    )


def test_mixed_widths_meet_the_budget_beat_one_width_and_can_be_reused(tmp_path):
    model, data = plain(), smooth(8)
    qmodel = bt.prepare(model, data[0])
    overrides = bt.mix_precision(qmodel, data, average_bits=4.5, effort="fast")
    assert 4 < average_bits(qmodel) <= 4.5
    assert score(model, qmodel) > score(model, calibrated(model, data, weight_bits=4))
    assert str(bt.prepare(model, data[0], overrides=overrides).plan) == str(qmodel.plan)
    assert_exact(qmodel, data[:2])
    bt.save(qmodel, tmp_path / "q")
    assert torch.equal(bt.load(tmp_path / "q", plain())(data[0]), qmodel(data[0]))


def test_mixed_widths_reach_the_users_floor_or_change_nothing():
    model, data = plain(), smooth(4)
    qmodel = calibrated(model, data)
    goal = {"metric": lambda q: score(model, q), "effort": "fast"}
    bt.mix_precision(qmodel, data, floor=25, **goal)
    assert score(model, qmodel) >= 25 and average_bits(qmodel) < 7
    before = state_of(qmodel)
    with pytest.raises(bt.QuantizationError, match="below the floor"):
        bt.mix_precision(qmodel, data, floor=99, **goal)
    with pytest.raises(bt.QuantizationError, match="Raise the budget"):
        bt.mix_precision(qmodel, data, max_bytes=10)
    assert same_state(before, state_of(qmodel))


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_quantize_warns_of_a_result_that_is_far_from_float(effort):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
    data = [torch.randn(8, 16) for _ in range(6)]
    with pytest.warns(bt.QuantizationWarning, match="far from the float one"):
        bt.quantize(model, data, effort=effort, weight_bits=2, activation_bits=2)
    with warnings.catch_warnings(action="error"):
        bt.quantize(model, data, effort=effort)


def test_quantize_works_in_inference_mode():
    model, data = Net().eval(), images(8)
    with torch.inference_mode():
        qmodel = bt.quantize(model, data, weight_bits=4)
    assert torch.equal(qmodel(data[0]), bt.quantize(model, data, weight_bits=4)(data[0]))
    qmodel.train()(data[0]).sum().backward()
