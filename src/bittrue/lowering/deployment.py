"""The integers and scales that a plan's steps have, for one state of the parameters."""

from dataclasses import dataclass

from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph
from bittrue.ir.types import Grid, Weight
from bittrue.planning import Plan


@dataclass(frozen=True)
class Numbers:
    """Those of one step."""

    output: Grid | None  # clamped; None if the result is float
    weight: Weight | None = None
    bias: Tensor | None = None  # int32
    bias_shift: int | None = None
    # A rescaled ReLU6 ends at another code in each channel.
    limits: tuple[Tensor | None, Tensor | None] | None = None
    offset: Tensor | None = None  # a float32 bias


@dataclass(frozen=True)
class Deployment:
    plan: Plan
    graph: Graph  # the one that was planned
    constants: Constants
    grids: dict[str, Grid]
    numbers: dict[str, Numbers]  # by step
    smoothing: dict[
        str, tuple[Tensor, Tensor]
    ]  # gain and shift, by the step that applies or undoes them
    unportable: list[str]  # steps of a portable plan that some CPU rounds otherwise all the same

    def grid_of(self, name: str) -> Grid:
        return self.grids[self.plan.producers[name].grid or ""]

    def weight_of(self, layer: str) -> Weight:
        weight = self.numbers[layer].weight
        assert weight is not None
        return weight
