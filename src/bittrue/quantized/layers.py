"""A layer's weight and bias with everything folded in, on their way to integers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.numerics import token_grids
from bittrue.numerics.device_constants import kept_on_device
from bittrue.numerics.hadamard_rotation import turn_weight, turned
from bittrue.numerics.rounding import rounded_by_token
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
        reads, writes = self.step.reads_scaled, self.step.writes_scaled
        flags = self.flags or (self.quantizers.flags() if reads or writes else None)
        self.input_factors = self.quantizers.factors(reads, flags)
        self.output_factors = self.quantizers.factors(writes, flags)
        self.is_shifted = bool(flags and reads in flags.shifted)  # its input: the bias undoes that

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

    @cached_property
    def _folded(self) -> tuple[Tensor, Tensor]:
        device = float64_device(self.raw.device)

        def constant(argument: Any) -> Any:
            value = self.constants(argument)
            return value.to(device) if isinstance(value, Tensor) else value

        shift = self._own_bias.to(device).double()
        return _fold(torch.ones_like(shift), shift, self.step.folded, self.graph, constant)

    @property
    def _own_bias(self) -> Tensor:
        if (bias := self.operator.bias(self.node)) is None:
            return kept_on_device(torch.zeros, self.raw.device, len(self.raw))
        return self.constants(bias)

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

    def _gain(self, row_gain: Tensor) -> Tensor:
        gain = rows_like(row_gain, self.raw)
        gain = gain if self.step.folded or self.output_factors else gain[:1]  # all are one
        return gain / self.by_input_channel(self.input_factors[0]) if self.input_factors else gain

    @cached_property
    def gain(self) -> Tensor:
        """What multiplies `raw` to give the deployed weight."""
        return self._gain(self.row_gain)

    def folded(self, weight: Tensor, row_gain: Tensor) -> Tensor:
        """A weight like `raw`, with all folded in. The result may be `weight` itself."""
        if self.step.folded or self.output_factors or self.input_factors or self.rotation > 1:
            return turn_weight(weight * self._gain(row_gain), self.rotation)
        return weight

    def rounded_from(self) -> Tensor:
        """The folded weight, moved by any rounding method. Its nearest codes are deployed."""
        offset = self.quantizers.offset(self.key)
        moved = self.raw if offset is None else self.raw + offset.view(self.raw.shape)
        return self.folded(moved, self.row_gain)

    @cached_property
    def weight(self) -> Tensor:
        """Folded, and not yet moved by any rounding method. It must not be changed."""
        return self.folded(self.raw, self.row_gain)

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

    def token_error(self, x: Tensor, bits: int) -> Tensor:
        """What a grid for each token adds to a float input."""
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            held = self.deployed_input(x.float())
            error = turned(rounded_by_token(held, bits) - held, self.rotation)
            return error / self.input_factors[0] if self.input_factors else error

    def on_token_grids(self, x: Tensor, bits: int) -> Tensor:
        """A float input with that error, and with its own gradient."""
        if self.rotation == 1 and token_grids.can_fuse(x):
            return token_grids.snapped_by_token(x, bits, self.input_factors)
        return x + self.token_error(x, bits).to(x.dtype)

    def bias(self) -> Tensor:
        """The deployed bias, in float64."""
        gain, shift = self._folded
        offset = self.quantizers.bias_offset[self.quantizers.bias_spans[self.step.name]]
        bias = shift + offset.to(gain.device)
        if self.input_factors and self.is_shifted:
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


def _fold(
    gain: Tensor, shift: Tensor, names: Sequence[str], graph: Graph, constant: Callable[[Any], Any]
) -> tuple[Tensor, Tensor]:
    for name in names:
        affine = operator_for(graph[name]).affine(graph[name], graph)
        assert affine is not None
        times, plus = affine.coefficients(constant)
        gain, shift = gain * times, shift * times + plus
    return gain, shift


def fold_together(layers: Sequence[Layer]) -> None:
    """Spare the layers that have just a batch norm a dozen small operations each."""
    alike: dict[float, list[Layer]] = defaultdict(list)
    for layer in layers:
        norms = [layer.graph[name] for name in layer.step.folded]
        if [n.op for n in norms] == ["batch_norm"] and None not in norms[0].args.values():
            alike[norms[0].args["eps"]].append(layer)
    for group in alike.values():
        first, device = group[0], float64_device(group[0].raw.device)
        norms = [layer.graph[layer.step.folded[0]] for layer in group]

        def joined(argument: Any, first: Layer = first, norms: list[Node] = norms) -> Tensor:
            key = next(key for key, value in norms[0].args.items() if value is argument)
            whole = torch.cat([first.constants(norm.args[key]) for norm in norms])
            return whole.to(float64_device(whole.device))

        shift = torch.cat([layer._own_bias for layer in group]).to(device).double()
        both = _fold(torch.ones_like(shift), shift, first.step.folded, first.graph, joined)
        counts = [len(layer.raw) for layer in group]
        for layer, *own in zip(group, *(part.split(counts) for part in both), strict=True):
            layer._folded = own[0], own[1]
