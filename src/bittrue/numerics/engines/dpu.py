"""AMD's DPU, which has no divider: constants such as 1/6 and 1/49 are dyadic fractions."""

import math
from collections.abc import Sequence
from fractions import Fraction

from torch import Tensor

from bittrue.numerics.engines.base import Pooling
from bittrue.numerics.engines.exact import Exact
from bittrue.numerics.formats import Grid
from bittrue.numerics.rounding import round_to_integer, straight_through

SIXTH = Fraction(2731, 16384)
LEAKY_SLOPE = Fraction(26, 256)
GATE = Grid(2.0**-7, 128, -128, 127, rounding="half_up", signed=True)

_POOL_MULTIPLIERS = {
    (3, 3): Fraction(7, 64),
    (5, 5): Fraction(10, 256),
    (6, 6): Fraction(7, 256),
    (3, 6): Fraction(7, 128),
    (6, 3): Fraction(7, 128),
    (7, 7): Fraction(21, 1024),
    (14, 14): Fraction(21, 4096),
}


def pool_multiplier(kernel: Sequence[int]) -> Fraction:
    """What multiplies a window's sum, in place of one over its area."""
    if (known := _POOL_MULTIPLIERS.get(tuple(kernel))) is not None:  # type: ignore[arg-type]
        return known
    area = math.prod(kernel)
    options = [Fraction(round(2**k / area), 2**k) for k in range((128 * area - 1).bit_length())]
    return min(options, key=lambda option: abs(option - Fraction(1, area)))


def hard_sigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) * float(SIXTH)


def hard_swish(x: Tensor) -> Tensor:
    gate = hard_sigmoid(x)
    codes = round_to_integer(gate.detach() / GATE.scale, GATE.rounding).clamp(max=GATE.high)
    return x * straight_through(codes * GATE.scale, gate)


def leaky_relu(x: Tensor) -> Tensor:
    return x.where(x > 0, x * float(LEAKY_SLOPE))


class Dpu(Exact):
    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        return self.tabulate(total.double() * (source.scale * pool_multiplier(kernel)), out)

    def window_average(self, k: Tensor, pooling: Pooling, source: Grid, out: Grid) -> Tensor:
        return self.global_average(pooling.add_up(k.double()), pooling.kernel, source, out)
