"""Smoothed tensors as data that calibration did not see would meet them.

Smoothing fits each channel to its own extremes, so the calibration data never shows how much new
data is clipped. Each half of the samples is therefore smoothed with the other half's factors.
"""

import torch
from torch import Tensor

from bittrue.calibration.ranges import observe_again, scaled_range
from bittrue.calibration.smooth_quant import smoothing_factors
from bittrue.methods.samples import Sample
from bittrue.model.quantized_model import QuantizedModel


def smoothed_grids(qmodel: QuantizedModel) -> list[str]:
    plan = qmodel.plan
    grids = ((key, grid) for key, grid in plan.grids.items() if not plan.is_kept(key))
    return [key for key, grid in grids if grid.scaling and plan.scalings[grid.scaling].smoothed]


def factors_from(qmodel: QuantizedModel, samples: list[Sample]) -> dict[str, Tensor]:
    """By grid, the gain and shift with which these samples alone would fill its present range."""
    if not (samples and (keys := smoothed_grids(qmodel))):
        return {}
    channels = observe_again(qmodel, [(s.graph, s.inputs) for s in samples]).channels
    layers, ranges, found = qmodel.simulation.layers(), qmodel.quantizers.current_ranges(), {}
    for key in keys:
        if (scaling := qmodel.plan.grids[key].scaling) in channels:
            extremes = channels[scaling or ""].to(ranges.device)
            readers = [layer for layer in layers if layer.step.reads_scaled == scaling]
            gain, shift = smoothing_factors(extremes, readers)
            low, high = scaled_range(extremes, gain, shift)
            stretch = ranges[qmodel.quantizers.grid_index[key]].diff() / (high - low)
            found[key] = torch.stack([gain * stretch, shift])
    return found
