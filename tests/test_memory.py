"""No call leaves activations behind, even for the garbage collector: they would pile up."""

import gc

import pytest
import torch
from support import calibrated, images
from torch import nn

import bittrue as bt

SIDE = 23


def train(qmodel, data, folder):
    optimizer = torch.optim.SGD(qmodel.train().parameters(), 1e-3)
    for x in data:
        qmodel(x).square().mean().backward()
        optimizer.step()


CALLS = {
    "quantize": lambda q, data, _: bt.quantize(q.model, data),
    "mix_precision": lambda q, data, _: bt.mix_precision(q, data, average_bits=6),
    "finetune": lambda q, data, _: bt.finetune(q, data, steps=12),
    "adaround": lambda q, data, _: bt.adaround(q, data, steps=12),
    "analyze": lambda q, data, _: bt.analyze(q, data),
    "verify": lambda q, data, folder: bt.verify(q, bt.export(q, folder / "model.onnx"), data),
    "eval": lambda q, data, _: [q.eval()(x).sum().item() for x in data],
    "train": train,
}


def activations():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum(x.dim() == 4 and x.shape[-1] == SIDE for x in tensors)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sweep
def test_activations_are_released(tmp_path, name):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU()),
        nn.Conv2d(4, 2, 1),
    )
    data = images(12, side=SIDE + 2)
    qmodel = calibrated(model.eval(), data[:1])
    gc.collect()
    gc.disable()
    try:
        before = activations()
        CALLS[name](qmodel, data, tmp_path)
        left = activations() - before
    finally:
        gc.enable()
    assert left < len(data) / 2
