"""`equalize`: rescaling channels between layers, so that none is lost on a shared grid.

The factors belong to the quantizers. The float weights, and so the float function, stay as they
are; a ReLU6 keeps its meaning because its ceiling is rescaled with each channel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import (
    apply_statistics,
    observe_again,
    scaled_range,
    set_weight_clips,
)
from bittrue.errors import QuantizationError
from bittrue.methods.method import Method
from bittrue.methods.samples import Sample, collect, thinned, undone_on_error
from bittrue.methods.sensitivity import ChannelStatistics
from bittrue.model.host import needs_float64
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.quantized.layers import Layer, rows_like

# A norm of this order stands in for each maximum, which makes the problem smooth.
_ORDER = 16
_CAUTION = 4.0
# Second-order rounding later removes most of the noise that weights cause.
_WEIGHT_SHARE = 0.4
_MAX_LOG_GAIN = math.log(1000)
_NEAR_CEILING = 0.9


@needs_float64
def equalize(qmodel: QuantizedModel, data: Any = None, *, progress: bool | None = None) -> None:
    """Rescale the channels between layers, so that none is lost on a grid that they share.

    Use it before `adaround`. With `data` the factors follow each channel's measured effect on the
    outputs, and the model is calibrated on that data afterwards. Without, they follow the weights
    and the batch norms.
    """
    qmodel = unwrap(qmodel, "equalize")
    if len(qmodel.quantizers.weight_offset):
        raise QuantizationError(
            "The weights are rounded already, and equalization would undo that. Equalize before "
            'adaround, on a model from prepare or from quantize(effort="fast").'
        )
    quantizers = qmodel.quantizers
    if quantizers.frozen is not None and any(pin.any() for pin in quantizers.pins()[:2]):
        raise QuantizationError(
            "Some encodings are frozen, and equalization would change what they mean. Equalize "
            "before freezing them."
        )
    with undone_on_error(qmodel):
        if data is None:
            _set_factors(qmodel, None)
            _rescale_ranges(qmodel)
            return
        samples = collect(qmodel, data, progress)
        apply_statistics(qmodel, _observe(qmodel, samples), "auto")
        apply_statistics(qmodel, equalize_on(qmodel, samples, samples, progress), "auto")


def _observe(qmodel: QuantizedModel, samples: list[Sample]) -> Statistics:
    return observe_again(qmodel, [(sample.graph, sample.inputs) for sample in samples])


def equalize_on(
    qmodel: QuantizedModel, fitting: list[Sample], everything: list[Sample], progress: bool | None
) -> Statistics:
    """Set the factors of a calibrated model, and return the statistics of the rescaled tensors."""
    _set_factors(qmodel, ChannelStatistics(qmodel, fitting, progress))
    return _observe(qmodel, everything)


def _rescale_ranges(qmodel: QuantizedModel) -> None:
    quantizers = qmodel.quantizers
    if quantizers.calibrated < 0.5:
        return
    ranges = quantizers.current_ranges().tolist()
    for key, grid in qmodel.plan.grids.items():
        if grid.scaling and not qmodel.plan.scalings[grid.scaling].smoothed:
            span = quantizers.scaling_spans[grid.scaling]
            ranges[quantizers.grid_index[key]] = scaled_range(
                quantizers.channel_ranges[:, span], *quantizers.scaling[:, span]
            )
    quantizers.set_ranges(ranges)
    set_weight_clips(qmodel, "auto")


def _guess_extremes(layer: Layer) -> Tensor:
    """Each output channel's likely range with no data: three deviations about the mean."""
    gain, mean = layer.affine
    spread = gain.abs() * layer.raw.flatten(1).norm(dim=1).cpu()
    for node in (layer.graph[name] for name in layer.step.folded):
        if node.op == "batch_norm":
            centre, variance = (
                layer.constants.on_cpu(node.args[k]) for k in ("running_mean", "running_var")
            )
            bias = layer.operator.bias(layer.node)
            mean = mean + gain * (centre - (0 if bias is None else layer.constants.on_cpu(bias)))
            spread = gain.abs() * variance.sqrt()
            break
    return torch.stack([mean - 3 * spread, mean + 3 * spread]).clamp(*layer.step.bounds)


@dataclass
class _Group:
    shift: Tensor
    reach: Tensor  # (2, channels): below and above the shift


def _group(
    qmodel: QuantizedModel, key: str, layers: list[Layer], measured: ChannelStatistics | None
) -> _Group:
    quantizers = qmodel.quantizers
    low, high = quantizers.channel_ranges[:, quantizers.scaling_spans[key]].cpu().double()
    if quantizers.calibrated < 0.5:
        guesses = torch.stack(
            [_guess_extremes(layer) for layer in layers if layer.step.writes_scaled == key]
        )
        low, high = guesses[:, 0].amin(0), guesses[:, 1].amax(0)
    # High-bias absorption: what a channel never goes below moves into the next layer's bias.
    shift = (
        (low - 0.25 * (high - low)).clamp(min=0)
        * qmodel.plan.scalings[key].shiftable
        * (high > low)
    )
    reach = torch.stack([shift - low, high - shift]).clamp(min=0)
    # A channel that was quiet in calibration need not stay so.
    reach = reach + 0.05 * reach.median(1, keepdim=True).values + 1e-4 * reach.max() + 1e-20
    if measured is not None:
        reach = _with_headroom(reach, qmodel, key, measured).minimum(reach.amax(1, keepdim=True))
    return _Group(shift, reach)


def _with_headroom(
    reach: Tensor, qmodel: QuantizedModel, key: str, measured: ChannelStatistics
) -> Tensor:
    """How far each channel may reach on other data.

    Two halves of the data nearly agree on a busy channel, and not at all on one that fires for
    few inputs. Stretching such a channel over the whole grid would clip it later. How far it
    swings before its ReLU says something even about a channel that never fired.
    """
    plan = qmodel.plan

    def peaks(names: list[str]) -> Tensor:
        found = [measured.peaks.get((name, plan.scalings[key].axis)) for name in names]
        return torch.stack([torch.zeros_like(reach), *(p for p in found if p is not None)]).amax(0)

    seen = peaks([grid.observed for grid in plan.grids.values() if grid.scaling == key])
    swing = peaks([step.last_folded for step in plan.steps if step.writes_scaled == key]).amax(0)
    apart = (seen + 0.01 * seen.median() + 1e-20).log().diff(dim=0)[0].abs().clamp(max=5)
    return reach * (_CAUTION * (apart + apart.square().mean().sqrt())).exp() + swing


def _soft_max(values: Tensor) -> Tensor:
    return (values.log() * _ORDER).logsumexp(-1).div(_ORDER).exp()


def _set_factors(qmodel: QuantizedModel, measured: ChannelStatistics | None) -> None:
    """Minimise the predicted output noise, which is convex in the logarithms of the gains."""
    plan, quantizers = qmodel.plan, qmodel.quantizers
    layers = [layer for layer in qmodel.simulation.layers() if layer.step.operands]
    groups = {
        key: _group(qmodel, key, layers, measured)
        for key, s in plan.scalings.items()
        if not s.smoothed
    }
    if not groups:
        return
    logs = {key: torch.zeros_like(group.shift, requires_grad=True) for key, group in groups.items()}
    terms: list[Callable[[dict[str, Tensor]], Tensor]] = []
    guessed = {key: torch.zeros_like(group.shift) for key, group in groups.items()}
    for layer in layers:
        if layer.step.reads_scaled in groups or layer.step.writes_scaled in groups:
            terms.append(_weight_noise(layer, groups, measured, guessed))
    for grid in plan.grids.values():
        if grid.scaling in groups:
            key = grid.scaling
            harms = [guessed[key]]
            if measured is not None:
                places = [(name, plan.scalings[key].axis) for name in grid.nodes]
                harms = [measured.harm[place] for place in places if place in measured.harm]
            for harm in harms:
                terms.append(
                    _activation_noise(
                        key, groups[key], harm, grid.format.bits, grid.format.scheme == "asymmetric"
                    )
                )
    ceilings = {
        layer.step.writes_scaled: layer.step.bounds[1]
        for layer in layers
        if not plan.hardware.clamps_by_channel and math.isfinite(layer.step.bounds[1])
    }

    def gain_of(key: str, log: Tensor) -> Tensor:
        gain = log.exp()
        return _under_one_ceiling(gain, groups[key], ceilings[key]) if key in ceilings else gain

    _minimise(logs, terms, gain_of)
    for key, log in logs.items():
        gain = gain_of(key, (log - log.median()).detach().clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN))
        for layer in layers if key not in ceilings else ():
            # A ceiling below the top of the grid costs the device an operation. With per-channel
            # weights little is lost by lifting it to the top.
            if (
                layer.step.writes_scaled == key
                and layer.format.per_channel
                and layer.step.bounds[0] == 0
            ):
                room = (layer.step.bounds[1] - groups[key].shift).clamp(min=1e-20)
                gain = gain.maximum((gain * groups[key].reach[1].minimum(room)).max() / room)
        quantizers.scaling[:, quantizers.scaling_spans[key]] = torch.stack(
            [gain, groups[key].shift]
        ).float()


def _under_one_ceiling(gain: Tensor, group: _Group, ceiling: float) -> Tensor:
    """Gains for a device whose clamp is the same for all channels, and applies after them.

    No channel may be stretched past the ceiling, and one that comes near it stays as it is.
    """
    reach = group.reach[1].clamp(max=ceiling)
    gain = gain * (ceiling / (gain * reach).max())
    return torch.where(reach > _NEAR_CEILING * ceiling, 1.0, gain)


def _minimise(
    logs: dict[str, Tensor],
    terms: list[Callable[[dict[str, Tensor]], Tensor]],
    gain_of: Callable[[str, Tensor], Tensor],
) -> None:
    # Adam takes like steps for every channel, however little its layer adds to the total.
    optimizer, steps = torch.optim.Adam(logs.values(), betas=(0.8, 0.95), eps=1e-12), 60
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / steps)
            optimizer.zero_grad()
            gains = {key: gain_of(key, log) for key, log in logs.items()}
            (torch.stack([term(gains) for term in terms]).sum() + 1e-100).log().backward()
            optimizer.step()


def _floored(values: Tensor) -> Tensor:
    return values + 0.02 * values.median() + 1e-6 * values.mean()


def _activation_noise(
    key: str, group: _Group, harm: Tensor, bits: int, asymmetric: bool
) -> Callable[[dict[str, Tensor]], Tensor]:
    width = group.reach.sum(0)
    harm = _floored(harm * width**2) / width**2

    def noise(gains: dict[str, Tensor]) -> Tensor:
        reach = group.reach * gains[key]
        span = _soft_max(reach).sum() if asymmetric else 2 * _soft_max(reach.flatten())
        return (span / 2**bits) ** 2 * (harm / gains[key] ** 2).sum()

    return noise


def _weight_noise(
    layer: Layer,
    groups: dict[str, _Group],
    measured: ChannelStatistics | None,
    guessed: dict[str, Tensor],
) -> Callable[[dict[str, Tensor]], Tensor]:
    """Without measurements, also adds to `guessed` the harm of noise in the layer's input."""
    step, axis = layer.step, layer.operator.channel_axis(layer.node)
    weight = (layer.raw.cpu().double() * rows_like(layer.affine[0], layer.raw)).abs()
    count = layer.operator.groups(layer.node) if layer.operator.weight(layer.node) else len(weight)
    weight = weight.reshape(
        count, len(weight) // count, weight.shape[1], -1
    )  # group, out, in, taps
    squares = weight.square().sum(3)
    source = groups.get(step.reads_scaled or "")
    power = (
        (source.reach.sum(0) / 3) ** 2
        if source
        else torch.ones(count * weight.shape[2], dtype=torch.float64)
    )
    variance = (squares @ power.view(count, -1, 1)).flatten()
    harm = 1 / (len(variance) * (_floored(variance) + 1e-100))
    if measured is not None:
        power = measured.power.get((step.operands[0], axis), power)
        size = _floored(variance) + 1e-100
        harm = _floored(measured.harm.get((step.last_folded, axis), 0 * harm) * size) / size
    elif source and step.reads_scaled:
        guessed[step.reads_scaled] += (harm.view(count, 1, -1) @ squares).flatten()
    harm = harm * _WEIGHT_SHARE
    largest = float(weight.max()) + 1e-100
    powers = (weight.amax(3) / largest).clamp(min=1e-9) ** _ORDER
    taps, one = weight.shape[3], torch.ones((), dtype=torch.float64)

    def noise(gains: dict[str, Tensor]) -> Tensor:
        before = gains.get(step.reads_scaled or "", one).expand(len(power)).reshape(count, -1, 1)
        after = gains.get(step.writes_scaled or "", one)
        peaks = (powers @ before**-_ORDER).flatten() ** (1 / _ORDER) * largest
        if not layer.format.per_channel:
            peaks = _soft_max(peaks * after) / after
        inputs = (power.view(count, -1, 1) * before**2).sum(1) * taps
        return ((harm * (peaks / 2 ** (layer.format.bits - 1)) ** 2).view(count, -1) * inputs).sum()

    return noise


class Equalize(Method):
    name = "equalize"

    def applies(self) -> bool:
        return any(not scaling.smoothed for scaling in self.qmodel.plan.scalings.values())

    def _some(self, samples: list[Sample]) -> list[Sample]:
        return samples if self.job.is_thorough else thinned(self.qmodel, samples, 3)

    def run(self) -> None:
        job, qmodel, before = self.job, self.qmodel, self.job.statistics
        # With "auto", tuning has the last word on these ranges.
        seen = self._some(job.samples) if job.range_method == "auto" else job.samples
        job.statistics = now = equalize_on(qmodel, self._some(job.fitting), seen, job.progress)
        # Only a share of the data was kept, so the tensors that did not change keep their own.
        for key, grid in qmodel.plan.grids.items():
            if grid.scaling is None:
                now.histograms[key] = before.histograms[key]
            elif len(seen) < len(job.samples) and (
                found := qmodel.quantizers.factors(grid.scaling)
            ):
                low, high = scaled_range(before.channels[grid.scaling], *found)
                now.histograms[key] = replace(now.histograms[key], low=low, high=high)
        now.channels = before.channels
        job.set_ranges()

    def may_appeal(self) -> bool:
        return not self.job.has_narrow_weights
