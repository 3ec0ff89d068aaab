"""Fused, threaded CPU loops. Each takes NumPy arrays, and its caller has a plain-torch twin."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from bittrue.numerics.rounding import ROUNDINGS

# Work is cut into fixed blocks, so that sums do not depend on the number of threads.
BLOCK = 8192
# The forward pass leaves one byte an element for the backward pass: the rounding error in units
# of 1/RESIDUAL steps, or a mark for a clipped value.
RESIDUAL, CLIPPED = 250, 127
_MAGIC = np.float32(1.5 * 2**23)
_FLOOR = ROUNDINGS.index("floor")

_lock = threading.Lock()  # numba's fallback thread pool aborts when two threads enter it
_local = threading.local()
_forked = False


def _mark_forked() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)


def available() -> bool:
    """OpenMP does not survive a fork, so a child process runs the plain twins."""
    return not _forked


def usable(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.jit.is_tracing()
    return plain and x.numel() > 0 and available()


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def compile_lazily(function: Callable[..., Any]) -> Callable[..., Any]:
        options.setdefault("parallel", True)
        options.update(nogil=True, error_model="numpy")
        try:
            compiled = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder can hold the cache
            compiled = numba.njit(**options)(function)

        def launch(*args: Any) -> Any:
            with _lock:
                if getattr(_local, "threads", 0) != (threads := torch.get_num_threads()):
                    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
                    torch.set_num_threads(threads)  # starting numba's pool resets OpenMP's count
                    _local.threads = threads
                return compiled(*args)

        return launch

    return compile_lazily


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or (x.dim() > 2 and x.movedim(1, -1).is_contiguous())


def flat(x: Tensor) -> Tensor:
    """A dense tensor's memory, in the order in which it lies."""
    return x.detach().as_strided((x.numel(),), (1,))


def array(x: Tensor) -> np.ndarray:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        x = torch.from_dlpack(x.detach())  # numpy() pins a storage, which FSDP has to free
    return x.numpy()


def memory(x: Tensor) -> np.ndarray:
    """`flat` as an array, which is what the loops take."""
    return array(x).ravel("K")


@numba.njit(inline="always")
def _round(u: Any, mode: int) -> Any:
    """`mode` indexes `rounding.ROUNDINGS`."""
    nearest = np.rint(u)
    if mode == 0:
        return nearest
    if mode == _FLOOR:
        return np.floor(u)
    half = np.float32(0.5)
    up = mode == 1 or (mode == 2) == (u > 0)
    tie = u + half if up else u - half
    return tie if abs(u - nearest) == half else nearest


@numba.njit(inline="always", error_model="numpy")
def _snap(xs: Any, row: Any, mode: int, ys: Any, rs: Any, cs: Any) -> tuple[Any, Any]:
    scale, low, high, pass_low, pass_high = row[0], row[1], row[2], row[3], row[4]
    unit, first = np.float32(RESIDUAL if mode != _FLOOR else RESIDUAL / 2), np.float32(_MAGIC - low)
    down, up = np.int32(0), np.int32(0)
    for i in range(xs.size):
        # Comparing bit patterns runs in vector registers, and lets NaN and infinity win.
        word = np.float32(xs[i]).view(np.int32)
        down, up = max(down, np.int32(word ^ np.int32(-(2**31)))), max(up, word)
        u = xs[i] / scale
        q = _round(u, mode)
        q = low if q < low else q
        q = high if q > high else q
        ys[i] = q * scale
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the lowest bits.
        r = np.float32((q - u) * unit + _MAGIC)
        r = r if u > pass_low else np.float32(_MAGIC - CLIPPED)
        r = r if u < pass_high else np.float32(_MAGIC + CLIPPED)
        rs[i], cs[i] = np.float32(r).view(np.int32), np.float32(q + first).view(np.int32)
    return down, up


@numba.njit(inline="always")
def _prepare(xs: Any, before: Any, ys: Any) -> None:
    centre, gain, bias = before[0], before[1], before[2]
    for i in range(xs.size if gain.size else 0):
        ys[i] = (xs[i] - centre[i]) * gain[i] + bias[i]
    for i in range(0 if gain.size else xs.size):
        ys[i] = xs[i]


@kernel()
def fake_quantize_forward(
    x: Any, table: Any, before: Any, after: Any, mode: int, y: Any, residual: Any, codes: Any
) -> Any:
    """Fill `y`, `residual` and, unless it is empty, `codes`; each row of `x` has a table row.

    What is snapped is `(x - before[0]) * before[1] + before[2]`, and `y` is the result over
    `after[0]`, plus `after[1]`. Each of these has a block's length, or is empty. `y` may be `x`
    itself. Returns the reach from zero.
    """
    rows, block = table.shape[0], before.shape[1] or BLOCK
    width = x.size // rows
    blocks = (width + block - 1) // block
    peaks, in_place = np.empty((rows * blocks, 2), np.int32), x.ctypes.data == y.ctypes.data
    for task in prange(rows * blocks):
        row = task // blocks
        start = row * width + task % blocks * block
        stop = min(start + block, (row + 1) * width)
        xs, ys, rs = x[start:stop], y[start:stop], residual[start:stop]
        cs = codes[start:stop] if codes.size else np.empty(stop - start, np.uint8)
        # A loop runs in vector registers only if arrays that overlap are one and the same, and
        # if the mode is a literal.
        if mode == 0 and not (in_place or before.size):
            down, up = _snap(xs, table[row], 0, ys, rs, cs)
        else:
            if not in_place:
                _prepare(xs, before, ys)
            elif before.size:
                _prepare(ys, before, ys)
            if mode == 0:
                down, up = _snap(ys, table[row], 0, ys, rs, cs)
            else:
                down, up = _snap(ys, table[row], mode, ys, rs, cs)
        peaks[task, 0], peaks[task, 1] = down, up
        gain, shift = after[0], after[1]
        for i in range(ys.size if gain.size else 0):
            ys[i] = ys[i] / gain[i] + shift[i]
    for task in range(1, rows * blocks):
        for side in range(2):
            peaks[0, side] = max(peaks[0, side], peaks[task, side])
    return peaks[0]


@numba.njit(inline="always", error_model="numpy")
def finish_gradient(partial: Any, row: Any, unit: float, out: Any) -> None:
    """A table row's gradient, from each task's sums: passed g * r, clipped g, clipped g * r."""
    inner, total, difference = 0.0, 0.0, 0.0
    for task in range(partial.shape[0]):
        inner += partial[task, 0] / unit
        total += partial[task, 1]
        difference += partial[task, 2] / CLIPPED
    below, above = (total - difference) / 2, (total + difference) / 2
    out[0] = inner + below * row[1] + above * row[2]
    out[1], out[2], out[3], out[4] = below * row[0], above * row[0], 0, 0


@kernel(fastmath={"reassoc", "contract"})
def fake_quantize_backward(
    grad: Any, residual: Any, table: Any, factors: Any, unit: float, grad_x: Any, grad_table: Any
) -> None:
    rows, block = table.shape[0], factors.shape[1] or BLOCK
    width = grad.size // rows
    blocks = (width + block - 1) // block
    partial = np.empty((rows * blocks, 3), np.float32)
    zero, mark = np.float32(0), np.float32(CLIPPED)
    weights = np.ones(block, np.float32)
    for i in range(factors.shape[1]):
        weights[i] /= factors[0, i]
    for task in prange(rows * blocks):
        row = task // blocks
        start = row * width + task % blocks * block
        stop = min(start + block, (row + 1) * width)
        gs, rs, out = grad[start:stop], residual[start:stop], grad_x[start:stop]
        inside, clipped, signed = zero, zero, zero
        for i in range(gs.size):
            r = np.float32(rs[i])
            out[i], g = gs[i] if abs(r) < mark else zero, gs[i] * weights[i]
            blocked = zero if abs(r) < mark else g
            inside += (g if abs(r) < mark else zero) * r
            clipped += blocked
            signed += blocked * r
        partial[task, 0], partial[task, 1], partial[task, 2] = inside, clipped, signed
    for row in range(rows):
        finish_gradient(
            partial[row * blocks : (row + 1) * blocks], table[row], unit, grad_table[row]
        )


@kernel()
def requantize(acc: Any, bias: Any, multiplier: Any, low: Any, high: Any, mode: int) -> None:
    """Turn the accumulators `acc[row, channel]` into centred codes, in place."""
    for row in prange(acc.shape[0]):
        values = acc[row]
        for c in range(values.size):
            total = np.int32(np.int32(values[c]) + bias[c])
            q = _round(np.float32(total) * multiplier[c], mode)
            q = low if q < low else q
            values[c] = high if q > high else q


@kernel()
def look_up(a: Any, b: Any, stride: int, offset: int, table: Any, out: Any) -> None:
    last = table.size - 1
    for i in prange(a.size):
        index: Any = np.int64(a[i]) * stride + np.int64(b[i]) + offset
        out[i] = table[np.uint64(min(max(index, 0), last))]


@kernel()
def decode(codes: Any, entry: Any, factors: Any, out: Any) -> None:
    """The `y` of `fake_quantize_forward`, for a table of one row."""
    block, scale, low = factors.shape[1] or BLOCK, entry[0], entry[1]
    for task in prange((codes.size + block - 1) // block):
        cs, ys = codes[task * block : (task + 1) * block], out[task * block : (task + 1) * block]
        gain, shift = factors[0], factors[1]
        for i in range(cs.size):
            ys[i] = (np.float32(cs[i]) + low) * scale
        for i in range(ys.size if gain.size else 0):
            ys[i] = ys[i] / gain[i] + shift[i]


@kernel()
def checksum(words: Any) -> int:
    total: Any = 0
    for i in prange(words.size):
        total += np.int64(words[i]) * np.int64(np.int32(2 * i + 1))
    return total
