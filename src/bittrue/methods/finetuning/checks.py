"""Scoring the deployed model on the held-back batches, and keeping its best state."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from bittrue.methods.budget import Metric, scored
from bittrue.methods.finetuning.objective import Batch, Objective
from bittrue.methods.finetuning.ranks import Ranks
from bittrue.methods.measures import Measures
from bittrue.model.curve import Check
from bittrue.model.quantized_model import QuantizedModel


class States:
    """They wait in a folder, since each is as large as the model."""

    def __init__(self, qmodel: QuantizedModel, folder: Path) -> None:
        self._quantizers, self._folder = qmodel.quantizers, folder

    def store(self, name: str) -> None:
        safetensors.torch.save_file(self._quantizers.state_dict(), self._folder / "new")
        (self._folder / "new").replace(self._folder / name)  # whole, even after Ctrl-C

    def restore(self, name: str) -> None:
        state, own = safetensors.torch.load_file(self._folder / name), self._quantizers
        own.weight_offset = own.weight_offset.new_zeros(0, dtype=state["weight_offset"].dtype)
        own.load_state_dict(state)


def is_better(check: Check, than: Check) -> bool:
    def rank(x: Check) -> list[float]:
        return [-math.inf if math.isnan(n) else n for n in (x.metric or 0.0, -x.loss)]

    return rank(check) > rank(than)


class Checker:
    def __init__(
        self,
        qmodel: QuantizedModel,
        objective: Objective,
        held: Iterable[Batch],
        metric: Metric | None,
        ranks: Ranks,
    ) -> None:
        self._qmodel, self._objective, self._metric, self._ranks = qmodel, objective, metric, ranks
        self.held: list[Batch] = []
        self.faults: set[str] = set()  # for which batches were dropped
        self.first = Measures()  # of the model as it was given
        for batch in held:
            expected = objective.expected(batch)
            if any(
                isinstance(x, Tensor) and x.isnan().any() for x in batch.call.tensors + expected
            ):
                self.faults.add("holds or makes NaN")
                continue
            actual = self._deployed(batch)
            for measures in objective.measures, self.first:
                objective.note(measures, batch, expected, actual)
            self.held.append(batch)
        sound = [batch for batch in self.held if math.isfinite(self._loss(batch))]
        if len(sound) < len(self.held):
            self.faults.add("has a loss that is NaN or infinite")
        self.held = sound

    def _deployed(self, batch: Batch) -> list[Any]:
        return self._qmodel.simulation.interpreter(batch.sample.graph).run(batch.sample.inputs)

    def _loss(self, batch: Batch, measures: Measures | None = None) -> float:
        expected, actual = self._objective.expected(batch), self._deployed(batch)
        if measures:
            self._objective.note(measures, batch, expected, actual)
        return float(self._objective(batch, expected, actual))

    def __call__(self, step: int, measures: Measures | None = None) -> Check:
        total = sum(self._loss(batch, measures) * batch.sample.rows for batch in self.held)
        value = scored(self._metric, self._qmodel, "quantized") if self._metric else 0.0
        self._qmodel.eval().simulation.take_deployment()  # which is as large as the weights
        loss, value = self._ranks.mean([total / sum(x.sample.rows for x in self.held), value])
        check = Check(step, loss, value, kept=True)
        return check if self._metric else replace(check, metric=None)
