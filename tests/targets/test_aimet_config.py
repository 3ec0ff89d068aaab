import copy
import json
from pathlib import Path

import onnx
import pytest
from support import Lambda, Net, calibrated, images, is_near, verified
from torch import nn

import bittrue as bt

CONFIG = {
    "defaults": {
        "ops": {"is_output_quantized": "True"},
        "params": {"is_quantized": "True", "is_symmetric": "True"},
    },
    "params": {"bias": {"is_quantized": "False"}},
    "op_type": {"Squeeze": {"is_output_quantized": "False"}},
    "supergroups": [{"op_list": ["Conv", "Relu"]}],
    "model_input": {"is_input_quantized": "True"},
    "model_output": {},
}


def load(folder, changes):
    config = copy.deepcopy(CONFIG)
    for path, value in changes.items():
        *tables, key = path.split(".")
        holder = config
        for table in tables:
            holder = holder.setdefault(table, {})
        holder[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    return bt.Target.load(folder / "config.json")


def formats(model, target):
    qmodel = calibrated(model, target=target)
    result = verified(qmodel, images())
    assert is_near(result, in_float=True), result
    return {row.name: row.format and str(row.format) for row in qmodel.plan}


@pytest.mark.parametrize(
    ("changes", "tensor", "expected"),
    [
        ({}, "fc.weight", "8-bit symmetric"),
        (
            {"op_type.Gemm.per_channel_quantization": True},
            "fc.weight",
            "8-bit symmetric per-channel",
        ),
        ({"op_type.Gemm.per_channel_quantization": "True"}, "conv1.weight", "8-bit symmetric"),
        ({"params.weight.is_symmetric": "False"}, "fc.weight", "8-bit asymmetric"),
        (
            {"defaults.ops.is_symmetric": "True", "defaults.strict_symmetric": "True"},
            "x",
            "8-bit narrow",
        ),
        ({"op_type.Gemm.is_output_quantized": "False"}, "fc", None),
        ({"op_type.Gemm.params.weight.is_quantized": "False"}, "fc.weight", None),
        ({"model_input": {}}, "x", None),
    ],
)
@pytest.mark.sweep
def test_each_flag_reaches_the_plan(tmp_path, changes, tensor, expected):
    found = formats(Net(), load(tmp_path, changes))
    assert found.get(tensor) == expected and found["adaptive_avg_pool2d"]


@pytest.mark.parametrize(
    "chain", [["Conv", "Transpose", "Relu"], ["Conv", "LeakyRelu"], ["Add", "Sigmoid"]]
)
def test_nothing_is_rounded_inside_a_supergroup(tmp_path, chain):
    def forward(m, x):
        return (m.a(x).transpose(2, 3).relu() + nn.functional.leaky_relu(m.b(x))).sigmoid()

    model = Lambda(forward, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(3, 4, 1))
    counts = []
    for groups in ([], [{"op_list": chain}]):
        qmodel = calibrated(model, target=load(tmp_path, {"supergroups": groups}))
        result = verified(qmodel, images())
        assert is_near(result, in_float=True), result
        counts.append(len(qmodel.plan.grids))
    assert counts == [7, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"defaults.ops.is_output_quantised": "True"}, "Did you mean 'is_output_quantized'"),
        ({"defaults.strict_symmetric": "yes"}, "defaults.strict_symmetric"),
        ({"op_type.Conv2d": {}}, "Did you mean 'Conv'"),
        ({"params.weights": {}}, "Did you mean 'weight'"),
        ({"supergroups": [{"op_list": ["Conv"]}]}, "supergroups.op_list"),
        ({"params.bias.is_quantized": "True"}, "params.bias.is_quantized.*cannot be honoured"),
        ({"op_type.Add.is_symmetric": "True"}, "op_type.Add.is_symmetric"),
        (
            {"defaults.per_channel_quantization": "True", "defaults.params.is_symmetric": "False"},
            "defaults.per_channel_quantization",
        ),
    ],
)
def test_a_wrong_file_names_the_key(tmp_path, changes, message):
    with pytest.raises(bt.QuantizationError, match=message):
        load(tmp_path, changes)


def test_every_onnx_operator_is_a_known_name():
    listed = (Path(bt.__file__).parent / "targets/data/aimet-operators.txt").read_text().split()
    assert {each.name for each in onnx.defs.get_all_schemas() if not each.domain} <= set(listed)


def test_a_softmax_between_two_grids_is_the_true_one():
    qmodel = calibrated(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Softmax(1)), target="aimet")
    result = verified(qmodel, images())
    assert is_near(result, 1, in_float=True) and result.equal > 0.999 * result.values, result
