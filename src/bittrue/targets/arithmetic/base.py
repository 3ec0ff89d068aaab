"""Exact arithmetic, from which each device departs in its own ways."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.ops import Approximation
from bittrue.ir.types import Grid, Weight
from bittrue.ir.values import AtenCall
from bittrue.targets.arithmetic import integer

Function = Callable[[Tensor], Tensor]
# For each axis, the number of inputs that a kernel spans; then its strides.
Window = tuple[Sequence[int], Sequence[int]] | None


@dataclass(frozen=True)
class Sums:
    """What a layer's accumulators stand for."""

    source: Grid
    weight_scale: Tensor  # (channels,)
    bias: Tensor  # (channels,), int32
    weight_sums: Tensor  # (channels,), float64: the sum of each row's codes
    depthwise: Window = None

    @property
    def unit(self) -> Tensor:
        return self.weight_scale * self.source.scale

    def ratio(self, out: Grid) -> Tensor:
        # A tensor divisor: CUDA turns division by a Python number into a multiplication.
        return self.unit / torch.full_like(self.weight_scale, out.scale)


@dataclass(frozen=True)
class Pooling:
    kernel: Sequence[int]
    strides: Sequence[int]
    padded: bool
    add_up: Function  # the sum over each window
    count: Tensor  # what each sum is divided by


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).float()


def product_ratio(a: Grid, b: Grid, out: Grid) -> float:
    return float(np.float32(a.scale) * np.float32(b.scale) / np.float32(out.scale))


def divided(x: Tensor, divisor: float) -> Tensor:
    """In float64. A tensor divisor keeps CUDA from multiplying by the reciprocal."""
    return x.double() / torch.full((1,), divisor, dtype=torch.float64, device=x.device).squeeze()


def normalized(op: ops.Norm, k: Tensor) -> Tensor:
    """The true result, in float64."""
    x = k.double() * op.inputs[0].grid.scale
    x = x - x.mean(-1, keepdim=True) if op.centres else x
    y = x / (x.square().mean(-1, keepdim=True) + op.eps).sqrt() * op.gains.codes
    return (y if op.bias is None else y + op.bias.double() / op.BIAS_PARTS) * op.gains.scale


class Arithmetic:
    """Each result is the true value, rounded once. With power-of-two scales that is a shift.

    Float64 holds a sum of codes times a scale, so the division is the only inexact step. Arguments
    named k are centred codes. Accumulators have the channel as their last axis.
    """

    # Whether `x * sigmoid(x)` comes from one table, so that the sigmoid is never rounded.
    fuses_silu = False
    # Whether weights' scales must give multipliers of 8 bits, and each a largest code of 127.
    short_multipliers = False
    # The most that a kernel can multiply by, from its operands' steps to those of an 8-bit result.
    largest_ratio: float | None = None
    # Whether a product of activations takes its second factor as it takes a weight: in 8 bits.
    narrow_factors = False
    # Whether attention takes the 16-bit softmax even between 8-bit grids, to stay within a step.
    widens_softmax = False

    def usable_scales(self, scales: Tensor) -> Tensor:
        """The nearest activation scales that the device handles exactly, in float32."""
        return scales

    def usable_scale(self, scale: float) -> float:
        return float(self.usable_scales(torch.tensor(scale, dtype=torch.float32)))

    def least_ratio(self, out: Grid) -> float:
        """The smallest input scale times weight scale over output scale that a layer can take."""
        return 0.0

    def bias_limit(self, source: Grid) -> float:
        """Half of int32's range for the bias leaves the other half for the products."""
        return 2.0**30

    def approximation(self, call: AtenCall) -> Approximation | None:
        """The device's own formula for a function of one variable."""
        return None

    def pool_multiplier(self, kernel: Sequence[int]) -> Fraction | None:
        """What multiplies a window's sum, on a device that cannot divide by its area."""
        return None

    def widened(self, grid: Grid) -> Grid:
        """A 16-bit grid that holds every value of this one."""
        return grid.widened()

    def convert(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        """Between 8 and 16 bits."""
        return self.rescale(k, source, out)

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        return integer.to_codes(divided(x, out.scale), out)

    def tabulate(self, exact: Tensor, out: Grid) -> Tensor:
        """The codes of a function's float64 values."""
        return integer.to_codes(divided(exact, out.scale), out)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        """From accumulators, which it may overwrite, to codes."""
        ratio = divided(sums.weight_scale.double() * sums.source.scale, out.scale)
        # Float32 only blurs sums beyond 2**24, and such a ratio takes those off any 8-bit grid.
        shifts = (torch.frexp(ratio).mantissa == 0.5) & (ratio >= 2.0**-16)
        if bool(shifts.all()) and max(sums.source.storage_bits, out.storage_bits) == 8:
            factor = sums.ratio(out)
            return lambda acc: integer.requantize(acc, sums.bias, factor, out)
        real = self.dequantizer(sums)
        return lambda acc: self.tabulate(real(acc), out)

    def dequantizer(self, sums: Sums) -> Function:
        unit = sums.weight_scale.double() * sums.source.scale
        return lambda acc: (acc.double() + sums.bias) * unit

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        return self.tabulate(ka.double() * a.scale + kb.double() * b.scale, out)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        return self.tabulate(ka.double() * kb * (a.scale * b.scale), out)

    def prelu(self, k: Tensor, slopes: Weight, source: Grid, out: Grid) -> Tensor:
        return self.tabulate(torch.where(k < 0, slopes.real.double(), 1.0) * k * source.scale, out)

    def table(self, op: ops.Table, k: Tensor) -> Tensor:
        return self.tabulate(op.function(op.inputs[0].grid.dequantize(k).double()), op.output.grid)

    def interpolated(self, op: ops.Resize, k: Tensor, exact: Tensor) -> Tensor:
        """`exact` is the true result, in float64."""
        return self.tabulate(exact, op.output.grid)

    def softmax(self, op: ops.Softmax, k: Tensor) -> Tensor:
        scores = k.double() * op.inputs[0].grid.scale
        return self.tabulate(scores.softmax(op.call.args["dim"]), op.output.grid)

    def norm(self, op: ops.Norm, k: Tensor) -> Tensor:
        return self.tabulate(normalized(op, k), op.output.grid)

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid, kb: Tensor) -> Tensor:
        return self.tabulate(acc.double() * (a.scale * b.scale), out)

    def rescale(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        return self.tabulate(k.double() * source.scale, out)

    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        steps = divided(total.double() * source.scale, out.scale * math.prod(kernel))
        return integer.to_codes(steps, out)

    def window_average(self, k: Tensor, pooling: Pooling, source: Grid, out: Grid) -> Tensor:
        total = pooling.add_up(k.double()) * source.scale
        return integer.to_codes(total / (pooling.count.double() * out.scale), out)
