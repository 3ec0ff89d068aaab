"""One tensor's grid, in the terms that AIMET's files use."""

from collections.abc import Sequence
from dataclasses import dataclass

from bittrue.numerics.formats import Format


@dataclass(frozen=True)
class Encoding:
    """Codes q from 0 to `steps` stand for `scale * (q + offset)`, with a scale for each channel."""

    bits: int
    symmetric: bool
    scale: tuple[float, ...]
    offset: int
    steps: int

    @classmethod
    def of(cls, fmt: Format, scale: Sequence[float], zero_point: int) -> "Encoding":
        """A symmetric scheme's `zero_point` only tells `unsigned` from its signed fallback."""
        narrow = fmt.scheme == "narrow"
        from_zero_point = fmt.scheme == "asymmetric" or (fmt.scheme, zero_point) == ("unsigned", 0)
        offset = -zero_point if from_zero_point else narrow - 2 ** (fmt.bits - 1)
        steps = 2**fmt.bits - 1 - narrow
        return cls(fmt.bits, fmt.scheme != "asymmetric", tuple(scale), offset, steps)

    @property
    def min(self) -> tuple[float, ...]:
        return tuple(scale * self.offset for scale in self.scale)

    @property
    def max(self) -> tuple[float, ...]:
        return tuple(scale * (self.offset + self.steps) for scale in self.scale)
