"""What the scales depend on of each channel's weights and bias, for one state of the model."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.numerics import pairs
from bittrue.numerics.device_constants import kept_on_device
from bittrue.numerics.ranges import row_extremes
from bittrue.quantized.channels import Channels
from bittrue.quantized.layers import Layer, fold_together
from bittrue.quantized.quantizers import Quantizers

# What was measured of each weight, for a caller who changes neither weights nor what is folded in.
Extremes = dict[str, Sequence[Tensor]]


class Weights:
    """Each tensor has an entry for each of `channels`. No copy of a weight is kept.

    - `gain` is what folding and equalization multiply the channel by.
    - `least` and `greatest` are its folded extremes, and `size` its largest weight before `gain`.
    - `low` and `high` are the range that its scale is to cover, before any clipping.
    - `bias` is the deployed one before rounding, in float64.
    """

    @torch.no_grad()
    def __init__(
        self,
        channels: Channels,
        quantizers: Quantizers,
        constants: Constants,
        known: Extremes | None = None,
    ) -> None:
        self.channels, self.quantizers, self.constants = channels, quantizers, constants
        shared = channels.plan, channels.graph, quantizers, constants, quantizers.flags()
        self.layers = layers = [Layer(step, *shared) for step in channels.steps]
        fold_together(layers)
        self.gain = channels.joined([layer.row_gain for layer in layers])
        self.bias = channels.joined([layer.bias() for layer in layers], torch.float64)
        least, greatest, applied = self._of_each(_extremes, 3, {} if known is None else known)
        self.size = torch.maximum(-least, greatest) / applied.abs()
        ends = torch.stack([least, greatest]) * (self.gain / applied)
        self.least, self.greatest = ends.amin(0), ends.amax(0)
        low, high = -channels.most_in_scale(-self.least), channels.most_in_scale(self.greatest)
        self.peak = torch.maximum(-low, high)
        if quantizers.weight_ranges is not None:  # an encoding has set some
            given = quantizers.weight_ranges.to(channels.device)[:, channels.clip]
            low, high = given[0].where(given.any(0), low), given[1].where(given.any(0), high)
        self.low, self.high = low, high

    def _of_each(
        self, measure: Callable[[Layer], Sequence[Tensor]], count: int, found: Extremes
    ) -> list[Tensor]:
        """Layers that share a weight are measured once."""
        for layer in self.layers:
            if layer.key not in found:
                found[layer.key] = measure(layer)
        return [self.channels.joined([found[x.key][i] for x in self.layers]) for i in range(count)]

    @cached_property
    def largest_pairs(self) -> Tensor:
        """Zero for a weight that is not held to safe pairs."""

        def measure(layer: Layer) -> list[Tensor]:
            if layer.plan.weights[layer.key].paired:
                return [pairs.largest_pairs(layer.rounded_from())]
            return [_filled(layer, torch.zeros)]

        return self._of_each(measure, 1, {})[0]

    def signed_sums(self, layer: Layer) -> Tensor:
        """(2, the layer's channels): the sums of its positive weights and of its negative ones."""
        rows = layer.rounded_from().flatten(1).to(self.channels.device)
        positive = rows.clamp(min=0).sum(1, dtype=torch.float64)
        return torch.stack([positive, positive - rows.sum(1, dtype=torch.float64)])


def _filled(layer: Layer, make: Callable[[int], Tensor]) -> Tensor:
    return kept_on_device(make, layer.raw.device, len(layer.raw)).float()


def _extremes(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's least and greatest weight, and the gain that those include."""
    weight, gain = layer.raw, _filled(layer, torch.ones)
    # Otherwise the gain can be applied to the extremes, which gives the same bits.
    if layer.input_factors or layer.rotation > 1:
        gain = layer.row_gain.where(layer.row_gain.abs() > 1e-20, 1.0)
        weight = layer.folded(weight, gain)
    # A row's order does not matter here, so a channels-last weight is read as it lies.
    rows = (weight if weight.is_contiguous() else weight.movedim(1, -1)).flatten(1)
    return *row_extremes(rows, True), gain
