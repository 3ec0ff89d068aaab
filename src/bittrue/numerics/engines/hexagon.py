"""Qualcomm's Hexagon (HTP), as worked out from the outputs of its emulator.

The matrix unit drops the low bits of a sum and multiplies by a half-precision number. The vector
unit multiplies by 15-bit numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics.engines.base import Function, Pooling, Sums, product_ratio
from bittrue.numerics.engines.exact import Exact
from bittrue.numerics.formats import Grid
from bittrue.numerics.rounding import round_to_integer

_MATRIX_BITS, _VECTOR_BITS = 11, 15


def _half_up(x: Tensor) -> Tensor:
    return (x + 0.5).floor_()


def _shortened(ratio: Tensor, bits: int) -> Tensor:
    mantissa = torch.frexp(ratio.double()).mantissa
    return _half_up(mantissa * 2**bits) / 2**bits * (ratio.double() / mantissa)


def _vector_ratio(ratio: float) -> float:
    return float(_shortened(torch.tensor(ratio, dtype=torch.float64), _VECTOR_BITS))


def _ratio(source: Grid, out: Grid) -> float:
    return float(np.float32(source.scale) / np.float32(out.scale))


def _codes(steps: Tensor, out: Grid, zero_point: int = 0) -> Tensor:
    return _half_up(steps).sub_(zero_point).clamp_(out.low, out.high).float()


def _wide(*grids: Grid) -> bool:
    """The 16-bit kernels are not modelled, and take the true value."""
    return any(grid.storage_bits > 8 for grid in grids)


def pools_by_convolution(kernel: Sequence[int], strides: Sequence[int]) -> bool:
    """The emulator would halve such a window again and again, and clip what lies in between."""
    return list(kernel) == list(strides) and list(kernel) in ([n, n] for n in (4, 8, 16, 32, 64))


class Hexagon(Exact):
    def usable_scale(self, scale: float) -> float:
        # Its float multiplication rounds in a way of its own; these products need no rounding.
        return float(_shortened(torch.tensor(scale), 16))

    def bias_limit(self, source: Grid) -> float:
        # One channel with a larger bias makes it round the biases of all the others.
        return super().bias_limit(source) if _wide(source) else 2.0**24

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        if _wide(out):
            return super().quantize(x, out)
        steps = (x.float() * float(np.float32(1) / np.float32(out.scale))).half().float()
        return round_to_integer(steps, "half_away").clamp_(out.low, out.high)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        if _wide(sums.source, out):
            return super().requantizer(sums, out)
        widest = sums.weight_scale.amax(0, keepdim=True)
        ratio = sums.weight_scale / widest * replace(sums, weight_scale=widest).ratio(out)
        # The zero point is added to the sum, and so is multiplied with it.
        offset = sums.bias + _half_up((torch.full_like(ratio, out.zero_point) / ratio).double())
        if sums.strided_depthwise:
            factor = _shortened(ratio, _VECTOR_BITS)
            return lambda acc: _codes((acc + offset).mul_(factor), out, out.zero_point)
        dropped = (torch.frexp(ratio).mantissa / ratio / 8).clamp(min=1).double()
        kept, factor = 1 / dropped, _shortened(ratio, _MATRIX_BITS) * dropped
        return lambda acc: _codes(
            (acc + offset).mul_(kept).floor_().mul_(factor), out, out.zero_point
        )

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        if _wide(a, b, out):
            return super().add(ka, kb, a, b, out)
        ratios = _ratio(a, out), _ratio(b, out)
        one = 2.0 ** min(14 - math.frexp(sum(ratios))[1], 15)
        times_a, times_b = (math.floor(ratio * one + 0.5) for ratio in ratios)
        offset = out.zero_point * one - times_a * a.zero_point - times_b * b.zero_point
        total = (ka.double() + a.zero_point) * times_a + (kb.double() + b.zero_point) * times_b
        return _codes((total + math.floor(offset / 256 + 0.5) * 256) / one, out, out.zero_point)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        if _wide(a, b, out):
            return super().multiply(ka, kb, a, b, out)
        return _codes(ka.double() * kb * _vector_ratio(product_ratio(a, b, out)), out)

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        if _wide(a, b, out):
            return super().matrix_product(acc, a, b, out)
        return self._without_bias(acc, a, b.scale, out, False)

    def _without_bias(
        self, acc: Tensor, source: Grid, weight_scale: float, out: Grid, strided: bool
    ) -> Tensor:
        scale = torch.tensor([weight_scale], device=acc.device)
        return self.requantizer(Sums(source, scale, torch.zeros_like(scale).int(), strided), out)(
            acc
        )

    def rescale(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        if _wide(source, out):
            return super().rescale(k, source, out)
        return _codes(_half_up(k.double() * (64 * _vector_ratio(_ratio(source, out)))) / 64, out)

    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        if _wide(source, out):
            return super().global_average(total, kernel, source, out)
        return _codes(total.double() * _vector_ratio(_ratio(source, out) / math.prod(kernel)), out)

    def window_average(self, k: Tensor, pooling: Pooling, source: Grid, out: Grid) -> Tensor:
        area = math.prod(pooling.kernel)
        if _wide(source, out) or bool((pooling.count != area).any()):
            return super().window_average(k, pooling, source, out)
        total, strided = pooling.add_up(k.double()), max(pooling.strides) > 1
        if pools_by_convolution(pooling.kernel, pooling.strides) or (area % 2 and not strided):
            return self._without_bias(total, source, 1 / area, out, strided)
        steps = total * _vector_ratio(_ratio(source, out) / area)
        halving = list(pooling.kernel) == list(pooling.strides) == [2, 2]
        return _codes(_half_up(steps * 16) / 16 if halving else steps, out)
