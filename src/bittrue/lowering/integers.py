"""From the resolved scales to the integers of a `Deployment`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from bittrue.errors import QuantizationError
from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph
from bittrue.ir.types import Grid, Weight, weight_type
from bittrue.lowering.deployment import Deployment, Numbers
from bittrue.numerics.levels import Levels
from bittrue.planning import Kind, Plan, Step
from bittrue.quantized.channels import Channels
from bittrue.quantized.constraints import CONSTRAINTS
from bittrue.quantized.constraints.base import Biases
from bittrue.quantized.constraints.safe_pairs import SafePairs
from bittrue.quantized.constraints.short_multipliers import has_short_multipliers, with_full_peaks
from bittrue.quantized.constraints.ties import CpuTies, TableTies
from bittrue.quantized.constraints.usable_scales import UsableScales
from bittrue.quantized.grids import as_grids, as_levels
from bittrue.quantized.layers import Layer, along
from bittrue.quantized.parameters import check_parameters
from bittrue.quantized.quantizers import Quantizers
from bittrue.quantized.resolve import Resolver
from bittrue.quantized.weights import Weights


@torch.no_grad()
def deploy(plan: Plan, graph: Graph, model: nn.Module, quantizers: Quantizers) -> Deployment:
    check_parameters(model, graph)
    constants = Constants(graph, model, quantizers.ranges.device)
    shared = plan, graph, quantizers, constants, quantizers.flags()
    channels = Channels(plan, graph, quantizers, plan.layers.values())
    measured = Weights(channels, quantizers, constants)
    _check_folding(measured)
    resolver = Resolver(channels)
    resolver.check(resolved := resolver.resolve(measured))
    grids, numbers = as_grids(plan, resolved.grids), {}
    # The importer gives each layer scales of its own, even where they share a weight.
    apart = {step.weight for step in channels.steps if has_short_multipliers(step, plan)}
    weights: dict[str | None, Weight] = {}
    for step in (step for step in plan.steps if step.kind is not Kind.FLOAT):
        if step.weight is None:
            numbers[step.name] = Numbers(_output(step, grids))
            continue
        layer, span = Layer(step, *shared), channels.spans[step.name]  # which goes with its copies
        if step.weight not in weights or step.weight in apart:
            name = f"{step.name}.weight" if step.weight in weights else step.weight
            weights[step.weight] = _integers(
                name, layer, Levels(*(x[span] for x in resolved.weights))
            )
        biases = Biases(*(None if x is None else x[span] for x in resolved.biases))  # type: ignore[arg-type]
        numbers[step.name] = _numbers(layer, weights[step.weight], biases, grids)
    smoothing = {}
    for step in (s for s in plan.steps if s.kind in (Kind.QUANTIZE, Kind.LOOKUP, Kind.PER_TOKEN)):
        scaled = step.writes_scaled or step.reads_scaled
        if scaled and (factors := quantizers.factors(scaled, shared[-1])):
            scaling = plan.scalings[scaled]  # which is along the last axis
            gain, shift = (scaling.shaped(factor, scaling.axis + 1) for factor in factors)
            smoothing[step.name] = gain, shift
    unportable = [n for c in resolver.constraints if isinstance(c, CpuTies) for n in c.failed]
    return Deployment(plan, graph, constants, grids, numbers, smoothing, unportable)


@torch.no_grad()
def grids_alone(
    plan: Plan, graph: Graph, quantizers: Quantizers, constants: Constants
) -> dict[str, Grid]:
    """With no regard for the layers between them, since some may have no range yet."""
    channels = Channels(plan, graph, quantizers, ())
    resolver = Resolver(channels, (UsableScales, TableTies))
    return as_grids(plan, resolver.resolve(Weights(channels, quantizers, constants)).grids)


class OneLayer:
    """Resolves a layer again, between activations whose grids stay as they are."""

    @torch.no_grad()
    def __init__(self, layer: Layer, grids: dict[str, Grid] | None = None) -> None:
        """With no `grids`, the weight is rounded as if the layer stood alone."""
        channels = Channels(layer.plan, layer.graph, layer.quantizers, [layer.step])
        self._layer, self._grids = layer, grids or {}
        self._levels = as_levels(self._grids, channels.device)
        self._resolver = Resolver(channels, CONSTRAINTS if grids is not None else [SafePairs])

    @cached_property
    def _measured(self) -> Weights:
        return Weights(self._resolver.channels, self._layer.quantizers, self._layer.constants)

    @torch.no_grad()
    def levels(self, clips: Tensor) -> Levels:
        """`clips` are those of the whole state. There is one row for each scale."""
        resolver, rows = self._resolver, None if self._layer.format.per_channel else 1
        levels = resolver.weight_levels(self._measured, resolver.clips(clips), self._levels)
        return Levels(*(part[:rows].to(clips.device) for part in levels))

    def weight(self, clips: Tensor) -> Weight:
        return _integers(self._layer.key, self._layer, self.levels(clips), bool(self._grids))

    @torch.no_grad()
    def numbers(self, weight: Weight) -> Numbers:
        """With the layer's bias as it is now."""
        real = self._layer.bias()
        biases = self._resolver.biases(real, weight.scale.expand(len(real)), self._levels)
        return _numbers(self._layer, weight, biases, self._grids)


def _integers(name: str, layer: Layer, levels: Levels, imported: bool = True) -> Weight:
    scale = levels.scale[: None if layer.format.per_channel else 1].clone()
    kind = weight_type(scale, int(levels.low[0]), int(levels.high[0]), layer.format)
    if layer.format.block:
        return Weight.in_blocks(name, layer.rounded_from(), kind, layer.format)
    weight = Weight.of(name, layer.rounded_from(), kind)
    is_rescaled = imported and has_short_multipliers(layer.step, layer.plan)
    return with_full_peaks(weight) if is_rescaled else weight


def _output(step: Step, grids: Mapping[str, Grid]) -> Grid | None:
    return grids[step.grid].within(step.bounds) if step.grid else None


def _numbers(layer: Layer, weight: Weight, biases: Biases, grids: Mapping[str, Grid]) -> Numbers:
    step = layer.step
    if step.token_bits:
        offset = layer.bias().float()
        return Numbers(None, weight, offset=offset if offset.any() else None)
    numbers = Numbers(_output(step, grids), weight)
    if step.operands:
        shift = None if biases.shift is None else int(biases.shift[0])
        numbers = replace(numbers, bias=biases.steps.int(), bias_shift=shift)
    if layer.output_factors and step.grid and step.clamps and layer.plan.hardware.clamps_by_channel:
        output, (gain, less) = grids[step.grid], layer.output_factors
        axis = layer.operator.channel_axis(layer.node)
        low, high = (
            along(output.quantize((b - less) * gain), axis, layer.node.rank) for b in step.bounds
        )
        output = replace(output, low=int(low.min()), high=int(high.max()))
        limits = low if low.max() > output.low else None, high if high.min() < output.high else None
        numbers = replace(numbers, output=output, limits=limits)
    return numbers


def _check_folding(weights: Weights) -> None:
    finite = weights.bias.isfinite() & weights.least.isfinite() & weights.greatest.isfinite()
    if not finite.all():
        step = weights.channels.steps[int(weights.channels.layer[~finite][0])]
        folded = f" once {', '.join(step.folded)} is folded in" if step.folded else ""
        raise QuantizationError(
            f"The weight or bias of {step.name!r} is NaN or infinite{folded}. Look for a "
            "negative variance or a division by zero there."
        )
