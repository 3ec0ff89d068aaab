"""`mix_precision`: spending weight bits where they help the outputs most."""

import glob
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

from bittrue.calibration.ranges import apply_statistics
from bittrue.errors import QuantizationError, check_choice
from bittrue.methods.recipe import Effort, improve
from bittrue.methods.samples import Sample, collect, observed, undone_on_error, updated
from bittrue.methods.width_ladder import Ladder, Widths
from bittrue.model.host import needs_float64
from bittrue.model.quantized_model import QuantizedModel, unwrap


@needs_float64
def mix_precision(
    qmodel: QuantizedModel,
    data: Any,
    *,
    average_bits: float | None = None,
    max_bytes: int | None = None,
    metric: Callable[[QuantizedModel], float] | None = None,
    floor: float | None = None,
    widths: Sequence[int] | None = None,
    effort: Effort = "default",
    progress: bool | None = None,
) -> dict[str, Any]:
    """Choose each layer's bit width, quantize `qmodel` afresh with them, and return `overrides`.

    Give one goal: `average_bits` a weight; `max_bytes` of weights in the exported file; or a
    `metric` of the model, higher being better, with its `floor`. `widths` narrows the choice.
    """
    qmodel = unwrap(qmodel, "mix_precision")
    check_choice("effort", effort, get_args(Effort))
    if sum(goal is not None for goal in (average_bits, max_bytes, metric)) != 1 or (
        metric is None
    ) != (floor is None):
        raise QuantizationError(
            "mix_precision needs exactly one goal: average_bits, max_bytes, or metric with floor."
        )
    allowed = qmodel.target.weights.bits
    choices = sorted(set(widths or [bits for bits in allowed if bits <= 8] or allowed))
    if wrong := [bits for bits in choices if bits not in allowed]:
        raise QuantizationError(
            f"The target {qmodel.target.name!r} has no {wrong[0]}-bit weights. Choose from: "
            f"{allowed}."
        )
    with undone_on_error(qmodel):
        samples = collect(qmodel, data, progress)
        search = _Search(qmodel, samples, choices, max_bytes is not None, effort, progress)
        if metric is not None and floor is not None:
            return search.reach(metric, floor)
        total = search.ladder.count
        budget = 8 * max_bytes if max_bytes is not None else (average_bits or 0) * total
        return search.apply(search.within(budget))


class _Search:
    def __init__(
        self,
        qmodel: QuantizedModel,
        samples: list[Sample],
        choices: list[int],
        stored: bool,
        effort: Effort,
        progress: bool | None,
    ) -> None:
        self.qmodel, self.samples, self.effort, self.progress = qmodel, samples, effort, progress
        self.options = qmodel.simulation.setup.options
        self.ladder = Ladder(qmodel, samples, choices, stored, effort != "fast", progress)

    def within(self, budget: float) -> Widths:
        widths = self.ladder.rungs(budget)[-1]
        if (cost := self.ladder.cost(widths)) > budget:
            raise QuantizationError(
                f"The budget is below the smallest model: {math.ceil(cost / 8):,} bytes of "
                f"weights, or {cost / self.ladder.count:.2f} bits each. Raise the budget."
            )
        return widths

    def reach(self, metric: Callable[[QuantizedModel], float], floor: float) -> dict[str, Any]:
        def score(widths: Widths) -> float:
            self.apply(widths)
            training = self.qmodel.training
            try:
                return float(metric(self.qmodel.eval()))
            finally:
                self.qmodel.train(training)

        rungs = self.ladder.rungs()
        low, high = 0, len(rungs) - 1
        if not (best := score(rungs[high])) >= floor:
            raise QuantizationError(
                f"Even the widest weights score {best:.4g}, below the floor {floor:.4g}. The model "
                "is unchanged. Lower the floor, or give the activations more bits."
            )
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if score(rungs[middle]) >= floor else (middle + 1, high)
        return self.apply(rungs[high])

    def apply(self, widths: Widths) -> dict[str, Any]:
        qmodel, overrides = self.qmodel, dict(self.options.overrides)
        # Parents go first, since a later match wins and a name also matches all that it holds.
        named = self.ladder.by_layer(widths)
        for name in sorted(named, key=lambda name: name.count(".")):
            overrides[glob.escape(name)] = overrides.pop(glob.escape(name), {}) | {
                "weight_bits": named[name]
            }
        simulation, options = qmodel.simulation, replace(self.options, overrides=overrides)
        # These widths take the place of any that `quantize` has raised.
        raised = {n: x for n, x in options.raised.items() if x == "float" or "weight_bits" not in x}
        options = replace(options, raised=raised)
        main = simulation.rewritten(qmodel.target, options)
        simulation.switch(main, qmodel.target, options, simulation.planned(options, main.graph))
        apply_statistics(qmodel, statistics := observed(qmodel, self.samples), "auto")
        improve(
            qmodel, updated(qmodel, self.samples), statistics, self.effort, progress=self.progress
        )
        return {
            name: value if value == "float" else dict(value) for name, value in overrides.items()
        }
