"""Planning what happens inside a recurrence.

Capture follows each recurrence with *probes*: linear nodes that repeat, for all time steps at
once, the products inside it. They are planned, calibrated and rounded like any other layer. They
never run in a deployed model, where the recurrence uses their encodings at each step.
"""

from dataclasses import replace

from bittrue.graph.nodes import Graph
from bittrue.planning.plan import Kind, Plan
from bittrue.planning.reasons import Reason


def attach_probes(plan: Plan, graph: Graph) -> Plan:
    """Mark the probes' steps, and give all calls of one module the same grids."""
    grids, steps, unlisted = dict(plan.grids), [], list(plan.unlisted)
    first: dict[object, str] = {}
    for step in plan.steps:
        within, part = graph.probes.get(step.output, (None, None))
        if within and step.kind is Kind.QUANTIZE and step.grid:
            key = first.setdefault(
                (graph[within].args["weight"], part, grids[step.grid].format), step.grid
            )
            if key != step.grid:
                del grids[step.grid]
                grids[key] = replace(grids[key], also=(*grids[key].also, step.output))
            rule = "at every time step, the initial state included"
            step = replace(step, grid=key, within=within, rule=rule)
            unlisted.append(step.output)
        elif within and graph[step.name].op == "linear":
            step = replace(step, within=within)
        elif within and step.kind is Kind.FLOAT:
            stays = "; the option cell_bits quantizes it" * (part == "cell")
            step = replace(step, rule=f"a state of {within}{stays}", reason=Reason.OTHER)
        steps.append(step)
    return replace(plan, steps=tuple(steps), grids=grids, unlisted=tuple(unlisted))
