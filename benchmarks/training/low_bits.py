"""At low bit widths

`finetune` starts from the default effort's result, with no labels and no option but `steps`. Its
constants were developed on these models. ResNet-20 has 4-bit activations, and trains for 1,000
steps of 64 shifted and flipped images; half a point between two cells is noise. YOLOv5n takes 200
steps of two photographs, and SmolLM2 60 steps of 256 tokens. Runs that short do not win back what
4-bit weights cost.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf

import bittrue as bt
from benchmarks.accuracy import language
from benchmarks.common import cifar, tasks
from benchmarks.common.outputs import through_file, through_module, top1


@dataclass
class Case:
    model: torch.nn.Module
    options: dict
    calibration: list
    training: Iterable
    steps: int
    score: Callable  # from a file's path to a cell
    in_float: str
    export: Callable = bt.export


def resnet20(weight_bits, data):
    model, (images, labels) = cifar.resnet20(data), cifar.read(data, "train")
    test, truth = cifar.read(data, "test")

    def scored(outputs):
        return f"{top1(torch.cat(outputs), truth):.2f}"

    def score(path):
        return scored(through_file(path, test.split(200)))

    in_float = scored(through_module(model, test.split(200)))
    options = {"weight_bits": weight_bits, "activation_bits": 4}
    calibration = list(images[:1024].split(cifar.BATCH))
    return Case(model, options, calibration, cifar.Augmented(images, labels), 1000, score, in_float)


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
        return f"{task.scorer(through_file(path, task.evaluation))(rows):.1f}"

    loader = torch.utils.data.DataLoader(Zoomed(task.calibration), 2, shuffle=True)
    return Case(
        task.model, {"weight_bits": 4}, task.calibration, loader, 200, score, f"{expected:.1f}"
    )


def smollm2(data):
    model = hf.AutoModelForCausalLM.from_pretrained(language.SMOLLM, dtype=torch.float32)
    windows = partial(language.windows, data, hf.AutoTokenizer.from_pretrained(language.SMOLLM))

    def score(path):
        return language.scores(model, path, windows("evaluation", language.WINDOWS))[0]

    text, options = windows("calibration", 200), {"weight_bits": 4, "block_size": 32}
    parts = list(text[:64].split(2)), list(text.split(1))
    return Case(model, options, *parts, 60, score, "", partial(bt.export, cache=True))


# By name: the row, what makes the case, and whether the effort `best` is tried too.
CASES = {
    "resnet20-w4": ("ResNet-20, 4-bit weights, top-1", partial(resnet20, 4), True),
    "resnet20-w2": ("ResNet-20, 2-bit weights, top-1", partial(resnet20, 2), False),
    "yolov5n": ("YOLOv5n, 4-bit weights, mAP", yolov5n, False),
    "smollm2": ("SmolLM2, 4-bit blocks, perplexity over float's", smollm2, True),
}


def measured(run, name):
    title, make, tries_best = CASES[name]
    case, path = make(run.data), run.folder("files", f"trained-{name}") / "model.onnx"

    def scored(qmodel):
        return case.score(case.export(qmodel, path))

    quantize = partial(bt.quantize, case.model, case.calibration, **case.options)
    best = scored(quantize(effort="best")) if tries_best else ""
    default = scored(qmodel := quantize())
    trained = scored(bt.finetune(qmodel, case.training, steps=case.steps))
    return title, case.in_float, default, best, trained


def rows(run):
    yield "Model and metric", "Float", "`quantize`", "At the effort `best`", "Then `finetune`"
    yield from run.each(measured, CASES).values()
