"""Pretrained transformers at the default effort, scored on the exported file.

python benchmarks/transformers_accuracy.py DATA [--models minilm vit] [--target litert]

DATA holds imagenet/, wikitext-2/ and spoken-digits.npz.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from imagenet import load_images, load_model, sqnr
from zoo import LENGTH

import bittrue as bt
from bittrue.ir import ops
from bittrue.model.batches import call_for
from bittrue.verification.runner import Runner

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FIXED_LENGTH = 64  # for the targets that take no dynamic shapes


def sentences(data, name, part, count, fixed=False):
    """Batches of sentences that are spread evenly over WikiText's file."""
    lines = (data / "wikitext-2" / f"{part}.txt").read_text("utf-8").splitlines()
    lines = [line for line in lines if not line.strip().startswith("=")]
    found = [f"{s.strip()} ." for line in lines for s in line.split(" . ") if len(s.split()) > 3]
    found, tokenizer = found[:: len(found) // count][:count], hf.AutoTokenizer.from_pretrained(name)
    padding = {"padding": "max_length", "max_length": FIXED_LENGTH} if fixed else {"padding": True}
    options = padding | {"truncation": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(found[i : i + 16], **options)) for i in range(0, count, 16)]


def text_job(name, kind, args):
    fixed = bt.Target.load(args.target).file.static_shapes
    calibration = sentences(args.data, name, "calibration", 128, fixed)
    held = sentences(args.data, name, "evaluation", args.count or 1024, fixed)
    return kind.from_pretrained(name), calibration, held, None if fixed else LENGTH


def vit(args):
    model, normalization = load_model("vit")
    calibration, held = (
        load_images(args.data / "imagenet" / part, normalization)[0]
        for part in ("calibration", "evaluation")
    )
    return model, calibration.split(8), held[: args.count].split(10), None


def whisper(args):
    """Each clip joins 20 recordings of digits, at twice their rate. The two sets share no take."""
    digits, name = np.load(args.data / "spoken-digits.npz"), "openai/whisper-tiny"
    recordings = np.split(digits["samples"] / 2**15, digits["lengths"].cumsum()[:-1])
    extractor, generator = hf.AutoFeatureExtractor.from_pretrained(name), np.random.default_rng(0)

    def clips(chosen, count):
        for rows in generator.choice(np.flatnonzero(chosen), (count, 20), replace=False):
            wave = np.concatenate([recordings[row] for row in rows])
            wave = np.fft.irfft(np.fft.rfft(wave), 2 * len(wave)) * 2
            yield extractor(wave, sampling_rate=16_000, return_tensors="pt").input_features

    sets = list(clips(digits["take"] >= 5, 24)), list(clips(digits["take"] < 5, args.count or 15))
    return hf.WhisperModel.from_pretrained(name).encoder, *sets, None


def pooled(states, batch):
    mask = batch["attention_mask"][..., None]
    return (states * mask).sum(1) / mask.sum(1)


def cosines(expected, actual):
    cosine = torch.cosine_similarity(expected, actual, -1)
    return f"mean cosine {cosine.mean():.4f}, least {cosine.min():.3f}"


def classes(expected, actual):
    same = (expected.argmax(1) == actual.argmax(1)).double().mean()
    return f"same class on {same:.1%}, {sqnr(expected, actual):.1f} dB"


def frames(expected, actual):
    return f"{sqnr(expected, actual):.1f} dB, {cosines(expected, actual)}"


def print_operators(runner, call):
    """Each kind of layer against the runtime's, given the runtime's own input."""
    piece, stages = next(runner.pieces(call)), runner.qmodel.program.stages
    session = runner.reopened(runner.session.mode, [s.output.name for s in stages])
    inner = dict(zip(session.outputs, session.run(piece.call.arrays()), strict=True))
    steps = defaultdict(list)

    def tap(stage, values):
        if stage.output.type and (stored := inner.get(stage.output.name)) is not None:
            theirs = torch.from_numpy(stored.astype(np.float32)) - stage.output.grid.stored_zero
            op = next((op for op in reversed(stage.ops) if op.aten), stage.ops[-1])
            kind = op.call.op if isinstance(op, ops.Table) else type(op).__name__
            steps[kind, op.output.grid.bits].append((theirs - values[stage.output]).flatten())
            values[stage.output] = theirs

    simulation = runner.qmodel.simulation
    simulation.interpreter(simulation.graph).run(piece.call.tensors, tap)
    for (kind, bits), found in sorted(steps.items()):
        apart = torch.cat(found).abs()
        print(f"{kind}, {bits} bits: {(apart == 0).double().mean():.4%} equal, {apart.max():.0f}")


JOBS = {
    "minilm": (lambda args: text_job(MINILM, hf.AutoModel, args), cosines),
    "distilbert": (
        lambda args: text_job(SST2, hf.AutoModelForSequenceClassification, args),
        classes,
    ),
    "vit": (vit, classes),
    "whisper": (whisper, frames),
}


@torch.no_grad()
def row(name, args, folder):
    load, score = JOBS[name]
    (model, calibration, held, shapes), start = load(args), time.perf_counter()
    options = {"target": args.target, "effort": args.effort, "dynamic_shapes": shapes}
    qmodel = bt.quantize(
        model.eval(), calibration, activation_bits=args.bits, transformers="integer", **options
    )
    seconds = time.perf_counter() - start
    batch_size = 1 if qmodel.target.file.static_shapes else None
    path = bt.export(qmodel, folder / f"m{qmodel.target.abilities.suffix}", batch_size=batch_size)
    runner, pairs, equal, count = Runner(qmodel, path, None), [], 0, 0
    for index, batch in enumerate(held):
        call = call_for(qmodel.simulation.example, batch, "")
        parts = [runner.cropped(piece, piece.outputs) for piece in runner.pieces(call)]
        deployed = [torch.cat(column) for column in zip(*parts, strict=True)]
        if index < (args.compared or len(held)):
            for ours, theirs in zip(qmodel.simulation.run(call), deployed, strict=True):
                equal, count = equal + int((ours == theirs).sum()), count + ours.numel()
        pair = call.run(model)[0], deployed[0]
        pairs.append([pooled(y, batch) if name == "minilm" else y for y in pair])
    if runner.session.emulated:
        print_operators(runner, call)
    wide = sum(grid.planned is not None for grid in qmodel.plan.grids.values())
    print(runner.session.runtime, *qmodel.improvements, sep="\n")
    return (
        f"| {name} | {equal:,} of {count:,} | {score(*map(torch.cat, zip(*pairs, strict=True)))} "
        f"| {wide} of {len(qmodel.plan.grids)} | {path.stat().st_size / 1e6:.1f} | {seconds:.0f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--bits", type=int, default=8, help="of the activations")
    parser.add_argument("--count", type=int, help="of the samples that are scored")
    parser.add_argument("--compared", type=int, help="batches that eval() runs too")
    args = parser.parse_args()
    print("| Model | Equal to eval() | To float | Widened | MB | Seconds |\n" + "|---" * 6 + "|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            print(row(name, args, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
