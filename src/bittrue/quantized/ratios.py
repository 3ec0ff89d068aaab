"""Coarsening a grid that is far finer than what is written to it, which some kernels refuse."""

import math
from collections.abc import Callable
from dataclasses import replace

from bittrue.graph.nodes import Graph
from bittrue.ir.types import Grid
from bittrue.numerics.levels import as_float32
from bittrue.planning import Kind, Plan, Step


def limit_ratios(
    plan: Plan,
    graph: Graph,
    grids: dict[str, Grid],
    most: float,
    weight_scale: Callable[[Step], float],
) -> None:
    """No value is lost: results lie at least `most` of the old steps apart."""
    for step in plan.steps:
        if step.kind is not Kind.INTEGER or not step.grid or plan.grids[step.grid].fixed:
            continue
        scales = [grids[plan.producers[name].grid or ""].scale for name in step.operands]
        unit = (
            math.prod(scales) if step.operator(graph).kernel in ("mul", "matmul") else max(scales)
        )
        unit *= weight_scale(step) if step.weight else 1
        out = grids[step.grid]
        if (least := unit / most / 2 ** (out.storage_bits - 8)) > out.scale:
            grids[step.grid] = replace(out, scale=as_float32(least))
