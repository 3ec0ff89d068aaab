"""Ways to train a quantized MobileNetV2-style network on Fashion-MNIST, all for as many steps.

python benchmarks/fashion.py [--data FOLDER] [--steps N] [--seeds 0 1 2]
"""

import argparse
import copy
import gzip
import math
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from imagenet import run_file, run_module, top1
from torch import nn

import bittrue as bt

BATCH, RATE = 64, 0.1
WARM_UP, FINE_TUNING = 0.1, 0.5  # the shares of the schedule at which quantization starts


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
    blocks = [InvertedResidual(*sizes) for sizes in ((16, 24, 2), (24, 24, 1), (24, 48, 2))]
    head = unit(48, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(unit(1, 16, 3, 2), *blocks, *head)


def read(folder, part):
    pixels, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())[skip:], "u1"
        )
        for kind, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(pixels).view(-1, 1, 28, 28) / 255, torch.tensor(labels).long()


class Experiment:
    """Every run of one seed sees the same batches at the same learning rates."""

    def __init__(self, args, seed):
        torch.manual_seed(seed)
        self.images, self.labels = read(args.data, "train")
        self.test, self.steps = read(args.data, "t10k"), args.steps
        epochs = math.ceil(args.steps * BATCH / len(self.labels))
        self.order = torch.cat([torch.randperm(len(self.labels)) for _ in range(epochs)]).split(
            BATCH
        )
        self.calibration = list(self.images[:512].split(BATCH))

    def train(self, model, optimizer, start, stop=1.0, penalty=0.0):
        first, last = round(start * self.steps), round(stop * self.steps)
        model.train()
        for step in range(first, last):
            for group in optimizer.param_groups:
                group["lr"] = RATE * min(1, (step + 1) / 30) * (1 - step / self.steps)
            rows = self.order[step]
            loss = nn.functional.cross_entropy(model(self.images[rows]), self.labels[rows])
            if penalty:
                loss = loss + penalty * (step - first) / (last - first) * bt.oscillation_penalty(
                    model
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return model

    def qat(self, state, start, boost=None, penalty=0.0, **options):
        model, optimizer = copy.deepcopy(state)
        qmodel = bt.prepare(model, self.calibration[0], optimizer=optimizer, **options)
        bt.calibrate(qmodel, self.calibration)
        if boost:
            optimizer = bt.GradBoost(optimizer, rule=boost)
        self.train(qmodel, optimizer, start, penalty=penalty)
        bt.reestimate_batch_norm(qmodel, self.images[:4096].split(256))
        return self.score(partial(bt.export, qmodel))

    def aimet(self, state, start):
        simulation = peers.aimet(state[0], self.calibration, bits=(4, 4))
        ranges = {p for name, p in simulation.model.named_parameters() if "quantizer" in name}
        weights = [p for p in simulation.model.parameters() if p not in ranges]
        # The full rate suits it better than a tenth or a hundredth.
        self.train(simulation.model, sgd([*weights, *ranges]), start)
        simulated = top1(run_module(simulation.model.eval(), self.test[0], 500), self.test[1])
        return simulated, self.score(partial(peers.export_aimet, simulation, self.calibration[0]))

    def score(self, export):
        with tempfile.TemporaryDirectory() as folder:
            path = export(Path(folder) / "model.onnx")
            return top1(run_file(path, self.test[0], 500)[0], self.test[1])


FOUR = {"weight_bits": 4, "activation_bits": 4}


def sgd(parameters):
    return torch.optim.SGD(parameters, RATE, momentum=0.9, nesterov=True, weight_decay=5e-5)


def run_seed(args, job):
    torch.set_num_threads(1)
    seed, bits = job
    e, model, states = Experiment(args, seed), network(), {}
    optimizer = sgd(model.parameters())
    for start, stop in ((0, WARM_UP), (WARM_UP, FINE_TUNING), (FINE_TUNING, 1)):
        states[start] = copy.deepcopy((model, optimizer))
        e.train(model, optimizer, start, stop)
    half = states[FINE_TUNING], FINE_TUNING

    def post_training(**options):
        return e.score(partial(bt.export, bt.quantize(model, e.calibration, **options)))

    if bits == 4:
        simulated, deployed = e.aimet(*half)
        return {
            "4-bit: post-training": post_training(**FOUR),
            "4-bit: QAT": e.qat(*half, **FOUR),
            "4-bit: QAT, oscillation penalty": e.qat(*half, penalty=1.0, **FOUR),
            "4-bit: AIMET's QAT, simulated": simulated,
            "4-bit: AIMET's QAT": deployed,
        }
    return {
        "Float": e.score(partial(peers.export_float, model.eval(), e.calibration[0])),
        "8-bit: post-training": post_training(),
        "8-bit: QAT": e.qat(*half),
        "8-bit: QAT from scratch": e.qat(states[0], 0),
        "8-bit: StatAssist": e.qat(states[WARM_UP], WARM_UP),
        "8-bit: StatAssist, GradBoost `released`": e.qat(states[WARM_UP], WARM_UP, "released"),
        "8-bit: StatAssist, GradBoost `corrected`": e.qat(states[WARM_UP], WARM_UP, "corrected"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    scores, jobs = {}, [(seed, bits) for bits in (8, 4) for seed in args.seeds]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for result in pool.map(partial(run_seed, args), jobs):
            for name, score in result.items():
                scores.setdefault(name, []).append(score)
    print("| Method | Top-1 by seed | Mean |\n|---|---|---|")
    for name, values in scores.items():
        print(
            f"| {name} | {', '.join(f'{v:.2f}' for v in values)} | {statistics.mean(values):.2f} |"
        )


if __name__ == "__main__":
    main()
