"""The gain and shift of each channel of a tensor whose grid holds `(x - shift) * gain`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from bittrue.numerics import kernels

NO_TILES = np.empty((3, 0), np.float32)
_TILE = 1024  # several of them fit the first cache


def tiled(rows: np.ndarray) -> np.ndarray:
    """Rows of a number for each channel, repeated to the length of a kernel's block."""
    return rows[:, None].repeat(max(_TILE // rows.shape[1], 1), 1).reshape(len(rows), -1)


@dataclass(frozen=True)
class Factors:
    """Both are shaped to broadcast against the tensor."""

    gain: Tensor
    shift: Tensor

    def applied(self, x: Tensor) -> Tensor:
        return (x - self.shift) * self.gain

    def undone(self, y: Tensor) -> Tensor:
        return y / self.gain + self.shift

    def can_fuse(self, x: Tensor) -> bool:
        """Whether the CPU kernels can apply them: the channels must be innermost in dense `x`."""
        axes = [axis for axis in range(-self.gain.dim(), 0) if self.gain.shape[axis] > 1]
        return kernels.usable(x) and len(axes) == 1 and x.stride(axes[0]) == 1

    @cached_property
    def tiles(self) -> np.ndarray:
        both = np.stack([part.numpy().ravel() for part in (self.gain, self.shift)])
        return tiled(both)

    @property
    def before(self) -> np.ndarray:
        """As the forward kernel takes them."""
        gain, shift = self.tiles
        return np.stack([shift, gain, np.zeros_like(gain)])
