"""Models that a plan made without their values would ruin."""

import copy

import pytest
import torch
import torch.nn.functional as F
from language_cases import language_model, texts
from support import Lambda, calibrated, images, is_near, run_file, sqnr, train_steps
from torch import nn
from torch.nn.utils import prune

import bittrue as bt
from bittrue.ir import ops

pytestmark = pytest.mark.filterwarnings("ignore:The target .* approximates")


def detector(size=640):
    def forward(m, x):
        levels = [torch.cat([m.a(y).sigmoid() * size, m.b(y).sigmoid()], 1) for y in (x, x.relu())]
        return torch.cat([y.flatten(2) for y in levels], 2).transpose(1, 2)

    return Lambda(forward, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(3, 2, 3)).eval()


@pytest.mark.parametrize("target", ["litert", "litert-micro", "ethos-u55", "executorch"])
def test_scores_beside_boxes_keep_their_precision(target, tmp_path):
    model, data, x = detector(), images(4), images(1)[0]
    qmodel = bt.quantize(model, iter(data), target=target)
    assert sqnr(model(x)[..., 4:], qmodel(x)[..., 4:]) > 30
    assert sqnr(model(x)[..., :4], qmodel(x)[..., :4]) > 30
    options = {"io": "integer"} if qmodel.target.abilities.integers_only else {}
    path = bt.export(qmodel, tmp_path / f"m{qmodel.target.abilities.suffix}", **options)
    assert bt.verify(qmodel, path, [x]).exact
    bt.save(qmodel, tmp_path / "q")
    fresh = bt.prepare(detector(), x, target=target)
    fresh.load_state_dict(qmodel.state_dict())
    for other in (fresh, bt.load(tmp_path / "q", detector())):
        assert torch.equal(other(x), qmodel(x))


def test_parts_too_uneven_for_16_bits_are_joined_by_the_cpu(tmp_path):
    model, x = detector(10**5), images(1)[0]
    with pytest.warns(bt.QuantizationWarning, match="'cat' and 2 more is left to the CPU"):
        qmodel = calibrated(model, target="litert-micro")
    assert sqnr(model(x)[..., 4:], qmodel(x)[..., 4:]) > 30
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.tflite"), [x]).exact


def test_parts_of_one_size_stay_on_one_8_bit_grid():
    for target in ("litert", "litert-micro"):
        assert calibrated(detector(1), target=target).plan["cat_2"].format.bits == 8


def test_an_optimizer_follows_a_revised_plan():
    model, data = detector(), images()
    optimizer = torch.optim.Adam(model.parameters())
    qmodel = bt.prepare(model, data[0], target="litert", optimizer=optimizer)
    bt.calibrate(qmodel, data)
    train_steps(qmodel.train(), optimizer, data)
    assert qmodel.plan["cat"].format is None and qmodel.quantizers.range_gain.any()


@pytest.mark.parametrize("gate", [F.hardswish, lambda x: x * F.hardsigmoid(x)])
def test_a_dpus_gate_on_large_values_is_left_to_the_cpu(gate, tmp_path):
    model = Lambda(lambda m, x: m.b(gate(m.a(x))), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 4, 1))
    data = [200 * x for x in images(4)]
    with pytest.warns(bt.QuantizationWarning, match=r"'hards\w+' is left to the CPU.*passes 127"):
        qmodel = bt.quantize(model, data, target="vitis-dpu")
    assert sqnr(model(data[0]), qmodel(data[0])) > 25
    for name in ("m.onnx", "m.xmodel"):
        bt.export(qmodel, tmp_path / name)
    assert all(row.format for row in calibrated(model, target="vitis-dpu").plan)


@pytest.mark.parametrize("target", ["onnxruntime", "litert-micro", "tidl-am68a"])
def test_a_long_sum_fits_its_accumulator(target, tmp_path):
    layer, x = nn.Linear(70_000, 2, bias=False), torch.rand(2, 70_000) * 0.02 + 0.98
    nn.init.constant_(layer.weight, 0.0037)
    qmodel = calibrated(layer, [x], target=target)
    torch.testing.assert_close(qmodel(x), layer(x), rtol=0.02, atol=0)
    (op,) = (op for op in qmodel.program if isinstance(op, ops.Linear))
    assert int(op.weight.codes.long().sum(1).max()) * op.inputs[0].grid.high < 2**31
    bt.export(qmodel, tmp_path / f"m{qmodel.target.abilities.suffix}")


def test_a_long_product_of_activations_stays_float():
    model = Lambda(lambda m, x: (y := m.conv(x)) @ y.transpose(1, 2), conv=nn.Conv1d(1, 1, 1))
    nn.init.ones_(model.conv.weight)
    x = torch.rand(2, 1, 40_000) * 0.02 + 5
    qmodel = calibrated(model, [x])
    assert "could overflow" in qmodel.plan["matmul"].rule
    assert sqnr(model(x), qmodel(x)) > 40


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4, "block_size": 16}], ids=str)
def test_a_language_models_pruned_weights_stay_zero(options):
    model = language_model("llama", num_hidden_layers=1)
    layer = model.model.layers[0].mlp.up_proj
    prune.remove(prune.l1_unstructured(layer, "weight", 0.5), "weight")
    qmodel, (text,) = bt.quantize(model, texts(), **options), texts(1)
    layers = {op.call.name: op for op in qmodel.program if isinstance(op, ops.TokenLinear)}
    assert not layers.pop("model.layers.0.mlp.up_proj").weight.codes[layer.weight == 0].any()
    assert all(op.rotation > 1 for op in layers.values())
    fresh = bt.prepare(language_model("llama", num_hidden_layers=1), text, **options)
    fresh.load_state_dict(copy.deepcopy(qmodel.state_dict()))
    assert torch.equal(fresh(text).logits, qmodel(text).logits)


@pytest.mark.parametrize("time_first", [False, True])
def test_one_batch_is_split_so_that_the_methods_run(time_first):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.randn(8, 8, 8)
    axes = {"input": {0: torch.export.Dim.STATIC, 1: torch.export.Dim("batch")}}
    qmodel = bt.quantize(model, x, dynamic_shapes=axes if time_first else None)
    assert "round_weights" in [each.name for each in qmodel.improvements]
    with pytest.warns(bt.QuantizationWarning, match="none was tried"):
        bt.quantize(model, x[:1])


class Voices(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.speakers = nn.Linear(4, 4), nn.Embedding(3, 4)

    def forward(self, x, speaker=None):
        return self.fc(x if speaker is None else x + self.speakers(speaker))


def test_whole_numbers_that_may_be_an_input_are_not_taken_for_labels():
    model, data = Voices(), [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(3)]
    with pytest.raises(bt.QuantizationError, match=r"input 'speaker'.*example_inputs"):
        bt.quantize(model, data)
    qmodel = bt.quantize(model, data, example_inputs=data[0])
    assert sqnr(model(*data[0]), qmodel(*data[0])) > 30


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x).squeeze(),
        lambda m, x: m.b(m.a(x).expand(-1, 4)[..., None].squeeze()).sigmoid(),
        lambda m, x: m.a(x).squeeze().reshape(-1, 1),
    ],
)
def test_a_squeezed_output_has_the_same_shape_for_one_sample(forward, tmp_path):
    model, x = Lambda(forward, a=nn.Linear(4, 1), b=nn.Linear(4, 1)), torch.randn(4, 4)
    qmodel = calibrated(model, [x])
    path = bt.export(qmodel, tmp_path / "m.onnx")
    for rows in (x, x[:1]):
        assert run_file(path, rows)[0].shape == qmodel(rows).shape == model(rows).shape
    assert bt.verify(qmodel, path, [x, x[:1]]).exact


@pytest.mark.parametrize(("factor", "side"), [(0.7, 20), (0.9, 10), (1.3, 10), (0.35, 20)])
def test_a_factor_that_float32_rounds_down(factor, side, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Upsample(scale_factor=factor, mode="bilinear"))
    data = images(side=side)
    qmodel = calibrated(model, data)
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), data)
    assert is_near(result, in_float=True)
