"""Finding a transformer's tensors in which a few huge values would leave the rest no codes.

On a CPU its residual stream is float. A device of integers has to hold that on a grid too.
"""

from bittrue.model.simulation import Simulation
from bittrue.numerics.formats import Bounds
from bittrue.numerics.histogram import Histogram

_MOST_SPAN = 100.0  # times the mean magnitude, which is then under three steps of 8 bits


def _span(histogram: Histogram, window: Bounds) -> float:
    values, counts = histogram.sorted_values()
    mean = float((values.clamp(*window).abs() * counts).sum() / counts.sum())
    return (min(histogram.high, window[1]) - max(histogram.low, window[0])) / (mean + 1e-30)


def heavy_tailed(simulation: Simulation, histograms: dict[str, Histogram]) -> set[str]:
    plan, options = simulation.plan, simulation.setup.options
    if not simulation.target.abilities.compiled or options.keeps_activation_bits:
        return set()
    grids = {key: plan.grids[key] for key in simulation.free_to_widen(plan, options)}
    return {
        key
        for key, grid in grids.items()
        if not (grid.fixed or grid.scaling or grid.observed in simulation.graph.known)
        and _span(histograms[key], grid.window) > _MOST_SPAN
    }
