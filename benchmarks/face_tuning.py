"""Fine-tuning the face detector per tensor against its own float outputs, through two faults.

python benchmarks/face_tuning.py IMAGES WEIGHTS
"""

import argparse
import copy
import tempfile
import warnings
from pathlib import Path

import torch
from face import OUTPUTS, load_detector, load_pixels
from imagenet import run_file, sqnr

import bittrue as bt


def step(qmodel, optimizer, model, x):
    with torch.no_grad():
        wanted = model(x)
    optimizer.zero_grad()
    pairs = zip(qmodel(x), wanted, strict=True)
    sum((y - f).square().mean() / f.square().mean() for y, f in pairs).backward()
    optimizer.step()


def tune(qmodel, model, images, steps, rate):
    qmodel.train().configure_training(freeze_batch_norm=True)
    optimizer = torch.optim.Adam(
        [{"params": qmodel.model.parameters()}, {"params": qmodel.quantizers.parameters()}]
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate, 3e-3], steps, pct_start=0.1)
    for index in range(steps):
        x = images[torch.randperm(len(images))[:8]]
        top, left = torch.randint(65, (2,)).tolist()
        x = x[..., top : top + 160, left : left + 160]
        if index == steps // 4:
            x[0, 0, 0, 0] = torch.nan
        with warnings.catch_warnings(record=True, action="always") as caught:
            step(qmodel, optimizer, model, x.flip(3) if index % 2 else x)
        assert len(caught) == (index == steps // 4), [str(w.message) for w in caught]
        schedule.step()
    return qmodel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = load_detector(args.weights)
    calibration, images = (
        load_pixels(args.images / part) for part in ("calibration", "evaluation")
    )
    with torch.no_grad():
        expected = [torch.cat(part) for part in zip(*map(model, images.split(25)), strict=True)]

    def report(label, qmodel):
        with tempfile.TemporaryDirectory() as folder:
            path = bt.export(qmodel, Path(folder) / "model.onnx")
            scores = map(sqnr, expected, run_file(path, images))
            exact = bt.verify(qmodel, path, images[:100].split(25)).exact
        print(f"| {label} | {' | '.join(f'{s:.1f}' for s in scores)} | {exact} |", flush=True)

    print(f"| SQNR (dB) | {' | '.join(OUTPUTS)} | Exact |\n{'|---' * 5}|")
    for effort, rate in (("fast", 1e-4), ("default", 2e-6)):
        per_tensor = {"*": {"per_channel": False}}
        qmodel = bt.quantize(model, calibration.split(16), effort=effort, overrides=per_tensor)
        report(f"`{effort}`", qmodel)
        broken = copy.deepcopy(qmodel)
        report(
            f"`{effort}`, then QAT with a NaN batch",
            tune(qmodel, model, calibration, args.steps, rate),
        )
        if effort == "fast":
            gamma = broken.model.conv6[1].weight.data
            gamma[gamma.abs().argsort()[len(gamma) // 2]] = 0
            report(
                "The same, with one gamma zeroed",
                tune(broken, model, calibration, args.steps, rate),
            )


if __name__ == "__main__":
    main()
