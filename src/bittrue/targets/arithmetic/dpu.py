"""AMD's DPU, which has no divider: constants such as 1/6 and 1/49 are dyadic fractions."""

import math
from collections.abc import Sequence
from fractions import Fraction

from torch import Tensor

from bittrue.ir.ops import Approximation
from bittrue.ir.types import Grid, QType
from bittrue.ir.values import AtenCall
from bittrue.numerics.rounding import round_to_integer, straight_through
from bittrue.targets.arithmetic.base import Arithmetic, Pooling

SIXTH = Fraction(2731, 16384)
LEAKY_SLOPE = Fraction(26, 256)
GATE = QType(2.0**-7, 128, -128, 127, rounding="half_up", signed=True)

_POOL_MULTIPLIERS = {
    (3, 3): Fraction(7, 64),
    (5, 5): Fraction(10, 256),
    (6, 6): Fraction(7, 256),
    (3, 6): Fraction(7, 128),
    (6, 3): Fraction(7, 128),
    (7, 7): Fraction(21, 1024),
    (14, 14): Fraction(21, 4096),
}


def hard_sigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) * float(SIXTH)


def hard_swish(x: Tensor) -> Tensor:
    gate = hard_sigmoid(x)
    codes = round_to_integer(gate.detach() / GATE.scale, GATE.rounding).clamp(max=GATE.high)
    return x * straight_through(codes * GATE.scale, gate)


def leaky_relu(x: Tensor) -> Tensor:
    return x.where(x > 0, x * float(LEAKY_SLOPE))


class Dpu(Arithmetic):
    def approximation(self, call: AtenCall) -> Approximation | None:
        sixth = f"{SIXTH} in place of 1/6"
        if call.op == "hardsigmoid":
            return Approximation(sixth, hard_sigmoid)
        if call.op == "hardswish":
            return Approximation(f"{sixth}, and a gate of 7 bits", hard_swish)
        if call.op == "leaky_relu" and (slope := call.args["negative_slope"]) != LEAKY_SLOPE:
            return Approximation(f"the slope 26/256 in place of {slope:g}", leaky_relu)
        return None

    def pool_multiplier(self, kernel: Sequence[int]) -> Fraction:
        if (known := _POOL_MULTIPLIERS.get(tuple(kernel))) is not None:  # type: ignore[arg-type]
            return known
        area = math.prod(kernel)
        options = [Fraction(round(2**k / area), 2**k) for k in range((128 * area - 1).bit_length())]
        return min(options, key=lambda option: abs(option - Fraction(1, area)))

    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        return self.tabulate(total.double() * (source.scale * self.pool_multiplier(kernel)), out)

    def window_average(self, k: Tensor, pooling: Pooling, source: Grid, out: Grid) -> Tensor:
        return self.global_average(pooling.add_up(k.double()), pooling.kernel, source, out)
