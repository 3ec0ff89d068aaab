"""Biases that TI's importer leaves alone on TDA4VM, where it reads them as 16 bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from bittrue.ir import ops
from bittrue.numerics.formats import MIN_SCALE
from bittrue.numerics.levels import Levels, next_power_of_two
from bittrue.numerics.rounding import round_to_integer
from bittrue.planning import Plan
from bittrue.quantized.channels import Channels
from bittrue.quantized.constraints.base import Biases, Constraint, WeightScales
from bittrue.quantized.weights import Weights

_PEAK = 127


def largest_bias(signed_input: Tensor) -> Tensor:
    """It is an int8 times a factor of at most 255, or 127 after a signed input."""
    return _PEAK * torch.where(signed_input, 64.0, 128.0)


def narrow_bias(steps: Tensor, signed_input: Tensor, most: Callable[[Tensor], Tensor]) -> Tensor:
    """A bias in accumulator steps, as an int8 times a power of two. It saturates.

    `most` gives the greatest among the channels that share a factor.
    """
    limit = largest_bias(signed_input)
    steps = steps.clamp(-limit, limit)
    needed = most(steps.abs()) / torch.full_like(steps, _PEAK + 0.49)
    codes = round_to_integer(
        steps / (factor := next_power_of_two(needed.clamp(min=1))), "half_away"
    )
    # The importer's range is the next power of two, which it cannot itself represent.
    for _ in range(2):
        codes = codes - ((codes == most(codes.abs())) & (torch.frexp(codes).mantissa == 0.5)).int()
    return codes * factor


class NarrowBiases(Constraint):
    def __init__(self, channels: Channels, may_wait: bool) -> None:
        super().__init__(channels, may_wait)
        plan, steps = self.plan, channels.steps
        narrow = [bool(step.operands) and plan.bias_bits(step) == 16 for step in steps]
        keys = [step.operands and plan.producers[step.operands[0]].grid for step in steps]
        self._narrow = channels.each(narrow, torch.bool)
        free = channels.each((bool(key and not plan.grids[key].fixed) for key in keys), torch.bool)
        self._gives_way = self._narrow & free

    @staticmethod
    def applies(plan: Plan) -> bool:
        return plan.hardware.bias_bits == 16

    def _signed(self, grids: Levels) -> Tensor:
        return self.channels.source_is_centred(grids) & self.plan.hardware.abilities.signed_types

    def grid_scales(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> Tensor:
        """A layer's input takes the power of two from which its bias fits, with no weight clipped.

        A coarser weight would do as well, but from float weights TIDL works out a scale of its own.
        """
        if self.plan.hardware.bias_overflow != "coarsen_input":
            return grids.scale
        scale = weight_scales(None, clipped=False).where(weights.peak != 0, torch.inf)
        needed = weights.bias.float().abs() / scale / largest_bias(self._signed(grids))
        finest = next_power_of_two(needed.clamp(min=MIN_SCALE)).where(self._gives_way, 0.0)
        rows = self.channels.source % len(grids.scale)
        return grids.scale.scatter_reduce(0, rows, finest, "amax")

    def finest(self, grids: Levels, weights: Weights) -> Tensor | None:
        if self.plan.hardware.bias_overflow == "saturate":
            return None
        room = self.channels.source_scale(grids) * largest_bias(self._signed(grids))
        return (weights.bias.abs() / room).float().where(self._narrow, 0.0)

    def biases(self, biases: Biases, real: Tensor, grids: Levels) -> Biases:
        channels = self.channels

        def most(x: Tensor) -> Tensor:
            return x.where(channels.per_channel, channels.most_by_layer(x)[channels.layer])

        steps = narrow_bias(biases.steps, self._signed(grids), most)
        return biases._replace(steps=steps.where(self._narrow, biases.steps))


def saturates_narrow_bias(op: ops.Weighted) -> bool:
    return op.bias is not None and bool(op.bias.abs().max() >= 2**15)


def loses_bias_in_clip_form(op: ops.Weighted) -> bool:
    """From float weights, TIDL takes the finest scale that holds the largest one."""
    peak = op.weight.codes.float().abs().max()
    if op.bias is None or not peak:
        return False
    finer = (_PEAK + 1) / next_power_of_two(peak + (op.weight.codes.max() == peak) / 2)
    return bool(op.bias.abs().max() * finer > largest_bias(torch.tensor(op.inputs[0].grid.signed)))
