"""Microcontrollers

These are MLPerf Tiny's models for `litert-micro`, each from its float `.tflite` file, beside the
official int8 file. Both are scored on tflite-micro: on 800 keywords that did not calibrate ours,
and on 4,000 images of CIFAR-10. The wake words have no labels here, so they are scored by float's
own class on 128 photographs. Both arenas are counted as [the header's](microcontrollers.md#budgets)
is. Each of our files is checked to equal `eval()` on 128 samples. No board was run.
"""

from functools import partial

import numpy as np
import torch
from PIL import Image
from tflite_micro.python.tflite_micro.runtime import Interpreter

import bittrue as bt
from benchmarks.common.running import interval, resamples
from bittrue.backends.litert.arena import arena_size

CALIBRATION = 256


def keywords(data):
    with np.load(data / "mlperf-tiny/keywords.npz") as arrays:
        x, labels = (arrays["x"].astype("float32") - 83) * 0.5847029, arrays["y"]
    x, rest = x.reshape(-1, 49, 10, 1), np.arange(len(x)) % 5 > 0
    return x[~rest], x[rest], labels[rest]


def cifar(data):
    with np.load(data / "cifar10/train.npz") as train, np.load(data / "cifar10/test.npz") as test:
        return train["x"][:CALIBRATION].astype("float32"), test["x"].astype("float32"), test["y"]


def wake_words(data):
    """It has no labels here, so float's own class stands for the truth."""

    def read(part):
        files = sorted((data / "coco/images" / part).iterdir())
        pixels = [Image.open(f).convert("RGB").resize((96, 96), Image.BILINEAR) for f in files]
        return np.stack(pixels).astype("float32") / 255

    return read("calibration"), read("evaluation"), None


# By the start of the files' names: the model, what reads the data, and the budgets.
TASKS = {
    "keywords": ("Keywords", keywords, [None]),
    "cifar": ("CIFAR-10", cifar, [None, 70_000]),
    "wake-words": ("Wake words", wake_words, [None, 200_000]),
}


def classes(path, inputs):
    runtime, found = Interpreter.from_file(str(path), arena_size=arena_size(path)), []
    grid = runtime.get_input_details(0)["quantization_parameters"]
    for x in inputs:
        codes = np.round(x / grid["scales"][0]) + grid["zero_points"][0]
        runtime.set_input(codes.clip(-128, 127).astype("int8")[None], 0)
        runtime.invoke()
        found.append(runtime.get_output(0).argmax())
    return np.array(found)


def measured(run, name):
    title, read, budgets = TASKS[name]
    calibration, inputs, labels = read(run.data)
    model = bt.from_tflite(run.data / f"mlperf-tiny/{name}-float.tflite")
    batches = partial(torch.split, split_size_or_sections=32)
    with torch.no_grad():
        expected = torch.cat([model(x) for x in batches(torch.tensor(inputs))]).argmax(1).numpy()
    truth = expected if labels is None else labels
    picks, before = resamples(len(truth)), expected == truth

    def row(tool, path):
        right = classes(path, inputs) == truth
        change = interval(100 * (right[picks].mean(1) - before[picks].mean(1)))
        scores = f"{100 * before.mean():.1f}", f"{100 * right.mean():.1f}"
        return title, tool, *scores, change, f"{path.stat().st_size:,}", f"{arena_size(path):,}"

    found = [row("Official", run.data / f"mlperf-tiny/{name}-int8.tflite")]
    for flash in budgets:
        given = list(batches(torch.tensor(calibration)))
        qmodel = bt.quantize(model, given, target="litert-micro", max_flash=flash)
        path = run.folder("files", name) / f"model_{flash or 'free'}.tflite"
        bt.export(qmodel, path, io="integer", c_source=True)
        assert bt.verify(qmodel, path, batches(torch.tensor(inputs[:128]))).exact
        found.append(row(f"`max_flash={flash:_}`" if flash else "bittrue", path))
    return found


def rows(run):
    yield "Model", "File", "Float", "Score", "Change", "Flash (bytes)", "Arena (bytes)"
    for found in run.each(measured, TASKS).values():
        yield from found
