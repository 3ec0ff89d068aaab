"""A layer's weight and bias with everything folded in, on their way to integers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph
from bittrue.numerics import pairs
from bittrue.numerics.formats import MIN_SCALE
from bittrue.numerics.hadamard_rotation import turn_weight, turned
from bittrue.numerics.levels import Levels, fit
from bittrue.numerics.ranges import row_extremes
from bittrue.numerics.rows import spans
from bittrue.operators import operator_for
from bittrue.operators.weighted import Weighted
from bittrue.planning import Plan, Step
from bittrue.quantized.quantizers import Flags, Quantizers


def rows_like(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (weight.dim() - 1))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.view(-1, *[1] * (rank - axis - 1))


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


@dataclass
class Layer:
    """A snapshot: make a new one after the parameters or the quantizers change."""

    step: Step
    plan: Plan
    graph: Graph
    quantizers: Quantizers
    constants: Constants
    flags: Flags | None = None  # the quantizers', if they are at hand

    def __post_init__(self) -> None:
        operator = self.step.operator(self.graph)
        assert isinstance(operator, Weighted) and self.step.weight is not None
        self.operator, self.key, self.node = operator, self.step.weight, self.graph[self.step.name]
        self.format, self.rotation = (
            (planned := self.plan.weights[self.key]).format,
            planned.turned,
        )
        self.input_factors = self.quantizers.factors(self.step.reads_scaled, self.flags)
        self.output_factors = self.quantizers.factors(self.step.writes_scaled, self.flags)

    @property
    def source(self) -> str:
        """The node that it multiplies by its weight."""
        return (*self.step.operands, self.node.first.name if self.step.token_bits else "")[0]

    @cached_property
    def raw(self) -> Tensor:
        """The user's weight, in the canonical layout."""
        if (ref := self.operator.weight(self.node)) is None:
            return self.quantizers.ranges.new_ones(self.node.example[1], 1)
        return self.operator.canonical(self.node, self.constants(ref))

    def _fold(self, device: torch.device) -> tuple[Tensor, Tensor]:
        def constant(argument: Any) -> Any:
            value = self.constants(argument)
            return value.to(device) if isinstance(value, Tensor) else value

        gain = torch.ones(len(self.raw), dtype=torch.float64, device=device)
        bias = self.operator.bias(self.node)
        shift = torch.zeros_like(gain) if bias is None else constant(bias).double()
        for name in self.step.folded:
            node = self.graph[name]
            affine = operator_for(node).affine(node, self.graph)
            assert affine is not None
            times, plus = affine.coefficients(constant)
            gain, shift = gain * times, shift * times + plus
        return gain, shift

    @cached_property
    def _folded(self) -> tuple[Tensor, Tensor]:
        return self._fold(float64_device(self.raw.device))

    @property
    def affine(self) -> tuple[Tensor, Tensor]:
        """The gain and shift that turn `raw`'s sums into the step's result: float64, on the CPU."""
        return self._folded[0].cpu(), self._folded[1].cpu()

    @cached_property
    def row_gain(self) -> Tensor:
        gain = self._folded[0].float().to(self.raw.device)
        return gain * self.output_factors[0] if self.output_factors else gain

    def by_input_channel(self, vector: Tensor) -> Tensor:
        """One number per input channel, shaped to broadcast against the canonical weight."""
        width = self.raw.shape[1]
        grouped = vector.view(-1, width)
        if len(grouped) > 1:
            grouped = grouped.repeat_interleave(len(self.raw) // len(grouped), 0)
        return grouped.view(-1, width, *[1] * (self.raw.dim() - 2))

    @cached_property
    def gain(self) -> Tensor:
        """What multiplies `raw` to give the deployed weight."""
        gain = rows_like(self.row_gain, self.raw)
        gain = gain if self.step.folded or self.output_factors else gain[:1]  # all are one
        return gain / self.by_input_channel(self.input_factors[0]) if self.input_factors else gain

    @cached_property
    def weight(self) -> Tensor:
        """Folded, and not yet moved by any rounding method."""
        return turn_weight(self.raw * self.gain, self.rotation)

    @cached_property
    def adjusted(self) -> Tensor:
        if (offset := self.quantizers.offset(self.key)) is None or not offset.any():
            return self.weight
        moved = (self.raw + offset.view(self.raw.shape)).mul_(self.gain)
        return turn_weight(moved, self.rotation)

    def unfolded(self, deployed: Tensor) -> Tensor:
        """What `raw` would have to be, for `weight` to be this."""
        unturned = turn_weight(deployed.clone(), self.rotation)
        return torch.where(self.gain.abs() > 1e-20, unturned / self.gain, self.raw)

    def deployed_input(self, x: Tensor) -> Tensor:
        """A float input in the units of the deployed weight."""
        if self.input_factors:
            axis = (
                x.dim() - 1 if self.node.op == "linear" else self.operator.channel_axis(self.node)
            )
            gain, shift = (along(factor, axis, x.dim()) for factor in self.input_factors)
            x = (x - shift) * gain
        return turned(x, self.rotation)

    def bias(self) -> Tensor:
        """The deployed bias, in float64."""
        gain, shift = self._folded
        offset = self.quantizers.bias_offset[self.quantizers.bias_spans[self.step.name]]
        bias = shift + offset.to(gain.device)
        if self.input_factors:
            shifts = self.by_input_channel(self.input_factors[1]).expand_as(self.raw)
            lost = torch.empty_like(gain)
            for rows in spans(self.raw):
                part = (self.raw[rows] * shifts[rows]).to(gain.device)
                lost[rows] = part.flatten(1).sum(1, dtype=torch.float64)
            bias = bias + gain * lost
        if self.output_factors:
            times, less = (factor.to(gain.device) for factor in self.output_factors)
            bias = (bias - less) * times
        return bias

    def levels(self, clips: Tensor, min_scale: Tensor | float = MIN_SCALE) -> Levels:
        low, high = row_extremes(self.weight.flatten(1), self.format.per_channel)
        span = self.quantizers.clip_spans[self.key]
        (low, high), clip = self.quantizers.covered(span, low, high), clips[span]
        if self.plan.weights[self.key].paired and (paired := self.quantizers.paired[span]).any():
            floor = pairs.finest_scale(pairs.largest_pairs(self.adjusted)) * paired.round()
            min_scale = floor.clamp(min=min_scale)
        return fit(low * clip, high * clip, self.format, min_scale)
