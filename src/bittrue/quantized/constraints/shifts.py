"""Keeping the shifts between power-of-two scales within what a device's shifters can do.

A position p stands for the scale 2 ** -p. Repairs only lower positions, which clips nothing.

With `i`, `w`, `b` and `o` the positions of input, weight, bias and output, a DPU's layers need
`i + w - o` in 0..16 and `i + w - b` in 0..15. An add needs inputs at most 7 apart, and `min(i) - o`
in -7..15. A multiply or hard-swish needs `sum(i) - o` in 0..15, and a hard-sigmoid `i` of at least
0 and `o` of 7. AMD's three quantizers disagree on these, and the targets keep to the tightest.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bittrue.errors import QuantizationError, keep_float
from bittrue.ir.groups import HARD_GATES
from bittrue.numerics.levels import Levels, position_of
from bittrue.planning import Kind, Plan, Step
from bittrue.quantized.channels import NO_GRID, Channels
from bittrue.quantized.constraints.base import Constraint, WeightScales
from bittrue.quantized.constraints.short_biases import coarsest_bias_scales
from bittrue.quantized.weights import Weights
from bittrue.targets.arithmetic.dpu import GATE

_LOWEST, _REACH = -40, 126  # a position's floor; how far float32 goes either way


def _positions(scales: Tensor) -> Tensor:
    return 1 - torch.frexp(scales).exponent.long()


class _Units(NamedTuple):
    """The steps that shift. A row has the step's index, and its result's and operands' grids."""

    steps: list[Step]
    layers: Tensor  # and the layer's index
    adds: Tensor
    products: Tensor  # and the position of a factor that is no operand
    gated: Tensor  # for each grid: whether a hard gate reads it
    fixed: Tensor


class Shifts(Constraint):
    def __init__(self, channels: Channels, may_wait: bool) -> None:
        super().__init__(channels, may_wait)
        assert self.plan.hardware.shifts is not None
        self._limits = self.plan.hardware.shifts
        # A GPU's pow() need not be exact.
        powers = [2.0**-position for position in range(-_REACH, _REACH + 1)]
        self._powers = channels.table(powers, 1, torch.float32)[:, 0]

    @staticmethod
    def applies(plan: Plan) -> bool:
        return plan.hardware.shifts is not None

    def _scales(self, positions: Tensor) -> Tensor:
        return self._powers[positions.clamp(-_REACH, _REACH) + _REACH]

    @cached_property
    def _units(self) -> _Units:
        channels, gated = self.channels, set()
        steps = [step for step in self.plan.steps if step.kind is Kind.INTEGER and step.grid]
        indices = {step.name: index for index, step in enumerate(channels.steps)}
        layers, adds, products = [], [], []
        for index, step in enumerate(steps):
            op, kernel = self.graph[step.name].op, step.operator(self.graph).kernel
            start, read = (index, channels.row_of(step.grid)), channels.rows_read(step)
            gated.update(read[:1] * (op in HARD_GATES))
            if step.weight:
                if step.name in indices:  # a method may be resolving one block of layers
                    layers.append((*start, read[0], indices[step.name]))
            elif kernel == "add":
                adds.append((*start, read[0], read[-1]))
            elif kernel == "mul" or op == "hardswish":
                gate = position_of(GATE.scale) * (op == "hardswish")
                products.append((*start, *[*read, NO_GRID][:2], gate))
        grids = enumerate(self.plan.grids.values())
        marks = [(row in gated, bool(grid.fixed)) for row, grid in grids] + [(False, True)]
        tables = channels.table(layers, 4), channels.table(adds, 4), channels.table(products, 5)
        return _Units(steps, *tables, *channels.table(marks, 2, torch.bool).unbind(1))

    def _bias_positions(self, weights: Weights) -> Tensor | None:
        has_own = self.plan.hardware.bias_bits == 8
        return _positions(coarsest_bias_scales(self.channels, weights.bias)) if has_own else None

    def _finest_weight(self, source: Tensor, out: Tensor, bias: Tensor | None) -> Tensor:
        finest = self._limits.cut[1] + out - source
        return finest if bias is None else finest.minimum(self._limits.bias[1] + bias - source)

    def _ceilings(self, at: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        """Each limit's step, its grid, and the highest position that it allows beside `at`."""
        limits, units, found = self._limits, self._units, []
        step, out, source, layer = units.layers.T
        finest = self._finest_weight(at[source], at[out], None if bias is None else bias[layer])
        found.append((step, out, at[source] + weight[layer].minimum(finest) - limits.cut[0]))
        step, out, a, b = units.adds.T
        least = at[a].minimum(at[b])
        found += [(step, operand, least + limits.read) for operand in (a, b)]
        found.append((step, a.where(at[a] <= at[b], b), at[out] + limits.add[1]))
        found.append((step, out, least - limits.add[0]))
        step, out, a, b, gate = units.products.T
        total, rank = at[a] + at[b] + gate, at - 4 * _REACH * (units.gated | units.fixed)
        finer = a.where((rank[a] >= rank[b]) | (b == NO_GRID), b)
        # One position at a time, so that both factors give their share.
        found.append((step, finer, at[finer] - (total - at[out] > limits.mul[1]).long()))
        found.append((step, out, total - limits.mul[0]))
        return tuple(map(torch.cat, zip(*found, strict=True)))

    def _of_layers(self, weights: Weights, scales: WeightScales) -> tuple[Tensor, Tensor | None]:
        return _positions(self.channels.most_by_layer(scales(None))), self._bias_positions(weights)

    def grid_scales(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> Tensor:
        units, given = self._units, _positions(grids.scale)
        of_layers = self._of_layers(weights, weight_scales)
        # A gate's unit adds 3, which a coarser grid cannot hold.
        start = given.where(~units.gated, given.clamp(min=0))
        floors = given.where(units.fixed, _LOWEST * ~units.gated).minimum(start)

        def lowered(at: Tensor) -> Tensor:
            _, rows, ceilings = self._ceilings(at, *of_layers)
            return at.scatter_reduce(0, rows, ceilings, "amin").maximum(floors)

        return self._scales(self.settled(lowered, start))

    def finest(self, grids: Levels, weights: Weights) -> Tensor:
        channels, bias = self.channels, self._bias_positions(weights)
        source, out = map(_positions, (channels.source_scale(grids), grids.scale[channels.out]))
        finest = self._finest_weight(source, out, None if bias is None else bias[channels.layer])
        return self._scales(finest) * (channels.reads_codes & (channels.out != NO_GRID))

    def check(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> None:
        at = _positions(grids.scale)
        steps, rows, ceilings = self._ceilings(at, *self._of_layers(weights, weight_scales))
        if len(broken := steps[at[rows] > ceilings]):
            name = self._units.steps[int(broken.min())].name
            raise QuantizationError(
                f"No fix positions around {name!r} keep its shifts within the target's limits: its "
                "inputs, weights and result differ too much in size. Normalize its input, or keep "
                f"it in float {keep_float(name)}."
            )
