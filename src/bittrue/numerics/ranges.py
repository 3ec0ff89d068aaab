"""Choosing the real range that a format should cover."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics import kernels, statistics_kernels
from bittrue.numerics.formats import UNBOUNDED, Bounds, Format
from bittrue.numerics.histogram import Histogram
from bittrue.numerics.levels import Levels, fit

Method = Literal["auto", "minmax", "percentile", "mse"]

# Clipping errors all have one sign and hit the strongest features, so they do more harm
# downstream than rounding noise of the same energy.
AUTO_CLIP_COST = 3.0
# What each end of a range is multiplied by, in a coarse search and then in a fine one.
_SEARCH = 2 ** np.linspace(0, -12, 49), 2 ** np.linspace(0.25, -0.25, 33)


def choose_range(
    histogram: Histogram,
    fmt: Format,
    method: Method,
    percentile: float = 99.99,
    window: Bounds = UNBOUNDED,
) -> Bounds:
    """`window` is the interval outside which the tensor's readers cannot tell values apart."""
    values, counts = histogram.sorted_values()
    low, high = min(histogram.low, 0.0), max(histogram.high, 0.0)
    if method == "percentile":
        total = counts.cumsum(0)
        tail = total[-1] * (1 - percentile / 100)
        first = int(torch.searchsorted(total, tail, right=True).clamp(max=len(total) - 1))
        last = int(torch.searchsorted(total, total[-1] - tail))
        low = low if first == 0 else min(float(values[first]), 0.0)
        high = high if last >= len(total) - 1 else max(float(values[last]), 0.0)
        if low == high:  # a sparse tensor: its few other values are all that it says
            return choose_range(histogram, fmt, "minmax")
    elif method != "minmax":
        low, high = max(low, window[0]), min(high, window[1])
        if low < high:
            clip_cost = AUTO_CLIP_COST if method == "auto" else 1.0
            low, high = _least_error(values.clamp(low, high), counts, low, high, fmt, clip_cost)
    # Any scale suits a tensor that was always zero; a tiny one would ruin the next layer's bias.
    return (low, high) if low < high else (0.0, 1.0)


def _least_error(
    values: Tensor, counts: Tensor, low: float, high: float, fmt: Format, clip_cost: float
) -> Bounds:
    # NumPy, because these arrays are so small that the cost of each call is what counts.
    x, n = values.numpy(), counts.numpy()
    zeroth, first, second = (np.concatenate([[0], np.cumsum(n * x**k)]) for k in range(3))

    def error(levels: Levels) -> np.ndarray:
        scale = levels.scale.numpy()
        bottom, top = levels.low.numpy() * scale, levels.high.numpy() * scale
        edges = bottom, np.maximum(-scale / 2, bottom), np.minimum(scale / 2, top), top
        a, b, c, d = (x.searchsorted(edge) for edge in edges)
        clipped = second[a] - 2 * bottom * first[a] + bottom**2 * zeroth[a]
        beyond = [moment[-1] - moment[d] for moment in (zeroth, first, second)]
        clipped += beyond[2] - 2 * top * beyond[1] + top**2 * beyond[0]
        # Values that round to zero are lost whole; the rest err uniformly over one step.
        inside = zeroth[d] - zeroth[c] + zeroth[b] - zeroth[a]
        return clip_cost * clipped + (second[c] - second[b]) + inside * scale**2 / 12

    best = low, high
    # Ties go to the first candidate, which is the widest.
    for factors in _SEARCH:
        lows = np.maximum(best[0] * factors, low)[: None if low else 1]
        highs = np.minimum(best[1] * factors, high)[: None if high else 1]
        lows, highs = np.repeat(lows, len(highs)), np.tile(highs, len(lows))
        index = error(fit(torch.from_numpy(lows), torch.from_numpy(highs), fmt)).argmin()
        best = float(lows[index]), float(highs[index])
    return best


def row_extremes(rows: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
    if kernels.usable(rows) and rows.is_contiguous() and not rows.requires_grad:
        ends = rows.new_empty(2, len(rows))
        words = (kernels.array(tensor.view(torch.int32)) for tensor in (rows, ends))
        statistics_kernels.row_extremes(*words)
        low, high = ends
    else:
        low, high = rows.amin(1), rows.amax(1)
    return (low, high) if per_channel else (low.amin(0, keepdim=True), high.amax(0, keepdim=True))


def choose_weight_clip(rows: Tensor, fmt: Format, importance: Tensor | None = None) -> Tensor:
    """The share of each row's range (or the tensor's) that gives the least squared error.

    `importance` weighs each element's error, and broadcasts against `rows`.
    """
    low, high = row_extremes(rows, fmt.per_channel)
    smallest = 0.3 if fmt.bits <= 5 or not fmt.per_channel else 0.85
    shares = torch.linspace(1, smallest, 24 if smallest < 0.5 else 6, device=rows.device)
    if fmt.power_of_two:  # the finest scale that clips nothing, and the next four
        shares = 0.5 ** torch.arange(5, device=rows.device)
    levels = torch.stack(fit(low * shares[:, None], high * shares[:, None], fmt))
    errors = rows.new_empty(len(shares), len(rows))
    if kernels.usable(rows) and importance is None:
        every = levels.expand(3, *errors.shape).contiguous()
        statistics_kernels.rounding_errors(
            kernels.array(rows.contiguous()), every.numpy(), errors.numpy()
        )
    else:
        for index, (scale, first, last) in enumerate(levels.transpose(0, 1)[..., None]):
            squared = (rows / scale).round_().clamp_(first, last).mul_(scale).sub_(rows).square_()
            errors[index] = (squared if importance is None else squared.mul_(importance)).sum(1)
    return shares[(errors if fmt.per_channel else errors.sum(1, keepdim=True)).argmin(0)]
