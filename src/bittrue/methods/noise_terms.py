"""The noise that one tensor's rounding adds to the outputs, as a smooth function of the gains."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.methods.sensitivity import ChannelStatistics
from bittrue.numerics.formats import Format
from bittrue.quantized.constraints.narrow_biases import largest_bias
from bittrue.quantized.layers import Layer, rows_like

# A norm of this order stands in for each maximum, which makes the problem smooth.
_ORDER = 16
# Second-order rounding later removes most of the noise that weights cause.
_WEIGHT_SHARE = 0.4

# From the gains of each scaling to twelve times the energy that one tensor's rounding adds.
Term = Callable[[dict[str, Tensor]], Tensor]


@dataclass
class Group:
    shift: Tensor
    reach: Tensor  # (2, channels): below and above the shift


def _soft_max(values: Tensor) -> Tensor:
    return (values.log() * _ORDER).logsumexp(-1).div(_ORDER).exp()


def _floored(values: Tensor) -> Tensor:
    return values + 0.02 * values.median() + 1e-6 * values.mean()


def activation_noise(parts: list[tuple[str, Tensor, Tensor]], fmt: Format) -> Term:
    """`parts` has the scaling, the reach and the harm of each tensor on one grid."""
    reach, harm = torch.cat([x for _, x, _ in parts], 1), torch.cat([x for _, _, x in parts])
    width = reach.sum(0)
    harm = _floored(harm * width**2) / width**2

    def noise(gains: dict[str, Tensor]) -> Tensor:
        held = reach * (gain := torch.cat([gains[key] for key, _, _ in parts]))
        span = (
            _soft_max(held).sum() if fmt.scheme == "asymmetric" else 2 * _soft_max(held.flatten())
        )
        return (span / 2**fmt.bits) ** 2 * (harm / gain**2).sum()

    return noise


def _magnitudes(layer: Layer) -> Tensor:
    """Of its folded weight, as (groups, outputs, inputs, taps)."""
    size = (layer.raw.cpu().double() * rows_like(layer.affine[0], layer.raw)).abs()
    count = layer.operator.groups(layer.node) if layer.operator.weight(layer.node) else len(size)
    return size.reshape(count, len(size) // count, size.shape[1], -1)


class _Weight:
    """A layer's folded weight, between the gains of its input and those of its result."""

    def __init__(self, layer: Layer, size: Tensor) -> None:
        self._layer, self.groups, self.taps = layer, len(size), size.shape[3]
        self._largest = float(size.max()) + 1e-100
        self._powers = (size.amax(3) / self._largest).clamp(min=1e-9) ** _ORDER

    def gains(self, gains: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Its input's, as (groups, channels, 1), and its result's."""
        step, one = self._layer.step, self._powers.new_ones(())
        before = gains.get(step.reads_scaled or "", one).expand(self._powers[:, 0].numel())
        return before.reshape(self.groups, -1, 1), gains.get(step.writes_scaled or "", one)

    def steps(self, before: Tensor, after: Tensor) -> Tensor:
        """Each channel's weight scale, over the gain of its result."""
        peaks = (self._powers @ before**-_ORDER).flatten() ** (1 / _ORDER) * self._largest
        if not self._layer.format.per_channel:
            peaks = _soft_max(peaks * after) / after
        return peaks / 2 ** (self._layer.format.bits - 1)


def weight_noise(
    layer: Layer,
    groups: dict[str, Group],
    measured: ChannelStatistics | None,
    guessed: dict[str, Tensor],
) -> Term:
    """Without measurements, also adds to `guessed` the harm of noise in the layer's input."""
    step, axis = layer.step, layer.operator.channel_axis(layer.node)
    weight, source = (
        _Weight(layer, sizes := _magnitudes(layer)),
        groups.get(step.reads_scaled or ""),
    )
    squares, count = sizes.square().sum(3), weight.groups
    power = (source.reach.sum(0) / 3) ** 2 if source else squares.new_ones(squares[:, 0].numel())
    variance = (squares @ power.view(count, -1, 1)).flatten()
    harm = 1 / (len(variance) * (_floored(variance) + 1e-100))
    if measured is not None:
        power = measured.power.get((step.operands[0], axis), power)
        size = _floored(variance) + 1e-100
        harm = _floored(measured.harm.get((step.last_folded, axis), 0 * harm) * size) / size
    elif source and step.reads_scaled:
        guessed[step.reads_scaled] += (harm.view(count, 1, -1) @ squares).flatten()
    harm = harm * _WEIGHT_SHARE

    def noise(gains: dict[str, Tensor]) -> Tensor:
        before, after = weight.gains(gains)
        inputs = (power.view(count, -1, 1) * before**2).sum(1) * weight.taps
        return ((harm * weight.steps(before, after) ** 2).view(count, -1) * inputs).sum()

    return noise


def bias_noise(layer: Layer, groups: dict[str, Group], measured: ChannelStatistics) -> Term:
    """That of the input scale from which a narrow bias fits. A large gain on a channel that is
    mostly its bias would otherwise leave the layer's input a few levels.
    """
    weight, result = _Weight(layer, _magnitudes(layer)), groups.get(layer.step.writes_scaled or "")
    bias = (layer.affine[1] - (result.shift if result else 0)).abs() + 1e-20
    harm = measured.harm.get((layer.source, layer.operator.channel_axis(layer.node)), 0.0)
    limit = float(largest_bias(torch.tensor(True)))

    def noise(gains: dict[str, Tensor]) -> Tensor:
        before, after = weight.gains(gains)
        needed = _soft_max(bias / weight.steps(before, after)) / limit
        return needed**2 * (harm / before.flatten() ** 2).sum()

    return noise
