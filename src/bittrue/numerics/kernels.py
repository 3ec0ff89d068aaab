"""Fused, threaded CPU loops. Each has a plain-torch twin beside its caller."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

# Work is cut into fixed blocks, so that sums do not depend on the number of threads.
BLOCK = 8192
# The forward pass leaves one byte an element for the backward pass: the rounding error in units
# of 1/RESIDUAL steps, or a mark for a clipped value.
RESIDUAL, CLIPPED = 250, 127

_lock = threading.Lock()  # numba's fallback thread pool aborts when two threads enter it
_forked = False


def _mark_forked() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)


def usable(x: Tensor) -> bool:
    """Whether these loops can take `x`. OpenMP does not survive a fork, so children cannot."""
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and not _forked


def _kernel(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def compile_lazily(function: Callable[..., Any]) -> Callable[..., Any]:
        options.update(parallel=True, nogil=True, error_model="numpy")
        try:
            compiled = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder can hold the cache
            compiled = numba.njit(**options)(function)

        def launch(*args: Any) -> Any:
            threads = torch.get_num_threads()
            with _lock:
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
                if torch.get_num_threads() != threads:  # starting numba's pool resets OpenMP
                    torch.set_num_threads(threads)
                return compiled(*[a.detach().numpy() if isinstance(a, Tensor) else a for a in args])

        return launch

    return compile_lazily


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or (x.dim() > 2 and x.movedim(1, -1).is_contiguous())


def flat(x: Tensor) -> Tensor:
    """A dense tensor's memory, in the order in which it lies."""
    return x.detach().as_strided((x.numel(),), (1,))


@numba.njit(inline="always")
def _round(u: Any, mode: int) -> Any:
    """`mode` indexes `rounding.ROUNDINGS`."""
    nearest = np.rint(u)
    if mode == 0:
        return nearest
    if mode == 4:
        return np.floor(u)
    half = np.float32(0.5)
    up = mode == 1 or (mode == 2) == (u > 0)
    tie = u + half if up else u - half
    return tie if abs(u - nearest) == half else nearest


@_kernel()
def fake_quantize_forward(x: Any, words: Any, table: Any, mode: int, y: Any, residual: Any) -> Any:
    """Fill `y` and `residual`, with one table row per row of `x`; `words` is `x` seen as int32.

    Returns, per block, the bit patterns of the largest negative and positive magnitudes.
    Comparing patterns runs in vector registers, and lets NaN and infinity win.
    """
    rows = table.shape[0]
    width = x.size // rows
    blocks = (width + BLOCK - 1) // BLOCK
    peaks = np.empty((2, rows * blocks), np.int32)
    for task in prange(rows * blocks):
        row = task // blocks
        start = row * width + task % blocks * BLOCK
        stop = min(start + BLOCK, (row + 1) * width)
        xs, ws, ys, rs = x[start:stop], words[start:stop], y[start:stop], residual[start:stop]
        scale, low, high = table[row, 0], table[row, 1], table[row, 2]
        pass_low, pass_high = table[row, 3], table[row, 4]
        down, up = np.int32(0), np.int32(0)
        for i in range(xs.size):
            u = xs[i] / scale
            q = _round(u, mode)
            q = low if q < low else q
            q = high if q > high else q
            ys[i] = q * scale
            r = np.rint((q - u) * np.float32(RESIDUAL if mode != 4 else RESIDUAL / 2))
            r = r if u > pass_low else np.float32(-CLIPPED)
            r = r if u < pass_high else np.float32(CLIPPED)
            rs[i] = np.int32(r)
        for i in range(ws.size):
            up = max(up, ws[i])
            down = max(down, np.int32(ws[i] ^ np.int32(-(2**31))))
        peaks[0, task], peaks[1, task] = down, up
    return peaks


@_kernel(fastmath={"reassoc"})
def fake_quantize_backward(grad: Any, residual: Any, rows: int, grad_x: Any) -> Any:
    """Fill `grad_x`; return per row the sums of grad * residual, grad below and grad above."""
    width = grad.size // rows
    blocks = (width + BLOCK - 1) // BLOCK
    partial = np.empty((rows * blocks, 3), np.float32)
    zero = np.float32(0)
    for task in prange(rows * blocks):
        row = task // blocks
        start = row * width + task % blocks * BLOCK
        stop = min(start + BLOCK, (row + 1) * width)
        gs, rs, out = grad[start:stop], residual[start:stop], grad_x[start:stop]
        inside, below, above = zero, zero, zero
        for i in range(gs.size):
            g, r = gs[i], np.float32(rs[i])
            passed = g if abs(r) < np.float32(CLIPPED) else zero
            out[i] = passed
            inside += passed * r
            below += g if r == np.float32(-CLIPPED) else zero
            above += g if r == np.float32(CLIPPED) else zero
        partial[task, 0], partial[task, 1], partial[task, 2] = inside, below, above
    return partial


@_kernel()
def requantize(acc: Any, bias: Any, multiplier: Any, low: Any, high: Any, mode: int) -> None:
    """Turn the accumulators `acc[row, channel]` into centred codes, in place."""
    for row in prange(acc.shape[0]):
        values = acc[row]
        for c in range(values.size):
            total = np.int32(np.int32(values[c]) + bias[c])
            q = _round(np.float32(total) * multiplier[c], mode)
            q = low if q < low else q
            values[c] = high if q > high else q


@_kernel()
def look_up(a: Any, b: Any, stride: int, offset: int, table: Any, out: Any) -> None:
    last = table.size - 1
    for i in prange(a.size):
        index = np.int64(a[i]) * stride + np.int64(b[i]) + offset
        out[i] = table[np.uint64(min(max(index, 0), last))]


@_kernel()
def count_high_bits(words: Any, counts: Any) -> None:
    """Histogram float32 bit patterns by their top 16 bits, one row of `counts` per worker."""
    workers = counts.shape[0]
    share = (words.size + workers - 1) // workers
    for worker in prange(workers):
        mine, part = counts[worker], words[worker * share : (worker + 1) * share]
        zeros = 0
        for i in range(part.size):
            # Half of a ReLU's output is zero. Spreading those counts over the unused bins of
            # tiny numbers, and gathering them afterwards, keeps the stores independent.
            key = np.uint32(part[i]) >> np.uint32(16)
            mine[np.uint64(key if key else i & 7)] += 1
        for key in range(1, 8):
            zeros += mine[key]
            mine[key] = 0
        mine[0] += zeros


@_kernel()
def checksum(words: Any) -> int:
    total = 0
    for i in prange(words.size):
        total += np.int64(words[i]) * np.int64(np.int32(2 * i + 1))
    return total
