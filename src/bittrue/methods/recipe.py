"""The methods of each effort, which improve a calibrated model."""

import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Literal

from bittrue.calibration.observation import Statistics
from bittrue.errors import (
    QuantizationError,
    QuantizationWarning,
)
from bittrue.methods.adaround.learning import AdaRound
from bittrue.methods.budget import Goal
from bittrue.methods.cross_layer_equalization import Equalize
from bittrue.methods.escalation import Loop
from bittrue.methods.input_smoothing import SmoothInputs
from bittrue.methods.judging import Judge
from bittrue.methods.method import Job, Method
from bittrue.methods.range_tuning import LeaveRoom, TuneAndRound, TuneRanges
from bittrue.methods.reconstruction import CorrectBias, RefineWeights, RoundWeights
from bittrue.methods.remedies import Rung
from bittrue.methods.rotation import Rotate
from bittrue.methods.samples import (
    Sample,
    last_few,
    restorer,
    seeded,
    split,
    undone_on_error,
    updated,
)
from bittrue.methods.wide_ends import WidenEnds
from bittrue.methods.widening import Widen
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.numerics import ranges

Effort = Literal["fast", "default", "best"]
_RANGES = WidenEnds, SmoothInputs, Rotate, Widen, Equalize, LeaveRoom, TuneRanges
EFFORTS: dict[Effort, tuple[type[Method], ...]] = {
    "fast": (),
    "default": (*_RANGES, RoundWeights, TuneAndRound, CorrectBias),
    "best": (*_RANGES, RoundWeights, TuneAndRound, RefineWeights, CorrectBias),
}
# These follow the closed loop, whose new widths would make them void.
LAST: dict[Effort, tuple[type[Method], ...]] = {"best": (AdaRound,)}
_NARROW_LOSS_DB = 1.0


def _hold_back(qmodel: QuantizedModel, samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    samples = samples if samples[1:] else [part for s in samples for part in split(qmodel, s)]
    held = range(len(samples) - 1, 0, -6)
    return [s for i, s in enumerate(samples) if i not in held], [samples[i] for i in held]


def improve(
    qmodel: QuantizedModel,
    samples: list[Sample],
    statistics: Statistics,
    effort: Effort,
    method: ranges.Method = "auto",
    percentile: float = 99.99,
    progress: bool | None = None,
    free: Collection[Rung] = (),
    goal: Goal | None = None,
    fits: Callable[[], bool] = lambda: True,
) -> None:
    """Try each method of this effort on a calibrated model, and then what is `free` to raise."""
    goal = goal or Goal()
    fitting, held = _hold_back(qmodel, samples := updated(qmodel, samples))
    job = Job(
        qmodel,
        samples,
        fitting,
        statistics,
        effort == "best",
        method,
        percentile,
        progress,
        free,
        fits,
    )
    # Tokens that are scaled as they run leave no range to tune, and 8-bit weights little to gain.
    if qmodel.simulation.graph.is_language and qmodel.plan.scales_tokens:
        worth_it = job.is_thorough or job.has_narrow_weights
    else:
        worth_it = bool(qmodel.plan.grids)
    methods = EFFORTS[effort] if worth_it else ()
    if methods and not held:
        warnings.warn(
            "The data is one sample, or one batch that the model does not take in parts, so no "
            "improvement could be judged and none was tried. Give more data.",
            QuantizationWarning,
            stacklevel=3,
        )
    job.rounds_weights = bool(methods and held)
    if not (job.rounds_weights or goal.is_stated):
        # A model that cannot be deployed says why when it is first run.
        with suppress(QuantizationError), seeded(qmodel):
            judge = Judge(qmodel, held if held and EFFORTS[effort] else last_few(samples))
            judge.measure()
            qmodel.quality = judge.quality
        return
    with undone_on_error(qmodel):
        judge = job.judge = Judge(qmodel, held or samples)
        score = judge()
        goal.require_a_count(judge)
        _attempt_each(methods if held else (), job, judge, score)
        Loop(job, judge, goal).run()
        # A metric that is met already could be lost by what the judge takes for a gain.
        if effort in LAST and job.rounds_weights and not goal.is_met:
            _attempt_each(LAST[effort], job, judge, judge.score(judge.last))
            goal.shortfall(judge)
        qmodel.improvements, qmodel.quality = tuple(job.tried), judge.quality


def _attempt_each(kinds: Iterable[type[Method]], job: Job, judge: Judge, score: float) -> None:
    for kind in kinds:
        if (method := kind(job)).applies():
            job.tried.append(found := _attempt(method, judge, score))
            score = found.after if found.kept else score


def _attempt(method: Method, judge: Judge, score: float) -> Improvement:
    restore, statistics, before = restorer(method.qmodel), method.job.statistics, judge.last
    plan = method.qmodel.plan
    method.run()
    detail = method.detail
    kept = (new := judge()) > score or not method.is_judged
    if not kept and method.may_appeal() and before.each:
        kept = judge.score(judge.last, unbiased=True) > judge.score(before, unbiased=True)
    if not kept and new > score - _NARROW_LOSS_DB and method.may_appeal():
        redo, with_change = restorer(method.qmodel), judge.with_float_weights()
        restore()
        kept = with_change > judge.with_float_weights()
        redo()
    if not (kept := kept and (method.qmodel.plan == plan or method.job.fits())):
        restore()
        method.job.statistics, judge.last = statistics, before
    return Improvement(method.name, kept, score, new, detail)
