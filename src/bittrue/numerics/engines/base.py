"""What an engine computes. The defaults are ONNX Runtime's CPU kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics import integer
from bittrue.numerics.formats import Grid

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


class Engine:
    """Arguments named k are centred codes. Accumulators have the channel as their last axis."""

    # Whether `x * sigmoid(x)` comes from one table, so that the sigmoid is never rounded.
    fuses_silu = False

    def usable_scale(self, scale: float) -> float:
        """The nearest activation scale that the device handles exactly."""
        return scale

    def bias_limit(self, source: Grid) -> float:
        """Half of int32's range for the bias leaves the other half for the products."""
        return 2.0**30

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        return out.quantize(x)

    def tabulate(self, exact: Tensor, out: Grid) -> Tensor:
        """The codes of a function's float64 values."""
        return out.quantize(exact)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        """From accumulators, which it may overwrite, to codes."""
        ratio = sums.ratio(out)
        return lambda acc: integer.requantize(acc, sums.bias, ratio, out)

    def dequantizer(self, sums: Sums) -> Function:
        unit = sums.unit
        return lambda acc: (acc.int() + sums.bias).float() * unit

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        ratio_a, ratio_b = torch.tensor([a.scale, b.scale]) / torch.tensor([out.scale] * 2)
        fixed = out.zero_point - fma(ratio_a, torch.tensor(a.zero_point), ratio_b * b.zero_point)
        total = fma(ka + a.zero_point, ratio_a, fma(kb + b.zero_point, ratio_b, fixed))
        return integer.to_codes(total, out, out.zero_point)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        steps = ka * kb * product_ratio(a, b, out) + out.zero_point
        return integer.to_codes(steps, out, out.zero_point)

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        return integer.to_codes(acc.float() * product_ratio(a, b, out), out)

    def rescale(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        """One part of a concatenation."""
        return out.quantize(source.dequantize(k))

    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        count = np.float32(np.prod(kernel))
        ratio = np.float32(source.scale) / (np.float32(out.scale) * count)
        return integer.to_codes(total.float() * float(ratio), out)

    def window_average(self, k: Tensor, pooling: Pooling, source: Grid, out: Grid) -> Tensor:
        total, count = pooling.add_up(source.dequantize(k)), pooling.count
        steps = total / count / torch.full_like(count, out.scale)
        return integer.to_codes(steps + out.zero_point, out, out.zero_point)
