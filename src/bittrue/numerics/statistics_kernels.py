"""Fused CPU loops that summarize a tensor."""

from typing import Any

import numba
import numpy as np
from numba import prange

from bittrue.numerics.kernels import BLOCK, kernel

_LOWEST, _HIGHEST = np.int32(-(2**31)), np.int32(2**31 - 1)


@numba.njit(inline="always")
def _ordered(word: Any) -> Any:
    """A float32's bits as an integer that sorts alike, NaN outermost. It is its own inverse."""
    return np.int32(word ^ (np.int32(word >> np.int32(31)) & _HIGHEST))


@numba.njit(inline="always")
def _ends(words: Any) -> tuple[Any, Any]:
    low, high = _HIGHEST, _LOWEST
    for i in range(words.size):
        value = _ordered(words[i])
        low, high = min(low, value), max(high, value)
    return low, high


@kernel()
def row_extremes(words: Any, out: Any) -> None:
    """`out[0]` and `out[1]` get each row's least and greatest value. All are float32 bits."""
    for row in prange(words.shape[0]):
        low, high = _ends(words[row])
        out[0, row], out[1, row] = _ordered(low), _ordered(high)


@kernel()
def largest_pairs(rows: Any, firsts: Any, out: Any, apart: int) -> None:
    """`out` gets the bits of each row's greatest |x[i] + x[i + apart]|, masked by `firsts[i]`."""
    for row in prange(rows.shape[0]):
        left, right, peak = rows[row, : firsts.size], rows[row, apart:], np.int32(0)
        for i in range(firsts.size):
            peak = max(peak, np.int32(np.float32(left[i] + right[i]).view(np.int32) & firsts[i]))
        out[row] = peak


@kernel()
def summarize(words: Any, counts: Any, ends: Any) -> tuple[Any, Any]:
    """The occupied bins of a histogram by the top 16 bits, and their counts.

    `words` are float32 bits, shaped (outer, channels, inner). `ends` gets each channel's extremes.
    `counts` has a row of zeros for each worker, and is left as it was.
    """
    workers, (_, channels, inner), flat = counts.shape[0], words.shape, words.reshape(-1)
    # With the channel innermost, a whole number of channels lies side by side in `lanes` slots.
    lanes = channels * max(512 // channels, 1) if inner == 1 else channels
    lows = np.full((workers, lanes), _HIGHEST, np.int32)
    highs = np.full((workers, lanes), _LOWEST, np.int32)
    unit = lanes if inner == 1 else BLOCK if channels == 1 else inner
    runs = (flat.size + unit - 1) // unit
    for worker in prange(workers):
        mine, low, high = counts[worker], lows[worker], highs[worker]
        keys = np.empty(unit, np.uint16)
        for run in range(runs * worker // workers, runs * (worker + 1) // workers):
            part = flat[run * unit : (run + 1) * unit]
            if inner == 1:
                for i in range(part.size):
                    value = _ordered(part[i])
                    low[i], high[i] = min(low[i], value), max(high[i], value)
            else:
                c, (least, greatest) = run % channels, _ends(part)
                low[c], high[c] = min(low[c], least), max(high[c], greatest)
            # Half of a ReLU's output is zero. Spreading those counts over the unused bins of tiny
            # numbers, and gathering them afterwards, keeps the stores independent. The keys have a
            # loop of their own, so that it runs in vector registers.
            for i in range(part.size):
                key = np.uint16(np.uint32(part[i]) >> np.uint32(16))
                keys[i] = key if key else np.uint16(i & 7)
            for i in range(part.size):
                mine[keys[i]] += np.uint32(1)
    for c in range(channels):
        least, greatest = _HIGHEST, _LOWEST
        for worker in range(workers):
            for lane in range(c, lanes, channels):
                least, greatest = min(least, lows[worker, lane]), max(greatest, highs[worker, lane])
        ends[0, c], ends[1, c] = _ordered(least), _ordered(greatest)
    return _drain(counts)


@numba.njit
def _drain(counts: Any) -> tuple[Any, Any]:
    total = counts[0]
    for worker in range(1, counts.shape[0]):
        other = counts[worker]
        for key in range(total.size):
            total[key] += other[key]
        other[:] = 0
    total[0] += total[1:8].sum()
    total[1:8] = 0
    keys = np.empty(total.size, np.int64)
    found = 0
    for start in range(0, total.size, 128):  # most powers of two are empty
        seen = np.uint32(0)
        for count in total[start : start + 128]:
            seen |= count
        for key in range(start, start + 128 if seen else start):
            keys[found] = key
            found += total[key] != 0
    occupied = keys[:found].copy()
    taken = np.empty(found, np.int64)
    for index in range(found):
        taken[index], total[occupied[index]] = total[occupied[index]], 0
    return occupied, taken


@kernel(parallel=False)
def merge(keys: Any, counts: Any, other_keys: Any, other_counts: Any) -> tuple[Any, Any]:
    """Add two histograms whose keys are sorted."""
    merged = np.empty((2, keys.size + other_keys.size), np.int64)
    i = j = size = 0
    while i < keys.size or j < other_keys.size:
        left = keys[i] if i < keys.size else 2**16
        right = other_keys[j] if j < other_keys.size else 2**16
        merged[0, size], merged[1, size] = min(left, right), 0
        if left <= right:
            merged[1, size] += counts[i]
            i += 1
        if right <= left:
            merged[1, size] += other_counts[j]
            j += 1
        size += 1
    return merged[0, :size].copy(), merged[1, :size].copy()


@kernel(fastmath={"reassoc", "contract"})
def rounding_errors(rows: Any, levels: Any, errors: Any) -> None:
    """`errors[k, row]` gets the squared error on the levels `levels[:, k, row]`."""
    for row in prange(rows.shape[0]):
        values = rows[row]
        for k in range(errors.shape[0]):
            scale, low, high = levels[0, k, row], levels[1, k, row], levels[2, k, row]
            inverse, total = np.float32(1) / scale, np.float32(0)
            for i in range(values.size):
                u = values[i] * inverse
                q = np.rint(u)
                q = low if q < low else q
                q = high if q > high else q
                total += (q - u) * (q - u)
            errors[k, row] = total * scale * scale
