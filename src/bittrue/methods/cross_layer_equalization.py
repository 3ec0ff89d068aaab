"""`equalize`: rescaling channels between layers, so that none is lost on a shared grid.

The factors belong to the quantizers. The float weights, and so the float function, stay as they
are; a ReLU6 keeps its meaning because its ceiling is rescaled with each channel.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from bittrue.calibration.ranges import (
    apply_statistics,
    scaled_range,
    set_weight_clips,
)
from bittrue.errors import QuantizationError
from bittrue.graph.gates import excitations, gated, is_unscaling
from bittrue.graph.nodes import Graph
from bittrue.methods.channel_gains import Gains
from bittrue.methods.method import Method
from bittrue.methods.samples import Sample, collect, observed, thinned, undone_on_error, updated
from bittrue.methods.sensitivity import ChannelStatistics
from bittrue.model.encodings.replanning import replan
from bittrue.model.host import needs_float64
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.planning import Options, Plan

# A gate is left whole if it, and those that gain less, add at most this share of the noise, or
# noise that is this far below the outputs.
_NEGLIGIBLE_SHARE, _NEGLIGIBLE_DB = 0.03, 45.0


def equalize(qmodel: QuantizedModel, data: Any = None, *, progress: bool | None = None) -> None:
    """Rescale the channels between layers, so that none is lost on a scale that they share.

    Use it before `adaround`. With `data` the factors follow each channel's measured effect on the
    outputs, they also pass through gated activations, and the model is calibrated on that data
    afterwards. Without, they follow the weights and the batch norms.
    """
    equalize_layers(unwrap(qmodel, "equalize"), data, progress, through_gates=True)


@needs_float64
def equalize_layers(
    qmodel: QuantizedModel, data: Any, progress: bool | None, through_gates: bool
) -> None:
    if len(qmodel.quantizers.weight_offset):
        raise QuantizationError(
            "The weights are rounded already, and equalization would undo that. Equalize before "
            'adaround, on a model from prepare or from quantize(effort="fast").'
        )
    quantizers = qmodel.quantizers
    if quantizers.frozen is not None and any(pin.any() for pin in quantizers.pins()[:2]):
        raise QuantizationError(
            "Some encodings are frozen, and equalization would change what they mean. Equalize "
            "before freezing them."
        )
    with undone_on_error(qmodel):
        if data is None:
            Gains(qmodel, None).apply()
            _rescale_ranges(qmodel)
            return
        samples = collect(qmodel, data, progress)
        if through_gates:
            _open_gates(qmodel)
        apply_statistics(qmodel, observed(qmodel, samples), "auto")
        _set_factors(qmodel, samples, progress)
        apply_statistics(qmodel, observed(qmodel, samples), "auto")


def _planned_with(qmodel: QuantizedModel, products: Collection[str]) -> tuple[Options, Plan, Graph]:
    simulation = qmodel.simulation
    options = replace(simulation.setup.options, deep_scalings=True, split_gates=tuple(products))
    graph = simulation.rewritten(simulation.target, options).graph
    return options, simulation.planned(options, graph), graph


def _product_after(unscaling: str, graph: Graph) -> str:
    node = graph[unscaling]
    source = node.first.name
    while source not in (node := graph.users[node.name][0]).inputs:
        continue
    return node.name


def _opened(qmodel: QuantizedModel) -> Options | None:
    """The options that let factors pass all that they can, if that is more than they do now."""
    simulation, plan = qmodel.simulation, qmodel.plan
    unsplit = replace(simulation.setup.options, split_gates=())
    whole = simulation.rewritten(simulation.target, unsplit).graph
    names = gated(whole, with_gelu=simulation.target.functions is None)
    excited = excitations(whole)
    options, opened, graph = _planned_with(qmodel, [*names, *excited])
    undoing = (s.name for s in opened.steps if s.reads_scaled and is_unscaling(graph[s.name]))
    scaled = {step.name for step in opened.steps if step.writes_scaled}
    used = [_product_after(name, graph) for name in undoing]
    used += [gate for gate, product in excited.items() if product in scaled]
    if len(used) < len(options.split_gates):
        options, opened, graph = _planned_with(qmodel, used)
    return options if opened.scalings.keys() != plan.scalings.keys() else None


def _open_gates(qmodel: QuantizedModel) -> bool:
    if options := _opened(qmodel):
        replan(qmodel.simulation, options)
    return options is not None


def _set_factors(qmodel: QuantizedModel, samples: list[Sample], progress: bool | None) -> None:
    """A split gate costs the device a layer, so those that gain too little are made whole again."""
    gains = Gains(qmodel, ChannelStatistics(qmodel, updated(qmodel, samples), progress))
    gains.apply()
    (noise, found), graph = gains.worth(), qmodel.simulation.graph
    room, idle = max(_NEGLIGIBLE_SHARE * noise, 10 ** (-_NEGLIGIBLE_DB / 10)), set[str]()
    found.sort(key=lambda x: x[1] / sum(math.prod(layer.node.example) for layer in x[0]))
    for layers, gain in found:
        if gain <= room:
            room -= max(gain, 0)
            idle.update(_product_after(layer.step.name, graph) for layer in layers)
    if idle:
        options = qmodel.simulation.setup.options
        kept = tuple(name for name in options.split_gates if name not in idle)
        replan(qmodel.simulation, replace(options, split_gates=kept))


def _rescale_ranges(qmodel: QuantizedModel) -> None:
    quantizers = qmodel.quantizers
    if quantizers.calibrated < 0.5:
        return
    ranges = quantizers.current_ranges().tolist()
    for key, grid in qmodel.plan.grids.items():
        if grid.scaling and not qmodel.plan.scalings[grid.scaling].smoothed:
            span = quantizers.scaling_spans[grid.scaling]
            ranges[quantizers.grid_index[key]] = scaled_range(
                quantizers.channel_ranges[:, span], *quantizers.scaling[:, span]
            )
    quantizers.set_ranges(ranges)
    set_weight_clips(qmodel, "auto")


class Equalize(Method):
    name = "equalize"

    def applies(self) -> bool:
        scalings = self.qmodel.plan.scalings.values()
        return any(not scaling.smoothed for scaling in scalings) or bool(_opened(self.qmodel))

    def _some(self, samples: list[Sample]) -> list[Sample]:
        return samples if self.job.is_thorough else thinned(self.qmodel, samples, 3)

    def run(self) -> None:
        job, qmodel = self.job, self.qmodel
        if _open_gates(qmodel):
            job.observe()
        before, grids = job.statistics, qmodel.plan.grids
        _set_factors(qmodel, self._some(job.fitting), job.progress)
        # With "auto", tuning has the last word on these ranges.
        is_same = job.range_method == "auto" and grids == qmodel.plan.grids
        seen = self._some(job.samples) if is_same else job.samples
        job.statistics = now = observed(qmodel, seen)
        # Only a share of the data was kept, so the tensors that did not change keep their own.
        for key, grid in qmodel.plan.grids.items():
            if grid.scaling is None and grids.get(key) == grid:
                now.histograms[key] = before.histograms[key]
            elif len(seen) < len(job.samples) and (
                found := qmodel.quantizers.factors(grid.scaling)
            ):
                low, high = scaled_range(before.channels[grid.scaling or ""], *found)
                held = now.histograms[key]
                now.histograms[key] = replace(
                    held, low=min(low, held.low), high=max(high, held.high)
                )
        now.channels = {key: before.channels.get(key, x) for key, x in now.channels.items()}
        job.set_ranges()

    @property
    def detail(self) -> str:
        count = sum(map(is_unscaling, self.qmodel.simulation.graph))
        return f"a depthwise layer more for {count} of the gated activations" if count else ""

    def may_appeal(self) -> bool:
        return not self.job.has_narrow_weights
