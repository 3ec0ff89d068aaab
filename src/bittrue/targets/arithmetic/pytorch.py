"""PyTorch's own quantized kernels, on channels-last tensors."""

import math

import numpy as np
import torch
from torch import Tensor

from bittrue.ir.types import Grid
from bittrue.numerics.rounding import round_to_integer
from bittrue.targets.arithmetic import integer
from bittrue.targets.arithmetic.base import Arithmetic, Function, Sums, fma


def _reciprocal(grid: Grid) -> float:
    return float(np.float32(1) / np.float32(grid.scale))


class _Torch(Arithmetic):
    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        return integer.to_codes(x.float() * _reciprocal(out), out)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        ratio = np.float32(a.scale) * np.float32(b.scale) * np.float32(_reciprocal(out))
        return integer.to_codes(ka * kb * float(ratio), out)

    def rescale(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        return self.quantize(source.dequantize(k), out)


class Fbgemm(_Torch):
    """The engine for servers.

    Layers add the bias in float32. Add dequantizes with `fma`, and multiplies by `1 / sy`.
    """

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        # The kernel is given the bias in float, and divides the unit out again.
        ratio, bias = sums.ratio(out), sums.bias.float() * sums.unit / sums.unit
        return lambda acc: integer.to_codes((acc.float() + bias).mul_(ratio), out)

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        def real(k: Tensor, grid: Grid) -> Tensor:
            scale = torch.tensor(grid.scale)
            return fma(k + grid.zero_point, scale, scale * -grid.zero_point)

        return self.quantize(real(ka, a) + real(kb, b), out)


class Qnnpack(_Torch):
    """The engine for phones.

    Layers use `(sx * sw) * (1 / sy)`. Add has 22-bit multipliers, with ties away from zero.
    """

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        ratio = sums.unit * _reciprocal(out)
        return lambda acc: integer.requantize(acc, sums.bias, ratio, out)

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        ratios = [float(np.float32(grid.scale) / np.float32(out.scale)) for grid in (a, b)]
        one = 2.0 ** (22 - math.frexp(max(ratios))[1])
        total = ka.double() * round(ratios[0] * one) + kb.double() * round(ratios[1] * one)
        return round_to_integer(total / one, "half_away").clamp_(out.low, out.high).float()
