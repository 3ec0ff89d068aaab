"""Pretrained models at low widths: `quantize`, the effort `best` and `finetune`, on the file.

python benchmarks/training.py DATA [CASE ...] [--ways best finetune]

`finetune` starts from the default effort's result, and gets no labels and no option but `steps`.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cifar
import language_accuracy as language
import numpy as np
import tasks
import torch
import torch.nn.functional as F
import transformers as hf
from imagenet import run_file, sqnr, top1
from scorecard import through_file, through_module

import bittrue as bt


@dataclass
class Case:
    model: torch.nn.Module
    options: dict
    calibration: list
    training: Iterable
    steps: int
    score: Callable  # from a file's path to words
    export: Callable = bt.export


def resnet20(weight_bits, data):
    model, (images, labels) = cifar.resnet20(data), cifar.read(data, "train")
    test, truth = cifar.read(data, "test")
    expected = torch.cat(through_module(model, test.split(200)))

    def score(path):
        y = run_file(path, test, 200)[0]
        return (
            f"top-1 {top1(y, truth):.2f} of {top1(expected, truth):.2f}; {sqnr(expected, y):.1f} dB"
        )

    options = {"weight_bits": weight_bits, "activation_bits": 4}
    calibration = list(images[:1024].split(cifar.BATCH))
    return Case(model, options, calibration, cifar.Augmented(images, labels), 1000, score)


class Zoomed(torch.utils.data.Dataset):
    """Photographs, each time scaled, shifted and perhaps flipped."""

    def __init__(self, images):
        self._images = images

    def __len__(self):
        return len(self._images)

    def __getitem__(self, index):
        zoom, across, down, flip = (2 * torch.rand(4) - 1).tolist()
        size, x, grey = 1.5**zoom, self._images[index], 114 / 255
        move = torch.tensor([[[size * np.sign(flip), 0, across / 5], [0, size, down / 5]]]).float()
        places = F.affine_grid(move, x.shape, align_corners=False)
        return F.grid_sample(x - grey, places, align_corners=False)[0] + grey


def yolov5n(data):
    task, rows = tasks.detector(data), np.arange(128)
    expected = task.scorer(through_module(task.model, task.evaluation))(rows)

    def score(path):
        return f"mAP {task.scorer(through_file(path, task.evaluation))(rows):.1f} of {expected:.1f}"

    loader = torch.utils.data.DataLoader(Zoomed(task.calibration), 2, shuffle=True)
    return Case(task.model, {"weight_bits": 4}, task.calibration, loader, 200, score)


def smollm2(data):
    model = hf.AutoModelForCausalLM.from_pretrained(language.SMOLLM, dtype=torch.float32)
    windows = partial(language.windows, data, hf.AutoTokenizer.from_pretrained(language.SMOLLM))
    score = partial(language.scores, model, held=windows("evaluation", language.WINDOWS))
    text, options = windows("calibration", 200), {"weight_bits": 4, "block_size": 32}
    parts = list(text[:64].split(2)), list(text.split(1))
    return Case(model, options, *parts, 60, score, partial(bt.export, cache=True))


CASES = {
    "resnet20-w4a4": partial(resnet20, 4),
    "resnet20-w2a4": partial(resnet20, 2),
    "yolov5n-w4": yolov5n,
    "smollm2-w4": smollm2,
}


def run_case(name, data, ways):
    torch.manual_seed(0)
    case = CASES[name](data)

    def report(way, make):
        start, qmodel = time.perf_counter(), make()
        seconds = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            score = case.score(case.export(qmodel, Path(folder) / "model.onnx"))
        print(f"{name}, {way}: {score}; {seconds:.0f} s", flush=True)
        return qmodel

    quantize = partial(bt.quantize, case.model, case.calibration, **case.options)
    if "best" in ways:
        report("best", partial(quantize, effort="best"))
    if "finetune" in ways:
        qmodel = report("default", quantize)
        report("finetune", partial(bt.finetune, qmodel, case.training, steps=case.steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--ways", nargs="+", default=["best", "finetune"])
    args = parser.parse_args()
    warnings.simplefilter("ignore", bt.QuantizationWarning)
    for name in args.cases:
        run_case(name, args.data, args.ways)


if __name__ == "__main__":
    main()
