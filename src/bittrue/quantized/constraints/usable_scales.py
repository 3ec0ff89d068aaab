"""Activation scales that the device's own arithmetic handles exactly."""

from functools import cached_property

from torch import Tensor

from bittrue.numerics.levels import Levels
from bittrue.quantized.constraints.base import Constraint, WeightScales
from bittrue.quantized.weights import Weights


class UsableScales(Constraint):
    @cached_property
    def _fixed(self) -> Tensor:
        fixed = [bool(grid.fixed) for grid in self.plan.grids.values()]
        return self.channels.table([*fixed, True], 1)[:, 0].bool()

    def grid_scales(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> Tensor:
        return grids.scale.where(self._fixed, self.arithmetic.usable_scales(grids.scale))
