"""A streaming summary of a tensor's values, in constant memory."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics import kernels, statistics_kernels

BINS = 2**16
_scratch: dict[int, np.ndarray] = {}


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
        return summarize(x, None)[0]

    def __add__(self, other: "Histogram") -> "Histogram":
        if kernels.available():
            keys, counts = statistics_kernels.merge(
                self.keys, self.counts, other.keys, other.counts
            )
        else:
            keys, slots = np.unique(np.concatenate([self.keys, other.keys]), return_inverse=True)
            counts = np.zeros_like(keys)
            np.add.at(counts, slots, np.concatenate([self.counts, other.counts]))
        return Histogram(keys, counts, min(self.low, other.low), max(self.high, other.high))

    def sorted_values(self) -> tuple[Tensor, Tensor]:
        """Bin centres in rising order, and their counts, both float64."""
        centres = ((self.keys.astype(np.uint32) << 16) | 0x8000).view(np.float32)
        centres = np.where(self.keys & 0x7FFF, centres, 0).astype(np.float64)
        order = np.argsort(centres, kind="stable")
        values = torch.from_numpy(centres[order]).clamp(self.low, self.high)
        return values, torch.from_numpy(self.counts[order]).double()


def summarize(x: Tensor, axis: int | None) -> tuple[Histogram, Tensor]:
    """Also the least and greatest value at each index of `axis`: (2, channels), on the CPU."""
    x = x.detach().float()
    x = x if kernels.is_dense(x) else x.contiguous()
    channels = 1 if axis is None else x.shape[axis]
    inner = x.numel() if axis is None or channels == 1 else x.stride(axis)
    cube = kernels.flat(x).view(-1, channels, inner)
    if kernels.usable(x) and x.numel() < 2**32:
        workers = torch.get_num_threads() if x.numel() > BINS else 1
        # Borrowed for the call, so that an interrupted one leaves no counts behind.
        scratch = _scratch.pop(workers, None)
        scratch = np.zeros((workers, BINS), np.uint32) if scratch is None else scratch
        ends = np.empty((2, channels), np.float32)
        words = cube.view(torch.int32).numpy()
        keys, counts = statistics_kernels.summarize(words, scratch, ends.view(np.int32))
        _scratch[workers] = scratch
    else:
        high_bits = (cube.view(torch.int32).flatten() >> 16) & (BINS - 1)
        every = torch.bincount(high_bits.where(high_bits >= 8, 0), minlength=BINS).cpu().numpy()
        keys = np.flatnonzero(every != 0)
        counts, ends = (
            every[keys],
            torch.stack([cube.amin((0, 2)), cube.amax((0, 2))]).cpu().numpy(),
        )
    return Histogram(keys, counts, float(ends[0].min()), float(ends[1].max())), torch.from_numpy(
        ends
    )
