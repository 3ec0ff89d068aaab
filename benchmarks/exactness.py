"""Pretrained classifiers: is the exported file exact, and how close is it to float?

python benchmarks/exactness.py IMAGES [--models resnet18:default ...] [--cpus cortex-a72 ...]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from imagenet import load_images, load_model, run_file, run_module, sqnr, top1

import bittrue as bt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from other_cpus import ARM, X86, run_on

EMULATED_IMAGES = 4


def equal(ours, theirs):
    return f"{int((ours == torch.as_tensor(theirs)).sum()):,} of {ours.numel():,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument(
        "--models",
        nargs="+",
        default=["resnet18:default", "efficientnet_lite0:default", "mobilenet_v2:default"],
    )
    parser.add_argument("--cpus", nargs="+", default=[], choices=X86 + ARM)
    args = parser.parse_args()
    print(
        "| Model | Equal logits | Float ops | SQNR (dB) | Top-1, float | Top-1, file | Same class "
        "| MB | Seconds |" + "".join(f" {cpu} |" for cpu in args.cpus)
    )
    print("|---" * (9 + len(args.cpus)) + "|")
    for name, effort in (entry.split(":") for entry in args.models):
        model, normalization = load_model(name)
        calibration, _ = load_images(args.images / "calibration", normalization)
        images, labels = load_images(args.images / "evaluation", normalization)
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            qmodel = bt.quantize(model, calibration.split(16), effort=effort)
            path = bt.export(qmodel, Path(folder) / "model.onnx")
            seconds = time.perf_counter() - start
            deployed, size = run_file(path, images)[0], path.stat().st_size
            floats = Counter(bt.verify(qmodel, path, images[:2]).float_ops)
            few = images[:EMULATED_IMAGES]
            others = [equal(qmodel(few), run_on(cpu, path, few.numpy())[0]) for cpu in args.cpus]
        reference, simulated = run_module(model, images), run_module(qmodel, images)
        print(
            f"| {name}, `{effort}` | {equal(simulated, deployed)} "
            f"| {', '.join(f'{n} {op}' for op, n in floats.items()) or 'none'} "
            f"| {sqnr(reference, deployed):.1f} | {top1(reference, labels):.1f} "
            f"| {top1(deployed, labels):.1f} | {top1(deployed, reference.argmax(1)):.1f}% "
            f"| {size / 1e6:.1f} | {seconds:.0f} |" + "".join(f" {cell} |" for cell in others),
            flush=True,
        )


if __name__ == "__main__":
    main()
