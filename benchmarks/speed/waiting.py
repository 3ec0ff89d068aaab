"""Waiting

The command finds a mistake in its arguments without importing PyTorch. The last row is the peak of
a process that calibrates wav2vec 2.0, of 0.38 GB, and analyzes it on one clip of two seconds.
"""

import subprocess
import sys
from functools import partial

from benchmarks.common.running import gigabytes, ratios, timed

COMMANDS = {
    "`bittrue --help`": "-m bittrue --help",
    "An error for a mistyped option": "-m bittrue quantize timm:resnet18 --data . --efort fast",
    "An error for a mistyped target": "-m bittrue quantize timm:resnet18 --data . --target onx",
    "`import torch`, for comparison": "-c __import__('torch')",
}


def analyzed(run, _):
    import bittrue as bt
    from benchmarks.common.tasks import speech

    task = speech(run.data)
    clips = [task.calibration[0][:, :32_000]]
    qmodel = bt.quantize(task.model, clips, effort="fast")
    del task
    seconds = timed(partial(bt.analyze, qmodel, clips))[1]
    return f"{seconds:.0f} s, {gigabytes():.1f} GB"


def rows(run):
    start = partial(subprocess.run, capture_output=True)
    jobs = {k: partial(start, [sys.executable, *line.split()]) for k, line in COMMANDS.items()}
    found, seconds = ratios(jobs, 3), timed(next(iter(jobs.values())))[1]
    yield "Job", "Cost"
    yield from ((title, f"{ratio * seconds:.2f} s") for title, ratio in found.items())
    yield "`analyze`", *run.each(analyzed, ["wav2vec2"]).values()
