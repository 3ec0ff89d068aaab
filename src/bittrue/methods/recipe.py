"""`quantize`: prepare, calibrate and improve in one call."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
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
    scaled_range,
)
from bittrue.errors import QuantizationError, QuantizationWarning, check_choice, suggest
from bittrue.methods.cross_layer_equalization import equalize_on
from bittrue.methods.halves import smoothed_grids
from bittrue.methods.judging import Judge, warn_if_far
from bittrue.methods.range_tuning import tuned_ranges
from bittrue.methods.reconstruction import QUICK, THOROUGH, reconstruct
from bittrue.methods.samples import (
    Reservoir,
    Sample,
    restorer,
    snapshot,
    split,
    thinned,
    undone_on_error,
)
from bittrue.methods.widening import grids_to_widen
from bittrue.model import batches
from bittrue.model.host import with_float64
from bittrue.model.preparation import prepare, require_float_model
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.numerics.ranges import Method
from bittrue.training.guard import is_distributed

Effort = Literal["fast", "default", "best"]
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
    method: Method = "auto",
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
    method: Method = "auto",
    percentile: float = 99.99,
    progress: bool | None = None,
) -> None:
    """Try each method of this effort on a calibrated model."""
    fitting, held = _hold_back(qmodel, samples)
    simulation, plan = qmodel.simulation, qmodel.plan
    # Tokens that are scaled as they run leave no range to tune, and 8-bit weights little to gain.
    by_token = simulation.graph.is_per_token
    narrow = any(weight.format.bits < 8 for weight in plan.weights.values())
    if effort == "fast" or not (plan.grids or by_token):
        return
    if by_token and effort == "default" and not narrow:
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
        score, tried = judge(), []

        def attempt(
            name: str, change: Callable[[], None], appeal: Callable[[], float] | None = None
        ) -> bool:
            """A change that loses narrowly is still kept if it raises the score of `appeal`."""
            nonlocal score
            restore = restorer(qmodel)
            change()
            kept = (new := judge()) > score
            if appeal and not kept and new > score - _NARROW_LOSS_DB:
                redo, with_change = restorer(qmodel), appeal()
                restore()
                kept = with_change > appeal()
                redo()
            tried.append(Improvement(name, kept, score, new))
            if kept:
                score = new
            else:
                restore()
            return kept

        # The weights' noise, most of which rounding removes later, can hide what a change gains.
        appeal = None if narrow else judge.with_float_weights

        def widen() -> None:
            simulation.widen(wide)
            apply_statistics(qmodel, statistics, method, percentile)

        if wide := [] if by_token else grids_to_widen(qmodel, fitting, progress):
            attempt("widen", widen, appeal)

        rescaled: list[Statistics] = []

        def some(every: list[Sample]) -> list[Sample]:
            return every if effort == "best" else thinned(qmodel, every, 3)

        def equalize() -> None:
            # With "auto", tuning has the last word on these ranges.
            seen = some(samples) if method == "auto" else samples
            rescaled.append(equalize_on(qmodel, some(fitting), seen, progress))
            # Only a share of the data was kept, so the tensors that did not change keep their own.
            for key, grid in qmodel.plan.grids.items():
                if grid.scaling is None:
                    rescaled[0].histograms[key] = statistics.histograms[key]
                elif len(seen) < len(samples) and (
                    factors := qmodel.quantizers.factors(grid.scaling)
                ):
                    low, high = scaled_range(statistics.channels[grid.scaling], *factors)
                    rescaled[0].histograms[key] = replace(
                        rescaled[0].histograms[key], low=low, high=high
                    )
            rescaled[0].channels = statistics.channels
            apply_statistics(qmodel, rescaled[0], method, percentile)

        scalable = any(not scaling.smoothed for scaling in qmodel.plan.scalings.values())
        if scalable and attempt("equalize", equalize, appeal):
            statistics = rescaled[0]
        if method == "auto" and not by_token:
            tuned, quantizers = (
                tuned_ranges(qmodel, fitting, statistics, progress),
                qmodel.quantizers,
            )
            # The judge's samples have set the smoothing too, so it cannot see what these gain.
            if rows := [quantizers.grid_index[key] for key in smoothed_grids(qmodel)]:
                quantizers.ranges[rows] = tuned[rows]
                tried.append(Improvement("leave_room", True, score, score := judge()))
            tune = partial(quantizers.set_ranges, tuned.tolist())
            attempt("tune_ranges", tune, judge.with_float_weights)
        rounded = attempt("round_weights", lambda: reconstruct(qmodel, fitting, QUICK, progress))
        if effort == "best":
            rounded |= attempt("adaround", lambda: reconstruct(qmodel, fitting, THOROUGH, progress))
        if not rounded:  # rounding corrects the biases as it goes
            attempt("correct_bias", lambda: reconstruct(qmodel, fitting, None, progress))
        qmodel.improvements = tuple(tried)
