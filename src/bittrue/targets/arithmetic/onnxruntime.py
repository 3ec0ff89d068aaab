"""ONNX Runtime's CPU kernels, as they are for AVX2. `cpus.py` compares the others."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bittrue.ir.types import Grid
from bittrue.targets.arithmetic import integer
from bittrue.targets.arithmetic.base import Arithmetic, Function, Pooling, Sums, fma, product_ratio


class OnnxRuntime(Arithmetic):
    """All in float32, in this order, and then rounded to even and clamped.

    - A layer: `float32(acc + kb) * ((sx * sw) / sy)`.
    - Add: `fma(qa, ra, fma(qb, rb, zy - fma(ra, za, rb * zb)))`, with `ra = sa / sy` and `rb = sb /
      sy`.
    - Multiply: `ka * kb * (sa * sb / sy) + zy`. A matrix product is `round(acc * (sa * sb / sy)) +
      zy`.
    - A global average of `N`: `round(sum(k) * (sx / (sy * N))) + zy`. A window's adds the real
      values in row order, and then takes `/ count / sy + zy`.
    - A concat dequantizes and quantizes each part.
    """

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        return out.quantize(x)

    def tabulate(self, exact: Tensor, out: Grid) -> Tensor:
        return out.quantize(exact)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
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

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid, kb: Tensor) -> Tensor:
        return integer.to_codes(acc.float() * product_ratio(a, b, out), out)

    def rescale(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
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
