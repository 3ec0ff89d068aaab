"""A streaming summary of a tensor's values, in constant memory."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics import kernels

BINS = 2**16


@dataclass(frozen=True)
class Histogram:
    """Counts by the top 16 bits of each float32: 128 bins to every power of two.

    The bins never move, so the result does not depend on the order or the batching of the data.
    Only occupied bins are kept.
    """

    keys: np.ndarray
    counts: np.ndarray
    low: float
    high: float

    @classmethod
    def of(cls, x: Tensor) -> "Histogram":
        x = x.detach().float()
        x = kernels.flat(x if kernels.is_dense(x) else x.contiguous())
        if kernels.usable(x):
            workers = torch.get_num_threads() if x.numel() > 4 * BINS else 1
            partial = np.zeros((workers, BINS), np.int64)
            kernels.count_high_bits(x.view(torch.int32).numpy(), partial)
            counts = partial[0] if workers == 1 else partial.sum(0)
        else:
            keys = (x.view(torch.int32) >> 16) & (BINS - 1)
            counts = torch.bincount(keys.where(keys >= 8, 0), minlength=BINS).cpu().numpy()
        occupied = np.flatnonzero(counts != 0)
        low, high = torch.aminmax(x)
        return cls(occupied, counts[occupied], float(low), float(high))

    def __add__(self, other: "Histogram") -> "Histogram":
        counts = np.zeros(BINS, np.int64)
        counts[self.keys] = self.counts
        counts[other.keys] += other.counts
        keys = np.flatnonzero(counts != 0)
        return Histogram(keys, counts[keys], min(self.low, other.low), max(self.high, other.high))

    def sorted_values(self) -> tuple[Tensor, Tensor]:
        """Bin centres in rising order, and their counts, both float64."""
        centres = ((self.keys.astype(np.uint32) << 16) | 0x8000).view(np.float32)
        centres = np.where(self.keys & 0x7FFF, centres, 0).astype(np.float64)
        order = np.argsort(centres, kind="stable")
        values = torch.from_numpy(centres[order]).clamp(self.low, self.high)
        return values, torch.from_numpy(self.counts[order]).double()
