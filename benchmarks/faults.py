"""Five faults planted in ResNet-18: does `analyze` find each, and does its advice help?

python benchmarks/faults.py IMAGES
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import torch
from imagenet import load_images, load_model, run_file, run_module, sqnr
from torch import nn

import bittrue as bt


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


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    folder = parser.parse_args().images
    sound, normalization = load_model("resnet18")
    calibration = load_images(folder / "calibration", normalization)[0]
    data, images = (
        calibration[::2].split(16),
        load_images(folder / "evaluation", normalization)[0][::5],
    )

    def score(model, expected, overrides):
        qmodel = bt.quantize(model, data, effort="fast", overrides=overrides)
        with tempfile.TemporaryDirectory() as scratch:
            path = bt.export(qmodel, Path(scratch) / "model.onnx")
            return qmodel, sqnr(expected, run_file(path, images)[0])

    print(f"With no fault: {score(sound, run_module(sound, images), {})[1]:.1f} dB\n")
    print(
        f"| Fault | In | Ranked first | Cause | SQNR | With the advice | Seconds |\n{'|---' * 7}|"
    )
    for plant in (outlier_channel, two_bit_weights, uneven_rows, mixed_concat, additive_mask):
        model = copy.deepcopy(sound)
        layer, overrides = plant(model)
        expected = run_module(model.eval(), images)
        qmodel, before = score(model, expected, overrides)
        start = time.perf_counter()
        analysis = bt.analyze(qmodel, data)
        seconds, worst = time.perf_counter() - start, analysis.layers[0]
        print(
            f"| {plant.__name__.replace('_', ' ')} | {layer} | {worst.name} | {worst.cause} | "
            f"{before:.1f} | {score(model, expected, analysis.overrides)[1]:.1f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
