"""One tensor's grid, in the terms that AIMET's files use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bittrue.errors import QuantizationError
from bittrue.ir.types import QType
from bittrue.numerics.formats import Format


@dataclass(frozen=True)
class Encoding:
    """One tensor's scale, offset and bit width, in the terms that AIMET's files use.

    Integers q from 0 to `steps` stand for `scale * (q + offset)`, with a scale for each channel.
    """

    bits: int
    symmetric: bool
    scale: tuple[float, ...]
    offset: int
    steps: int

    @classmethod
    def of(cls, fmt: Format | QType, scale: Sequence[float], zero_point: int) -> "Encoding":
        """A symmetric scheme's `zero_point` only tells `unsigned` from its signed fallback."""
        narrow = fmt.scheme == "narrow"
        if isinstance(fmt, Format) and fmt.block:  # the grid of codes times multipliers
            fmt = replace(fmt, bits=fmt.code_bits)
        from_zero_point = fmt.scheme == "asymmetric" or (fmt.scheme, zero_point) == ("unsigned", 0)
        offset = -zero_point if from_zero_point else narrow - 2 ** (fmt.bits - 1)
        steps = 2**fmt.bits - 1 - narrow
        return cls(fmt.bits, fmt.scheme != "asymmetric", tuple(scale), offset, steps)

    @classmethod
    def from_range(
        cls, low: Sequence[float], high: Sequence[float], bits: int, symmetric: bool
    ) -> "Encoding":
        """AIMET's encoding for a range: it holds zero, and one integer less if centred."""
        if (
            len(low) != len(high)
            or not low
            or not all(a <= b and math.isfinite(b - a) for a, b in zip(low, high, strict=False))
        ):
            raise QuantizationError(
                f"{list(low)[:4]} to {list(high)[:4]} is no range. Give a finite min and max for "
                "each channel, in that order."
            )
        pairs = [(min(a, 0.0), max(b, 0.0)) for a, b in zip(low, high, strict=True)]
        pairs = [(a, b if b > a else 1e-5) for a, b in pairs]
        steps = 2**bits - 1 - (symmetric and all(a == -b for a, b in pairs))
        scale = tuple((b - a) / steps for a, b in pairs)
        # Channels without any weight have no say in the offset.
        widest = max(range(len(scale)), key=scale.__getitem__)
        return cls(bits, symmetric, scale, round(pairs[widest][0] / scale[widest]), steps)

    @property
    def min(self) -> tuple[float, ...]:
        return tuple(scale * self.offset for scale in self.scale)

    @property
    def max(self) -> tuple[float, ...]:
        return tuple(scale * (self.offset + self.steps) for scale in self.scale)
