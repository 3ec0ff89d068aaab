"""Integer formats, and the grid that a format lays over a real range."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics.rounding import Rounding, round_to_integer, straight_through

# `unsigned` has a zero point of 0 too, and turns signed for a tensor that goes negative.
Scheme = Literal["symmetric", "narrow", "unsigned", "asymmetric"]
# How many steps a range may reach beyond the first and the last code, and still count as covered.
Coverage = Literal["whole", "nearest", "open"]
_OVERHANG = {"whole": (0.0, 0.0), "nearest": (0.5, 0.5), "open": (0.0, 1.0)}
Bounds = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)
# Products and ratios of three such scales stay normal float32 numbers.
MIN_SCALE = 2.0**-40


@dataclass(frozen=True)
class Format:
    bits: int = 8
    scheme: Scheme = "asymmetric"
    per_channel: bool = False
    power_of_two: bool = False
    rounding: Rounding = "half_even"
    coverage: Coverage = "whole"
    max_position: int | None = None  # the scale is at least 2 ** -max_position

    @property
    def storage_bits(self) -> int:
        return 8 if self.bits <= 8 else 16

    def __str__(self) -> str:
        words = [f"{self.bits}-bit", self.scheme]
        words += ["per-channel"] * self.per_channel + ["power-of-two"] * self.power_of_two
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


@dataclass(frozen=True)
class Grid:
    """One activation's deployed encoding.

    The simulation holds *centred codes* k in `low..high`, as float32. The real value is
    `scale * k`, and a file stores the unsigned integer `k + zero_point`, or if the grid is
    `signed`, k itself.
    """

    scale: float
    zero_point: int
    low: int
    high: int
    storage_bits: int = 8
    rounding: Rounding = "half_even"
    signed: bool = False

    @classmethod
    def of(
        cls, scale: float, low: float, high: float, fmt: Format, signed_types: bool = False
    ) -> "Grid":
        centred = fmt.scheme != "asymmetric" and low < 0
        zero_point = 2 ** (fmt.storage_bits - 1) if centred else -int(low)
        storage = fmt.storage_bits, fmt.rounding, centred and signed_types
        return cls(as_float32(scale), zero_point, int(low), int(high), *storage)

    @property
    def stored_zero(self) -> int:
        """The zero point that goes with `dtype`."""
        return 0 if self.signed else self.zero_point

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'int' if self.signed else 'uint'}{self.storage_bits}")

    @property
    def storage_range(self) -> tuple[int, int]:
        """The centred codes that the storage type could hold."""
        return -self.zero_point, 2**self.storage_bits - 1 - self.zero_point

    def quantize(self, x: Tensor) -> Tensor:
        # A tensor divisor: CUDA turns division by a Python number into a multiplication.
        steps = x.float() / torch.tensor([self.scale], device=x.device)
        return round_to_integer(steps.view_as(x), self.rounding).clamp_(self.low, self.high)

    def dequantize(self, codes: Tensor) -> Tensor:
        # Adding zero turns -0.0, which integers cannot hold, into 0.0.
        return (codes * self.scale).add_(0.0)

    def widened(self) -> "Grid":
        """The range of its storage type, in 16 bits."""
        if self.storage_bits == 16:
            return self
        zero = self.zero_point * 256
        return replace(
            self,
            scale=self.scale / 256,
            zero_point=zero,
            low=-zero,
            high=2**16 - 1 - zero,
            storage_bits=16,
        )

    def within(self, bounds: Bounds) -> "Grid":
        """This grid, clamped as a ReLU or clip with these real bounds would clamp it."""
        if bounds == UNBOUNDED:
            return self
        low, high = self.quantize(torch.tensor(bounds)).tolist()
        return replace(self, low=int(low), high=int(high))


def as_float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32).item()


def position_of(scale: float) -> int:
    """The fix position p of the scale 2 ** -p."""
    return 1 - math.frexp(scale)[1]
