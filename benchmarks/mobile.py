"""Whole models on LiteRT, tflite-micro and ExecuTorch, and through Vela.

python benchmarks/mobile.py IMAGES FACE_WEIGHTS OUT [--models NAME ...] [--targets NAME ...]

The files stay in OUT, for mobile_peers.py and tosa.py.
"""

import argparse
import sys
from pathlib import Path

import torch
from cases import MODELS, load_case
from imagenet import sqnr, top1
from torch.utils._pytree import tree_leaves

import bittrue as bt
from bittrue.exporting.vela import compiled
from bittrue.verification.comparison import compare
from bittrue.verification.runner import Runner

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import other_cpus

TARGETS = "litert", "executorch", "litert-micro", "ethos-u55"


def on_arm(qmodel, path, images):
    pairs = [
        zip(tree_leaves(qmodel(x)), other_cpus.run_on(cpu, path, x.numpy()), strict=True)
        for cpu in other_cpus.ARM
        for x in images.split(1)
    ]
    equal = torch.cat([(a == torch.from_numpy(b)).flatten() for pair in pairs for a, b in pair])
    return f"Arm64: {int(equal.sum()):,} of {len(equal):,}"


def on_vela(path):
    found = [compiled(path, bt.Target.load(name)) for name in ("ethos-u55", "ethos-u85")]
    return "; ".join(", ".join(text for _, text in each.rows()) for each in found)


@torch.no_grad()
def measure(name, target, args):
    slow = bt.Target.load(target).abilities.integers_only
    model, calibration, images, labels = load_case(
        name, args.images, args.face, 50 if slow else None
    )
    effort = "fast" if slow or labels is None else "default"
    qmodel = bt.quantize(model, calibration.split(16), target=target, effort=effort)
    ends = {"io": "integer", "channels_last": True} if slow else {}
    path = args.out / f"{name}-{target}{qmodel.target.abilities.suffix}"
    runner, outputs = Runner(qmodel, bt.export(qmodel, path, **ends)), []
    result = compare(
        runner, images.split(10), False, lambda piece: outputs.append(piece.outputs[0])
    )
    expected, file = (
        torch.cat([tree_leaves(model(x))[0] for x in images.split(25)]),
        torch.cat(outputs),
    )
    cells = [name, f"`{target}`", result.runtime, effort, f"{result.equal:,} of {result.values:,}"]
    cells += [", ".join(result.float_ops) or "none", f"{sqnr(expected, file):.1f}"]
    cells.append(
        "" if labels is None else f"{top1(file, labels):.1f} ({top1(expected, labels):.1f})"
    )
    cells.append(on_arm(qmodel, path, images[:2]) if target == "litert" else "")
    cells[-1] += on_vela(path) if target.startswith("ethos") else ""
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("face", type=Path, help="the face detector's weights")
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    args = parser.parse_args()
    print("| Model | Target | Runtime | Effort | Equal | Float ops | dB | Top-1 (float) | |")
    for target in args.targets:
        for name in args.models:
            measure(name, target, args)


if __name__ == "__main__":
    main()
