"""The gain and shift of each channel of a tensor whose grid holds `(x - shift) * gain`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from bittrue.numerics import kernels

NO_TILES = np.empty((2, 0), np.float32)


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
        """(2, length): both, repeated to about the length of a kernel's block."""
        both = np.stack([part.numpy().ravel() for part in (self.gain, self.shift)])
        return np.tile(both, max(kernels.BLOCK // both.shape[1], 1))
