"""Taming the outlier channels of a tensor that enters linear layers from a float stretch."""

import torch
from torch import Tensor

from bittrue.quantized.layers import Layer


def smoothing_factors(extremes: Tensor, readers: list[Layer]) -> Tensor:
    """Gain and shift, (2, channels), from each channel's lowest and highest value.

    The shift centres a channel on the common range. The gain moves part of a wide channel's size
    into the weights that read it: the part that makes the predicted rounding noise least.
    """
    low, high = extremes
    # Only wide channels are squeezed: one that was quiet in calibration need not stay so.
    width = high - low
    if readers[0].source in readers[0].graph.inputs:  # features that have units of their own
        width = width.where(width > 0, high.abs()).where((width > 0) | (high != 0), width.max())
        gain = 1 / width.clamp(min=1e-12)
        return torch.stack([gain / gain.median(), (low + high) / 2])
    width = width.clamp(min=max(float(width.median()), 0.5 * float(width.mean()), 1e-12))
    weights = torch.cat([layer.raw * layer.row_gain[:, None] for layer in readers]).abs()
    energy, peak = weights.square().sum(0), weights.amax(0)
    peak = peak.clamp(min=float(peak.mean()) * 0.05 + 1e-12)
    grid = readers[0].plan.grids[readers[0].step.reads_scaled or ""]
    # A one-sided tensor, such as a GELU's, spends most of its time near zero and is left there.
    shift = (low + high) / 2 if -low.sum() > 0.25 * high.sum() else torch.zeros_like(low)
    if grid.never_clips(readers[0].graph):  # it has room for them, which the weights have not
        return torch.stack([torch.ones_like(shift), shift])

    def noise(gain: Tensor) -> Tensor:
        span = ((high - shift) * gain).max().clamp(min=0) - ((low - shift) * gain).min().clamp(
            max=0
        )
        from_inputs = (span / 2**grid.format.bits) ** 2 * (energy / gain**2).sum()
        steps = (weights / gain).amax(1) / 2 ** (readers[0].format.bits - 1)
        steps = steps if readers[0].format.per_channel else steps.max().expand_as(steps)
        return from_inputs + steps.square().sum() * (width * gain / 8).square().sum()

    gain = min(
        (peak ** (1 - share) / width**share for share in (0.5, 0.65, 0.8, 0.9, 1.0)), key=noise
    )
    return torch.stack([gain / gain.median(), shift])
