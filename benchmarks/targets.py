"""Accuracy on each target, and ResNet-18 on Qualcomm's emulator.

python benchmarks/targets.py IMAGES [--models NAME ...] [--targets NAME ...]
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import torch
from imagenet import load_images, load_model, run_module, sqnr, top1

import bittrue as bt
from bittrue.runtimes.runner import Runner
from bittrue.runtimes.verification import compare

# The other built-in targets differ from these in their limits only, or in how weights are stored.
TARGETS = "qualcomm-htp", "tidl-tda4vm", "tidl-am68a", "vitis-dpu", "fbgemm", "qnnpack"
MODELS = "resnet18", "efficientnet_lite0"


def measure(model, calibration, images, labels, expected, target, path):
    start = time.perf_counter()
    qmodel = bt.quantize(model, calibration.split(16), target=target)
    seconds, outputs = time.perf_counter() - start, []
    runner = Runner(qmodel, bt.export(qmodel, path, batch_size=1))
    result = compare(
        runner, images.split(10), False, lambda piece: outputs.append(piece.outputs[0])
    )
    assert (result.exact or result.rounding_only) and not result.float_ops, result
    file, simulated = torch.cat(outputs), run_module(qmodel, images)
    scores = [f"{top1(y, labels):.1f} | {sqnr(expected, y):.1f}" for y in (simulated, file)]
    equal = f"{result.equal / result.values:.1%}"
    print(f"| `{target}` | {' | '.join(scores)} | {equal} | {seconds:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The target .* approximates")
    for name in args.models:
        model, normalization = load_model(name)
        calibration, _ = load_images(args.images / "calibration", normalization)
        images, labels = load_images(args.images / "evaluation", normalization)
        expected = run_module(model, images)
        print(f"\n{name}: float top-1 {top1(expected, labels):.1f}\n")
        print("| Target | eval() top-1 | dB | File top-1 | dB | Equal logits | Seconds |")
        print("|---" * 7 + "|")
        with tempfile.TemporaryDirectory() as folder:
            for target in args.targets:
                path = Path(folder) / "model.onnx"
                measure(model, calibration, images, labels, expected, target, path)


if __name__ == "__main__":
    main()
