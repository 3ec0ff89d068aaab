"""LiteRT's kernels. tflite-micro and Arm's NPUs follow the reference ones; XNNPACK has its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.composites import OWN_RSQRT
from bittrue.ir.types import Grid, Weight
from bittrue.numerics.rounding import round_to_integer
from bittrue.targets.arithmetic import fixed_point as fp
from bittrue.targets.arithmetic import integer, litert_functions
from bittrue.targets.arithmetic.base import Arithmetic, Function, Pooling, Sums, product_ratio

f32 = np.float32
# For an input size, an output size and whether corners align: both neighbours, and a weight.
Taps = Callable[[int, int, bool], tuple[Tensor, Tensor, Tensor]]


def _codes(whole: Tensor, out: Grid) -> Tensor:
    return whole.clamp(out.low, out.high).float()


def _wide(*grids: Grid) -> bool:
    return any(grid.storage_bits > 8 for grid in grids)


def stored_offset(grid: Grid) -> int:
    """What a file adds to a centred code: LiteRT's types are all signed."""
    return grid.zero_point - 2 ** (grid.storage_bits - 1)


def shares_grid(a: Grid, b: Grid) -> bool:
    return (a.scale, a.zero_point) == (b.scale, b.zero_point)


def own_grid(function: str, like: Grid) -> Grid:
    """The only grid on which LiteRT gives a sigmoid, a tanh or a softmax."""
    if _wide(like):
        return replace(like, scale=2.0**-15, zero_point=2**15).unclamped()
    scale, zero_point = (2.0**-7, 128) if function == "tanh" else (2.0**-8, 0)
    return replace(like, scale=scale, zero_point=zero_point).unclamped()


def shifted_by_epsilon(root: ops.Table, k: Tensor) -> Tensor:
    """A sum of squares, with the nearest code to its epsilon added, as the file does."""
    source = root.inputs[0].grid
    shift = min(round(root.call.args["eps"] / source.scale), 2**15 - 1)
    return (k + shift).clamp(0, 2**15 - 1)


def _added(
    ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid, scaled: Callable[[Tensor, float], Tensor]
) -> Tensor:
    room, common = 2 ** (15 if _wide(out) else 20), 2 * max(a.scale, b.scale)
    total = scaled(ka.long() * room, a.scale / common) + scaled(kb.long() * room, b.scale / common)
    return _codes(fp.scaled(total, common / (room * out.scale)), out)


class LiteRt(Arithmetic):
    """The reference kernels.

    With `M = m * 2^(e - 31)` for a 31-bit `m`, `R(t, M)` is `[t * m / 2^31]`, and then that over
    `2^-e` with ties away from zero. At 16 bits, `m` is cut to 15 bits and the product rounded once.

    - Layers, multiplies, matrix products, leaky ReLU and PReLU use `R`. A grid is made coarser if
      its `M` would pass 120.
    - Add: with `T = 2 * max(sa, sb)`, and `n` 20, or 15 at 16 bits: `R(R(ka * 2^n, sa / T) + R(kb *
      2^n, sb / T), T / (2^n * sy))`.
    - Inputs round `x / s` away from zero. A mean divides `m` by the count. Bilinear weights have 10
      bits. `litert_functions` has the curved functions.
    """

    largest_ratio = 120

    def usable_scales(self, scales: Tensor) -> Tensor:
        # At about these, a 16-bit sigmoid or tanh takes other formulas, and not the same in all.
        exponents = scales.double().log2()
        for power in (-12, -11, -5, -4):
            scales = scales.masked_fill((exponents - power).abs() < 0.002, 2 ** (power + 0.0025))
        return scales

    def widened(self, grid: Grid) -> Grid:
        """Its 16-bit grids have no zero point."""
        wide = replace(grid, scale=grid.scale / 128, zero_point=2**15, bits=16, scheme="symmetric")
        return grid if _wide(grid) else wide.unclamped()

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        return replace(out, rounding="half_away").quantize(x)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        ratio = sums.weight_scale.cpu().double() * sums.source.scale / out.scale
        if _wide(sums.source):
            return lambda acc: _codes(fp.scaled_once(acc.long() + sums.bias, ratio), out)
        m, e = fp.multiplier(ratio)
        return lambda acc: _codes(fp.times(acc.long() + sums.bias, m, e), out)

    def convert(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        return _codes(fp.scaled(k, source.scale / out.scale), out)

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        return _added(ka, kb, a, b, out, fp.scaled)

    def rescale(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        """Files add zero for this, since XNNPACK's own conversion has a multiplier of 8 bits."""
        if shares_grid(source, out):
            return _codes(k, out)
        return self.add(k, k.new_zeros(()), source, source, out)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        return _codes(fp.scaled(ka.long() * kb.long(), a.scale * b.scale / out.scale), out)

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid, kb: Tensor) -> Tensor:
        scaled = fp.scaled_once if _wide(out) else fp.scaled
        return _codes(scaled(acc, a.scale * b.scale / out.scale), out)

    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        count, (m, e) = math.prod(kernel), fp.multiplier(source.scale / out.scale)
        room = min(count.bit_length() - 1, 32, 31 + int(e))
        return _codes(fp.times(total, (m << room) // count, e - room), out)

    def window_average(self, k: Tensor, pooling: Pooling, source: Grid, out: Grid) -> Tensor:
        """Only windows of uneven size get here. The stored codes are averaged."""
        offset, count = stored_offset(source), pooling.count.double()
        mean = round_to_integer(pooling.add_up(k.double()) / count + offset, "half_away")
        return self.rescale((mean - offset).float(), source, out)

    def _sloped(self, k: Tensor, below: Tensor, slope: float, source: Grid, out: Grid) -> Tensor:
        """`below` times `slope` stands for the values under zero."""
        negative = fp.scaled(below, source.scale * float(f32(slope)) / out.scale)
        return _codes(torch.where(k < 0, negative, fp.scaled(k, source.scale / out.scale)), out)

    def prelu(self, k: Tensor, slopes: Weight, source: Grid, out: Grid) -> Tensor:
        return self._sloped(k, k * slopes.codes, float(slopes.scale), source, out)

    def table(self, op: ops.Table, k: Tensor) -> Tensor:
        name, source, out = op.call.op, op.inputs[0].grid, op.output.grid
        if name == "leaky_relu":
            return self._sloped(k, k, op.call.args["negative_slope"], source, out)
        if name == "hardswish" and not _wide(out):
            return _codes(litert_functions.hardswish(k.long(), source, out), out)
        if name == OWN_RSQRT:
            return _codes(self.inverse_root(shifted_by_epsilon(op, k.long()), source, out), out)
        if name not in ("sigmoid", "tanh"):
            return super().table(op, k)
        own = own_grid(name, out)
        if _wide(out):
            y = getattr(litert_functions, f"wide_{name}")(k.long(), source).float()
        else:
            y = super().table(replace(op, output=replace(op.output, type=own)), k)
        return self.rescale(y, own, out)

    def inverse_root(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        return litert_functions.wide_inverse_root(k, source, out)

    def softmax(self, op: ops.Softmax, k: Tensor) -> Tensor:
        own = own_grid("softmax", out := op.output.grid)
        formula = litert_functions.wide_softmax if _wide(out) else litert_functions.softmax
        y = formula(k.long(), op.call.args["dim"], op.inputs[0].grid)
        return self.rescale(_codes(y, own), own, out)

    def interpolated(self, op: ops.Resize, k: Tensor, exact: Tensor) -> Tensor:
        source = op.inputs[0].grid
        total = _blended(k.long() + stored_offset(source), op, exact, _reference_taps, 10)
        y = fp.shifted(total, 10 * (k.dim() - 2)) - stored_offset(source)
        return self.rescale(y.float(), source, op.output.grid)


class LiteRtMicro(LiteRt):
    """It computes an 8-bit sigmoid or tanh in fixed point, where LiteRT fills a table."""

    def inverse_root(self, k: Tensor, source: Grid, out: Grid) -> Tensor:
        return litert_functions.micro_inverse_root(k, source, out)

    def table(self, op: ops.Table, k: Tensor) -> Tensor:
        name, out = op.call.op, op.output.grid
        if name not in ("sigmoid", "tanh") or _wide(out):
            return super().table(op, k)
        own = own_grid(name, out)
        y = getattr(litert_functions, f"micro_{name}")(k.long(), op.inputs[0].grid)
        return self.rescale(_codes(y, own), own, out)


def _blended(x: Tensor, op: ops.Resize, like: Tensor, taps: Taps, bits: int) -> Tensor:
    for axis in range(2, x.dim()):
        found = taps(int(x.shape[axis]), int(like.shape[axis]), op.call.args["align_corners"])
        low, high, weight = (part.to(x.device) for part in found)
        first, weight = x.index_select(axis, low), weight.view(-1, *[1] * (x.dim() - axis - 1))
        x = (first << bits) + (x.index_select(axis, high) - first) * weight
    return x


def _reference_taps(size: int, count: int, corners: bool) -> tuple[Tensor, Tensor, Tensor]:
    ends = int(corners and count > 1)
    step = (1024 * (size - ends) + (count - ends) // 2) // (count - ends)
    place = torch.arange(count) * step + (0 if corners else step // 2 - 512)
    low, high = (place >> 10).clamp(0, size - 1), ((place + 1023) >> 10).clamp(0, size - 1)
    return low, high, place - (low << 10)


def _xnnpack_taps(size: int, count: int, corners: bool) -> tuple[Tensor, Tensor, Tensor]:
    ends = int(corners and count > 1)
    step = f32(size - ends) / f32(count - ends)
    offset = 0.0 if corners else float(f32(0.5) * step - f32(0.5))
    place = (torch.arange(count, dtype=torch.float32) * float(step) + offset).clamp(0, size - 1)
    low = place.long()
    return low, (low + 1).clamp(max=size - 1), ((place - low) * 2048).round().long()


class Xnnpack(LiteRt):
    """It takes the 8-bit operations that it knows, and leaves the rest to LiteRT's own kernels.

    Inputs round `x * (1 / s)` to even. Layers, multiplies and means scale in float32, and a
    multiply's scale is moved until Arm64's fixed-point kernel agrees. Add has 21-bit multipliers,
    leaky ReLU 8 fraction bits, and bilinear weights 11. A 16-bit add shifts each operand before it
    multiplies.
    """

    def bias_limit(self, source: Grid) -> float:
        # ExecuTorch takes a bias as float32, and divides it by its scale again.
        return super().bias_limit(source) if _wide(source) else 2.0**22

    def quantize(self, x: Tensor, out: Grid) -> Tensor:
        return integer.to_codes(x.float() * float(f32(1) / f32(out.scale)), out)

    def requantizer(self, sums: Sums, out: Grid) -> Function:
        if _wide(sums.source):
            return super().requantizer(sums, out)
        ratio = sums.ratio(out)
        return lambda acc: integer.requantize(acc, sums.bias, ratio, out)

    def add(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        if _wide(out):  # files see to it that every element goes through its vector kernel
            return _added(ka, kb, a, b, out, fp.shifted_first)
        ratios = [float(f32(grid.scale) / f32(out.scale)) for grid in (a, b)]
        one = 2.0 ** (21 - math.frexp(max(ratios))[1])
        total = ka.double() * round(ratios[0] * one) + kb.double() * round(ratios[1] * one)
        return _codes((total / one + 0.5).floor_(), out)

    def multiply(self, ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Tensor:
        if _wide(out):
            return super().multiply(ka, kb, a, b, out)
        return integer.to_codes(ka * kb * product_ratio(a, b, out), out)

    def matrix_product(self, acc: Tensor, a: Grid, b: Grid, out: Grid, kb: Tensor) -> Tensor:
        if _wide(out):
            return super().matrix_product(acc, a, b, out, kb)
        return integer.to_codes(acc.float() * product_ratio(a, b, out), out)

    def global_average(
        self, total: Tensor, kernel: Sequence[int], source: Grid, out: Grid
    ) -> Tensor:
        if _wide(out):
            return super().global_average(total, kernel, source, out)
        count, zero = math.prod(kernel), stored_offset(source)
        ratio = f32(source.scale) / f32(out.scale) * (f32(1) / f32(count))
        offset = f32(stored_offset(out)) - f32(count * zero) * ratio
        steps = (total + count * zero).float() * float(ratio) + float(offset)
        return integer.to_codes(steps, out, stored_offset(out))

    def table(self, op: ops.Table, k: Tensor) -> Tensor:
        source, out = op.inputs[0].grid, op.output.grid
        if op.call.op != "leaky_relu" or _wide(out):
            return super().table(op, k)
        above = f32(source.scale) / f32(out.scale)
        below = above * f32(op.call.args["negative_slope"])
        if not all(2.0**-8 <= abs(ratio) <= 127.99 for ratio in (above, below)):
            return super().table(op, k)
        factors = torch.where(k < 0, round(256 * below), round(256 * above))
        return _codes((k.long() * factors + 128) >> 8, out)

    def interpolated(self, op: ops.Resize, k: Tensor, exact: Tensor) -> Tensor:
        if _wide(source := op.inputs[0].grid):
            return super().interpolated(op, k, exact)
        y = fp.high_half(_blended(k.long(), op, exact, _xnnpack_taps, 11), 1, 11 * (k.dim() - 2))
        return self.rescale(y.float(), source, op.output.grid)


class ExecuTorch(Xnnpack):
    """Its XNNPACK backend computes every curved function in float, between two grids."""

    def table(self, op: ops.Table, k: Tensor) -> Tensor:
        return Arithmetic.table(self, op, k)
