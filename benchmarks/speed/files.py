"""The files' latency

These are the scorecard's files, on one sample and one thread, as multiples of the float file's
time. The last column is ONNX Runtime's quantizer with 7-bit weights: the peers' fastest file
that is right on every CPU; its accuracy is not scored. Cells of sizes are in the order of the
columns. An [exact norm or softmax](transformers.md#on-onnx-runtime) takes many nodes where the
peers' take one, and a gated activation takes a depthwise layer more.
"""

from functools import partial
from pathlib import Path

import torch

from benchmarks.common.cards import TOOLS, on_the_cpu
from benchmarks.common.running import feed, ratios, session, timed
from benchmarks.common.tasks import TASKS


def rows(run):
    yield "Model", "MB", "bittrue", "NNCF", "ONNX Runtime's quantizer", "With 7 bits"
    for name, found in run.each(on_the_cpu, TASKS).items():
        files = {tool: Path(found[tool]["file"]) for tool in TOOLS}
        sizes = ", ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files.values())
        beside = files["bittrue"].with_name
        files = {"float": beside("float.onnx"), **files, "7 bits": beside("7-bits.onnx")}
        batch, jobs = torch.load(beside("input.pt"), weights_only=True), {}
        for tool, file in files.items():
            opened = session(file, unsigned=tool in TOOLS[1:])
            jobs[tool] = partial(opened.run, None, feed(opened, batch))
        rounds = min(max(round(0.7 / timed(jobs["float"])[1]), 5), 100)
        _, *others = ratios(jobs, rounds, 2).values()
        yield TASKS[name][0], sizes, *(f"{ratio:.2f}" for ratio in others)
