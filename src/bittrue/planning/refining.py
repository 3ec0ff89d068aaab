"""Improvements to a plan that need all of its steps to be known."""

from dataclasses import replace

from bittrue.graph.nodes import Graph
from bittrue.planning.options import Options
from bittrue.planning.per_token import with_token_scalings
from bittrue.planning.plan import Kind, Plan, Step
from bittrue.planning.recurrences import attach_probes
from bittrue.planning.repeats import share_repeats
from bittrue.planning.scalings import find_scalings
from bittrue.planning.sharing import restrict_schemes, share_grids
from bittrue.planning.transformers import with_margins
from bittrue.targets import Target


def refine(plan: Plan, graph: Graph, target: Target, floating: set[str], options: Options) -> Plan:
    plan = restrict_schemes(_drop_idle_inputs(plan, graph), graph, target)
    plan = share_grids(_share_with_concat(plan, graph), graph, target)
    plan = with_margins(share_repeats(plan, graph) if options.loops else plan, graph)
    entering = floating.union(options.smoothed_inputs)
    entering = entering if target.activations.smoothing else set()
    plan = find_scalings(attach_probes(plan, graph), graph, entering, options.deep_scalings)
    return with_token_scalings(plan, graph, target.activations.smoothing, options)


def _drop_idle_inputs(plan: Plan, graph: Graph) -> Plan:
    """An input that is only moved about and then read in float, such as a mask, stays float."""
    wanted: set[str] = set()
    steps = []
    for step in reversed(plan.steps):
        if step.grid in graph.inputs and step.output not in wanted:
            if step.kind is Kind.MOVE:
                steps.append(Step(step.name, Kind.FLOAT, step.name, "its input is float"))
            continue
        wanted.update(step.operands)
        steps.append(step)
    used = {step.grid for step in steps}
    return replace(
        plan, steps=tuple(steps[::-1]), grids={k: v for k, v in plan.grids.items() if k in used}
    )


def _share_with_concat(plan: Plan, graph: Graph) -> Plan:
    """A layer that only feeds a concatenation writes straight onto its grid, and rounds once."""
    parent: dict[str, str] = {}
    for step in reversed(plan.steps):
        if step.operands and step.grid and graph[step.name].op == "cat":
            for name in step.operands:
                source = plan.producers[name]
                alike = (
                    source.grid and plan.grids[source.grid].format == plan.grids[step.grid].format
                )
                own = source.grid == source.name and not plan.grids[source.name].fixed
                if own and alike and graph.only_user(name):
                    parent[source.name] = parent.get(step.grid, step.grid)
    steps = tuple(
        replace(step, grid=parent[step.grid]) if step.grid in parent else step
        for step in plan.steps
    )
    return replace(
        plan, steps=steps, grids={k: v for k, v in plan.grids.items() if k not in parent}
    )
