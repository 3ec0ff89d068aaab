"""Training steps and `quantize` on a CUDA GPU, as multiples of float's time, beside other tools.

python benchmarks/gpu.py [MODEL ...]
"""

import argparse
import copy
import time

import peers
import torch
import torchvision
from speed import ratios, stepper

import bittrue as bt

SIZES = (16, 128), (256, 224)  # of a batch, and of an image's side
STEPS, CALIBRATION = 5, (16, 32)  # batches, and images in each


def network(name, side):
    """Random weights, with batch-norm statistics that suit them."""
    if name == "vit":
        model = torchvision.models.VisionTransformer(side, 16, 6, 3, 192, 768)
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)
        return model.cuda()
    model = torchvision.models.get_model(name).cuda()
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, side, side).cuda()], model)
    return model


def finished(job, times=1):
    def run():
        for _ in range(times):
            job()
        torch.cuda.synchronize()

    return run


def seconds(job):
    start = time.perf_counter()
    finished(job)()
    return time.perf_counter() - start


def peak_bytes(job):
    """Beyond what was held before."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    job()
    return torch.cuda.max_memory_allocated() - held


def show(label, values):
    print(f"{label}:", ", ".join(f"{name} {x:.2f}" for name, x in values.items()), flush=True)


def training(name, batch, side):
    model, x = network(name, side), torch.randn(batch, 3, side, side, device="cuda")
    models = {
        "float": copy.deepcopy(model),
        "float in channels last": copy.deepcopy(model).to(memory_format=torch.channels_last),
        "bittrue": bt.quantize(model, [x[:16]], effort="fast"),
        "AIMET": (
            peers.aimet_unprepared(model, x[:16])
            if name == "vit"
            else peers.aimet(model, [x[:16]], scheme="tf").model
        ),
    }
    steps = {key: stepper(each.train(), x) for key, each in models.items()}
    steps["PT2E"] = stepper(peers.torchao_qat(model, x).cuda(), x)
    label = f"{name}, {batch} images of {side}x{side}"
    show(f"{label}, step", ratios({key: finished(s, STEPS) for key, s in steps.items()}, 5))
    print(f"  float takes {1e3 * seconds(finished(steps['float'], STEPS)) / STEPS:.1f} ms")
    peaks = {key: peak_bytes(step) for key, step in steps.items()}
    show(f"{label}, memory", {key: size / peaks["float"] for key, size in peaks.items()})


def quantizing(name):
    model, data = network(name, 224).eval(), list(torch.randn(*CALIBRATION, 3, 224, 224).cuda())
    jobs = {
        "bittrue fast": lambda: bt.quantize(model, data, effort="fast"),
        "bittrue": lambda: bt.quantize(model, data),
    }
    if name != "vit":
        jobs["AIMET's calibration"] = lambda: peers.aimet(model, data)
    show(f"{name}, seconds to quantize", {key: seconds(job) for key, job in jobs.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenet_v2", "vit"])
    names = parser.parse_args().models
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for name in names:
        torch.manual_seed(0)
        for size in SIZES:
            training(name, *size)
        quantizing(name)


if __name__ == "__main__":
    main()
