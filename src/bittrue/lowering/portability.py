"""Moving scales by a few parts in a million, until every CPU's kernels give the same codes."""

from collections import defaultdict
from dataclasses import replace

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph
from bittrue.ir.types import Grid
from bittrue.numerics.levels import as_float32
from bittrue.planning import Kind, Plan, Step
from bittrue.targets.arithmetic import cpus

# About every second scale suits one add, but several adds before a concat share a scale.
_TRIES = 1000
_ROUNDS = 16


def settle(plan: Plan, graph: Graph, grids: dict[str, Grid], constants: Constants) -> list[str]:
    """Change `grids`, and return the steps for which no scale could be found or none may move."""
    writers: dict[str, list[Step]] = defaultdict(list)
    for step in plan.steps:
        if step.kind is Kind.INTEGER and step.grid and not step.weight:
            writers[step.grid].append(step)

    def holds(step: Step) -> bool:
        inputs = [grids[plan.producers[name].grid or ""] for name in step.operands]
        out = grids[step.grid or ""]
        if not plan.hardware.is_onnx_runtime:
            differs = step.operator(graph).kernel == "mul" and all(
                x.bits <= 8 for x in (*inputs, out)
            )
            return not differs or cpus.xnnpack_multiplies_alike(inputs[0], inputs[-1], out)
        return step.operator(graph).is_portable(graph[step.name], graph, inputs, out, constants)

    def search(key: str) -> bool:
        start = grids[key]
        for attempt in range(1, _TRIES):
            grids[key] = replace(start, scale=as_float32(start.scale * (1 + attempt * 2.0**-18)))
            if all(map(holds, writers[key])):
                return True
        grids[key] = start
        return False

    free = [k for k in writers if not (plan.grids[k].fixed or plan.grids[k].format.power_of_two)]
    for _ in range(_ROUNDS):  # a shared grid may be read before its last writer
        moved = False
        for key in list(free):
            if not all(map(holds, writers[key])):
                moved = True
                if not search(key):
                    free.remove(key)
        if not moved:
            break
    return [step.name for steps in writers.values() for step in steps if not holds(step)]
