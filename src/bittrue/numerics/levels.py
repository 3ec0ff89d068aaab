"""The grid that a format lays over a real range."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bittrue.numerics.formats import MIN_SCALE, MOST_MULTIPLIER, Format
from bittrue.numerics.rounding import straight_through

_OVERHANG = {"whole": (0.0, 0.0), "nearest": (0.5, 0.5), "open": (0.0, 1.0)}


class Levels(NamedTuple):
    """The representable values are `scale * k` for each integer k from `low` to `high`."""

    scale: Tensor
    low: Tensor
    high: Tensor


def fit(low: Tensor, high: Tensor, fmt: Format, min_scale: Tensor | float = MIN_SCALE) -> Levels:
    """The finest levels that hold zero and cover each range. Differentiable, straight through."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    steps, half = 2**fmt.bits - 1, 2 ** (fmt.bits - 1)
    first = torch.full_like(low, 1 - half if fmt.scheme == "narrow" else -half)
    last = torch.full_like(high, half - 1)
    if fmt.block:
        first, last = first * MOST_MULTIPLIER, last * MOST_MULTIPLIER
    below, above = _OVERHANG[fmt.coverage]
    if fmt.scheme == "asymmetric":
        # A tensor divisor: CUDA turns division by a Python number into a multiplication.
        scale = high / (count := torch.full_like(high, steps)) - low / count
    else:
        scale = torch.maximum(high / (last + above), low / (first - below))
    if fmt.scheme == "unsigned":
        signed = low < 0
        scale = torch.where(signed, scale, high / torch.full_like(high, steps + above))
        first, last = first * signed, torch.where(signed, last, steps)
    scale = scale.clamp(min=min_scale)
    if fmt.max_position is not None:
        scale = scale.clamp(min=2.0**-fmt.max_position)
    if fmt.power_of_two:
        power = next_power_of_two(scale.detach())
        scale = straight_through(power, scale * (power / scale.detach()))
    if fmt.scheme == "asymmetric":
        first = straight_through((low / scale).round(), low / scale).clamp(min=-steps)
        last = first + steps
    return Levels(scale, first, last)


def next_power_of_two(x: Tensor) -> Tensor:
    """Of positive normal numbers, by their bits. A GPU's pow() may be inexact; MPS has no frexp."""
    whole, mantissa = (
        (torch.int64, 2**52 - 1) if x.dtype == torch.float64 else (torch.int32, 2**23 - 1)
    )
    wide = x if x.dtype == torch.float64 else x.float()
    power = ((wide.view(whole) + mantissa) & ~mantissa).view(wide.dtype)
    return x.where(x.isnan(), power.to(x.dtype))


def as_float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32).item()


def position_of(scale: float) -> int:
    """The fix position p of the scale 2 ** -p."""
    return 1 - math.frexp(scale)[1]
