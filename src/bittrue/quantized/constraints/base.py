"""The four places at which a constraint can act."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from bittrue.numerics.levels import Levels
from bittrue.planning import Plan
from bittrue.quantized.channels import Channels
from bittrue.quantized.weights import Weights
from bittrue.targets.arithmetic import ARITHMETIC

_ROUNDS_UNSEEN = 4
_MOST_ROUNDS = 10_000


class Biases(NamedTuple):
    """For each channel, in float64."""

    steps: Tensor  # in units of the input's scale times the weight's
    unit: Tensor
    shift: Tensor | None = None  # set if `steps` are 8-bit codes times 2 ** shift


class WeightScales(Protocol):
    def __call__(self, grids: Levels | None, clipped: bool = True) -> Tensor:
        """Each channel's scale if the activations had these grids, or with no regard for them."""


class Constraint:
    """It is made once for a plan, and then asked at each training step and at deployment.

    So its methods use tensor operations on all grids or channels at once, and read no value on the
    host. They need no gradients. `grids` end in the row `NO_GRID`.
    """

    def __init__(self, channels: Channels, may_wait: bool) -> None:
        self.channels, self.plan, self.graph = channels, channels.plan, channels.graph
        self.arithmetic, self._may_wait = ARITHMETIC[self.plan.hardware.arithmetic], may_wait

    @staticmethod
    def applies(plan: Plan) -> bool:
        return True

    def grid_scales(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> Tensor:
        """First: the activations' scales."""
        return grids.scale

    def finest(self, grids: Levels, weights: Weights) -> Tensor | None:
        """Then: the least scale that each channel's weights may have, in float32."""
        return None

    def weight_levels(
        self, levels: Levels, floor: Tensor, grids: Levels, weights: Weights
    ) -> Levels:
        """Then: any other change to the weights' levels."""
        return levels

    def biases(self, biases: Biases, real: Tensor, grids: Levels) -> Biases:
        """Last: the biases, which are rounded to whole steps afterwards."""
        return biases

    def check(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> None:
        """Deployment asks this at the end, and it may raise. It may read values."""

    def settled(self, update: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Repeat `update` until nothing changes, or a few times where looking would stall a GPU."""
        for _ in range(_MOST_ROUNDS if self._may_wait else _ROUNDS_UNSEEN):
            before, x = x, update(x)
            if self._may_wait and torch.equal(before.nan_to_num(), x.nan_to_num()):
                break
        return x
