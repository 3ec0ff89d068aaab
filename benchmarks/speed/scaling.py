"""Larger jobs

A stack of 8 convolutions is quantized at the default effort on 64 samples, exported and verified.
The table says by how much each cost is multiplied when the job is ten times as large. Eighty
layers gather so much noise that the closed loop gives some of them 16 bits, which are slower to
compute. So the first row, like the job that it is compared with, has its bit widths set to 8.
"""

from functools import partial

import torch
from torch import nn

import bittrue as bt
from benchmarks.common.running import gigabytes, timed

EIGHT = {"activation_bits": 8, "weight_bits": 8}
CASES = {
    "usual": (8, 4, EIGHT),
    "Layers and parameters": (80, 4, EIGHT),
    "The same, with the closed loop": (80, 4, {}),
    "Calibration data": (8, 40, EIGHT),
}


def blocks(count, width):
    parts = (
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for _ in range(count)
    )
    model = nn.Sequential(*parts)
    torch.optim.swa_utils.update_bn([torch.randn(8, width, 8, 8)], model)
    return model.eval()


def whole_job(model, data, others, folder, **options):
    """The seconds of each step."""
    qmodel, quantizing = timed(partial(bt.quantize, model, data, **options))
    path, exporting = timed(partial(bt.export, qmodel, folder / "model.onnx"))
    result, verifying = timed(partial(bt.verify, qmodel, path, others))
    assert result.exact, result
    return quantizing, exporting, verifying


def measured(run, case):
    """With the memory beyond that of a job of no size."""
    (layers, batches, options), folder = CASES[case], run.folder("files", case)
    whole_job(blocks(2, 4), list(torch.randn(2, 8, 4, 8, 8)), [torch.randn(2, 4, 8, 8)], folder)
    before, shape = gigabytes("VmRSS"), (16, 128, 14, 14)
    stream = (torch.randn(shape) for _ in range(batches))
    seconds = whole_job(blocks(layers, 128), stream, [torch.randn(shape)], folder, **options)
    return *seconds, gigabytes() - before


def rows(run):
    found = run.each(measured, CASES, alone=True)
    usual = found.pop("usual")
    yield "Ten times the", "`quantize` time", "`export` time", "`verify` time", "Peak memory"
    for case, costs in found.items():
        yield case, *(f"{big / small:.1f}" for big, small in zip(costs, usual, strict=True))
