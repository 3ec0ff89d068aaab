"""Other float types, gradient checkpointing and pruning."""

import copy

import onnx
import pytest
import torch
from support import Lambda, Net, assert_exact, calibrated, images, run_python, sqnr, train_steps
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import bittrue as bt


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("early", [True, False])
@pytest.mark.sweep
def test_other_float_types_train(dtype, early):
    model, data = Net(), images(1) * 12
    plain = calibrated(model, data).train()
    expected = train_steps(plain, torch.optim.SGD(plain.parameters(), 0.05), data)
    qmodel = calibrated(model.to(dtype) if early else model, data := [x.to(dtype) for x in data])
    qmodel = (qmodel if early else qmodel.to(dtype)).train()
    losses = train_steps(qmodel, torch.optim.SGD(qmodel.parameters(), 0.05), data)
    assert losses[-1] < 0.9 * losses[0] and losses == pytest.approx(expected, rel=0.1)
    assert qmodel(data[0]).dtype == qmodel.eval()(data[0]).dtype == dtype
    assert_exact(qmodel, images())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_inside_the_model_keeps_the_gradients(reentrant):
    model = Lambda(
        lambda m, x: checkpoint(m.body, m.stem(x), use_reentrant=reentrant),
        stem=nn.Conv2d(3, 4, 1),
        body=nn.Sequential(nn.Conv2d(4, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 1)),
    )
    qmodel, x = calibrated(model).train(), images(1)[0]
    for each in model, qmodel:
        each(x).square().mean().backward()
    for ours, theirs in zip(qmodel.model.parameters(), model.parameters(), strict=True):
        assert sqnr(theirs.grad, ours.grad) > 20


def trained(model, data):
    qmodel = calibrated(model, data).train()
    train_steps(qmodel, torch.optim.Adam(qmodel.parameters(), 1e-2), data)
    return qmodel.eval()


def after(method):
    return lambda model, data: [
        qmodel := calibrated(model, data, weight_bits=4),
        method(qmodel, data),
    ][0]


METHODS = {
    "default": bt.quantize,
    "4 bits": lambda model, data: bt.quantize(model, data, weight_bits=4),
    "best": lambda model, data: bt.quantize(model, data, weight_bits=4, effort="best"),
    "equalize": after(bt.equalize),
    "adaround": after(bt.adaround),
    "training": trained,
}


# Without its mask, a weight is free to grow in training.
@pytest.mark.parametrize(
    ("method", "removed"),
    [(m, r) for m in METHODS for r in (False, True) if (m, r) != ("training", True)],
)
@pytest.mark.slow
def test_pruned_weights_stay_zero(tmp_path, method, removed):
    model = Net().eval()
    prune.l1_unstructured(model.conv2, "weight", 0.6)
    pruned = (model.conv2.weight_mask == 0).numpy()
    if removed:
        prune.remove(model.conv2, "weight")
    path = bt.export(METHODS[method](model, images(6)), tmp_path / "m.onnx")
    tables = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
    (node,) = (
        node
        for node in onnx.load(path).graph.node
        if node.input and node.input[0] in tables and tables[node.input[0]].shape == pruned.shape
    )
    zero = tables[node.input[2]].astype(int).reshape(-1, 1, 1, 1) if len(node.input) > 2 else 0
    codes = tables[node.input[0]].astype(int) - zero
    assert not codes[pruned].any() and (codes[~pruned] != 0).mean() > 0.9


def test_the_first_call_in_training_may_be_checkpointed():
    (x,), gradients = images(1), []
    plain = calibrated().configure_training(ranges="frozen", freeze_batch_norm=True).train()
    checkpointed = copy.deepcopy(plain)
    for qmodel, y in (
        (checkpointed, checkpoint(checkpointed, x, use_reentrant=False)),
        (plain, plain(x)),
    ):
        y.square().sum().backward()
        gradients.append(qmodel.model.conv1.weight.grad)
    assert torch.equal(*gradients)


def test_a_strided_1x1_convolution_of_few_channels_trains():
    """In a process of its own, since a wrong layout corrupts the heap on AVX2."""
    program = """
import torch, bittrue as bt
from torch import nn
def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs), nn.ReLU())
model, x = nn.Sequential(block(3, 7), block(7, 48)).eval(), torch.randn(2, 3, 128, 128)
qmodel = bt.quantize(model, [x], effort="fast").train()
for _ in range(5):
    qmodel(x).square().mean().backward()
print(all(qmodel.model[i][0].weight.grad.any() for i in (0, 1)))
"""
    assert run_python("-c", program).split() == ["True"]
