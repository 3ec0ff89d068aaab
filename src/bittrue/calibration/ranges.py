"""`calibrate`: choosing ranges from data that flows through the float model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from bittrue.calibration import corrections, tokens
from bittrue.calibration.bounded import bounded_grids, whole_range
from bittrue.calibration.data_pass import feed, is_function
from bittrue.calibration.heavy_tails import heavy_tailed
from bittrue.calibration.large_states import outgrown
from bittrue.calibration.misfits import misfits, shifted_gates
from bittrue.calibration.observation import Observation, Observer, Statistics
from bittrue.calibration.revision import Spare, keep_pruned_zeros, leave_in_float
from bittrue.calibration.sharp_attention import too_coarse
from bittrue.calibration.smooth_quant import smoothing_factors
from bittrue.errors import QuantizationError, QuantizationWarning, advice, check_choice
from bittrue.graph.nodes import Graph
from bittrue.model import batches
from bittrue.model.host import needs_float64
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.numerics.formats import UNBOUNDED, Bounds
from bittrue.numerics.ranges import Method, choose_range, choose_weight_clip
from bittrue.planning.plan import GridPlan, Plan
from bittrue.planning.sharing import returned_concats
from bittrue.quantized.parameters import check_parameters
from bittrue.training.guard import explain_nonfinite, is_distributed

HEADROOM = 2.0
OnNonfinite = Literal["raise", "skip"]
Keep = Callable[[Graph, list[Tensor]], None]


@dataclass(frozen=True)
class Calibration:
    """How many batches set the ranges, and how many were skipped for NaN or infinity."""

    batches: int
    skipped: int


@needs_float64
def calibrate(
    qmodel: QuantizedModel,
    data: Any,
    *,
    method: Method = "auto",
    percentile: float = 99.99,
    on_nonfinite: OnNonfinite = "raise",
    distributed: bool = True,
    progress: bool | None = None,
    quantized_weights: bool = False,
) -> Calibration:
    """Set every range from `data`.

    The model runs in eval mode and in float. The result has the number of `batches` that were used,
    and of those that were `skipped`.

    - `method` is `"auto"`, `"minmax"`, `"mse"` or `"percentile"`.
    - `on_nonfinite="skip"` leaves out a batch that holds or makes NaN or infinity. By default such
      a batch is an error.
    - Under `torch.distributed` every rank must call this, and all get the ranges of all the data.
      `distributed=False` calibrates one rank alone.
    - With `quantized_weights`, the weights are rounded before the data flows through them, as they
      are in AIMET. The ranges then allow for the weights' errors.
    """
    qmodel = unwrap(qmodel, "calibrate")
    check_options(method, percentile, on_nonfinite)
    statistics = observe(
        qmodel, data, on_nonfinite, distributed, progress, quantized_weights=quantized_weights
    )
    with torch.no_grad():
        corrections.drop_if_outdated(qmodel.quantizers, qmodel.simulation.layers())
    apply_statistics(qmodel, statistics, method, percentile)
    return Calibration(statistics.batches, statistics.skipped)


def check_options(method: Method, percentile: float, on_nonfinite: OnNonfinite) -> None:
    check_choice("method", method, get_args(Method))
    check_choice("on_nonfinite", on_nonfinite, get_args(OnNonfinite))
    if not (isinstance(percentile, int | float) and 50 < percentile <= 100):
        raise QuantizationError(
            f"percentile={percentile!r} is out of range. Give a number above 50, up to 100."
        )


def observe(
    qmodel: QuantizedModel,
    data: Any,
    on_nonfinite: OnNonfinite,
    distributed: bool,
    progress: bool | None,
    keep: Keep | None = None,
    quantized_weights: bool = False,
) -> Statistics:
    """Gather statistics. `keep` is shown each sound batch.

    No range changes, but the plan does if they show an operation that it cannot hold.
    """
    simulation, spare = qmodel.simulation, Spare()
    parts = simulation.plan, simulation.graph
    # Once training has begun, an optimizer's state fixes the number of ranges.
    open_ended = (
        returned_concats(*parts) or shifted_gates(*parts)
    ) and not qmodel.quantizers.batches
    shown = [each for each in (keep, spare if open_ended else None) if each]
    total = _from_all_ranks(
        partial(_observe_here, qmodel, data, on_nonfinite, progress, shown, quantized_weights),
        distributed,
    )
    _check_coverage(qmodel, total, data)
    if open_ended and (names := misfits(simulation, total.histograms).floating):
        before = simulation.plan.grids
        leave_in_float(simulation, names)
        again = partial(observe_again, qmodel, spare.calls, quantized_weights)
        total = _joined(total, _from_all_ranks(again, distributed), before, simulation.plan)
    return total


def _joined(
    whole: Statistics, part: Statistics, before: dict[str, GridPlan], plan: Plan
) -> Statistics:
    """For a new plan. What it has in common with the old has seen all of the data."""
    same = {key: whole.histograms[key] for key, g in plan.grids.items() if before.get(key) == g}
    channels = {key: whole.channels.get(key, found) for key, found in part.channels.items()}
    return replace(whole, histograms=part.histograms | same, channels=channels)


def _from_all_ranks(gather: Callable[[], Statistics], distributed: bool) -> Statistics:
    if not (distributed and is_distributed()):
        return gather()
    outcome: Statistics | Exception
    try:
        outcome = gather()
    except Exception as error:
        outcome = error  # the other ranks are waiting, and must fail too
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome if isinstance(outcome, Statistics) else str(outcome))
    if isinstance(outcome, Exception):
        raise outcome
    total = Statistics()
    for rank, part in enumerate(outcomes):
        if isinstance(part, str):
            raise QuantizationError(f"Rank {rank} failed to calibrate: {part}")
        total.absorb(part)
    return total


def _check_coverage(qmodel: QuantizedModel, total: Statistics, data: Any) -> None:
    if total.skipped and not total.batches:
        raise QuantizationError(
            f"All {total.skipped} calibration batches hold or produce NaN or infinity. No range "
            "was "
            'changed. Calibrate with on_nonfinite="raise" to see where.'
        )
    if not total.batches and is_function(data):
        raise QuantizationError(
            "The calibration function never ran the model that it was given. No range was changed. "
            "Call that model, not the original or its submodules, on some batches."
        )
    if not total.batches:
        raise batches.no_data("calibration")
    if unseen := [key for key in qmodel.plan.grids if key not in total.histograms]:
        raise QuantizationError(
            f"No calibration batch put a value through {unseen[0]!r}. No range was changed. Call "
            "the model with the same arguments as the example, on batches that are not empty."
        )
    if total.skipped:
        warnings.warn(
            f"Calibration skipped {total.skipped} of {total.skipped + total.batches} batches for "
            "NaN or infinity.",
            QuantizationWarning,
            stacklevel=4,
        )


def _observation(observer: Observer, graph: Graph, inputs: list[Tensor]) -> Observation:
    kind = tokens.TokenObservation if observer.qmodel.plan.scales_tokens else Observation
    return kind(observer, graph, inputs)


def _observe_here(
    qmodel: QuantizedModel,
    data: Any,
    on_nonfinite: OnNonfinite,
    progress: bool | None,
    shown: list[Keep],
    quantized_weights: bool,
) -> Statistics:
    check_parameters(qmodel.model, qmodel.simulation.graph)
    with torch.autocast(qmodel.simulation.device.type, enabled=False):
        total, observer = Statistics(), Observer(qmodel, quantized_weights)

    def run(graph: Graph, inputs: list[Tensor]) -> list[Any]:
        observation = _observation(observer, graph, inputs)
        outputs = observation.run() if is_function(data) else observation.observe()
        if observation.nonfinite and on_nonfinite == "raise":
            cause = explain_nonfinite(graph, qmodel.model, inputs, observation.nonfinite)
            raise QuantizationError(
                f"Calibration batch {total.batches} {cause}. No range was changed. Check the "
                "data and that layer" + advice(', or pass on_nonfinite="skip".', ".")
            )
        total.absorb(Statistics(skipped=1) if observation.nonfinite else observation.statistics)
        for keep in () if observation.nonfinite else shown:
            keep(graph, inputs)
        return outputs

    feed(qmodel, data, run, "Calibrating", progress)
    return total


@torch.no_grad()
def observe_again(
    qmodel: QuantizedModel, calls: list[tuple[Graph, list[Tensor]]], quantized_weights: bool = False
) -> Statistics:
    """The statistics of batches that are held in memory."""
    total, observer = Statistics(), Observer(qmodel, quantized_weights)
    for graph, inputs in calls:
        observation = _observation(observer, graph, inputs)
        observation.observe()
        if observation.nonfinite:
            cause = explain_nonfinite(graph, qmodel.model, inputs, observation.nonfinite)
            raise QuantizationError(f"A batch {cause}. Nothing was changed. Check that layer.")
        total.absorb(observation.statistics)
    return total


def returned_grids(qmodel: QuantizedModel) -> set[str]:
    """The grids whose values reach the model's outputs with nothing computed in between."""
    plan, pending, found = qmodel.plan, list(qmodel.simulation.graph.outputs), set()
    for name in pending:
        step = plan.producers.get(name)
        if step and step.grid and step.operands:
            found.add(step.grid)
        elif (
            qmodel.simulation.graph[name].is_float
            and "weight" not in qmodel.simulation.graph[name].args
        ):
            pending += [
                source for source in qmodel.simulation.graph[name].inputs if source not in pending
            ]
    return found


def scaled_range(extremes: Tensor, gain: Tensor, shift: Tensor) -> Bounds:
    low, high = torch.aminmax((extremes.to(gain.device) - shift) * gain)
    return (min(float(low), 0.0), max(float(high), 0.0)) if low or high else (0.0, 1.0)


@torch.no_grad()
def apply_statistics(
    qmodel: QuantizedModel, statistics: Statistics, method: Method, percentile: float = 99.99
) -> None:
    seen, qmodel.quality = (qmodel.simulation, statistics.histograms), None
    wide = too_coarse(*seen) | outgrown(*seen) | tokens.coarse_keys(seen[0], statistics)
    if wide := wide | heavy_tailed(*seen) | misfits(*seen).wide:
        qmodel.simulation.widen(wide)
    # Rounding offsets suit one set of weight scales only, so those stay while the offsets do.
    if not (rounded := len(qmodel.quantizers.weight_offset) > 0):
        keep_pruned_zeros(qmodel.simulation)
    plan, quantizers, graph = qmodel.plan, qmodel.quantizers, qmodel.simulation.graph
    returned = returned_grids(qmodel)
    layers, ranges = qmodel.simulation.layers(), []
    for key, extremes in statistics.channels.items():
        span = quantizers.scaling_spans[key]
        quantizers.channel_ranges[:, span] = extremes
        if plan.scalings[key].holds == "kept":
            quantizers.scaling[:, span] = tokens.kept_factors(extremes, plan.scalings[key].heads)
        elif plan.scalings[key].smoothed and not rounded:
            readers = [layer for layer in layers if layer.step.reads_scaled == key]
            quantizers.scaling[:, span] = smoothing_factors(
                extremes.to(qmodel.simulation.device), readers
            )
    for key in () if rounded else statistics.moments.keys() & plan.scalings.keys():
        readers = [
            layer for layer in layers if layer.step.reads_scaled == key and layer.step.token_bits
        ]
        factors = tokens.token_factors(statistics.moments[key], readers)
        quantizers.scaling[:, quantizers.scaling_spans[key]] = factors
    for key, grid in plan.grids.items():
        if grid.scaling and plan.scalings[grid.scaling].smoothed:
            gain, shift = quantizers.scaling[:, quantizers.scaling_spans[grid.scaling]]
            ranges.append(scaled_range(statistics.channels[grid.scaling], gain, shift))
            continue
        # A model's largest outputs are its answers: clipping them ties the best classes.
        whole = method == "auto" and key in returned and grid.format.bits >= 6
        whole |= grid.observed in graph.precomputed  # no data can widen it
        window = UNBOUNDED if method in ("minmax", "percentile") else grid.held_window
        ranges.append(
            choose_range(
                statistics.histograms[key],
                grid.format,
                "minmax" if whole else method,
                percentile,
                window,
            )
        )
    for index, grid in enumerate(plan.grids.values() if method == "auto" else ()):
        # A wide grid has a bit to spare for outliers that calibration did not see.
        if grid.never_clips(graph) and grid.observed not in graph.known:
            ranges[index] = ranges[index][0] * HEADROOM, ranges[index][1] * HEADROOM
    for key, bounds in bounded_grids(plan, graph).items() if method == "auto" else ():
        index = quantizers.grid_index[key]
        ranges[index] = whole_range(statistics.histograms[key], plan.grids[key].format, bounds)
    quantizers.set_ranges(ranges)
    if not rounded:
        set_weight_clips(qmodel, method)


def set_weight_clips(qmodel: QuantizedModel, method: Method) -> None:
    quantizers = qmodel.quantizers
    quantizers.weight_gain.zero_()
    if quantizers.weight_ranges is not None:
        quantizers.weight_ranges *= quantizers.pins()[1]
    for layer in qmodel.simulation.layers():
        if quantizers.is_frozen(layer.key):
            continue
        coarse = layer.format.bits < 8 or layer.format.power_of_two
        search = method == "mse" or (method == "auto" and coarse)
        search &= not layer.format.block  # each block finds its own
        clip = choose_weight_clip(layer.weight.flatten(1), layer.format) if search else 1.0
        span = quantizers.clip_spans[layer.key]
        quantizers.weight_clip[span] = clip
        quantizers.paired[span] = method == "auto" and qmodel.plan.weights[layer.key].paired
