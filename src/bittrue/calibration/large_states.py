"""Finding recurrences whose initial state is far larger than the states that they compute.

Both lie on one grid, so that a stream gives the same numbers however it is cut into pieces.
"""

from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.model.simulation import Simulation
from bittrue.numerics.histogram import Histogram

COMPUTED = ":computed"  # ends the key of the histogram that leaves the initial states out
MOST_RATIO = 4.0  # at which the computed states lose two of their eight bits


def computed_states(graph: Graph, name: str, value: Tensor) -> Tensor | None:
    """All but the initial one, if the node holds a recurrence's hidden states."""
    within, part = graph.probes.get(name, ("", ""))
    if part != "hidden":
        return None
    return value[:-1] if graph[within].args["reverse"] else value[1:]


def _width(histogram: Histogram) -> float:
    return max(histogram.high, 0) - min(histogram.low, 0)


def outgrown(simulation: Simulation, histograms: dict[str, Histogram]) -> set[str]:
    """The grids of such states, as far as they may be widened."""
    found = {
        key
        for key in simulation.plan.grids
        if (later := histograms.get(key + COMPUTED))
        and 0 < MOST_RATIO * _width(later) < _width(histograms[key])
    }
    free = found and simulation.free_to_widen(simulation.plan, simulation.setup.options).keys()
    return found & free
