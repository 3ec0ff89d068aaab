"""Integer formats, and the grid that a format lays over a real range."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bittrue.numerics.rounding import Rounding, straight_through

# `unsigned` has a zero point of 0 too, and turns signed for a tensor that goes negative.
Scheme = Literal["symmetric", "narrow", "unsigned", "asymmetric"]
# How many steps a range may reach beyond the first and the last code, and still count as covered.
Coverage = Literal["whole", "nearest", "open"]
_OVERHANG = {"whole": (0.0, 0.0), "nearest": (0.5, 0.5), "open": (0.0, 1.0)}
Bounds = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)
# Float32 holds every integer up to this, so such sums are exact in any order.
EXACT_SUM = 2**24
# Products and ratios of three such scales stay normal float32 numbers.
MIN_SCALE = 2.0**-40
MULTIPLIER_BITS = 4  # of a block's whole-number scale: see numerics.blocks
MOST_MULTIPLIER = 2**MULTIPLIER_BITS


@dataclass(frozen=True)
class Format:
    bits: int = 8
    scheme: Scheme = "asymmetric"
    per_channel: bool = False
    power_of_two: bool = False
    rounding: Rounding = "half_even"
    coverage: Coverage = "whole"
    max_position: int | None = None  # the scale is at least 2 ** -max_position
    block: int = 0  # how many inputs of a weight share a multiplier, if it has any

    @property
    def code_bits(self) -> int:
        """The bits of what a kernel multiplies by."""
        return self.bits + MULTIPLIER_BITS * bool(self.block)

    @property
    def storage_bits(self) -> int:
        return 8 if self.bits <= 8 else 16

    def __str__(self) -> str:
        words = [f"{self.bits}-bit", self.scheme]
        words += ["per-channel"] * self.per_channel + ["power-of-two"] * self.power_of_two
        words += [f"in blocks of {self.block}"] * bool(self.block)
        return " ".join(words + [self.rounding] * (self.rounding != "half_even"))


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
        # Division is exact here, which a GPU's pow() need not be.
        mantissa = torch.frexp(scale.detach()).mantissa
        power = scale.detach() / mantissa.where(mantissa != 0.5, 1.0)
        scale = straight_through(power, scale * (power / scale.detach()))
    if fmt.scheme == "asymmetric":
        first = straight_through((low / scale).round(), low / scale).clamp(min=-steps)
        last = first + steps
    return Levels(scale, first, last)


def as_float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32).item()


def position_of(scale: float) -> int:
    """The fix position p of the scale 2 ** -p."""
    return 1 - math.frexp(scale)[1]
