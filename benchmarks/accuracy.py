"""Post-training accuracy beside AIMET, NNCF and ONNX Runtime's quantizer.

python benchmarks/accuracy.py IMAGES FACE_WEIGHTS [--cases NAME ...]
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import face
import peers
import torch
from imagenet import load_images, load_model, run_file, sqnr, top1

import bittrue as bt

PER_TENSOR = {"*": {"per_channel": False}}


class Bench:
    def __init__(self, args, name, folder):
        parts = args.images / "calibration", args.images / "evaluation"
        if name == "face":
            self.model, self.labels = face.load_detector(args.face), None
            calibration, self.images = map(face.load_pixels, parts)
        else:
            self.model, normalization = load_model(name)
            (calibration, _), (self.images, self.labels) = (
                load_images(p, normalization) for p in parts
            )
        self.batches, self.path = list(calibration.split(16)), Path(folder) / f"{name}.onnx"
        self.expected = self.run(self.model)

    @torch.no_grad()
    def run(self, model):
        outputs = [
            y if isinstance(y, tuple | list) else [y] for y in map(model, self.images.split(25))
        ]
        return [torch.cat(column) for column in zip(*outputs, strict=True)]

    def row(self, tool, outputs, seconds=None, note=""):
        scores = ", ".join(f"{sqnr(f, y):.1f}" for f, y in zip(self.expected, outputs, strict=True))
        accuracy = "" if self.labels is None else f"{top1(outputs[0], self.labels):.1f}"
        took = "" if seconds is None else f"{seconds:.0f}"
        print(f"| {tool} | {scores} | {accuracy} | {took} | {note} |", flush=True)

    def ours(self, tool, then=None, **options):
        start = time.perf_counter()
        qmodel = bt.quantize(self.model, self.batches, **options)
        if then:
            then(qmodel, self.batches)
        seconds = time.perf_counter() - start
        result = bt.verify(qmodel, bt.export(qmodel, self.path), self.images[:50].split(25))
        assert result.exact and not result.float_ops, result
        steps = [
            f"{s.name} {s.before:.1f} to {s.after:.1f}{'' if s.kept else ' (undone)'}"
            for s in qmodel.improvements
        ]
        self.row(f"bittrue, {tool}", run_file(self.path, self.images), seconds, "; ".join(steps))
        return qmodel

    def peer(self, tool, write):
        start = time.perf_counter()
        write(self.model, self.batches, self.path)
        self.row(tool, run_file(self.path, self.images), time.perf_counter() - start)

    def aimet(self, tool, make=peers.aimet, **options):
        """The simulation is scored: ONNX Runtime's default optimizations can ruin AIMET's file."""
        start = time.perf_counter()
        simulation = make(self.model, self.batches, **options)
        seconds = time.perf_counter() - start
        self.row(f"AIMET, {tool}", self.run(simulation.model.eval()), seconds)


def eight_bits(bench):
    bench.ours("`default`")
    bench.aimet("`tf_enhanced`")
    bench.peer("NNCF", peers.nncf_file)
    bench.peer("ONNX Runtime's quantizer", peers.onnxruntime_file)


def four_bits(bench):
    bench.ours("`fast`", effort="fast", weight_bits=4)
    bench.ours("`fast`, `correct_bias`", bt.correct_bias, effort="fast", weight_bits=4)
    bench.ours("`best`", effort="best", weight_bits=4)


def four_bits_aimet(bench):
    bench.aimet("sequential MSE", peers.sequential_mse)


def four_bits_adaround(bench):
    bench.aimet("AdaRound, shortened", peers.adaround)


def per_tensor(bench):
    bench.ours("`default`", overrides=PER_TENSOR)
    bench.aimet("equalized, `tf_enhanced`", per_channel=False, equalize=True)


def mixed(bench):
    def mix(qmodel, batches):
        bt.mix_precision(qmodel, batches, average_bits=5)

    plan = bench.ours("`mix_precision`", mix, effort="fast").plan
    print("Layers by width:", Counter(row.format.bits for row in plan if row.kind == "weight"))


CASES = {
    "resnet18-8bit": eight_bits,
    "resnet18-4bit": four_bits,
    "resnet18-4bit_aimet": four_bits_aimet,
    "resnet18-4bit_adaround": four_bits_adaround,
    "resnet18-mixed": mixed,
    "efficientnet_lite0-8bit": eight_bits,
    "efficientnet_lite0-per_tensor": per_tensor,
    "face-per_tensor": per_tensor,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("face", type=Path, help="the face detector's weights")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args, benches = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            name = case.split("-")[0]
            bench = benches[name] = benches.get(name) or Bench(args, name, folder)
            print(f"\n{case}\n\n| Tool | SQNR (dB) | Top-1 | Seconds | Held-back SQNR by step |")
            print("|---" * 5 + "|")
            bench.row("Float", bench.expected)
            CASES[case](bench)


if __name__ == "__main__":
    main()
