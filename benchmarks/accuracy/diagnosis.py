"""Diagnosis

Each fault is planted in ResNet-18, which is calibrated on 64 images at the effort `fast`. The last
columns give the SQNR of the file's logits on 50 others, without the overrides of `analyze` and
with them.
"""

import torch
from torch import nn

import bittrue as bt
from benchmarks.common.imagenet import load_model, photographs
from benchmarks.common.outputs import sqnr, through_file, through_module


class Beside(nn.Module):
    """Joins features with a copy 300 times as large, of which the next layer reads nothing."""

    def forward(self, x):
        return torch.cat([x, x[:, :8] * 300], 1)


class MaskedPool(nn.Module):
    """Hides the first pixel from a maximum by adding a large negative number to it."""

    def __init__(self):
        super().__init__()
        self.mask = nn.Buffer(torch.zeros(112, 112))
        self.mask[0, 0] = -3000

    def forward(self, x):
        return nn.functional.max_pool2d(x + self.mask.expand(len(x), 1, -1, -1), 3, 2, 1)


def outlier_channel(model):
    block = model.layer2[1]
    channel = block.bn1.bias.argmax()
    block.bn1.weight[channel] *= 300
    block.bn1.bias[channel] *= 300
    block.conv2.weight[:, channel] /= 300
    return "layer2.1.conv1", {}


def two_bit_weights(_):
    return "layer3.0.conv2", {"layer3.0.conv2": {"weight_bits": 2}}


def uneven_rows(model):
    block = model.layer1[1]
    block.conv1.weight[0] *= 300
    block.bn1.bias[0] = -1e5
    return "layer1.1.conv1", {"layer1.1.conv1": {"per_channel": False}}


def mixed_concat(model):
    block, conv = model.layer3[1], nn.Conv2d(264, 256, 3, padding=1, bias=False)
    conv.weight.zero_()[:, :256] = block.conv2.weight
    block.aa, block.conv2 = Beside(), conv
    return "layer3.1.aa", {}


def additive_mask(model):
    model.maxpool = MaskedPool()
    return "maxpool", {}


FAULTS = {
    "none": lambda _: ("", {}),
    "outlier channel": outlier_channel,
    "two-bit weights": two_bit_weights,
    "uneven rows": uneven_rows,
    "mixed concat": mixed_concat,
    "additive mask": additive_mask,
}


@torch.no_grad()
def measured(run, fault):
    model, normalization = load_model("resnet18")
    data = list(photographs(run.data, "calibration", normalization, 16)[0])[::2]
    images = [photographs(run.data, "evaluation", normalization, 50)[0][0]]
    layer, overrides = FAULTS[fault](model)
    (expected,) = through_module(model.eval(), images)

    def scored(overrides):
        qmodel = bt.quantize(model, data, effort="fast", overrides=overrides)
        path = bt.export(qmodel, run.folder("files", fault) / "model.onnx")
        return qmodel, f"{sqnr(expected, *through_file(path, images)):.1f}"

    qmodel, before = scored(overrides)
    if not layer:
        return fault.capitalize(), "", "", "", before, ""
    worst = (analysis := bt.analyze(qmodel, data)).layers[0]
    return fault.capitalize(), layer, worst.name, worst.cause, before, scored(analysis.overrides)[1]


def rows(run):
    yield "Fault", "In", "Ranked first", "Cause", "dB", "With the advice"
    yield from run.each(measured, FAULTS).values()
