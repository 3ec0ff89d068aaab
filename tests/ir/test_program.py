import re

import pytest
import torch
from edge_models import Decoder, Mobile
from support import Lambda, Net, calibrated, images
from torch import nn

import bittrue as bt
from bittrue.execution import Interpreter
from bittrue.ir import ops


def test_it_prints_a_line_an_operation_with_types_and_shapes():
    program = calibrated().program
    first, *lines, last = str(program).splitlines()
    assert "float32[batch, 3, 8, 8]" in first and last.startswith("  return ")
    kinds = [re.search(r" = (\w+)", line)[1] for line in lines]
    assert kinds == [type(op).__name__ for op in program]
    assert kinds == ["Quantize", "Conv", "Conv", "Add", "Mean", "Move", "Linear", "Dequantize"]
    assert re.search(r"q8\(0\.\.255 \* [\d.]+\)\[batch, 8, 8, 8\] = Conv", lines[1])
    assert re.search(r"weight=q8\(.* per 1\)\[8, 3, 3, 3\], bias=int32\[8\]", lines[1])


def test_what_stays_float_is_named():
    model = Lambda(lambda m, x: m.conv(x).cumsum(1), conv=nn.Conv2d(3, 4, 1))
    assert "= FloatOp.cumsum(" in str(calibrated(model).program)


@pytest.mark.parametrize("target", ["onnxruntime", "qualcomm-htp", "vitis-dpu", "fbgemm"])
@pytest.mark.parametrize("make", [Mobile, Decoder])
@pytest.mark.sweep
def test_it_is_all_that_eval_needs(make, target):
    qmodel = calibrated(make().eval(), data := images(side=24), target=target)
    program, expected = qmodel.program, qmodel(data[0])
    for parameter in qmodel.parameters():
        parameter.data.zero_()
    assert torch.equal(Interpreter(program).run([data[0]])[0], expected)
    layers = [op for op in program if isinstance(op, ops.Weighted)]
    assert {op.weight.codes.dtype for op in layers} == {torch.int8}


def test_the_tap_sees_each_layer_and_may_replace_its_result():
    program, seen = calibrated().program, []

    def tap(stage, values):
        seen.append(stage.name)
        if stage.name == "conv1":
            values[stage.output] = torch.zeros_like(values[stage.output])

    (rows,) = Interpreter(program).run(images(1), tap)
    assert [name for name in seen if name in ("conv1", "conv2", "fc")] == ["conv1", "conv2", "fc"]
    assert (rows == rows[0]).all()


def test_it_follows_the_parameters():
    qmodel = calibrated()
    before = qmodel.program.stages[1].ops[0].weight.codes
    qmodel.model.conv1.weight.data.neg_()
    assert torch.equal(qmodel.program.stages[1].ops[0].weight.codes, -before)


def test_there_is_none_before_calibration():
    with pytest.raises(bt.QuantizationError, match="not calibrated"):
        print(bt.prepare(Net(), images(1)[0]).program)
