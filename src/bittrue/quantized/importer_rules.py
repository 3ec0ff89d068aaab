"""Integers that TI's importer leaves alone. It reads them as floats, and rounds them again."""

from dataclasses import replace

import torch
from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.types import Weight
from bittrue.numerics.formats import MIN_SCALE
from bittrue.numerics.levels import Levels
from bittrue.numerics.rounding import round_to_integer
from bittrue.planning import Plan, Step
from bittrue.quantized.layers import Layer
from bittrue.targets.arithmetic import ARITHMETIC
from bittrue.targets.arithmetic.tidl import short_multiplier

_PEAK = 127
# Below this, a zero point that is folded into the bias would overflow it.
_SMALLEST_RATIO = 2.0**-21


def multiplier_grids(layer: Layer) -> tuple[str, str] | None:
    """The grids before and after the layer, if its multipliers must be short ones."""
    step, plan, fmt = layer.step, layer.plan, layer.format
    if not (ARITHMETIC[plan.hardware.arithmetic].short_multipliers and step.operands and step.grid):
        return None
    keys = plan.producers[step.operands[0]].grid or "", step.grid
    free = fmt.bits == 8 and fmt.scheme != "asymmetric" and not fmt.power_of_two
    return keys if free and all(plan.grids[key].format.bits <= 8 for key in keys) else None


def on_multipliers(
    levels: Levels, peak: Tensor, floor: Tensor | float, unit: Tensor | float
) -> Levels:
    """Scales at which `peak` has the code 127, and that are a short multiplier times `unit`."""
    peak = (peak.double() / unit).clamp(min=_SMALLEST_RATIO)
    nearest = short_multiplier(levels.scale.double() / unit)
    whole = short_multiplier(peak / (_PEAK - 0.5), torch.floor)
    floor = floor.to(peak) if isinstance(floor, Tensor) else torch.full_like(peak, floor)
    least = (floor / unit).clamp(min=_SMALLEST_RATIO)
    ratio = torch.where(nearest * (_PEAK + 1) < peak, nearest, whole)
    ratio = ratio.maximum(short_multiplier(least, torch.ceil)).clamp(max=255)
    return Levels((ratio * unit).float(), -levels.high, levels.high)


def with_full_peaks(weight: Weight) -> Weight:
    """Each scale's largest code becomes 127, from which the importer works the scale out.

    Only learned rounding leaves it a step or two short, and a channel too small to matter more.
    """
    rows = weight.codes.reshape(len(weight.scale), -1)
    largest = rows.abs().argmax(1, keepdim=True)
    peaks = torch.where(rows.gather(1, largest) < 0, -_PEAK, _PEAK).to(rows)
    return replace(weight, codes=rows.scatter(1, largest, peaks).view(weight.codes.shape))


def largest_narrow_bias(signed_input: bool | Tensor) -> Tensor:
    """TDA4VM has an int8 times a factor of at most 255, or 127 after a signed input."""
    return _PEAK * torch.where(torch.as_tensor(signed_input), 64.0, 128.0)


def grid_that_gives_way(step: Step, plan: Plan) -> str | None:
    """The input's grid, if it is to be made coarse enough for the layer's bias.

    A coarser weight would do as well, but from float weights TIDL works out a scale of its own.
    """
    if not step.operands or plan.bias_bits(step) != 16:
        return None
    key = plan.producers[step.operands[0]].grid or ""
    return (
        key
        if plan.hardware.bias_overflow == "coarsen_input" and not plan.grids[key].fixed
        else None
    )


def finest_input(layer: Layer, signed: bool | Tensor) -> Tensor:
    """The power of two from which the bias fits, with no weight clipped."""
    scale = layer.levels(torch.ones_like(layer.quantizers.weight_clip)).scale
    scale = torch.where(layer.weight.reshape(len(scale), -1).any(1), scale, torch.inf)
    needed = (layer.bias().to(scale).abs() / scale).amax() / largest_narrow_bias(signed)
    return _next_power_of_two(needed.clamp(min=MIN_SCALE))


def _next_power_of_two(x: Tensor) -> Tensor:
    mantissa = torch.frexp(x).mantissa
    return x / mantissa.where(mantissa != 0.5, 1.0)


def narrow_bias(steps: Tensor, signed_input: bool | Tensor, per_channel: bool) -> Tensor:
    """A bias in accumulator steps, as an int8 times a power of two. It saturates."""

    def largest(values: Tensor) -> Tensor:
        return values.abs() if per_channel else values.abs().amax(0, keepdim=True)

    limit = largest_narrow_bias(signed_input).to(steps.device)
    steps = steps.clamp(-limit, limit)
    factor = _next_power_of_two((largest(steps) / (_PEAK + 0.49)).clamp(min=1))
    codes = round_to_integer(steps / factor, "half_away")
    # The importer's range is the next power of two, which it cannot itself represent.
    for _ in range(2):
        codes = codes - ((codes == largest(codes)) & (torch.frexp(codes).mantissa == 0.5)).int()
    return codes * factor


def saturates_narrow_bias(op: ops.Weighted) -> bool:
    return op.bias is not None and bool(op.bias.abs().max() >= 2**15)


def loses_bias_in_clip_form(op: ops.Weighted) -> bool:
    """From float weights, TIDL takes the finest scale that holds the largest one."""
    peak = op.weight.codes.float().abs().max()
    if op.bias is None or not peak:
        return False
    finer = (_PEAK + 1) / _next_power_of_two(peak + (op.weight.codes.max() == peak) / 2)
    return bool(op.bias.abs().max() * finer > largest_narrow_bias(op.inputs[0].grid.signed))
