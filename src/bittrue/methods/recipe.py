"""`quantize`: prepare, calibrate and improve in one call."""

import inspect
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch.distributed as dist
from torch import nn

from bittrue.calibration.data_pass import is_function
from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import (
    OnNonfinite,
    apply_statistics,
    check_options,
    observe,
)
from bittrue.errors import (
    ON_COMMAND_LINE,
    QuantizationError,
    QuantizationWarning,
    check_choice,
    suggest,
)
from bittrue.methods.adaround.learning import AdaRound
from bittrue.methods.budget import Budget, Goal, Metric, check_budget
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
    Reservoir,
    Sample,
    restorer,
    seeded,
    snapshot,
    split,
    undone_on_error,
    updated,
)
from bittrue.methods.wide_ends import WidenEnds
from bittrue.methods.widening import Widen
from bittrue.model import batches
from bittrue.model.host import with_float64
from bittrue.model.preparation import prepare, require_float_model
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.numerics import ranges
from bittrue.training.guard import is_distributed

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


@dataclass(frozen=True)
class _Resumed:
    """A stream whose first batch has been taken out, and is put back."""

    first: Any
    rest: Iterator[Any]
    length: int | None

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain([self.first], self.rest)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the length is unknown")
        return self.length


def quantize(
    model: nn.Module,
    data: Any,
    *,
    effort: Effort = "default",
    example_inputs: Any = None,
    method: ranges.Method = "auto",
    percentile: float = 99.99,
    on_nonfinite: OnNonfinite = "raise",
    distributed: bool = True,
    progress: bool | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    **prepare_options: Any,
) -> QuantizedModel:
    """Prepare, calibrate and improve a model in one call. `model` is not changed.

    The effort `"fast"` only calibrates. `"default"` and `"best"` then try improvements, and keep
    each one that helps on a held-back part of `data`; `qmodel.improvements` lists them. The first
    batch is the example, unless you give `example_inputs`. The other keywords are those of
    `calibrate` and `prepare`.

    While the model is then too far from float, they give more bits to the tensors that do the harm.
    Widths that you have set are kept. The result is in eval mode, and `qmodel.quality` has the
    verdict. You get a warning if that is poor.

    With `max_drop`, the search goes on, from the widths that you have set, until `metric(model)` is
    at most that far below the float model's. Higher is better. With no `metric`, it counts points
    of agreement with float. If no model meets it, the error gives the best that was reached.
    """
    require_float_model(model)
    check_choice("effort", effort, get_args(Effort))
    check_options(method, percentile, on_nonfinite)
    check_budget(metric, max_drop)
    known = [*inspect.signature(prepare).parameters, *inspect.signature(quantize).parameters]
    if unknown := [key for key in prepare_options if key not in known]:
        raise QuantizationError(
            f"quantize has no option {unknown[0]!r}. {suggest(unknown[0], known)}"
        )
    if example_inputs is None:
        if is_function(data):
            raise QuantizationError(
                "The data is a function, so it gives no example. Pass example_inputs."
            )
        length, stream, end = batches.count(data), batches.iterate(data, "calibration"), object()
        if (first := next(stream, end)) is end:
            raise batches.no_data("calibration")
        data, example_inputs = _Resumed(first, stream, length), batches.example_from(model, first)
    qmodel = prepare(model, example_inputs, **prepare_options).eval()
    reservoir = Reservoir(qmodel, first_only=effort == "fast" and max_drop is None)
    with with_float64(qmodel):
        statistics = observe(qmodel, data, on_nonfinite, distributed, progress, reservoir)
        apply_statistics(qmodel, statistics, method, percentile)
        goal = Goal() if max_drop is None else Budget(qmodel, metric, max_drop)
        free = list(Rung) if goal.is_stated else _left_free(prepare_options)
        ranging = method, percentile, progress
        improve(qmodel, reservoir.samples, statistics, effort, *ranging, free=free, goal=goal)
        if (effort != "fast" or goal.is_stated) and distributed and is_distributed():
            _take_first_ranks(qmodel)
    goal.check()
    if not goal.is_stated:
        _warn_if_poor(qmodel)
    return qmodel


def _left_free(options: dict[str, Any]) -> list[Rung]:
    keys = {Rung.ACTIVATIONS: ["activation_bits"], Rung.WEIGHTS: ["weight_bits", "block_size"]}
    free = [rung for rung in keys if all(options.get(key) is None for key in keys[rung])]
    return free + [Rung.FLOAT] * (len(free) == len(keys))


def _warn_if_poor(qmodel: QuantizedModel) -> None:
    """The command scores its file on more data, and says so itself."""
    if qmodel.quality and not qmodel.quality.good and not ON_COMMAND_LINE.get():
        warnings.warn(
            f"The quantized model is far from the float one: {qmodel.quality.problem}. "
            "bittrue.analyze names the layers that do the harm. Give those more bits or a "
            "block_size, or raise the effort.",
            QuantizationWarning,
            stacklevel=3,
        )


def _take_first_ranks(qmodel: QuantizedModel) -> None:
    state, simulation = {k: value.cpu() for k, value in snapshot(qmodel).items()}, qmodel.simulation
    shared: list[Any] = [state, simulation.setup.options, qmodel.plan]
    shared += qmodel.improvements, qmodel.quality
    dist.broadcast_object_list(shared)
    state, options, plan, *told = shared
    if options != simulation.setup.options:
        simulation.switch(
            simulation.rewritten(qmodel.target, options), qmodel.target, options, plan
        )
    simulation.reformat(qmodel.target, plan)
    qmodel.quantizers.load_state_dict(state)
    qmodel.improvements, qmodel.quality = told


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
) -> None:
    """Try each method of this effort on a calibrated model, and then what is `free` to raise."""
    goal = goal or Goal()
    fitting, held = _hold_back(qmodel, samples := updated(qmodel, samples))
    job = Job(
        qmodel, samples, fitting, statistics, effort == "best", method, percentile, progress, free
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
            judge = Judge(qmodel, held if held and EFFORTS[effort] else samples[-1:])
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
    if not kept:
        restore()
        method.job.statistics, judge.last = statistics, before
    return Improvement(method.name, kept, score, new, detail)
