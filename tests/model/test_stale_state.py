"""A model that changes after it was quantized, or is used from several threads."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Lambda, Net, calibrated, images, sqnr, train_steps
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import bittrue as bt


def layers():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.ReLU(), nn.Conv2d(8, 4, 3)
    ).eval()


@pytest.mark.parametrize(
    "edit", [lambda w: w.mul_(0.1), lambda w: w.neg_(), lambda w: w.copy_(w.flip(0))]
)
def test_rounding_for_other_weights_is_dropped(edit):
    data = images(8)
    qmodel = bt.quantize(layers(), data, weight_bits=4)
    edit(qmodel.model[4].weight.data)
    with pytest.warns(bt.QuantizationWarning, match="'4' have changed since their rounding"):
        bt.calibrate(qmodel, data)
    expected, fresh = qmodel.model(data[0]), calibrated(qmodel.model, data, weight_bits=4)
    assert sqnr(expected, qmodel(data[0])) > sqnr(expected, fresh(data[0])) - 1.5


def test_rounding_survives_calibration_and_training():
    qmodel = bt.quantize(layers(), data := images(8), weight_bits=4)
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        bt.calibrate(qmodel, data)
        train_steps(qmodel.train(), torch.optim.SGD(qmodel.parameters(), 1e-2), data)
        bt.calibrate(qmodel, data)
    assert qmodel.quantizers.weight_offset.any()


EDITS = {
    "layer": (lambda m: m.__setitem__(3, nn.Tanh()), r"model\.3"),
    "eps": (lambda m: setattr(m[1], "eps", 0.5), r"model\.1\.eps"),
    "stride": (lambda m: setattr(m[4], "stride", (2, 2)), r"model\.4\.stride"),
    "added": (lambda m: m.append(nn.Sigmoid()), r"model\.5"),
    "bias": (lambda m: setattr(m[4], "bias", None), r"model\.4"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_graph_is_refused(tmp_path, name):
    qmodel, x, (edit, place) = calibrated(layers()), images()[0], EDITS[name]
    edit(qmodel.model)
    uses = qmodel, qmodel.train(), lambda x: bt.export(qmodel, tmp_path / "m.onnx")
    for use in uses:
        with pytest.raises(bt.QuantizationError, match=f"{place} was changed after"):
            use(x)


def test_an_edit_that_only_training_sees_is_followed():
    qmodel, x = calibrated(layers()), images()[0]
    expected = qmodel(x)
    qmodel.train()(x)
    qmodel.model[2].p, qmodel.model.note = 1.0, "anything"
    assert qmodel(x).std((0, 2, 3)).max() == 0
    qmodel.model[1].reset_running_stats()
    assert torch.equal(qmodel.eval()(x), expected)


def test_a_changed_number_that_forward_reads_is_refused():
    qmodel = calibrated(Lambda(lambda m, x: m.conv(x) * m.gain, conv=nn.Conv2d(3, 3, 1), gain=2.0))
    qmodel.model.gain = 3.0
    with pytest.raises(bt.QuantizationError, match=r"model\.gain was changed"):
        qmodel(images()[0])


def test_threads_that_meet_new_sizes():
    qmodel, alone = (calibrated(model, [torch.ones(2, 3, 8, 8)]) for model in [Net()] * 2)
    batches = [torch.rand(2, 3, side, side + 1) for side in range(5, 13)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(qmodel, batches))
    assert all(map(torch.equal, results, map(alone, batches)))


def test_threads_that_prepare_leave_pytorch_as_it_was():
    def patched():
        return "apply" in vars(CheckpointFunction), len, list(warnings.filters)

    before, data = patched(), images()
    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(lambda model: calibrated(model, data), [Net() for _ in range(6)])))
    assert patched() == before


def test_an_attribute_that_changes_at_each_call_is_refused_if_the_model_reads_it():
    model = Lambda(lambda m, x: m.conv(x) * (1 + (m.step > 9)), conv=nn.Conv2d(3, 3, 1), step=0)
    qmodel, x = calibrated(model), images()[0]
    expected = qmodel(x)
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        for qmodel.model.unread in range(5):
            assert torch.equal(qmodel(x), expected)
    with pytest.raises(bt.QuantizationError, match=r"model\.step changes before every call"):
        for qmodel.model.step in range(1, 5):
            qmodel(x)
