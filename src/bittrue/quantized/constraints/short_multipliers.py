"""Weight scales that TI's importer leaves alone, from AM62A on.

It reads the weights as floats, scales each channel so that its largest has the code 127, and rounds
each ratio of scales to a multiplier of 8 bits.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bittrue.ir.types import Weight
from bittrue.numerics.levels import Levels
from bittrue.planning import Plan, Step
from bittrue.quantized.channels import Channels
from bittrue.quantized.constraints.base import Constraint
from bittrue.quantized.weights import Weights
from bittrue.targets.arithmetic import ARITHMETIC
from bittrue.targets.arithmetic.tidl import short_multiplier

_PEAK = 127
# Below this, a zero point that is folded into the bias would overflow it.
_SMALLEST_RATIO = 2.0**-21


def has_short_multipliers(step: Step, plan: Plan) -> bool:
    if not (ShortMultipliers.applies(plan) and step.operands and step.grid and step.weight):
        return False
    keys, fmt = (plan.producers[step.operands[0]].grid, step.grid), plan.weights[step.weight].format
    free = fmt.bits == 8 and fmt.scheme != "asymmetric" and not fmt.power_of_two
    return free and all(plan.grids[key or ""].format.bits <= 8 for key in keys)


class ShortMultipliers(Constraint):
    def __init__(self, channels: Channels, may_wait: bool) -> None:
        super().__init__(channels, may_wait)
        held = (has_short_multipliers(step, self.plan) for step in channels.steps)
        self._held = channels.each(held, torch.bool)

    @staticmethod
    def applies(plan: Plan) -> bool:
        return ARITHMETIC[plan.hardware.arithmetic].short_multipliers

    def weight_levels(
        self, levels: Levels, floor: Tensor, grids: Levels, weights: Weights
    ) -> Levels:
        unit = grids.scale[self.channels.out].double() / grids.scale[self.channels.source]
        peak = (weights.peak.double() / unit).clamp(min=_SMALLEST_RATIO)
        nearest = short_multiplier(levels.scale.double() / unit)
        whole = short_multiplier(peak / torch.full_like(peak, _PEAK - 0.5), torch.floor)
        least = (floor.double() / unit).clamp(min=_SMALLEST_RATIO)
        ratio = torch.where(nearest * (_PEAK + 1) < peak, nearest, whole)
        ratio = ratio.maximum(short_multiplier(least, torch.ceil)).clamp(max=255)
        scale = (ratio * unit).float().where(self._held, levels.scale)
        return Levels(scale, (-levels.high).where(self._held, levels.low), levels.high)


def with_full_peaks(weight: Weight) -> Weight:
    """Each scale's largest code becomes 127, from which the importer works the scale out.

    Only learned rounding leaves it a step or two short, and a channel too small to matter more.
    """
    rows = weight.codes.reshape(len(weight.scale), -1)
    largest = rows.abs().argmax(1, keepdim=True)
    peaks = torch.where(rows.gather(1, largest) < 0, -_PEAK, _PEAK).to(rows)
    return replace(weight, codes=rows.scatter(1, largest, peaks).view(weight.codes.shape))
