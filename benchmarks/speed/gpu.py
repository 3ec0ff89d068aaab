"""On a GPU

These are the same steps on a CUDA GPU, with eight threads. The peaks of the three tools' memory are
over the float step's too, and the last column times the default `quantize` on 512 images. On a
small batch, our step takes twice as long as torchao's. The ViT has not been measured.
"""

from functools import partial

import torch

import bittrue as bt
from benchmarks.common.running import ratios, timed
from benchmarks.speed.steps import MODELS, TOOLS, network, over_float, stepper, trainees

SIZES = (16, 128), (256, 224)  # of a batch, and of an image's side


def finished(job, times=1):
    for _ in range(times):
        job()
    torch.cuda.synchronize()


def peak_bytes(job):
    """Beyond what was held before."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    job()
    return torch.cuda.max_memory_allocated() - held


def measured(run, case):
    name, batch, side = case.split()
    x = torch.randn(int(batch), 3, int(side), int(side), device="cuda")
    steps = {tool: stepper(model, x) for tool, model in trainees(name, x).items()}
    finished(steps["bittrue"], 512 // len(x))  # while batch norm's statistics move
    times = ratios({tool: partial(finished, step, 5) for tool, step in steps.items()}, 5)
    peaks = over_float({tool: peak_bytes(step) for tool, step in steps.items()})
    data = list(torch.randn(16, 32, *x.shape[1:], device="cuda"))
    quantize = partial(bt.quantize, network(name, data[0]).eval(), data)
    seconds = timed(partial(finished, quantize))[1]
    label = f"{MODELS[name]}, {batch} images of {side}x{side}"
    return label, *over_float(times), ", ".join(peaks), f"{seconds:.0f}"


def rows(run):
    yield torch.cuda.get_device_name(), *TOOLS, "Memory of the three", "Seconds to quantize"
    cases = [f"{name} {batch} {side}" for name in MODELS for batch, side in SIZES]
    yield from run.each(measured, cases, threads=8).values()
