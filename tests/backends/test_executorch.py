import pytest
import torch
from edge_models import Mobile
from mobile_cases import CASES, after_conv
from support import calibrated, images
from torch import nn

import bittrue as bt

runtime = pytest.importorskip("executorch.runtime")


def test_one_delegate_call_gives_evals_values(tmp_path):
    from executorch.exir._serialize._program import deserialize_pte_binary

    qmodel = calibrated(Mobile().eval(), data := images(side=24), target="executorch")
    path, x = bt.export(qmodel, tmp_path / "model.pte"), data[0][:1] * 1.3
    result = bt.verify(qmodel, path, data)
    assert result.exact and result.runtime == "executorch" and not result.float_ops
    method = runtime.Runtime.get().load_program(path).load_method("forward")
    assert torch.equal(method.execute([x])[0], qmodel(x))
    plan = deserialize_pte_binary(path.read_bytes()).program.execution_plan[0]
    steps = [type(step.instr_args).__name__ for step in plan.chains[0].instructions]
    assert steps == ["DelegateCall"]
    qmodel.model.project[0].weight.data[:2] *= -1
    result = bt.verify(qmodel, path, data)
    assert not (result.exact or result.rounding_only)
    path.write_bytes(b"damaged")
    with pytest.raises(bt.QuantizationError, match="cannot load"):
        bt.verify(qmodel, path, data)


@pytest.mark.slow
def test_float_rounding_that_spreads_is_told_from_a_fault(tmp_path):
    layers = (
        nn.TransformerEncoderLayer(96, 4, 192, 0.0, "gelu", batch_first=True) for _ in "abcdefgh"
    )
    model, data = nn.Sequential(*layers).eval(), list(torch.randn(3, 2, 256, 96))
    qmodel = calibrated(model, data, target="executorch")
    result = bt.verify(qmodel, path := bt.export(qmodel, tmp_path / "model.pte"), data)
    assert result.max_steps >= 1 and result.rounding_only and not result.float_rounding_only
    qmodel.model[2].linear2.weight.data[:4] *= -1
    assert not bt.verify(qmodel, path, data).rounding_only


@pytest.mark.slow
def test_other_layers(tmp_path):
    layers = nn.ConvTranspose2d(8, 3, 2, 2, output_padding=1), nn.ZeroPad2d((1, 2, 0, -1))
    model = after_conv(*layers, CASES["squeeze and excite"](), nn.Flatten(2), nn.Conv1d(8, 3, 5))
    model.extend([nn.Unflatten(1, (3, 1)), nn.Softmax(-1)])
    qmodel = calibrated(model.eval(), data := images(side=12), target="executorch")
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "model.pte"), data)
    assert result.max_steps < 0.01 and set(result.float_ops) == {"sigmoid", "softmax"}, result
