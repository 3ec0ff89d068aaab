"""TI's accelerators from AM62A on, as TI's importer sets them up for a pre-quantized file."""

import torch
from torch import Tensor

from bittrue.ir.types import Grid
from bittrue.targets.arithmetic import integer
from bittrue.targets.arithmetic.base import Arithmetic, Function, Sums, divided


def short_multiplier(ratio: Tensor, rounded: Function = torch.round) -> Tensor:
    """As m / 2**shift with m up to 255, in float64."""
    mantissa = torch.frexp(ratio.double()).mantissa
    return rounded(mantissa * 256) / 256 * (ratio.double() / mantissa)


class Tidl(Arithmetic):
    """As the exact arithmetic, but for layers.

    Their stored result is `[(acc + kb + [zy / M]) * M]`, where `M` has 8 bits.
    """

    short_multipliers = True

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        if max(sums.source.storage_bits, out.storage_bits) > 8:
            return super().requantizer(sums, out)
        ratio = short_multiplier(divided(sums.weight_scale.double() * sums.source.scale, out.scale))
        # The zero point is folded into the bias, and so is multiplied with it.
        offset = sums.bias + (torch.full_like(ratio, out.stored_zero) / ratio + 0.5).floor()
        return lambda acc: integer.to_codes((acc + offset).mul_(ratio), out, out.stored_zero)
