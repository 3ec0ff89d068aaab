"""Quantizing

This is what the scorecard's files cost to make, each on one thread, with two models at a time.
A pass is the float model's over the same calibration data. The peak is the whole process's, of
which the libraries take about 1 GB.
"""

from benchmarks.common.cards import on_the_cpu
from benchmarks.common.tasks import TASKS


def rows(run):
    yield "Model", "Seconds", "Passes", "Peak GB", "NNCF's seconds", "ONNX Runtime's seconds"
    for name, found in run.each(on_the_cpu, TASKS).items():
        ours, theirs = found["bittrue"], (found[x]["seconds"] for x in ("nncf", "onnxruntime"))
        cells = f"{ours['seconds']:.0f}", f"{ours['passes']:.1f}", f"{ours['peak']:.1f}"
        yield TASKS[name][0], *cells, *(f"{seconds:.0f}" for seconds in theirs)
