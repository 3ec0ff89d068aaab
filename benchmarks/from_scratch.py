"""A small MobileNetV2 trained from scratch on CIFAR-10, with and without StatAssist and GradBoost.

python benchmarks/from_scratch.py DATA [--steps N] [--seeds 0 1 2] [--jobs 2]
"""

import argparse
import copy
import multiprocessing
import statistics
from functools import partial
from pathlib import Path

import cifar
import peers
import torch
from torch import nn

import bittrue as bt

RATE = 0.1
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

    def __init__(self, args, seed):
        torch.manual_seed(seed)
        self.batches = list(cifar.Augmented(*cifar.read(args.data, "train"), seed).take(args.steps))
        self.test, self.calibration = cifar.read(args.data, "test"), self.batches[:8]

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
        return cifar.file_top1(partial(bt.export, qmodel), self.test)


def run_seed(args, seed):
    torch.set_num_threads(1)
    e, model = Experiment(args, seed), network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, 0.9, nesterov=True, weight_decay=5e-4)
    fresh = copy.deepcopy((model, optimizer))
    warm = copy.deepcopy((e.train(model, optimizer, 0, WARM_UP), optimizer))
    e.train(model, optimizer, WARM_UP)
    return {
        "Float": cifar.file_top1(partial(peers.export_float, model, e.calibration[0][0]), e.test),
        "QAT": e.qat(fresh, 0),
        "StatAssist": e.qat(warm, WARM_UP),
        "StatAssist, GradBoost `released`": e.qat(warm, WARM_UP, "released"),
        "StatAssist, GradBoost `corrected`": e.qat(warm, WARM_UP, "corrected"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1)
    args, scores = parser.parse_args(), {}
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        for result in pool.imap(partial(run_seed, args), args.seeds):
            print(result, flush=True)
            for name, score in result.items():
                scores.setdefault(name, []).append(score)
    print("| Method | Top-1 by seed | Mean |\n|---|---|---|")
    for name, values in scores.items():
        each = ", ".join(f"{value:.1f}" for value in values)
        print(f"| {name} | {each} | {statistics.mean(values):.2f} |")


if __name__ == "__main__":
    main()
