"""Finding, from the data, operations that no 8-bit form of the target's would do justice to.

A plan knows no values. These get 16 bits where that helps, and are otherwise left in float.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from bittrue.graph.nodes import Graph
from bittrue.ir.groups import HARD_GATES
from bittrue.model.simulation import Simulation
from bittrue.numerics.histogram import Histogram
from bittrue.numerics.levels import fit
from bittrue.numerics.ranges import choose_range
from bittrue.planning import Kind, Plan, Step
from bittrue.planning.sharing import returned_concats
from bittrue.planning.widening import WIDE

PART = ":part"  # ends the key of the histogram of one operand of a returned concat
_UNEVEN, _GOOD_DB = (
    4.0,
    30.0,
)  # a part loses two bits to its neighbours, and then has less than this
_LEAST_CODES = 32  # of the 16-bit ones, that a part must get
# With microcontrollers' kernels, these take 16 bits too.
WIDE_FAMILIES = {
    "conv", "depthwise_conv", "conv_transpose", "linear", "add", "mul", "concat", "average_pool",
    "max_pool", "sigmoid", "tanh", "leaky_relu", "relu", "relu6", "clip", "reshape", "transpose",
    "slice", "nearest",
}  # fmt: skip


@dataclass
class Misfits:
    wide: set[str] = field(default_factory=set)  # grids
    floating: list[str] = field(default_factory=list)  # nodes


def shifted_gates(plan: Plan, graph: Graph) -> list[Step]:
    """Those whose input cannot have a scale above 1: see `quantized.constraints.shifts`."""
    steps = plan.steps if plan.hardware.shifts else ()
    return [s for s in steps if s.kind is Kind.INTEGER and graph[s.name].op in HARD_GATES]


def misfits(simulation: Simulation, histograms: Mapping[str, Histogram]) -> Misfits:
    plan, graph, found = simulation.plan, simulation.graph, Misfits()
    concats = returned_concats(plan, graph)
    for key in dict.fromkeys(step.grid or "" for step in concats):
        steps, whole = [step for step in concats if step.grid == key], histograms[key]
        parts = [histograms.get(name + PART) for step in steps for name in step.operands]
        bits = plan.grids[key].format.bits
        if not (crushed := [part for part in parts if part and _is_crushed(part, whole, bits)]):
            continue
        codes = min(map(_span, crushed)) / max(whole.high, -whole.low) * 2 ** (WIDE - 1)
        if codes < _LEAST_CODES or not simulation.target.abilities.integers_only:
            found.floating += [step.name for step in steps]
        elif bits < WIDE and _takes_16_bits(simulation, key):
            found.wide.add(key)
        elif bits < WIDE:
            found.floating += [step.name for step in steps]
    for step in shifted_gates(plan, graph):
        grid = plan.grids[key := plan.producers[step.operands[0]].grid or ""]
        low, high = choose_range(histograms[key], grid.format, "auto", window=grid.window)
        if fit(torch.tensor(low), torch.tensor(high), grid.format).scale > 1:
            found.floating.append(step.name)
    return found


def _span(histogram: Histogram) -> float:
    return max(histogram.high, 0) - min(histogram.low, 0)


def _is_crushed(part: Histogram, whole: Histogram, bits: int) -> bool:
    values, counts = part.sorted_values()
    size = math.sqrt(float((values.square() * counts).sum() / counts.sum()))
    noise = _span(whole) / (2**bits - 1) / math.sqrt(12)
    return 0 < _UNEVEN * _span(part) < _span(whole) and size < noise * 10 ** (_GOOD_DB / 20)


def _takes_16_bits(simulation: Simulation, key: str) -> bool:
    plan, graph = simulation.plan, simulation.graph
    steps = [
        step
        for step in plan.steps
        if key in (step.grid, *(plan.producers[name].grid for name in step.operands))
    ]
    return WIDE in simulation.target.activations.bits and all(
        step.kind is not Kind.QUANTIZE
        and step.operator(graph).family(graph[step.name], graph) in WIDE_FAMILIES
        for step in steps
    )
