"""Each result is the true value, rounded once. With power-of-two scales that is a shift."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bittrue.numerics import integer
from bittrue.numerics.engines.base import Engine, Function, Pooling, Sums
from bittrue.numerics.formats import Grid


def divided(x: Tensor, divisor: float) -> Tensor:
    """In float64. A tensor divisor keeps CUDA from multiplying by the reciprocal."""
    return x.double() / torch.full((1,), divisor, dtype=torch.float64, device=x.device).squeeze()


class Exact(Engine):
    """Float64 holds a sum of codes times a scale, so the division is the only inexact step."""

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        return integer.to_codes(divided(x, out.scale), out)

    def tabulate(self, exact: Tensor, out: Grid) -> Tensor:
        return integer.to_codes(divided(exact, out.scale), out)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        ratio = divided(sums.weight_scale.double() * sums.source.scale, out.scale)
        # Float32 only blurs sums beyond 2**24, and such a ratio takes those off any 8-bit grid.
        shifts = (torch.frexp(ratio).mantissa == 0.5) & (ratio >= 2.0**-16)
        if bool(shifts.all()) and max(sums.source.storage_bits, out.storage_bits) == 8:
            return super().requantizer(sums, out)
        real = self.dequantizer(sums)
        return lambda acc: self.tabulate(real(acc), out)

    def dequantizer(self, sums: Sums) -> Function:
        unit = sums.weight_scale.double() * sums.source.scale
        return lambda acc: (acc.double() + sums.bias) * unit

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        return self.tabulate(ka.double() * a.scale + kb.double() * b.scale, out)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        return self.tabulate(ka.double() * kb * (a.scale * b.scale), out)

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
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
