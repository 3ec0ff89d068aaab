"""Qualcomm's Hexagon (HTP), as worked out from the outputs of its emulator.

The matrix unit drops the low bits of a sum and multiplies by a half-precision number. The vector
unit multiplies by 15-bit numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.types import Grid, Weight
from bittrue.numerics.rounding import round_to_integer
from bittrue.targets.arithmetic.base import (
    Arithmetic,
    Function,
    Pooling,
    Sums,
    Window,
    divided,
    normalized,
    product_ratio,
)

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
    """Of the 16-bit kernels layers, adds and means are modelled. Others take the true value."""
    return any(grid.storage_bits > 8 for grid in grids)


def pools_by_convolution(kernel: Sequence[int], strides: Sequence[int], padded: bool) -> bool:
    """The emulator misplaces most padding. It halves an even tile first, and clips the halves."""
    halved = list(kernel) == list(strides) and not any(n % 2 for n in kernel) and min(kernel) > 2
    return padded or halved


def _layer_ratio(sums: Sums, out: Grid) -> Tensor:
    widest = sums.weight_scale.amax(0, keepdim=True)
    return sums.weight_scale / widest * replace(sums, weight_scale=widest).ratio(out)


def _unit(sums: Sums, ratio: Tensor) -> Literal["matrix", "vector", "plain"]:
    """Which kernel a layer gets. The plain one rounds the true value."""
    spans, strides = map(list, sums.depthwise or ((), ()))
    spans = [3, 3] if spans == [1, 1] else spans  # as it is written
    if strides == [2, 2] and min(spans) < 3:
        return "plain"
    if strides == [2, 2] and max(spans) <= 7 and ratio.min() >= 2.0**-16:
        return "vector"
    near = max(strides, default=1) < 3 or strides == [3, 3] or (spans, strides) == ([3, 3], [4, 4])
    return "matrix" if near else "plain"


class Hexagon(Arithmetic):
    """Up to v69.

    - Input: `x * (1 / s)` in half precision, with ties away from zero; for 16 bits the product is
      exact. Scales are cut to 16 bits, which makes dequantizing exact.
    - Layers: `t = acc + kb + [zy / M]` is floored to a multiple of the power of two whose product
      with `M` lies in 1/16..1/8. The stored result is `[t * M]`, with `M` rounded to 11 bits.
      Biases stay below `2^24`.
    - 16-bit layers: with `c = zx * sum(kw)`, `t = floor((acc + c) / 256) + floor([kb + zy / M] /
      256) - [c / 256]`, where `kb + zy / M` is in float32. The stored result is `[256 * t * M]`. A
      row of zeros gets a larger scale, without which it overflows.
    - Depthwise: kernels of 3 to 7 with stride 2x2 floor nothing and use 15 bits, unless some `M` is
      below `2^-16`. Smaller kernels with that stride, and most strides above 2, round the true
      value.
    - Add: the two ratios are rounded to `14 - e` fraction bits (at most 15), where `2^e` is the
      power of two above their sum. The constant term keeps 8 bits fewer, with ties downward.
      At 16 bits, the larger ratio has 15 bits and the other its exponent.
    - A change of grid: `M` has 15 bits. The product is first rounded to 1/128 where `M < 0.5`; in a
      matrix, always, to 1/64, and by one bit more for each doubling of `M` from 2.
    - Multiply: with `M = g * 2^-n`, `n` at most 7, `g` rounded to 15 fraction bits, and `C = 256 *
      [(255 - 2 za)(255 - 2 zb) / 512]`: `[(floor((ka * kb - C) * g) + [C * g]) / 2^n]`.
    - PReLU: `[[128 * k * g] * 2^(e - 7)]` for `M = g * 2^e` of 15 bits. Below zero, `g` is
      multiplied by the slope and floored to 15 fraction bits.
    - Others: `M` has 15 bits. `x * sigmoid(x)` is one table. A product of activations is a layer
      whose weight is the second factor. RMS norm takes the floor of the true value. At 16 bits only
      a global average does so, and the rest round the true value.
    """

    fuses_silu = narrow_factors = widens_softmax = True

    def usable_scales(self, scales: Tensor) -> Tensor:
        # Its float multiplication rounds in a way of its own; these products need no rounding.
        return _shortened(scales, 16).float()

    def least_ratio(self, out: Grid) -> float:
        # The zero point over the ratio, less its low byte, has to fit 32 bits.
        return 2.0**-23 * _wide(out)

    def bias_limit(self, source: Grid) -> float:
        # One channel with a larger bias makes it round the biases of all the others.
        return super().bias_limit(source) if _wide(source) else 2.0**24

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        inverse = float(np.float32(1) / np.float32(out.scale))
        if _wide(out):
            return _codes(x.double() * inverse, out)
        steps = (x.float() * inverse).half().float()
        return round_to_integer(steps, "half_away").clamp_(out.low, out.high)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        ratio = _layer_ratio(sums, out)
        if (unit := _unit(sums, ratio)) == "plain":
            return super().requantizer(sums, out)
        # The zero point is added to the sum, and so is multiplied with it.
        offset = sums.bias + _half_up((torch.full_like(ratio, out.zero_point) / ratio).double())
        if unit == "vector":
            factor = _shortened(ratio, _VECTOR_BITS)
            return lambda acc: _codes((acc + offset).mul_(factor), out, out.zero_point)
        if _wide(out):  # the sum of the stored codes, and each constant, loses its low byte
            stored = sums.weight_sums * sums.source.zero_point
            total = sums.bias.float() + torch.full_like(ratio, out.zero_point) / ratio
            offset = (_half_up(total.double()) / 256).floor_() - _half_up(stored / 256)
            factor = _shortened(ratio, _MATRIX_BITS) * 256
            return lambda acc: _codes(
                (acc + stored).div_(256).floor_().add_(offset).mul_(factor), out, out.zero_point
            )
        dropped = (torch.frexp(ratio).mantissa / ratio / 8).clamp(min=1).double()
        kept, factor = 1 / dropped, _shortened(ratio, _MATRIX_BITS) * dropped
        return lambda acc: _codes(
            (acc + offset).mul_(kept).floor_().mul_(factor), out, out.zero_point
        )

    def convert(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        return _codes(k.double() * (source.scale / out.scale), out)

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        ratios = _ratio(a, out), _ratio(b, out)
        if _wide(a, b, out):
            if min(a.storage_bits, b.storage_bits, out.storage_bits) == 8:
                return super().add(ka, kb, a, b, out)
            one = 2.0 ** (_VECTOR_BITS - math.frexp(max(ratios))[1])
            times_a, times_b = (math.floor(ratio * one + 0.5) for ratio in ratios)
            return _codes((ka.double() * times_a + kb.double() * times_b) / one, out)
        one = 2.0 ** min(14 - math.frexp(sum(ratios))[1], 15)
        times_a, times_b = (math.floor(ratio * one + 0.5) for ratio in ratios)
        offset = out.zero_point * one - times_a * a.zero_point - times_b * b.zero_point
        total = (ka.double() + a.zero_point) * times_a + (kb.double() + b.zero_point) * times_b
        return _codes((total + math.ceil(offset / 256 - 0.5) * 256) / one, out, out.zero_point)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        if _wide(a, b, out):
            return super().multiply(ka, kb, a, b, out)
        products, ratio = ka.double() * kb, product_ratio(a, b, out)
        # Products are centred, to fit 16 bits, and the centre joins the zero point in 16 more.
        centre = 256 * math.floor((255 - 2 * a.zero_point) * (255 - 2 * b.zero_point) / 512 + 0.5)
        for shift in range(min(-math.frexp(ratio)[1], 7), 0, -1):
            factor = math.floor(ratio * 2 ** (shift + _VECTOR_BITS) + 0.5) / 2**_VECTOR_BITS
            if (
                abs((offset := math.floor(centre * factor + 0.5)) + (out.zero_point << shift))
                < 2**15
            ):
                return _codes((((products - centre) * factor).floor_() + offset) / 2**shift, out)
        return _codes(products * _vector_ratio(ratio), out)

    def prelu(self, k: Tensor, slopes: Weight, source: Grid, out: Grid) -> Tensor:
        if _wide(source, out):
            return super().prelu(k, slopes, source, out)
        mantissa, exponent = math.frexp(_vector_ratio(_ratio(source, out)))
        unit = 2.0 ** (math.frexp(float(slopes.scale))[1] - 8)
        rounded = _half_up(slopes.codes.double() * (float(slopes.scale) / unit)) * unit
        negative = (rounded * (mantissa * 2**_VECTOR_BITS)).floor_() / 2**_VECTOR_BITS
        steps = _half_up(torch.where(k < 0, negative, mantissa) * k * 128)
        return _codes(steps * 2.0 ** (exponent - 7), out)

    def interpolated(self, op: ops.Resize, k: Tensor, exact: Tensor) -> Tensor:
        # Its weights are whole numbers, so a tie is one whatever float64 makes of it.
        return _codes(divided(exact, op.output.grid.scale) + 1e-6, op.output.grid)

    def norm(self, op: ops.Norm, k: Tensor) -> Tensor:
        if op.centres:
            return super().norm(op, k)
        return _codes(divided(normalized(op, k), op.output.grid.scale).floor_(), op.output.grid)

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid, kb: Tensor) -> Tensor:
        if _wide(b) or _wide(a) != _wide(out):
            return super().matrix_product(acc, a, b, out, kb)
        return self._without_bias(acc, a, b.scale, out, columns=kb.double().sum(-2, keepdim=True))

    def _without_bias(
        self,
        acc: Tensor,
        source: Grid,
        weight_scale: float,
        out: Grid,
        depthwise: Window = None,
        columns: Tensor | None = None,
    ) -> Tensor:
        scale = torch.tensor([weight_scale], device=acc.device)
        zeros = torch.zeros_like(scale)
        sums = Sums(
            source, scale, zeros.int(), zeros.double() if columns is None else columns, depthwise
        )
        return self.requantizer(sums, out)(acc)

    def rescale(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        if _wide(source, out):
            return super().rescale(k, source, out)
        steps = k.double() * (ratio := _vector_ratio(_ratio(source, out)))
        if k.dim() > 2:
            return _codes(steps, out)
        parts = 2.0 ** (7 - max(math.frexp(ratio)[1], 1))
        return _codes(_half_up(steps * parts) / parts, out)

    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        return _codes(total.double() * _vector_ratio(_ratio(source, out) / math.prod(kernel)), out)

    def window_average(self, k: Tensor, pooling: Pooling, source: Grid, out: Grid) -> Tensor:
        area = math.prod(pooling.kernel)
        if _wide(source, out) or bool((pooling.count != area).any()):
            return super().window_average(k, pooling, source, out)
        total, window = pooling.add_up(k.double()), (pooling.kernel, pooling.strides)
        if pools_by_convolution(*window, pooling.padded):
            return self._without_bias(total, source, 1 / area, out, window)
        if (
            len(set(pooling.kernel)) == 1 and area % 2 and max(pooling.strides) == 1
        ):  # a convolution with weights of 128
            return self._without_bias(total * 128, source, 1 / area / 128, out)
        steps = total * (ratio := _vector_ratio(_ratio(source, out) / area))
        halving = list(pooling.kernel) == list(pooling.strides) == [2, 2] and ratio < 0.5
        return _codes(_half_up(steps * 16) / 16 if halving else steps, out)


class HexagonV73(Hexagon):
    """From v73 on, the matrix unit takes the middle of the bits that it drops, its multiplier is
    longer, and the zero point is added afterwards.

    The sum is floored as before, but without `zy`, and half the multiple is added. `M` has 12 bits,
    or 22 for a 16-bit result.
    """

    def least_ratio(self, out: Grid) -> float:
        return 0.0

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        ratio, strides = _layer_ratio(sums, out), list((sums.depthwise or ((), ()))[1])
        if (unit := _unit(sums, ratio)) == "vector" or (unit == "plain" and strides != [2, 2]):
            return super().requantizer(sums, out)
        bias = _truncated_bias(sums)
        if _wide(out):
            stored = sums.weight_sums * sums.source.zero_point
            offset = (bias / 256).trunc_() - round_to_integer(stored / 256, "half_away")
            factor = _shortened(ratio, 2 * _MATRIX_BITS) * 256
            middle = torch.frexp(factor).mantissa / 256
            return lambda acc: _codes(
                (acc + stored).div_(256).floor_().add_(offset).mul_(factor).add_(middle), out
            )
        dropped = (torch.frexp(ratio).mantissa / ratio / 8).double()
        kept, factor = 1 / dropped, _shortened(ratio, _MATRIX_BITS + 1) * dropped
        return lambda acc: _codes((acc + bias).mul_(kept).floor_().add_(0.5).mul_(factor), out)


def _truncated_bias(sums: Sums) -> Tensor:
    """It goes through float32 and a grid of 28 bits, and can come back one nearer to zero."""
    unit = sums.unit.amax(0, keepdim=True)
    real = sums.bias.float() * unit
    step = (real.abs().amax(0, keepdim=True) * 2.0**-28).clamp(min=2.0**-126)
    return ((real * (torch.ones_like(step) / step)).round() * step / unit).trunc().double()
