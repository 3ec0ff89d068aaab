"""From the current parameters and ranges to the integers and scales of a `Deployment`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from bittrue.errors import QuantizationError
from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph
from bittrue.ir.types import Grid, Weight, grid_of, weight_type
from bittrue.lowering import portability
from bittrue.lowering.deployment import Deployment, Numbers
from bittrue.numerics.formats import LARGEST_SUM, MIN_SCALE
from bittrue.numerics.levels import Levels, as_float32, position_of
from bittrue.planning import Kind, Plan, Step
from bittrue.quantized import fix_positions, importer_rules, ratios
from bittrue.quantized.layers import Layer, along
from bittrue.quantized.parameters import check_parameters
from bittrue.quantized.quantizers import Quantizers
from bittrue.targets.arithmetic import ARITHMETIC, integer


def deployed_grids(plan: Plan, graph: Graph, quantizers: Quantizers) -> dict[str, Grid]:
    rows = torch.stack(quantizers.levels(), 1).tolist()
    arithmetic, grids = ARITHMETIC[plan.hardware.arithmetic], {}
    for (name, planned), (scale, low, high) in zip(plan.grids.items(), rows, strict=True):
        scale = scale if planned.fixed else arithmetic.usable_scale(scale)
        is_kept = bool(planned.scaling and plan.scalings[planned.scaling].holds == "kept")
        signed = plan.hardware.abilities.signed_types or is_kept  # which spares a cache a step
        grids[name] = grid_of(scale, low, high, planned.format, signed)
    tables = [
        (function, plan.producers[step.operands[0]].grid, step.grid)
        for step in plan.steps
        if step.kind is Kind.INTEGER
        and (function := step.operator(graph).function(graph[step.name]))
        and not plan.grids[step.grid or ""].fixed
    ]
    # Libraries differ in the last bit of sigmoid, tanh and the like. That changes a code only
    # next to a rounding tie, so stretch the scale a little until no input lands there.
    for attempt in range(64):
        settled, stretch = True, 2.0 ** -max(plan.hardware.first_stretch - attempt, 14)
        for function, source, key in tables:
            assert source is not None and key is not None
            if not plan.grids[key].format.power_of_two and integer.near_tie(
                function, grids[source], grids[key]
            ):
                wider = arithmetic.usable_scale(as_float32(grids[key].scale * (1 + stretch)))
                grids[key] = replace(grids[key], scale=wider)
                settled = False
        if settled:
            break
    return grids


def _multiplier_unit(layer: Layer, grids: Mapping[str, Grid]) -> float | None:
    """The weight scale that gives a multiplier of 1, if the layer's must be short ones."""
    keys = importer_rules.multiplier_grids(layer) if grids else None
    return keys and grids[keys[1]].scale / grids[keys[0]].scale


def weight_levels(
    layer: Layer, clips: Tensor, min_scale: Tensor | float, grids: Mapping[str, Grid]
) -> Levels:
    levels = layer.levels(clips, min_scale)
    if (unit := _multiplier_unit(layer, grids)) is None:
        return levels
    peak = layer.weight.reshape(len(levels.scale), -1).abs().amax(1)
    return importer_rules.on_multipliers(levels, peak, min_scale, unit)


def integer_weight(
    layer: Layer, clips: Tensor, min_scale: Tensor | float, grids: Mapping[str, Grid]
) -> Weight:
    """With no `grids`, it is rounded as if the layer stood alone."""
    scale, low, high = weight_levels(layer, clips, min_scale, grids)
    kind = weight_type(scale, int(low[0]), int(high[0]), layer.format)
    if layer.format.block:
        return Weight.in_blocks(layer.key, layer.adjusted, kind, layer.format)
    if _multiplier_unit(layer, grids) is None:
        return Weight.of(layer.key, layer.adjusted, kind)
    is_first = layer.plan.weights[layer.key].step == layer.step.name
    name = layer.key if is_first else f"{layer.step.name}.weight"
    return importer_rules.with_full_peaks(Weight.of(name, layer.adjusted, kind))


def smallest_scale(layer: Layer, grids: Mapping[str, Grid]) -> Tensor:
    """The finest weight scale at which the bias fits its bits, and the shifts their limits."""
    step, plan = layer.step, layer.plan
    grid = grids[plan.producers[step.operands[0]].grid or ""]
    if plan.hardware.abilities.one_width and step.grid and grids[step.grid].storage_bits == 16:
        grid = grid.widened()  # as the file will
    source, limit = grid.scale, ARITHMETIC[plan.hardware.arithmetic].bias_limit(grid)
    if plan.bias_bits(step) == 16 and plan.hardware.bias_overflow != "saturate":
        limit = float(importer_rules.largest_narrow_bias(grid.signed))
    floor = (layer.bias().cpu().abs() / (source * limit)).float().clamp(min=MIN_SCALE)
    if (count := layer.raw[0].numel()) * 2**7 * 255 > LARGEST_SUM - limit:
        floor = floor.maximum(_scale_for_sums(layer, grid, count))
    if step.grid and (least := ARITHMETIC[plan.hardware.arithmetic].least_ratio(grids[step.grid])):
        floor = floor.clamp(min=least * grids[step.grid].scale / source)
    if plan.hardware.shifts and step.grid:
        positions = position_of(source), position_of(grids[step.grid].scale)
        finest = fix_positions.finest_weight_position(layer, plan.hardware.shifts, *positions)
        floor = floor.clamp(min=2.0**-finest)
    return (floor if layer.format.per_channel else floor.amax(0, keepdim=True)).to(layer.raw.device)


def _scale_for_sums(layer: Layer, grid: Grid, count: int) -> Tensor:
    """The finest at which no input overflows the accumulator. Wider codes go a byte at a time."""
    rows, (low, high) = layer.adjusted.flatten(1).cpu(), grid.storage_range
    up, down = (high, -low) if grid.storage_bits == 8 else (255, 255)
    positive = rows.clamp(min=0).sum(1, dtype=torch.float64)
    negative = positive - rows.sum(1, dtype=torch.float64)
    most = torch.maximum(positive * up + negative * down, positive * down + negative * up)
    bias = layer.bias().cpu().abs() / grid.scale * (grid.storage_bits == 8)
    # Rounding adds up to half a step to each weight, but never more than doubles one.
    room = max(LARGEST_SUM - (count + 1) * 128, LARGEST_SUM / 2)
    return ((most + bias) / room).float() * (layer.format.bits <= 8)


def numbers_of(
    step: Step, plan: Plan, grids: dict[str, Grid], layer: Layer | None, weight: Weight | None
) -> Numbers:
    output = grids[step.grid].within(step.bounds) if step.grid else None
    bias, bias_shift, limits = None, None, None
    if layer and weight and step.token_bits:
        offset = layer.bias().float().to(weight.scale.device)
        return Numbers(None, weight, offset=offset if offset.any() else None)
    if layer and weight and step.operands:
        real, source = layer.bias(), grids[plan.producers[step.operands[0]].grid or ""]
        unit = (weight.scale * source.scale).to(real.device).double()
        if plan.hardware.bias_bits == 8:
            codes, scale = fix_positions.short_bias(real, unit, layer.format)
            real, bias_shift = codes * scale, -position_of(float(scale / unit))
        steps = real / unit
        if plan.bias_bits(step) == 16:
            steps = importer_rules.narrow_bias(steps, source.signed, layer.format.per_channel)
        bias = steps.round().int().to(weight.scale.device)
    by_channel = plan.hardware.clamps_by_channel and step.clamps
    if layer and layer.output_factors and step.grid and by_channel:
        output, (gain, shift) = grids[step.grid], layer.output_factors
        axis = layer.operator.channel_axis(layer.node)
        low, high = (
            along(output.quantize((b - shift) * gain), axis, layer.node.rank) for b in step.bounds
        )
        output = replace(output, low=int(low.min()), high=int(high.max()))
        limits = low if low.max() > output.low else None, high if high.min() < output.high else None
    return Numbers(output, weight, bias, bias_shift, limits)


@torch.no_grad()
def deploy(plan: Plan, graph: Graph, model: nn.Module, quantizers: Quantizers) -> Deployment:
    check_parameters(model, graph)
    constants = Constants(graph, model, quantizers.ranges.device)
    grids, clips = deployed_grids(plan, graph, quantizers), quantizers.current_clips()
    shared = plan, graph, quantizers, constants, quantizers.flags()
    if most := ARITHMETIC[plan.hardware.arithmetic].largest_ratio:

        def weight_scale(step: Step) -> float:
            layer = Layer(step, *shared)
            return float(layer.levels(clips, smallest_scale(layer, grids)).scale.max())

        ratios.limit_ratios(plan, graph, grids, most, weight_scale)
    unportable = portability.settle(plan, graph, grids, constants) if plan.hardware.portable else []
    if plan.hardware.shifts:
        every = {n: Layer(s, *shared) for n, s in plan.layers.items()}
        for layer in every.values():
            _check_folding(layer)
        grids = fix_positions.repair(plan, graph, grids, every, clips)
    for step in plan.layers.values() if plan.hardware.bias_bits == 16 else ():
        if key := importer_rules.grid_that_gives_way(step, plan):
            _check_folding(layer := Layer(step, *shared))
            finest = float(importer_rules.finest_input(layer, grids[key].signed))
            grids[key] = replace(grids[key], scale=max(grids[key].scale, finest))
    users: dict[str | None, list[Step]] = defaultdict(list)
    for step in plan.steps:
        if step.kind is not Kind.FLOAT:
            users[step.weight].append(step)
    numbers = {}
    for key, steps in users.items():
        layers = {step.name: Layer(step, *shared) for step in steps if key}
        weight = None
        if layers:
            floor = clips.new_tensor(MIN_SCALE)
            for layer in layers.values():
                _check_folding(layer, own_weight=layer.step is steps[0])
                if layer.step.operands:
                    floor = torch.maximum(floor, smallest_scale(layer, grids))
            weight = integer_weight(layers[steps[0].name], clips, floor, grids)
        for step in steps:
            if step is not steps[0] and layers and _multiplier_unit(layers[step.name], grids):
                weight = integer_weight(layers[step.name], clips, floor, grids)  # its own scales
            numbers[step.name] = numbers_of(step, plan, grids, layers.get(step.name), weight)
    smoothing = {}
    for step in (s for s in plan.steps if s.kind in (Kind.QUANTIZE, Kind.LOOKUP, Kind.PER_TOKEN)):
        scaled = step.writes_scaled or step.reads_scaled
        if scaled and (factors := quantizers.factors(scaled, shared[-1])):
            scaling = plan.scalings[scaled]  # which is along the last axis
            gain, shift = (scaling.shaped(factor, scaling.axis + 1) for factor in factors)
            smoothing[step.name] = gain, shift
    return Deployment(plan, graph, constants, grids, numbers, smoothing, unportable)


def _check_folding(layer: Layer, own_weight: bool = True) -> None:
    ends = [*layer.bias().aminmax(), *(layer.weight.aminmax() if own_weight else ())]
    if not all(math.isfinite(end) for end in map(float, ends)):
        folded = f" once {', '.join(layer.step.folded)} is folded in" if layer.step.folded else ""
        raise QuantizationError(
            f"The weight or bias of {layer.step.name!r} is NaN or infinite{folded}. Look for a "
            "negative variance or a division by zero there."
        )
