"""Choosing the real range that a format should cover."""

from typing import Literal

import torch
from torch import Tensor

from bittrue.numerics.formats import UNBOUNDED, Bounds, Format, Levels, fit
from bittrue.numerics.histogram import Histogram

Method = Literal["auto", "minmax", "percentile", "mse"]

# Clipping errors all have one sign and hit the strongest features, so they do more harm
# downstream than rounding noise of the same energy.
AUTO_CLIP_COST = 3.0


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
    powers = torch.stack([counts, counts * values, counts * values**2])
    moments = torch.nn.functional.pad(powers.cumsum(1), (1, 0))

    def error(levels: Levels) -> Tensor:
        scale = levels.scale
        bottom, top = levels.low * scale, levels.high * scale
        edges = [bottom, torch.maximum(-scale / 2, bottom), torch.minimum(scale / 2, top), top]
        a, b, c, d = (moments[:, torch.searchsorted(values, edge)] for edge in edges)
        beyond = moments[:, -1:] - d
        clipped = a[2] - 2 * bottom * a[1] + bottom**2 * a[0]
        clipped += beyond[2] - 2 * top * beyond[1] + top**2 * beyond[0]
        # Values that round to zero are lost whole; the rest err uniformly over one step.
        return clip_cost * clipped + (c - b)[2] + (d - c + b - a)[0] * scale**2 / 12

    best = torch.tensor([low, high], dtype=torch.float64)
    # Ties go to the first candidate, which is the widest.
    for octaves in (torch.linspace(0, -12, 49), torch.linspace(0.25, -0.25, 33)):
        factors = 2 ** octaves.double()
        lows, highs = (best[0] * factors).clamp(min=low), (best[1] * factors).clamp(max=high)
        pairs = torch.cartesian_prod(lows[: None if low else 1], highs[: None if high else 1])
        best = pairs[error(fit(pairs[:, 0], pairs[:, 1], fmt)).argmin()]
    return float(best[0]), float(best[1])


def row_extremes(rows: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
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
    errors = []
    for share in shares:
        scale, first, last = (part[:, None] for part in fit(low * share, high * share, fmt))
        squared = (rows / scale).round_().clamp_(first, last).mul_(scale).sub_(rows).square_()
        error = (squared if importance is None else squared.mul_(importance)).sum(1)
        errors.append(error if fmt.per_channel else error.sum(0, keepdim=True))
    return shares[torch.stack(errors).argmin(0)]
