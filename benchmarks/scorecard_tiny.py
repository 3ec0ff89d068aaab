"""The scorecard's rows for microcontrollers: MLPerf Tiny's models, beside its own int8 files.

Each starts from the float .tflite file, and gets no option but the target and any budget. Both
files are scored on tflite-micro, and both arenas include CMSIS-NN's scratch memory.
"""

import warnings
from functools import partial

import numpy as np
import torch
from PIL import Image
from tflite_micro.python.tflite_micro.runtime import Interpreter

import bittrue as bt
from bittrue.backends.litert.arena import arena_size
from bittrue.terminal import table

CALIBRATION, RESAMPLES = 256, 1000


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


# By name: the start of the files' names, what reads the data, and the budgets.
TASKS = {
    "keywords": ("keywords", keywords, [None]),
    "cifar10": ("cifar", cifar, [None, 70_000]),
    "wake_words": ("wake-words", wake_words, [None, 200_000]),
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


def rows_of(name, data, folder):
    stem, read, budgets = TASKS[name]
    calibration, inputs, labels = read(data)
    model = bt.from_tflite(data / f"mlperf-tiny/{stem}-float.tflite")
    batches = partial(torch.split, split_size_or_sections=32)
    with torch.no_grad():
        expected = torch.cat([model(x) for x in batches(torch.tensor(inputs))]).argmax(1).numpy()
    truth = expected if labels is None else labels
    picks = np.random.default_rng(0).integers(len(truth), size=(RESAMPLES, len(truth)))

    def row(tool, path, exact=""):
        right, before = classes(path, inputs) == truth, expected == truth
        low, high = np.quantile(
            100 * (right[picks].mean(1) - before[picks].mean(1)), [0.025, 0.975]
        )
        scores = f"{100 * before.mean():.1f}", f"{100 * right.mean():.1f}"
        sizes = f"{path.stat().st_size:,}", f"{arena_size(path):,}"
        return name, tool, *scores, f"{low:+.1f} to {high:+.1f}", *sizes, exact

    yield row("official", data / f"mlperf-tiny/{stem}-int8.tflite")
    for flash in budgets:
        given = list(batches(torch.tensor(calibration)))
        qmodel = bt.quantize(model, given, target="litert-micro", max_flash=flash)
        path = folder / name / f"model_{flash or 'free'}.tflite"
        bt.export(qmodel, path, io="integer", c_source=True)
        exact = bt.verify(qmodel, path, batches(torch.tensor(inputs[:128]))).exact
        yield row(
            "bittrue" + f", max_flash={flash}" * bool(flash), path, "exact" if exact else "NO"
        )


def show(names, data, folder):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = [row for name in names for row in rows_of(name, data, folder)]
    print(table([("task", "tool", "float", "file", "change", "flash", "arena", ""), *rows]))
