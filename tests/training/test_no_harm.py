"""What people do after `quantize` or `calibrate` must not cost a trained model its accuracy."""

import copy

import pytest
import torch
import torch.nn.functional as F
import trained
from support import Net, calibrated, images, run_file, same_state, sqnr, state_of

import bittrue as bt

pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")
NARROW = {"weight_bits": 4, "activation_bits": 4}
MOST_LOSS = 1.15  # times what it was


def loop(qmodel, data):
    optimizer = torch.optim.AdamW(qmodel.train().parameters(), 1e-4)
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(qmodel(x), y).backward()
        optimizer.step()


def both(qmodel, data):
    loop(qmodel, data)
    bt.reestimate_batch_norm(qmodel, data)


def on_the_file(qmodel, folder):
    """Top-1 in percent, and the mean cross entropy. Jittered copies even out lucky rounding."""
    x, labels = (torch.cat([part] * 8) for part in trained.unseen())
    x += 0.05 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    (y,) = run_file(bt.export(qmodel, folder / "model.onnx"), x)
    return 100 * float((y.argmax(1) == labels).float().mean()), float(F.cross_entropy(y, labels))


@pytest.mark.parametrize("then", [bt.reestimate_batch_norm, loop, both], ids=lambda f: f.__name__)
@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("widths", [{}, NARROW], ids=["8 bits", "4 bits"])
@pytest.mark.sweep(2)
def test_no_path_loses_accuracy(widths, effort, then, tmp_path):
    data = trained.batches()
    qmodel = bt.quantize(trained.classifier(), data[:12], effort=effort, **widths)
    top1, loss = on_the_file(qmodel, tmp_path)
    then(qmodel, data)
    after = on_the_file(qmodel, tmp_path)
    assert top1 > 90 and after[0] > top1 - 0.7 and after[1] < MOST_LOSS * loss


def test_new_statistics_alone_would_harm_that_model():
    """Or else the test above could not fail."""
    model, (x, labels) = trained.classifier(), trained.unseen()
    loss = F.cross_entropy(model(x), labels)
    torch.optim.swa_utils.update_bn(trained.batches(), model)
    assert F.cross_entropy(model.eval()(x), labels) > MOST_LOSS * loss


def test_moving_the_statistics_keeps_what_the_float_model_computes():
    model, (x, _) = trained.classifier(), trained.unseen()
    qmodel = bt.quantize(model, trained.batches()[:12], **NARROW)
    bt.reestimate_batch_norm(qmodel, trained.batches())
    assert (qmodel.model.stem[1].running_mean - model.stem[1].running_mean).abs().max() > 0.05
    assert sqnr(model(x), qmodel.model(x)) > 90


def test_statistics_that_have_seen_no_data_are_replaced():
    qmodel, data = calibrated(Net().eval()), [x + 3 for x in images()]
    gamma = qmodel.model.bn1.weight.clone()
    bt.reestimate_batch_norm(qmodel, data)
    expected = qmodel.model.conv1(torch.cat(data)).mean((0, 2, 3))
    torch.testing.assert_close(qmodel.model.bn1.running_mean, expected, atol=0.5, rtol=0.3)
    assert torch.equal(qmodel.model.bn1.weight, gamma)


def test_a_run_that_is_saved_among_its_first_steps_goes_on_alike(tmp_path):
    data = trained.batches()
    qmodel = bt.quantize(trained.classifier(), data[:4], effort="fast", **NARROW)
    loop(qmodel, data[:2])
    bt.save(qmodel, tmp_path / "early.safetensors")
    twins = qmodel, bt.load(tmp_path / "early.safetensors", trained.classifier())
    twins += (copy.deepcopy(qmodel),)
    for twin in twins:
        loop(twin, data[2:5])
    assert all(same_state(state_of(qmodel), state_of(twin)) for twin in twins)
