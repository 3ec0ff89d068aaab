"""The closed loop: while the model is too far from float, it takes the cheapest next step."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import set_weight_clips
from bittrue.errors import and_more
from bittrue.methods.budget import Goal
from bittrue.methods.judging import Judge
from bittrue.methods.method import Job
from bittrue.methods.reconstruction import QUICK, reconstruct
from bittrue.methods.remedies import Remedies, Remedy, Rung
from bittrue.methods.samples import Sample, changed, judged, observed, restorer, thinned
from bittrue.model.encodings.replanning import replan
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.numerics.ranges import choose_range
from bittrue.planning import Options

_SPARE_DB = 1.5  # since the prediction is rough
_LEAST_PREDICTED_DB, _LEAST_GAIN_DB = 1.0, 0.3
_LEAST_SHARE = 0.02  # of the noise, that a remedy must remove
_FEW_LAYERS, _FEW_SHARE = 3, 0.25  # that may be left in float: without a budget, and with one
_LEFT_BY_FLOAT = 0.25
_HEADROOM = 0.15  # of the span, on each side
WHAT = {
    Rung.ACTIVATIONS: "more activation bits",
    Rung.WEIGHTS: "more weight bits",
    Rung.FLOAT: "float",
}


def change_options(qmodel: QuantizedModel, options: Options, samples: list[Sample]) -> Statistics:
    """Plan again. Ranges stay as they were set, but a wider grid no longer clips."""
    before = qmodel.plan
    replan(qmodel.simulation, options)
    plan, ranges = qmodel.plan, qmodel.quantizers.current_ranges().tolist()
    statistics = observed(qmodel, samples)
    for index, (key, grid) in enumerate(plan.grids.items()):
        old, histogram = before.grids.get(key), statistics.histograms[key]
        if grid.scaling and plan.scalings[grid.scaling].smoothed and any(ranges[index]):
            continue
        if grid.format.bits > max(old.format.bits if old else 8, 8):
            room = _HEADROOM * (histogram.high - histogram.low) * (grid.format.bits > 12)
            low, high = choose_range(histogram, grid.format, "minmax")
            low, high = low and low - room, high and high + room
            ranges[index] = max(low, grid.held_window[0]), min(high, grid.held_window[1])
        elif not any(ranges[index]) or (old and old.format != grid.format):
            ranges[index] = choose_range(histogram, grid.format, "auto", window=grid.held_window)
    qmodel.quantizers.set_ranges(ranges)
    if not len(qmodel.quantizers.weight_offset):
        set_weight_clips(qmodel, "auto")
    return statistics


def override(
    qmodel: QuantizedModel, changes: Iterable[tuple[str, Any]], samples: list[Sample]
) -> Statistics:
    """Add these, by node, to what `quantize` has overridden so far."""
    raised = dict((options := qmodel.simulation.setup.options).raised)
    for name, change in changes:
        old = raised.get(name, {})
        raised[name] = "float" if "float" in (old, change) else old | change
    return change_options(qmodel, replace(options, raised=raised), samples)


def take(job: Job, remedies: Collection[Remedy]) -> None:
    changes = (pair for remedy in remedies for pair in remedy.changes.items())
    job.statistics = override(job.qmodel, changes, job.samples)


@dataclass
class _Choice:
    harm: dict[tuple[str, str], float]  # that is left
    paid: dict[str, float]
    remedies: list[Remedy] = field(default_factory=list)

    def gain(self, remedy: Remedy) -> float:
        return sum(self.harm.get(key, 0.0) for key in remedy.removes) * (1 - remedy.left)

    def cost(self, remedy: Remedy) -> float:
        return sum(max(cost - self.paid.get(name, 0.0), 0.0) for name, cost in remedy.costs.items())

    def add(self, remedy: Remedy) -> None:
        self.remedies.append(remedy)
        self.harm = self.harm | {key: self.harm.get(key, 0) * remedy.left for key in remedy.removes}
        self.paid = self.paid | {n: max(c, self.paid.get(n, 0.0)) for n, c in remedy.costs.items()}


class Loop:
    def __init__(self, job: Job, judge: Judge, goal: Goal) -> None:
        self._job, self._judge, self._goal = job, judge, goal
        self._paid: dict[str, float] = {}
        self._refused: set[tuple[Rung, str]] = set()
        self._work = self._room = 0.0

    def run(self) -> None:
        for _ in range(self._goal.rounds):
            if (needed := self._goal.shortfall(self._judge)) <= 0:
                return
            if not (choice := self._chosen(needed + _SPARE_DB)):
                return
            self._job.tried.append(self._attempt(choice))
        self._goal.shortfall(self._judge)

    def _harm(self, remedies: Remedies) -> dict[tuple[str, str], float]:
        job, poor = self._job, {name for name, margin in self._judge.margins.items() if margin < 0}

        def only_poor(graph: Any) -> Any:
            pairs = zip((graph := judged(graph)).output_names, graph.outputs, strict=True)
            kept = {name: node for name, node in pairs if name in poor}
            return graph.returning(kept) if kept else graph

        samples = changed(thinned(job.qmodel, job.fitting, 4), only_poor)
        return remedies.harm(samples, job.rounds_weights, job.progress)

    def _chosen(self, needed: float) -> _Choice | None:
        """A few harmful tensors; or else many small ones, unless the model is good already."""
        job, is_bound = self._job, self._goal.is_stated
        remedies = Remedies(job.qmodel, overrules=is_bound)
        offered = {rung: remedies.on(rung) for rung in Rung if rung in job.free}
        if will_do := not is_bound and self._judge.quality.good:
            offered.pop(Rung.FLOAT, None)
        if not any(offered.values()):
            return None
        self._work, self._room = (
            self._work or remedies.costs.work,
            self._room or remedies.costs.room,
        )
        harm = self._harm(remedies)
        if (choice := self._cheapest(offered, harm, needed, _LEAST_SHARE)) or will_do:
            return choice
        # Small remedies cost much for what they gain, so they only seek a good verdict.
        poor = [x.least - x.sqnr for x in self._judge.quality.outputs if not x.good]
        if not is_bound and min(poor) > 0:
            needed = min(needed, max(poor) + _SPARE_DB)
        return self._cheapest(offered, harm, needed, 0.25 / max(len(harm), 1))

    def _cheapest(
        self,
        offered: dict[Rung, list[Remedy]],
        harm: dict[tuple[str, str], float],
        needed: float,
        share: float,
    ) -> _Choice | None:
        """Each rung in turn gives what gains most for its cost, until the noise should do."""
        job, is_bound, choice = self._job, self._goal.is_stated, _Choice(harm, self._paid)
        total, layers = sum(choice.harm.values()), job.qmodel.plan.layers
        wanted = total * 10 ** (-needed / 10)
        most = math.inf if is_bound else self._room
        floated = sum(x == "float" for x in job.qmodel.simulation.setup.options.raised.values())
        few = int(_FEW_SHARE * len(layers)) if is_bound else 0
        few = min(max(few, _FEW_LAYERS), len(layers) - 1) - floated
        for rung, left in offered.items():
            left = [x for x in left if (rung, x.name) not in self._refused]
            trial = replace(choice, remedies=[*choice.remedies])
            while (noise := sum(trial.harm.values())) > wanted:
                room = most - sum(trial.paid.values())
                left = [x for x in left if trial.cost(x) <= room and trial.gain(x) > share * noise]
                if not left or (
                    rung is Rung.FLOAT and len(trial.remedies) - len(choice.remedies) >= few
                ):
                    break
                trial.add(
                    max(left, key=lambda x: trial.gain(x) / (trial.cost(x) + 1e-3 * self._work))
                )
            # Float is only worth its price where a few layers make most of the noise.
            settles = noise <= max(wanted, _LEFT_BY_FLOAT * sum(choice.harm.values()))
            if rung is not Rung.FLOAT or is_bound or settles:
                choice = trial
        least = min(_LEAST_PREDICTED_DB, needed - _SPARE_DB)
        helps = choice.remedies and sum(choice.harm.values()) < total * 10 ** (-least / 10)
        return choice if helps else None

    def _attempt(self, choice: _Choice) -> Improvement:
        job, judge = self._job, self._judge
        restore, statistics, before = restorer(job.qmodel), job.statistics, judge.last
        margin = judge.margin
        take(job, choice.remedies)
        if job.rounds_weights:
            reconstruct(job.qmodel, job.fitting, QUICK, job.progress)
        judge.measure()
        scores = judge.score(before), judge.score(judge.last)
        gain = max(judge.margin - margin, scores[1] - scores[0])
        kept = (gain > _LEAST_GAIN_DB or margin < 0 <= judge.margin) and job.fits()
        rungs = {rung: [x.name for x in choice.remedies if x.rung is rung] for rung in Rung}
        detail = ", ".join(f"{WHAT[rung]} for {and_more(x)}" for rung, x in rungs.items() if x)
        added = (sum(choice.paid.values()) - sum(self._paid.values())) / self._work
        if kept:
            self._paid = choice.paid
        else:
            restore()
            job.statistics, judge.last = statistics, before
            self._refused.update((x.rung, x.name) for x in choice.remedies)
        name = [rung.value for rung, names in rungs.items() if names][-1]
        return Improvement(name, kept, *scores, f"{detail}; about {added:.0%} more time")
