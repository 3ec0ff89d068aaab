"""Integer formats. The command reads targets without PyTorch, so this does not import it."""

import math
from dataclasses import dataclass
from typing import Literal

# `half_up` sends ties toward +infinity, and `half_down` toward zero.
Rounding = Literal["half_even", "half_up", "half_away", "half_down", "floor", "stochastic"]
# `unsigned` has a zero point of 0 too, and turns signed for a tensor that goes negative.
Scheme = Literal["symmetric", "narrow", "unsigned", "asymmetric"]
# How many steps a range may reach beyond the first and the last code, and still count as covered.
Coverage = Literal["whole", "nearest", "open"]
Bounds = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)
# Float32 holds every integer up to this, so such sums are exact in any order.
EXACT_SUM = 2**24
LARGEST_SUM = 2**31 - 1  # in a device's accumulator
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
