"""From scratch

A small MobileNetV2 trains on 10,000 images of CIFAR-10 for 2,000 steps of 64, at 8 bits, with the
same batches and rates in every run. StatAssist takes the first tenth of the steps in float. Neither
it nor GradBoost gains more than the spread between seeds.
"""

import copy
import statistics

import torch
from torch import nn

import bittrue as bt
from benchmarks.common import cifar
from benchmarks.common.outputs import through_file, through_module, top1

RATE, STEPS = 0.1, 2000
WARM_UP = 0.1  # the share of the steps that StatAssist takes in float


def unit(inputs, outputs, kernel=1, stride=1, groups=1, linear=False):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *[nn.ReLU6()] * (not linear))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide, self.residual = 3 * inputs, stride == 1
        self.body = nn.Sequential(
            unit(inputs, wide), unit(wide, wide, 3, stride, wide), unit(wide, outputs, linear=True)
        )

    def forward(self, x):
        return x + self.body(x) if self.residual else self.body(x)


def network():
    sizes = (16, 24, 2), (24, 24, 1), (24, 48, 2), (48, 48, 1)
    head = unit(48, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(unit(3, 16, 3, 2), *(InvertedResidual(*x) for x in sizes), *head)


class Experiment:
    """Every run of one seed sees the same batches at the same learning rates."""

    def __init__(self, run, seed):
        torch.manual_seed(seed)
        self.batches = list(cifar.Augmented(*cifar.read(run.data, "train"), seed).take(STEPS))
        (images, self.labels), self.calibration = cifar.read(run.data, "test"), self.batches[:8]
        self.test, self.path = images.split(200), run.folder("files", "scratch") / f"{seed}.onnx"

    def train(self, model, optimizer, start, stop=1.0):
        model.train()
        for step in range(round(start * len(self.batches)), round(stop * len(self.batches))):
            for group in optimizer.param_groups:
                group["lr"] = RATE * min(1, (step + 1) / 30) * (1 - step / len(self.batches))
            x, y = self.batches[step]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return model.eval()

    def qat(self, state, start, rule=None):
        model, optimizer = copy.deepcopy(state)
        qmodel = bt.prepare(model, self.calibration[0][0], optimizer=optimizer)
        bt.calibrate(qmodel, self.calibration)
        self.train(qmodel, bt.GradBoost(optimizer, rule=rule) if rule else optimizer, start)
        return top1(torch.cat(through_file(bt.export(qmodel, self.path), self.test)), self.labels)


def measured(run, seed):
    e, model = Experiment(run, int(seed)), network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, 0.9, nesterov=True, weight_decay=5e-4)
    fresh = copy.deepcopy((model, optimizer))
    warm = copy.deepcopy((e.train(model, optimizer, 0, WARM_UP), optimizer))
    e.train(model, optimizer, WARM_UP)
    return {
        "Float": top1(torch.cat(through_module(model, e.test)), e.labels),
        "QAT": e.qat(fresh, 0),
        "StatAssist": e.qat(warm, WARM_UP),
        "StatAssist, GradBoost `released`": e.qat(warm, WARM_UP, "released"),
        "StatAssist, GradBoost `corrected`": e.qat(warm, WARM_UP, "corrected"),
    }


def rows(run):
    runs = list(run.each(measured, ["0", "1", "2"]).values())
    yield "Method", "Top-1 with the seeds 0, 1, 2", "Mean"
    for method in runs[0]:
        scores = [found[method] for found in runs]
        yield method, ", ".join(f"{x:.2f}" for x in scores), f"{statistics.mean(scores):.2f}"
