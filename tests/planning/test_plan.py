import pytest
import torch
from support import (
    TESTS,
    Lambda,
    Net,
    assert_exact,
    calibrated,
    images,
    is_near,
    run_file,
    sqnr,
    verified,
)
from torch import nn

import bittrue as bt


def plan_of(**options):
    return bt.prepare(Net(), images()[0], **options).plan


def test_one_row_per_tensor_under_the_users_names():
    plan = plan_of()
    assert [row.name for row in plan if row.kind == "activation"] == [
        "x", "conv1", "conv2", "add", "adaptive_avg_pool2d", "flatten", "fc",
    ]  # fmt: skip
    assert "bn1" in plan["conv1.weight"].rule and plan["conv1.bias"].format.bits == 32
    assert plan["flatten"].group == "adaptive_avg_pool2d"
    assert len(str(plan).splitlines()) == len(plan) + 1


def test_the_last_override_wins():
    plan = plan_of(overrides={"*": {"weight_bits": 4}, "conv2": {"weight_bits": 6}, "fc": "float"})
    assert [plan[f"conv{n}.weight"].format.bits for n in (1, 2)] == [4, 6]
    assert plan["fc"].format is None and "override" in plan["fc"].rule


@pytest.mark.parametrize("name", ["conv1", "conv2", "fc", "*"])
def test_a_float_layer_really_runs_in_float(name):
    result = verified(calibrated(overrides={name: "float"}), images())
    assert is_near(result, in_float=True)
    assert {"Conv", "Gemm"} & set(result.float_ops)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"conv3": "float"}}, "matches no module.*Did you mean 'conv"),
        ({"overrides": {"fc": {"weight_bit": 4}}}, "Did you mean 'weight_bits'"),
        ({"overrides": {"fc": "int8"}}, "not understood"),
        ({"overrides": {"add": {"weight_bits": 4}}}, "no deployed layer with weights"),
        ({"overrides": ["fc"]}, "Pass a dict"),
        ({"weight_bits": 1}, "cannot do"),
        ({"activation_bits": "8"}, "as int"),
        ({"weight_bits": 6, "target": TESTS / "data/target-v1.toml"}, "small-chip.*4, 8"),
        ({"target": "onxruntime"}, "Did you mean 'onnxruntime'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(bt.QuantizationError, match=message):
        plan_of(**options)


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_stay_tied():
    data = [torch.randn(16, 8)]
    qmodel = calibrated(tied(), data)
    assert qmodel.model[0].weight is qmodel.model[2].weight
    assert qmodel.plan["0.weight"].group == qmodel.plan["2.weight"].group
    assert_exact(qmodel, data)


@pytest.mark.parametrize("override", ["float", {"weight_bits": 4}])
def test_conflicting_overrides_on_tied_weights(override):
    with pytest.raises(bt.QuantizationError, match="share the weight"):
        bt.prepare(tied(), torch.randn(2, 8), overrides={"2": override})


def test_an_operation_that_the_target_lacks_stays_float_and_says_so():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sigmoid(), nn.Conv2d(4, 4, 1))
    qmodel = calibrated(model, target=TESTS / "data/target-v1.toml")
    assert qmodel.plan["1"].format is None and "no integer sigmoid" in qmodel.plan["1"].rule
    result = verified(qmodel, images())
    assert (result.float_ops, result.float_layers) == (["Sigmoid"], ["1"])


@pytest.mark.parametrize("after", [lambda y: y, lambda y: y.flatten(2).transpose(1, 2).mT])
def test_scores_keep_their_resolution_beside_boxes(after, tmp_path):
    def forward(m, x):
        return after(torch.cat([640 * m.boxes(x).sigmoid(), m.scores(x).sigmoid()], 1))

    model, data = Lambda(forward, boxes=nn.Conv2d(3, 4, 1), scores=nn.Conv2d(3, 2, 1)), images()
    qmodel = calibrated(model, data)
    assert_exact(qmodel, data)
    deployed = run_file(bt.export(qmodel, tmp_path / "m.onnx"), data[0])[0]
    assert sqnr(model(data[0])[:, 4:], deployed[:, 4:]) > 35


def test_transposed_conv_scales_follow_the_output_channels():
    model, data = nn.ConvTranspose2d(8, 8, 3, bias=False), images(channels=8)
    model.weight.data[:, :4] /= 100
    qmodel = calibrated(model, data, wide_outputs=True)
    assert sqnr(model(data[0])[:, :4], qmodel(data[0])[:, :4]) > 30
    assert_exact(qmodel, data)


def test_wide_outputs_break_ties():
    model, data = nn.Linear(32, 1000), [torch.randn(64, 32)]
    narrow, wide = (calibrated(model, data, wide_outputs=flag)(data[0]) for flag in (False, True))
    assert len(narrow.unique()) <= 256 < 10_000 < len(wide.unique())
