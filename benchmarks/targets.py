"""Accuracy on each target, and ResNet-18 on Qualcomm's emulator.

python benchmarks/targets.py IMAGES [--models NAME ...] [--targets NAME ...]
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch
from imagenet import load_images, load_model, run_module, sqnr, top1

import bittrue as bt
from bittrue.capture.calls import Call
from bittrue.verification.comparison import compare
from bittrue.verification.runner import Runner

# The other built-in targets differ from these in their limits only, or in how weights are stored.
TARGETS = (
    "onnxruntime",
    "qualcomm-htp",
    "tidl-tda4vm",
    "tidl-am68a",
    "vitis-dpu",
    "fbgemm",
    "qnnpack",
)
MODELS = "resnet18", "efficientnet_lite0"


def measure(model, calibration, images, labels, expected, target, path, emulated):
    qmodel = bt.quantize(model, calibration.split(16), target=target)
    simulated, outputs = run_module(qmodel, images).cpu(), []
    emulator = target == "qualcomm-htp"
    chosen = slice(None, None, len(images) // emulated if emulator else 1)
    bt.export(qmodel, path, batch_size=1 if emulator else 10)
    runner = Runner(qmodel, path, "qnn-htp" if emulator else None)
    for x in images[chosen].split(10):
        outputs += [piece.outputs[0] for piece in runner.pieces(Call.of(model, (x,), {}))]
    result = compare(runner, [images[:2]], False)
    assert (result.exact or result.rounding_only) and not result.float_ops, result
    file = torch.cat(outputs)
    own = f"{top1(simulated, labels):.1f} | {sqnr(expected, simulated):.1f}"
    theirs = f"{top1(file, labels[chosen]):.1f} | {sqnr(expected[chosen], file):.1f}"
    equal = f"{(file == simulated[chosen]).double().mean():.1%}"
    note = f"On {len(file)} images, eval() has {top1(simulated[chosen], labels[chosen]):.1f}"
    print(
        f"| `{target}` | {own} | {theirs} | {equal} | {note * (len(file) < len(images))} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--emulated", type=int, default=100, help="images for the HTP emulator")
    parser.add_argument("--device", default="cpu", help="where to quantize and simulate")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The target .* approximates")
    for name in args.models:
        model, normalization = load_model(name)
        calibration, _ = load_images(args.images / "calibration", normalization)
        images, labels = load_images(args.images / "evaluation", normalization)
        expected = run_module(model, images)
        model, images = model.to(args.device), images.to(args.device)
        print(f"\n{name}: float top-1 {top1(expected, labels):.1f}\n")
        print("| Target | eval() top-1 | dB | File top-1 | dB | Equal logits | |")
        print("|---" * 7 + "|")
        with tempfile.TemporaryDirectory() as folder:
            for target in args.targets:
                path = Path(folder) / "model.onnx"
                measure(model, calibration, images, labels, expected, target, path, args.emulated)


if __name__ == "__main__":
    main()
