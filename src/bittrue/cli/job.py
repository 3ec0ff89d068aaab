"""Quantize, export, verify, and say how it went."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import bittrue as bt
from bittrue.capture.structure import flatten
from bittrue.runtimes.onnx_runtime import Session
from bittrue.terminal import table


def run_job(model: nn.Module, batches: Iterable[Tensor], out: Path, **options: Any) -> int:
    """`batches` can be read more than once. Returns the exit code."""
    if out.exists() and not out.is_dir():
        raise bt.QuantizationError(
            f"-o {str(out)!r} is a file. Give a folder; model.onnx is written into it."
        )
    qmodel = bt.quantize(model, batches, **options)
    path = bt.export(qmodel, out / "model.onnx")
    result = bt.verify(qmodel, path, batches)
    size = sum(
        file.stat().st_size for file in (path, path.with_name("model.onnx.data")) if file.exists()
    )
    float_size = sum(4 * t.numel() for t in (*model.parameters(), *model.buffers()))
    rows = [
        ("file", str(path)),
        (
            "size",
            f"{size / 1e6:.2f} MB, {size / max(float_size, 1):.0%} of float ({float_size / 1e6:.2f} MB)",
        ),
        ("agreement", _agreement(model, Session(path), batches)),
        *(line.split("  ", 1) for line in str(result).splitlines()),
    ]
    print(table((label, text.strip()) for label, text in rows))
    return 0 if result.exact or result.float_rounding_only else 1


@torch.no_grad()
def _agreement(model: nn.Module, session: Session, batches: Iterable[Tensor]) -> str:
    signal = noise = 0.0
    same = classified = 0
    for batch in batches:
        expected = flatten(model(batch.clone()))[0]
        actual = [
            torch.from_numpy(y).view_as(f)
            for y, f in zip(session.run([batch.numpy()]), expected, strict=False)
        ]
        for f, q in zip(expected, actual, strict=True):
            signal += float(f.double().square().sum())
            noise += float((f.double() - q.double()).square().sum())
        if expected[0].dim() == 2 and expected[0].shape[1] > 1:
            same += int((expected[0].argmax(1) == actual[0].argmax(1)).sum())
            classified += len(batch)
    sqnr = 10 * math.log10(signal / noise) if noise and signal else math.inf
    top = f"same top class as float on {same / classified:.1%}, " if classified else ""
    return f"{top}SQNR {sqnr:.1f} dB (on the calibration data)"
