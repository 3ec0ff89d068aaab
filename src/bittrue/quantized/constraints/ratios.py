"""The least and the most that a kernel can multiply its operands' steps by."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bittrue.ir.types import QType
from bittrue.numerics.levels import Levels
from bittrue.planning import Kind, Step
from bittrue.quantized.channels import NO_GRID
from bittrue.quantized.constraints.base import Constraint, WeightScales
from bittrue.quantized.weights import Weights


class _Kernels(NamedTuple):
    """One row for each pair of operands that meet, or else for each operand."""

    factors: Tensor  # (rows, 2): grids
    layer: Tensor  # or -1 if it has no weight
    out: Tensor
    limit: Tensor  # (rows, 2): what the product is divided by


class Ratios(Constraint):
    @cached_property
    def _kernels(self) -> _Kernels:
        channels, rows, limits = self.channels, [], []
        layers = {step.name: index for index, step in enumerate(channels.steps)}
        for step in self.plan.steps:
            if step.kind is not Kind.INTEGER or not step.grid or self.plan.grids[step.grid].fixed:
                continue
            read = channels.rows_read(step)
            multiplies = step.operator(self.graph).kernel in ("mul", "matmul")
            for factors in [[*read, NO_GRID][:2]] if multiplies else [[r, NO_GRID] for r in read]:
                rows.append((*factors, layers.get(step.name, -1), channels.row_of(step.grid)))
                bits = self.plan.grids[step.grid].format.storage_bits
                limits.append((self.arithmetic.largest_ratio, 2 ** (bits - 8)))
        table, limit = channels.table(rows, 4), channels.table(limits, 2, torch.float64)
        return _Kernels(table[:, :2], table[:, 2], table[:, 3], limit)

    def grid_scales(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> Tensor:
        """A grid that is far too fine is made coarser. Its values lay many steps apart anyway."""
        if not self.arithmetic.largest_ratio:
            return grids.scale
        factors, layer, out, limit = self._kernels

        def raised(scales: Tensor) -> Tensor:
            by_layer = self.channels.most_by_layer(weight_scales(grids._replace(scale=scales)))
            weight = torch.nn.functional.pad(by_layer, (0, 1), value=1.0)[layer]
            least = scales.double()[factors].prod(1) * weight / limit[:, 0] / limit[:, 1]
            return grids.scale.scatter_reduce(0, out, least.float(), "amax")

        return self.settled(raised, grids.scale)

    @cached_property
    def _least(self) -> Tensor | None:
        def least(step: Step) -> float:
            bits = self.plan.grids[step.grid or ""].format.bits
            return self.arithmetic.least_ratio(QType(1.0, 0, 0, 0, bits))

        each = [least(step) if step.grid and step.operands else 0 for step in self.channels.steps]
        return self.channels.each(each) if any(each) else None

    def finest(self, grids: Levels, weights: Weights) -> Tensor | None:
        if self._least is None:
            return None
        out = grids.scale[self.channels.out]
        return (self._least * out / self.channels.source_scale(grids)).float()
