"""LiteRT's own formulas for curved functions. Arguments and results are centred int64 codes."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from bittrue.ir.types import Grid
from bittrue.numerics.rounding import round_to_integer
from bittrue.targets.arithmetic import fixed_point as fp

_INT16 = -(2**15), 2**15 - 1
# The entries of its table of sigmoid that are one above the nearest whole number.
_RAISED = [
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40,
    41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
]  # fmt: skip


def hardswish(k: Tensor, source: Grid, out: Grid) -> Tensor:
    fine, unit = k << 7, np.float32(source.scale) / np.float32(128)
    m, e = fp.multiplier(float(unit / np.float32(out.scale)))
    gate_m, gate_e = fp.multiplier(float(unit / np.float32(3 / 2**15)))
    gate = (fine << (gate_e - 1).clamp(min=0)).clamp(*_INT16)
    gate = fp.high_half(gate, fp.short(gate_m), 15)
    gate = (gate << 1).clamp(*_INT16) if gate_e > 0 else fp.shifted(gate, -gate_e)
    product = ((gate + 2**15) >> 1) * fp.high_half(fine, fp.short(m), 15)
    return fp.shifted(product.div(2**15, rounding_mode="trunc"), (-e).clamp(min=0))


@cache
def _sigmoids() -> Tensor:
    table = ((torch.arange(256).double() / 24).sigmoid() * 2**16).round().long()
    table[_RAISED] += 1
    return table


def _interpolated(k: Tensor, source: Grid, bits: int, last: int) -> tuple[Tensor, Tensor]:
    """The table at the size of each code, with `bits` more; and where the code is negative."""
    mantissa, exponent = math.frexp(source.scale * 4096 * 3)
    shift = min(max(15 - exponent - (mantissa > 32767 / 32768), 0), 31)
    x = (k * int(source.scale * 4096 * 3 * 2**shift) + (1 << shift >> 1)) >> shift
    index, rest = x.abs() >> bits, x.abs() & ((1 << bits) - 1)
    below, above = (_sigmoids()[index.clamp(max=254) + step] for step in (0, 1))
    return torch.where(index < 255, (below << bits) + rest * (above - below), last), x < 0


def wide_sigmoid(k: Tensor, source: Grid) -> Tensor:
    y, negative = _interpolated(k, source, 9, 0x7FFF << 10)
    return (torch.where(negative, 2**25 - 1 - y, y) + 2**9) >> 10


def wide_tanh(k: Tensor, source: Grid) -> Tensor:
    y, negative = _interpolated(k, source, 8, 0xFFFF << 8)
    return (torch.where(negative, 2**23 - 1 - y, y - 2**23) + 2**7) >> 8


@cache
def _line_ends(function: Callable[[Tensor], Tensor], start: float, stop: float) -> Tensor:
    """Of 512 straight pieces, in 2 ** -15. Each is moved by half of its error in the middle."""
    values = function(torch.linspace(start, stop, 1025, dtype=torch.float64)) * 2**15
    ends = round_to_integer(values, "half_away")
    middles = round_to_integer((values[2::2] + ends[:-1:2]) / 2, "half_away")
    ends[:-1:2] -= round_to_integer((middles - ends[1::2]) / 2, "half_away")
    return ends[::2].clamp(*_INT16).long()


def _on_lines(ends: Tensor, x: Tensor) -> Tensor:
    x, ends = x.clamp(*_INT16), ends.to(x.device)
    first, second = (ends[(x >> 7) + 256 + step] for step in (0, 1))
    return first + (((second - first) * (x & 127) + 64) >> 7)


def _over_one_plus(x: Tensor) -> Tensor:
    return 1 / (1 + x)


def wide_softmax(k: Tensor, axis: int, source: Grid) -> Tensor:
    """In 2 ** -15."""
    below = fp.scaled(k - k.amax(axis, keepdim=True), source.scale / (10 / 65535))
    powers = _on_lines(_line_ends(torch.exp, -10.0, 0.0), below + 2**15 - 1)
    total = powers.sum(axis, keepdim=True)
    length = torch.frexp(total.double()).exponent.long()
    mantissa = ((total << (31 - length)) + 2**13) >> 14
    inverse = _on_lines(_line_ends(_over_one_plus, 0.0, 1.0), mantissa - 3 * 2**15)
    return (powers * inverse + (1 << (length - 2))) >> (length - 1)


def wide_inverse_root(k: Tensor, source: Grid, out: Grid) -> Tensor:
    """LiteRT fills its table in float32."""
    scales = np.float32(source.scale), np.float32(out.scale)
    low, high = (np.float32(end) * scales[0] for end in _INT16)
    step, top = (high - low) / np.float32(512), np.float32(_INT16[1]) * scales[1]
    inverse = np.float32(2**16) / (top - np.float32(_INT16[0]) * scales[1])

    def at(x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, np.float32(1) / np.sqrt(np.abs(x) + (x <= 0)), top) * inverse

    def whole(x: np.ndarray) -> np.ndarray:
        return np.trunc(x + np.copysign(0.5, x.astype(np.float64))).astype(np.float32)

    starts = low + np.arange(513, dtype=np.float32) * step
    ends, middles = whole(at(starts[:-1])), whole(at(starts[:-1] + step / np.float32(2)))
    ends -= whole((whole((at(starts[1:]) + ends) / np.float32(2)) - middles) / np.float32(2))
    table = np.append(ends, whole(at(np.array([high])))).clip(*_INT16)
    return _on_lines(torch.from_numpy(table).long(), k)


def micro_inverse_root(k: Tensor, source: Grid, out: Grid) -> Tensor:
    """Five of Newton's steps from 1, with 28 fraction bits."""
    pairs = (31 - torch.frexp(k.clamp(min=2).double()).exponent.long()) // 2 - 1
    half = fp.shifted(k.clamp(min=2) << 2 * pairs >> 1, 1)
    x, most = torch.full_like(k, 2**28), 2**31 - 1
    for _ in range(5):
        cube = (fp.high_half(fp.high_half(x, x), x) << 6).clamp(-most - 1, most)
        x = (fp.high_half(x, 3 * 2**27) - fp.high_half(half, cube) << 3).clamp(-most - 1, most)
    m, shift = fp.high_half(x, round(2**30.5)), 11 - pairs
    m, shift = (m << (-shift).clamp(min=0)).where(k > 1, most), shift.clamp(min=0) * (k > 1)
    ratio = 1 / float(np.sqrt(np.float32(source.scale)) * np.float32(out.scale))
    factor, exponent = fp.multiplier(ratio)
    y = fp.times(fp.times(torch.ones_like(k), m, 20 - shift), factor, exponent - 20)
    return y.where(k > 0, _INT16[1])


def softmax(k: Tensor, axis: int, source: Grid) -> Tensor:
    """In 256ths."""
    m, e = (int(part) for part in fp.multiplier(min(source.scale * 2**26, 2**31 - 1)))
    below = k - k.amax(axis, keepdim=True)
    counts = below >= -((31 << 26) >> max(e, 0))
    powers = fp.exp_of_negative(fp.high_half(below * counts << max(e, 0), m)) * counts
    total = fp.shifted(powers, 12).sum(axis, keepdim=True)
    length = torch.frexp(total.double()).exponent.long()
    inverse = fp.reciprocal_of_one_plus((total << (32 - length)) - 2**31)
    return fp.shifted(fp.high_half(inverse, powers), length + 3)


def _radius_and_input(k: Tensor, source: Grid) -> tuple[int, Tensor]:
    """The code from which tflite-micro saturates; and minus each size, with 27 fraction bits."""
    m, e = fp.multiplier(source.scale * 2**27)
    radius = math.floor(15 * 2.0 ** (27 - int(e)))
    return radius, -fp.times(k * (k.abs() < radius), m, e).abs()


def micro_sigmoid(k: Tensor, source: Grid) -> Tensor:
    """In 256ths."""
    radius, x = _radius_and_input(k, source)
    y = fp.reciprocal_of_one_plus(fp.exp_of_negative(x, 27))
    y = torch.where(x == 0, 2**30, torch.where(k > 0, y, 2**31 - 1 - y))
    return torch.where(k <= -radius, 0, torch.where(k >= radius, 255, fp.shifted(y, 23)))


def micro_tanh(k: Tensor, source: Grid) -> Tensor:
    """In 128ths."""
    radius, x = _radius_and_input(k, source)
    y = (fp.doubled_reciprocal(fp.exp_of_negative(x)) - 2**29) << 2
    y = fp.shifted(y.clamp(max=2**31 - 1) * k.sign() * (x != 0), 24)
    return torch.where(k <= -radius, -128, torch.where(k >= radius, 127, y))
