"""Fake quantization with a scale for each token, in one pass over the activation."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bittrue.numerics import kernels
from bittrue.numerics.kernels import kernel, memory


def can_fuse(x: Tensor) -> bool:
    return kernels.usable(x) and x.is_contiguous()


def snapped_by_token(x: Tensor, bits: int, factors: tuple[Tensor, Tensor] | None) -> Tensor:
    """`x` plus the error of `rounded_by_token` on `(x - shift) * gain`. Its gradient is `x`'s."""
    gain, shift = factors or (x.new_ones(x.shape[-1]), x.new_zeros(x.shape[-1]))
    return _Snapped.apply(x, bits, gain, shift)


class _Snapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: int, gain: Tensor, shift: Tensor) -> Tensor:
        y, top = torch.empty_like(x), np.float32(2 ** (bits - 1) - 1)
        given, out = (memory(t).reshape(-1, x.shape[-1]) for t in (x, y))
        _snap_rows(given, memory(gain), memory(shift), top, out)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


@kernel()
def _snap_rows(x: Any, gain: Any, shift: Any, top: Any, y: Any) -> None:
    for row in prange(x.shape[0]):
        xs, ys, peak = x[row], y[row], np.int32(0)
        for i in range(xs.size):
            # Comparing bit patterns runs in vector registers, and lets NaN and infinity win.
            word = np.float32((xs[i] - shift[i]) * gain[i]).view(np.int32)
            peak = max(peak, np.int32(word & np.int32(2**31 - 1)))
        size = np.int32(peak).view(np.float32)
        step = (np.float32(1e-30) if size < np.float32(1e-30) else size) / top
        for i in range(xs.size):
            held = (xs[i] - shift[i]) * gain[i]
            ys[i] = xs[i] + (np.rint(held / step) * step - held) / gain[i]
