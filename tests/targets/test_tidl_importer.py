import json
import warnings

import numpy as np
import onnx
import pytest
import safetensors.torch
import tidl_importer
import torch
import torch.nn.functional as F
from edge_models import Mobile, around_changed_limits
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS, Lambda, calibrated, images, sqnr
from torch import nn

import bittrue as bt
from bittrue.compat.edgeai import QuantTrainModule
from bittrue.quantized.constraints.narrow_biases import narrow_bias


def imported(qmodel, x, folder):
    """How many constants the importer changes, and whether its output is eval()'s."""
    path = bt.export(qmodel, folder / "model.onnx", batch_size=len(x))
    values, changed = tidl_importer.run(path, x.numpy(), qmodel.target.weights.per_channel)
    return changed, np.array_equal(values["output"], qmodel.eval()(x).numpy())


@pytest.mark.parametrize("target", ["tidl-am68a", "tidl-tda4vm"])
def test_the_model_of_the_importer_notices_a_file_that_ignores_it(tmp_path, target):
    careless = bt.Target.load(target).changed(arithmetic="exact", bias_bits=32)
    data = images(side=24)
    with pytest.warns(bt.QuantizationWarning, match="TI's importer will round"):
        changed, same = imported(calibrated(Mobile(), data, target=careless), data[0], tmp_path)
    assert changed > 20 and not same


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_dead_channels_and_a_shared_layer(tmp_path, effort):
    model = Lambda(lambda m, x: m.a(F.relu(m.a(x)) * m.b(x)), a=nn.Conv2d(3, 3, 3, padding=1))
    model.b = nn.Conv2d(3, 3, 1)
    model.b.weight.data[0], model.b.weight.data[1] = 0, 1e-12
    data = images(8)
    qmodel = bt.quantize(model, data, target="tidl-am62a", effort=effort)
    assert imported(qmodel, data[0], tmp_path) == (0, True)
    assert sqnr(model(data[0]), qmodel(data[0])) > 30
    before = qmodel(data[0])
    qmodel.encodings.freeze("b.weight")
    assert torch.equal(qmodel(data[0]), before)


def with_large_bias():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()
    model[2].weight.data *= 0.1
    model[2].bias.data = torch.tensor([1.0, -1.5, 0.3, 0.01])
    return model


def test_a_large_bias_fits_in_both_hand_offs(tmp_path):
    model, data = with_large_bias(), images()
    qmodel = calibrated(model, data, target="tidl-tda4vm")
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        assert imported(qmodel, data[0], tmp_path) == (0, True)
        clip = bt.export(qmodel, tmp_path / "clip.onnx", form="clip")
    assert not tidl_importer.changes_from_clip_form(clip, tmp_path / "model.onnx")
    assert sqnr(model(data[0]), qmodel(data[0])) > 35


@pytest.mark.parametrize("seed", range(2))
def test_equalization_does_not_coarsen_an_input_for_the_sake_of_a_bias(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 5), nn.SiLU(), nn.Conv2d(8, 8, 1)).eval()
    with torch.no_grad():  # two channels are nearly flat, and count much
        model[0].weight[:2] /= 300
        model[0].bias[:2] = 0.1
        model[2].weight[:, :2] *= 30
    data = [torch.randn(8, 3, 12, 12) for _ in range(12)]
    qmodel, x = bt.quantize(model, data, target="tidl-tda4vm"), torch.randn(8, 3, 12, 12)
    assert next(iter(qmodel.simulation.deployment().grids.values())).scale <= 1 / 8
    assert sqnr(model(x), qmodel(x)) > 34


@pytest.mark.parametrize(("mode", "least", "most"), [(None, 35, 60), (1, 0, 10), (2, 35, 60)])
def test_constrain_bias(tmp_path, mode, least, most):
    model, x = with_large_bias(), images()[0]
    wrapped = QuantTrainModule(model, x, constrain_bias=mode).train()
    wrapped(x)
    (qmodel := wrapped.module.qmodel).configure_training(ranges="frozen")
    trained = wrapped(x)
    assert imported(qmodel, x, tmp_path) == (0, True)
    assert least < sqnr(model(x), qmodel(x)) < most and sqnr(qmodel(x), trained) > 50
    if mode == 2:
        with pytest.raises(bt.QuantizationError, match="'2' a finer scale"):
            wrapped.export(tmp_path / "clip.onnx", form="clip")
    else:
        clip = wrapped.export(tmp_path / "clip.onnx", form="clip")
        assert not tidl_importer.changes_from_clip_form(clip, tmp_path / "model.onnx")


@given(
    st.lists(st.floats(-40000, 40000) | st.sampled_from([1, 2, 64, 4096]), min_size=1),
    st.booleans(),
)
def test_a_narrow_bias_is_its_own_import(steps, signed):
    steps = torch.tensor(steps, dtype=torch.float64)
    narrow = narrow_bias(steps, torch.tensor(signed), torch.amax)
    assert np.array_equal(tidl_importer.narrow_bias(narrow.numpy(), 1, signed), narrow)
    held = steps.clamp(-127 * (128 >> signed), 127 * (128 >> signed))
    assert (narrow - held).abs().max() <= max(float(held.abs().max()) / 42, 2.5)


def test_the_operators_of_release_11(tmp_path):
    model, x = around_changed_limits(), images()[0]
    floats = {f.layer for f in bt.inspect(model, x, target="tidl-am62a").findings}
    assert floats == {"gelu", "mean"}
    bt.export(calibrated(model, target="tidl-am68a"), tmp_path / "split.onnx")
    options = json.loads((tmp_path / "split.compile_options.json").read_text())
    assert options["max_num_subgraphs"] == 16
    qmodel = calibrated(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Mish()), target="tidl-am68a")
    file = onnx.load(bt.export(qmodel, tmp_path / "mish.onnx"))
    kinds = {node.op_type for node in file.graph.node}
    assert "Mish" in kinds and "Softplus" not in kinds and file.opset_import[0].version == 18


def test_a_state_dict_from_before_the_operator_lists_changed():
    stored = safetensors.torch.load_file(TESTS / "data/state-am62a.safetensors")
    x, expected = stored.pop("x"), stored.pop("y")
    qmodel = bt.prepare(around_changed_limits(), x, target="tidl-am62a").eval()
    with pytest.warns(bt.QuantizationWarning, match="earlier description"):
        qmodel.load_state_dict(stored)
    assert qmodel.plan["tanh"].format is None and sqnr(expected, qmodel(x)) > 35
