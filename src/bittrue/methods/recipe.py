"""`quantize`: prepare, calibrate and improve in one call."""

import inspect
import itertools
import warnings
from collections.abc import Iterator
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
from bittrue.errors import QuantizationError, QuantizationWarning, check_choice, suggest
from bittrue.methods.cross_layer_equalization import Equalize
from bittrue.methods.judging import Judge, warn_if_far
from bittrue.methods.method import Job, Method
from bittrue.methods.range_tuning import LeaveRoom, TuneRanges
from bittrue.methods.reconstruction import AdaRound, CorrectBias, RoundWeights
from bittrue.methods.samples import (
    Reservoir,
    Sample,
    restorer,
    snapshot,
    split,
    undone_on_error,
)
from bittrue.methods.widening import Widen
from bittrue.model import batches
from bittrue.model.host import with_float64
from bittrue.model.preparation import prepare, require_float_model
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.numerics import ranges
from bittrue.training.guard import is_distributed

Effort = Literal["fast", "default", "best"]
_RANGES = Widen, Equalize, LeaveRoom, TuneRanges
EFFORTS: dict[Effort, tuple[type[Method], ...]] = {
    "fast": (),
    "default": (*_RANGES, RoundWeights, CorrectBias),
    "best": (*_RANGES, RoundWeights, AdaRound, CorrectBias),
}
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
    **prepare_options: Any,
) -> QuantizedModel:
    """Prepare, calibrate and improve a model in one call. `model` is not changed.

    The effort `"fast"` only calibrates. `"default"` and `"best"` then try improvements, and keep
    each one that helps on a held-back part of `data`; `qmodel.improvements` lists them. The first
    batch is the example, unless you give `example_inputs`. The other keywords are those of
    `calibrate` and `prepare`.

    The result is in eval mode. You get a warning if, on a few samples, its outputs have an SQNR
    under 10 dB, or a language model's are a KL divergence of over 0.3 from float.
    """
    require_float_model(model)
    check_choice("effort", effort, get_args(Effort))
    check_options(method, percentile, on_nonfinite)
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
    reservoir = Reservoir(qmodel, first_only=effort == "fast")
    with with_float64(qmodel):
        statistics = observe(qmodel, data, on_nonfinite, distributed, progress, reservoir)
        apply_statistics(qmodel, statistics, method, percentile)
        improve(qmodel, reservoir.samples, statistics, effort, method, percentile, progress)
        if effort != "fast" and distributed and is_distributed():
            _take_first_ranks(qmodel)
        warn_if_far(qmodel, reservoir.samples[-1:])
    return qmodel


def _take_first_ranks(qmodel: QuantizedModel) -> None:
    state = {key: value.cpu() for key, value in snapshot(qmodel).items()}
    shared: list[Any] = [state, qmodel.improvements, qmodel.plan]
    dist.broadcast_object_list(shared)
    qmodel.simulation.reformat(qmodel.target, shared[2])
    qmodel.quantizers.load_state_dict(shared[0])
    qmodel.improvements = shared[1]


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
) -> None:
    """Try each method of this effort on a calibrated model."""
    fitting, held = _hold_back(qmodel, samples)
    job = Job(qmodel, samples, fitting, statistics, effort == "best", method, percentile, progress)
    # Tokens that are scaled as they run leave no range to tune, and 8-bit weights little to gain.
    if qmodel.simulation.graph.is_language and qmodel.plan.scales_tokens:
        worth_it = job.is_thorough or job.has_narrow_weights
    else:
        worth_it = bool(qmodel.plan.grids)
    if not (EFFORTS[effort] and worth_it):
        return
    if not held:
        warnings.warn(
            "The data is one sample, or one batch that the model does not take in parts, so no "
            "improvement could be judged and none was tried. Give more data.",
            QuantizationWarning,
            stacklevel=3,
        )
        return
    with undone_on_error(qmodel):
        judge = Judge(qmodel, held)
        score = judge()
        for kind in EFFORTS[effort]:
            if (each := kind(job)).applies():
                job.tried.append(found := _attempt(each, judge, score))
                score = found.after if found.kept else score
        qmodel.improvements = tuple(job.tried)


def _attempt(method: Method, judge: Judge, score: float) -> Improvement:
    restore, statistics = restorer(method.qmodel), method.job.statistics
    method.run()
    kept = (new := judge()) > score or not method.is_judged
    if not kept and new > score - _NARROW_LOSS_DB and method.may_appeal():
        redo, with_change = restorer(method.qmodel), judge.with_float_weights()
        restore()
        kept = with_change > judge.with_float_weights()
        redo()
    if not kept:
        restore()
        method.job.statistics = statistics
    return Improvement(method.name, kept, score, new)
