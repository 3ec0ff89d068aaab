"""Each task's own metric on the exported file, beside NNCF's and ONNX Runtime's quantizers.

    python benchmarks/scorecard.py DATA [TASK ...] [--jobs 2]

bittrue gets no option but the target. Each peer is run with several settings, and the one that
scores best is shown. The interval is a paired bootstrap's 95%. Every run has one thread, and the
latencies are measured at the end, one file at a time.
"""

import argparse
import json
import multiprocessing
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import scorecard_files
import scorecard_peers
import scorecard_tiny
import torch
from tasks import TASKS

import bittrue as bt
from bittrue.capture.structure import flatten
from bittrue.terminal import table
from bittrue.verification.runner import Runner

DEVICES = {
    "mobilenetv3": ["litert", "qualcomm-htp", "ethos-u55", "litert-micro"],
    "efficientnet_b0": ["tidl-tda4vm", "vitis-dpu"],
    "yolov5n": ["litert", "qualcomm-htp"],
}
LOWER_IS_BETTER = {"word errors", "mean error"}
RESAMPLES = 200
OTHERS = scorecard_tiny, scorecard_files  # which have tables of their own


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options)


def feed(opened, batch):
    names = [x.name for x in opened.get_inputs()]
    return {n: (batch[n] if isinstance(batch, dict) else batch).numpy() for n in names}


def through_file(path, batches):
    opened = session(path)
    return [torch.from_numpy(opened.run(None, feed(opened, x))[0]) for x in batches]


@torch.no_grad()
def through_module(model, batches):
    return [flatten(model(**x) if isinstance(x, dict) else model(x))[0][0] for x in batches]


def through_runtime(qmodel, path, batches):
    runner = Runner(qmodel, path)
    calls = qmodel.simulation.calls(batches, "Batch")
    return [torch.cat([piece.outputs[0] for piece in runner.pieces(call)]) for call in calls]


class Card:
    """The rows of one task."""

    def __init__(self, name, data, folder):
        self.metric, self.count, make = TASKS[name]
        self.name, self.task, self.folder = name, make(data), folder / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.float_file = scorecard_peers.float_file(self.task, self.folder / "float.onnx")
        self.expected = through_file(self.float_file, self.task.evaluation)
        self.float = self.task.scorer(self.expected)
        picks = np.random.default_rng(0).integers(self.count, size=(RESAMPLES, self.count))
        self.picks = picks[: RESAMPLES // 5] if self.metric == "mAP" else picks
        self.resampled = np.array(list(map(self.float, self.picks)))
        batch = self.task.evaluation[len(self.task.evaluation) // 2]
        first = {k: x[:1] for k, x in batch.items()} if isinstance(batch, dict) else batch[:1]
        torch.save(first, self.folder / "input.pt")

    def row(self, tool, target, outputs, path, seconds, more=""):
        scores, everything = self.task.scorer(outputs), np.arange(self.count)
        changes = np.array(list(map(scores, self.picks))) - self.resampled
        return {
            "task": self.name,
            "metric": self.metric,
            "tool": tool,
            "target": target,
            "float": self.float(everything),
            "score": scores(everything),
            "interval": np.quantile(changes, [0.025, 0.975]).tolist(),
            "megabytes": path.stat().st_size / 1e6,
            "seconds": seconds,
            "file": str(path),
            "note": "; ".join(filter(None, [more, self.task.note(self.expected, outputs)])),
        }

    def ours(self, target, effort="default"):
        task, start = self.task, time.perf_counter()
        shapes = task.shapes if target == "onnxruntime" else None
        qmodel = bt.quantize(
            task.model, task.calibration, target=target, effort=effort, dynamic_shapes=shapes
        )
        seconds, abilities = time.perf_counter() - start, qmodel.target.abilities
        path = bt.export(qmodel, self.folder / f"{target}-{effort}{abilities.suffix}")
        if target == "onnxruntime":
            outputs, way = through_file(path, task.evaluation), ""
        elif abilities.runtime:
            outputs, way = through_runtime(qmodel, path, task.evaluation), ""
        else:
            outputs, way = through_module(qmodel, task.evaluation), "through eval(); "
        steps = [x.name for x in qmodel.improvements if x.kept and x.detail]
        more = f"{way}{'good' if qmodel.quality.good else 'poor'}, {', '.join(steps) or 'plain'}"
        tool = "bittrue" + f", {effort}" * (effort != "default")
        return self.row(tool, target, outputs, path, seconds, more)

    def peer(self, tool):
        rows = []
        for setting, quantize in scorecard_peers.settings(tool, self.task).items():
            path, start = self.folder / f"{tool}-{setting}.onnx", time.perf_counter()
            quantize(self.float_file, path)
            seconds = time.perf_counter() - start
            outputs = through_file(path, self.task.evaluation)
            rows.append(self.row(tool, "onnxruntime", outputs, path, seconds, setting))
        return (min if self.metric in LOWER_IS_BETTER else max)(rows, key=lambda x: x["score"])


def rows_of(name, data, folder, tools, targets):
    """A row that the folder has already is not made again."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    card, rows = None, []
    wanted = [("bittrue", target, "default") for target in ["onnxruntime", *DEVICES.get(name, [])]]
    wanted += [("bittrue", "onnxruntime", "fast")] * (name == "wav2vec2")
    wanted += [(tool, "onnxruntime", "") for tool in scorecard_peers.TOOLS]
    for tool, target, effort in wanted:
        record = folder / name / f"{tool}-{target}-{effort}.json"
        if not record.exists() and tool in tools and target in (targets or [target]):
            card = card or Card(name, data, folder)
            row = card.ours(target, effort) if tool == "bittrue" else card.peer(tool)
            record.write_text(json.dumps(row))
        rows += [json.loads(record.read_text())] if record.exists() else []
    return rows


def latency_over_float(path):
    """The ratio of two medians, from runs that alternate."""
    batch = torch.load(path.with_name("input.pt"), weights_only=True)
    sessions, times = [session(path), session(path.with_name("float.onnx"))], [[], []]
    while len(times[0]) < 5 or (len(times[0]) < 100 and sum(map(sum, times)) < 1.5):
        for opened, taken in zip(sessions, times, strict=True):
            inputs, start = feed(opened, batch), time.perf_counter()
            opened.run(None, inputs)
            taken.append(time.perf_counter() - start)
    return statistics.median(times[0][1:]) / statistics.median(times[1][1:])


def cells(row):
    digits = 3 if row["metric"] == "mean error" else 2 if row["metric"] == "PSNR" else 1
    low, high = (f"{x:+.{digits}f}" for x in row["interval"])
    on_cpu = row["target"] == "onnxruntime"
    return (
        *(row[key] for key in ("task", "tool", "target", "metric")),
        *(f"{row[key]:.{digits}f}" for key in ("float", "score")),
        f"{low} to {high}",
        f"{row['megabytes']:.1f}",
        f"{latency_over_float(Path(row['file'])):.2f}" if on_cpu else "",
        f"{row['seconds']:.0f}",
        row["note"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, *(x for m in OTHERS for x in m.TASKS)])
    parser.add_argument("--tools", nargs="+", default=["bittrue", *scorecard_peers.TOOLS])
    parser.add_argument("--targets", nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("out/scorecard"))
    given = parser.parse_args()
    for module in OTHERS:
        if names := [name for name in given.tasks if name in module.TASKS]:
            module.show(names, given.data, given.out)
    if not (names := [name for name in given.tasks if name in TASKS]):
        return
    work = partial(
        rows_of, data=given.data, folder=given.out, tools=given.tools, targets=given.targets
    )
    with multiprocessing.get_context("spawn").Pool(given.jobs, maxtasksperchild=1) as pool:
        rows = [row for found in pool.map(work, names, chunksize=1) for row in found]
    header = "task", "tool", "target", "metric", "float", "file", "change", "MB", "latency", "s", ""
    print(table([header, *map(cells, rows)]))


if __name__ == "__main__":
    main()
