"""Finding attention whose scores are too large for 8 bits: a softmax reads their absolute error."""

import math

from bittrue.ir.composites import SOFTMAX
from bittrue.model.simulation import Simulation
from bittrue.numerics.histogram import Histogram
from bittrue.planning.transformers import gives_scores

MOST_NOISE = 0.075  # in a score, and so about the relative error of its share


def _noise(histogram: Histogram) -> float:
    return (max(histogram.high, 0) - min(histogram.low, 0)) / 255 / math.sqrt(12)


def _size(histogram: Histogram) -> float:
    values, counts = histogram.sorted_values()
    return math.sqrt(float((values.square() * counts).sum() / counts.sum()))


def too_coarse(simulation: Simulation, histograms: dict[str, Histogram]) -> set[str]:
    """The grids of such scores, queries and keys, as far as they may be widened."""
    plan, graph, found = simulation.plan, simulation.graph, set()
    for step in (step for step in plan.steps if step.operands):
        node, keys = graph[step.name], [plan.producers[x].grid or "" for x in step.operands]
        seen = [histograms[key] for key in keys]
        if node.op == SOFTMAX and _noise(seen[0]) > MOST_NOISE:
            found.update(keys)
        elif step.operator(graph).kernel == "matmul" and gives_scores(node, graph):
            term = math.hypot(_noise(seen[0]) * _size(seen[1]), _noise(seen[1]) * _size(seen[0]))
            if term * math.sqrt(graph[node.first].example[-1]) > MOST_NOISE:
                found.update(keys)
    return found and found & simulation.free_to_widen(plan, simulation.setup.options).keys()
