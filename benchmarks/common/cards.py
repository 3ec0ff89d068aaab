"""Quantizing a task's model with one tool, and scoring the file by the task's own metric."""

from functools import cached_property, partial

import numpy as np
import torch

import bittrue as bt
from benchmarks.common import quantizers
from benchmarks.common.outputs import through_file, through_module
from benchmarks.common.running import gigabytes, interval, resamples, timed
from benchmarks.common.tasks import TASKS
from bittrue.verification.runner import Runner

TOOLS = "bittrue", *quantizers.TOOLS
_LOWER_IS_BETTER = {"word error rate", "mean error"}
_DIGITS = {"mean error": 3, "PSNR": 2}


def through_runtime(qmodel, path, batches):
    runner, calls = Runner(qmodel, path), qmodel.simulation.calls(batches, "Batch")
    return [torch.cat([piece.outputs[0] for piece in runner.pieces(call)]) for call in calls]


class Card:
    def __init__(self, run, name):
        _, self._metric, self._count, make = TASKS[name]
        self.task, self.folder = make(run.data), run.folder("files", name)

    @cached_property
    def float_file(self):
        return quantizers.float_file(self.task, self.folder / "float.onnx")

    @cached_property
    def _float(self):
        """Float's outputs, its score, and its scores on resampled data."""
        expected = through_module(self.task.model, self.task.evaluation)
        scores = self.task.scorer(expected)
        return expected, scores(np.arange(self._count)), np.array(list(map(scores, self._picks)))

    @property
    def _picks(self):
        return resamples(self._count)[:: 5 if self._metric == "mAP" else 1]

    def _scored(self, outputs):
        (expected, before, resampled), scores = self._float, self.task.scorer(outputs)
        digits = _DIGITS.get(self._metric, 1)
        return {
            "float": f"{before:.{digits}f}",
            "score": f"{scores(np.arange(self._count)):.{digits}f}",
            "change": interval(np.array(list(map(scores, self._picks))) - resampled, digits),
            "note": self.task.note(expected, outputs),
        }

    def ours(self, target="onnxruntime", effort="default"):
        task, shapes = self.task, self.task.shapes if target == "onnxruntime" else None
        through_module(task.model, task.calibration[:1])
        one_pass = timed(lambda: len(through_module(task.model, task.calibration)))[1]
        options = {"target": target, "effort": effort, "dynamic_shapes": shapes}
        qmodel, seconds = timed(partial(bt.quantize, task.model, task.calibration, **options))
        cost = {"seconds": seconds, "passes": seconds / one_pass, "peak": gigabytes()}
        abilities = qmodel.target.abilities
        path = bt.export(qmodel, self.folder / f"{target}-{effort}{abilities.suffix}")
        if target == "onnxruntime":
            outputs = through_file(path, task.evaluation)
        elif abilities.runtime:
            outputs = through_runtime(qmodel, path, task.evaluation)
        else:
            outputs = through_module(qmodel, task.evaluation)
        return self._scored(outputs) | cost | {"file": str(path)}

    def peer(self, tool):
        """At the setting that scores best."""
        rows = []
        for setting, quantize in quantizers.settings(tool, self.task).items():
            path = self.folder / f"{tool}-{setting}.onnx"
            seconds = timed(partial(quantize, self.float_file, path))[1]
            outputs = through_file(path, self.task.evaluation, unsigned=True)
            rows.append(self._scored(outputs) | {"seconds": seconds, "file": str(path)})
        best = min if self._metric in _LOWER_IS_BETTER else max
        return best(rows, key=lambda row: float(row["score"]))


def on_the_cpu(run, name):
    """By tool. Ours comes first, so that the peak of memory is its own."""
    card = Card(run, name)
    found = {"bittrue": card.ours()}
    found |= {"fast": card.ours(effort="fast")} if name == "wav2vec2" else {}
    found |= {tool: card.peer(tool) for tool in quantizers.TOOLS}
    quantizers.with_7_bits(card.task, card.float_file, card.folder / "7-bits.onnx")
    batch = card.task.evaluation[len(card.task.evaluation) // 2]
    first = {k: x[:1] for k, x in batch.items()} if isinstance(batch, dict) else batch[:1].clone()
    torch.save(first, card.folder / "input.pt")
    return found
