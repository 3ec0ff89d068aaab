"""Giving a bounded function its whole range, which other data may reach if calibration has not."""

import math

from bittrue.graph.gates import NORMAL_CDF, is_unscaling
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.groups import BOUNDED
from bittrue.numerics.formats import Bounds, Format
from bittrue.numerics.histogram import Histogram
from bittrue.numerics.ranges import choose_range
from bittrue.planning import Plan

_MOST_STRETCH = 8.0  # three bits
_LEAST_BITS = 8
_LAST_CODE = {"sigmoid": 6.5, "tanh": 3.3, NORMAL_CDF: 3.0}


def bounded_grids(plan: Plan, graph: Graph) -> dict[str, Bounds]:
    """The grids of such a function's results and of what only it reads, with their limits."""
    found = {}
    limits = BOUNDED | {NORMAL_CDF: (0.0, 1.0)}
    for key, grid in plan.grids.items():
        if grid.fixed or grid.scaling or grid.also or grid.format.bits < _LEAST_BITS:
            continue
        node, step = graph[grid.observed], plan.producers.get(grid.observed)
        is_split = step and step.weight and is_unscaling(graph[step.name])
        if node.op in limits:
            found[key] = limits[node.op]
        elif step and is_split:
            found[key] = step.bounds if step.clamps else _window(plan, graph, key)
        elif not any(_is_gate(user, graph) for user in graph.users[node.name]):
            found[key] = _window(plan, graph, key)
    return {key: ends for key, ends in found.items() if math.isfinite(ends[1] - ends[0])}


def _window(plan: Plan, graph: Graph, key: str) -> Bounds:
    """A function whose result has 8 bits reaches its last code sooner."""
    name, window = plan.grids[key].observed, plan.grids[key].window
    while (user := graph.only_user(name)) and user.op in graph.rearrangements:
        name = user.name
    step = plan.producers.get(user.name) if user and user.op in _LAST_CODE else None
    if user is None or step is None or plan.grids[step.grid or ""].format.bits > _LEAST_BITS:
        return window
    return max(window[0], -_LAST_CODE[user.op]), min(window[1], _LAST_CODE[user.op])


def _is_gate(function: Node, graph: Graph) -> bool:
    """Most gates never come near their ends, so their inputs would lose the bits for nothing."""
    return any(user.op == "mul" for user in graph.users[function.name])


def whole_range(histogram: Histogram, fmt: Format, bounds: Bounds) -> Bounds:
    """As much of it as costs at most three bits."""
    low, high = choose_range(histogram, fmt, "minmax")
    reach = _MOST_STRETCH * max(-low, high)
    low, high = max(bounds[0], -reach), min(bounds[1], reach)
    # A limit of 1 or 8 lies one step past such a grid, and would double its scale.
    return low, high * (1 - 2.0 ** (1 - fmt.bits)) if fmt.power_of_two else high
