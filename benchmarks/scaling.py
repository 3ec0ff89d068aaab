"""How time and peak memory grow with the job. Each case runs in a process of its own.

python benchmarks/scaling.py [--large]
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import bittrue as bt


def blocks(count, width):
    parts = (
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for _ in range(count)
    )
    model = nn.Sequential(*parts)
    torch.optim.swa_utils.update_bn([torch.randn(8, width, 8, 8)], model)
    return model.eval()


def gigabytes(field):
    """Linux's own count, because `getrusage` would start from the parent's peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1e6


def whole_job(model, data, others, **options):
    """The seconds of each step, and the gigabytes of the files."""
    marks = [time.perf_counter()]
    qmodel = bt.quantize(model, data, **options)
    marks.append(time.perf_counter())
    with tempfile.TemporaryDirectory() as folder:
        path = bt.export(qmodel, Path(folder) / "model.onnx")
        marks.append(time.perf_counter())
        result = bt.verify(qmodel, path, others)
        assert result.exact or result.rounding_only, result
        marks.append(time.perf_counter())
        size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e9
    return torch.tensor(marks, dtype=torch.float64).diff().tolist(), size, result.exact


def grown(layers, batches):
    """The seconds of each step, and the memory beyond that of a job of no size."""
    whole_job(blocks(2, 4), [torch.randn(8, 4, 8, 8)] * 2, [torch.randn(2, 4, 8, 8)])
    before, shape = gigabytes("VmRSS"), (16, 128, 14, 14)
    stream = (torch.randn(shape) for _ in range(batches))
    seconds, *_ = whole_job(blocks(layers, 128), stream, [torch.randn(shape)])
    return *seconds, gigabytes("VmHWM") - before


def large(overrides):
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(34)))
    data = [torch.randn(8, 4096) for _ in range(3)]
    seconds, size, exact = whole_job(model, data[:2], data[2:], effort="fast", overrides=overrides)
    return *seconds, gigabytes("VmHWM"), size, exact


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(label, values):
    print(f"| {label} | {' | '.join(f'{value:.2f}' for value in values)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="a model of 2.3 GB; needs 16 GB")
    if parser.parse_args().large:
        print("| 2.3 GB | `quantize` (s) | `export` | `verify` | Peak GB | File GB | Exact |")
        row("In integers", apart(large, None))
        return row(
            "All but two layers in float", apart(large, {str(i): "float" for i in range(32)})
        )
    print("| Ten times the | `quantize` | `export` | `verify` | Peak memory |")
    usual = apart(grown, 8, 4)
    for label, case in (("layers and parameters", (80, 4)), ("calibration data", (8, 40))):
        row(label, [big / small for big, small in zip(apart(grown, *case), usual, strict=True)])


if __name__ == "__main__":
    main()
