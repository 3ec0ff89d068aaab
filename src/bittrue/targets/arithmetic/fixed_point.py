"""The fixed-point steps of LiteRT's reference kernels, on int64 tensors."""

import math
from typing import Any

import torch
from torch import Tensor

_ONE = 2**31


def multiplier(ratio: Any) -> tuple[Tensor, Tensor]:
    """`ratio` as `m * 2 ** (e - 31)`, where m has 31 bits."""
    mantissa, exponent = torch.frexp(torch.as_tensor(ratio, dtype=torch.float64))
    m = ((mantissa.abs() * _ONE + 0.5).floor() * mantissa.sign()).long()
    carries, vanishes = m == _ONE, exponent < -31
    return torch.where(carries, m // 2, m) * ~vanishes, (exponent.long() + carries) * ~vanishes


def high_half(a: Tensor, b: Any, bits: int = 31) -> Tensor:
    """The product of two fractions, with ties upward."""
    return (a * b + (1 << (bits - 1))) >> bits


def shifted(x: Tensor, count: Any) -> Tensor:
    """Divided by `2 ** count`, with ties away from zero."""
    half = (1 << torch.as_tensor(count, device=x.device)) >> 1
    return (x + half - ((x < 0) & (half > 0)).long()) >> count


def times(x: Tensor, m: Tensor, e: Tensor) -> Tensor:
    """It rounds twice."""
    m, e = m.to(x.device), e.to(x.device)
    x = x.long() << e.clamp(min=0) if bool((e > 0).any()) else x.long()
    return shifted(high_half(x, m), (-e).clamp(min=0))


def scaled(x: Tensor, ratio: Any) -> Tensor:
    return times(x, *multiplier(ratio))


def shifted_first(x: Tensor, ratio: float) -> Tensor:
    """For a ratio below 1. It drops the bits that it shifts out, and then rounds once."""
    m, e = map(int, multiplier(ratio))
    return high_half(x >> -e, m)


def short(m: Tensor) -> Tensor:
    """A multiplier's upper 15 bits."""
    return ((m + 2**15) >> 16).clamp(max=2**15 - 1)


def scaled_once(x: Tensor, ratio: Any) -> Tensor:
    """For the 64-bit sums of 16-bit layers."""
    m, e = (part.to(x.device) for part in multiplier(ratio))
    return (x.long() * short(m) + (1 << (14 - e))) >> (15 - e)


def exp_of_negative(x: Tensor, bits: int = 26) -> Tensor:
    """From so many fraction bits to 31: a series below 1/4, and a factor for each higher bit."""
    quarter = 1 << (bits - 2)
    rest = (x & (quarter - 1)) - quarter
    t, at_eighth = (rest << (31 - bits)) + (1 << 28), round(math.exp(-1 / 8) * _ONE)
    t2 = high_half(t, t)
    t3, t4 = high_half(t2, t), high_half(t2, t2)
    series = shifted(high_half(shifted(t4, 2) + t3, round(_ONE / 3)) + t2, 1)
    y = at_eighth + high_half(t + series, at_eighth)
    for bit in range(33 - bits):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * _ONE)
        y = torch.where(((rest - x) & (quarter << bit)) != 0, high_half(y, factor), y)
    return torch.where(x == 0, _ONE - 1, y)


def doubled_reciprocal(x: Tensor) -> Tensor:
    """`2 / (1 + x)`, from 31 fraction bits to 29, by three of Newton's steps."""
    half = (x + _ONE) >> 1
    y = round(48 / 17 * 2**29) + high_half(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        y = y + (high_half(y, 2**29 - high_half(half, y)) << 2)
    return y


def reciprocal_of_one_plus(x: Tensor) -> Tensor:
    """Both have 31 fraction bits."""
    return (doubled_reciprocal(x) << 1).clamp(max=_ONE - 1)
