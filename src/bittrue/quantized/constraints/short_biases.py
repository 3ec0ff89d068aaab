"""A DPU's biases: 8-bit codes, with a fix position of their own for each layer."""

from dataclasses import replace

import torch
from torch import Tensor

from bittrue.numerics.formats import Format
from bittrue.numerics.levels import Levels, fit
from bittrue.numerics.rounding import round_to_integer
from bittrue.planning import Plan
from bittrue.quantized.channels import Channels
from bittrue.quantized.constraints.base import Biases, Constraint

_SEARCHED = 5  # positions, from the finest that clips nothing


def _format(channels: Channels) -> Format:
    """The target's weights differ in their bits and signs at most."""
    return replace([*channels.formats, Format()][0], bits=8, scheme="symmetric")


def coarsest_bias_scales(channels: Channels, bias: Tensor) -> Tensor:
    """(layers,): the finest that clips nothing."""
    ends = -channels.most_by_layer(-bias), channels.most_by_layer(bias)
    return fit(*ends, _format(channels)).scale


class ShortBiases(Constraint):
    def __init__(self, channels: Channels, may_wait: bool) -> None:
        super().__init__(channels, may_wait)
        self._counts = channels.table(channels.counts, 1)[:, 0]
        self._finer = channels.table([[2**step for step in range(_SEARCHED)]], _SEARCHED)

    @staticmethod
    def applies(plan: Plan) -> bool:
        return plan.hardware.bias_bits == 8 and bool(plan.weights)

    def biases(self, biases: Biases, real: Tensor, grids: Levels) -> Biases:
        """At the scale of least error that is no finer than the accumulator's."""
        channels, fmt, real = self.channels, _format(self.channels), real[:, None]
        scales = coarsest_bias_scales(channels, real[:, 0])[channels.layer, None] / self._finer
        scales = scales.maximum(biases.unit[:, None]).clamp(min=2.0 ** -(fmt.max_position or 40))
        rounded = round_to_integer(real / scales, fmt.rounding).clamp(-128, 127) * scales
        # Unlike a scatter, this adds in one order on a GPU, so that equal errors stay equal.
        errors = (rounded - real).square()
        errors = torch.segment_reduce(errors, "sum", lengths=self._counts, unsafe=True)
        best = errors.argmin(1, keepdim=True)[channels.layer]
        value, scale = (each.gather(1, best)[:, 0] for each in (rounded, scales))
        shift = torch.frexp(scale / biases.unit).exponent - 1
        return Biases(value / biases.unit, biases.unit, shift)
