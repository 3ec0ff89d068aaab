import gc
import weakref

import pytest
import torch
from support import (
    Lambda,
    Net,
    assert_exact,
    calibrated,
    images,
    run_file,
    same_state,
    sqnr,
    state_of,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bittrue as bt


@pytest.mark.parametrize(("bad", "word"), [(torch.nan, "NaN"), (torch.inf, "infinity")])
def test_a_bad_batch_is_named_and_changes_nothing(bad, word):
    qmodel, data = calibrated(), [x * 9 for x in images()]
    before = state_of(qmodel)
    data[1][0, 0, 0, 0] = bad
    with pytest.raises(bt.QuantizationError, match=f"batch 1 has {word}.*'conv1'"):
        bt.calibrate(qmodel, data)
    assert same_state(before, state_of(qmodel))
    with pytest.warns(bt.QuantizationWarning, match="skipped 1 of 3"):
        assert bt.calibrate(qmodel, data, on_nonfinite="skip").skipped == 1
    skipping = state_of(qmodel)
    bt.calibrate(qmodel, data[::2])
    assert same_state(skipping, state_of(qmodel))


def test_a_layer_that_makes_nan_is_named():
    model = Lambda(lambda m, x: m.conv(x.log()), conv=nn.Conv2d(3, 3, 1))
    with pytest.raises(bt.QuantizationError, match="batch 1 makes 'log' produce NaN"):
        calibrated(model, [images()[0].abs(), images()[0]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (lambda qmodel: None, "never ran"),
        ("folder", "iterable of batches"),
        ([torch.zeros(3, 8, 8)], "example was"),
        ([torch.zeros(2, 3, 8, 8, dtype=torch.uint8)], "uint8"),
        (TensorDataset(torch.zeros(2, 3, 8, 8)), "DataLoader"),
    ],
)
def test_unusable_data(data, message):
    with pytest.raises(bt.QuantizationError, match=message):
        bt.calibrate(bt.prepare(Net(), images()[0]), data)


def test_nothing_runs_or_is_written_before_calibration(tmp_path):
    qmodel = bt.prepare(Net(), images()[0])
    for action in (lambda: qmodel(images()[0]), lambda: bt.export(qmodel, tmp_path / "a/m.onnx")):
        with pytest.raises(bt.QuantizationError, match="not calibrated"):
            action()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["auto", "minmax", "percentile", "mse"])
def test_ranges_depend_on_the_data_alone(method):
    model, data = Net(dropout=0.5), images()
    qmodel = bt.prepare(model, data[0])
    bt.calibrate(qmodel, data, method=method)
    first = state_of(qmodel)
    bt.calibrate(qmodel, lambda m: [m.train()(x) for x in reversed(data)], method=method)
    assert same_state(first, state_of(qmodel)) and qmodel.training
    assert same_state(state_of(model), state_of(qmodel.model))
    assert sqnr(model.eval()(data[0]), qmodel.eval()(data[0])) > 30


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x, torch.zeros(len(x), dtype=torch.long)),
        lambda x: [x, torch.zeros(len(x), 5), "name"],
        lambda x: {"x": x, "labels": torch.zeros(len(x))},
        lambda x: {"image": x, "label": torch.zeros(len(x))},
        lambda x: x.double().numpy(),
    ],
)
def test_batch_forms_and_generators_give_the_same_model(wrap):
    model, data = Net(), images()
    other = bt.quantize(model, (wrap(x) for x in data), effort="fast")
    assert same_state(state_of(calibrated(model, data)), state_of(other))


def test_a_loader_with_forked_workers():
    model, x = Net(), images(rows=12)[0]
    expected = state_of(calibrated(model, list(x.split(4))))
    assert same_state(
        expected, state_of(calibrated(model, DataLoader(TensorDataset(x), 4, num_workers=1)))
    )


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_stream_of_batches_is_not_kept(effort):
    seen, alive = [], []

    def stream():
        for index in range(40):
            x = torch.randn(64, 4)
            seen.append(weakref.ref(x))
            if index == 39:
                gc.collect()
                alive.append(sum(ref() is not None for ref in seen))
            yield x

    bt.quantize(nn.Linear(4, 4), stream(), effort=effort)
    assert alive[0] <= 4


@pytest.mark.parametrize("size", [0.0, 1e-7])
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_bias_survives_a_vanishing_weight_row(size, effort, tmp_path):
    model, data = nn.Conv2d(3, 4, 3), [x * 0.1 for x in images()]
    model.weight.data[0], model.bias.data[0] = size, 5
    qmodel = bt.quantize(model, data, effort=effort)
    assert_exact(qmodel, data)
    deployed = run_file(bt.export(qmodel, tmp_path / "m.onnx"), data[0])[0]
    assert (deployed[:, 0] - 5).abs().max() < 0.03


@pytest.mark.parametrize("value", [0.0, 2.5])
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_constant_data(value, effort):
    model, data = Net().eval(), [torch.full((4, 3, 8, 8), value)] * 3
    qmodel = bt.quantize(model, data, effort=effort)
    assert sqnr(model(data[0]), qmodel(data[0])) > 20
    assert_exact(qmodel, data + images())


def test_nan_weights_are_named(tmp_path):
    qmodel, x = calibrated(), images()[0]
    qmodel.model.conv2.weight.data[1, 1] = torch.nan
    for action in (
        lambda: qmodel.eval()(x),
        lambda: qmodel.train()(x),
        lambda: bt.calibrate(qmodel, [x]),
        lambda: bt.export(qmodel, tmp_path / "m.onnx"),
    ):
        with pytest.raises(bt.QuantizationError, match=r"'conv2\.weight' holds 9 NaN"):
            action()
