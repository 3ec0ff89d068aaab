"""Giving some grids of a finished plan 16 bits. Its steps stay, and so does its state's layout."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from bittrue.graph.nodes import Graph
from bittrue.ir.composites import SOFTMAX
from bittrue.planning.options import Options, resolve
from bittrue.planning.plan import Kind, Plan, Step
from bittrue.planning.sharing import narrow_factor
from bittrue.targets import Target

WIDE = 16


def widened(plan: Plan, target: Target, keys: Collection[str]) -> Plan:
    """The plan in which these grids, and no others, are wider than they were planned."""
    grids = {}
    for key, grid in plan.grids.items():
        planned = grid.planned or grid.format
        wide = replace(planned, bits=WIDE, scheme=target.activations.wide_scheme or planned.scheme)
        formats = (wide, planned) if key in keys else (planned, None)
        grids[key] = replace(grid, format=formats[0], planned=formats[1])
    return replace(plan, grids=grids)


def widenable(
    plan: Plan, graph: Graph, target: Target, options: Options, aliases: Mapping[str, list[str]]
) -> dict[str, list[Step]]:
    """The 8-bit grids that only meet kernels which also take 16 bits, each with its readers.

    A width that an override gives is left as it is.
    """
    loops = {s.grid for s in plan.steps if s.within and plan.hardware.is_onnx_runtime}
    if not (graph.is_transformer or loops) or WIDE not in target.activations.bits:
        return {}
    choices, _ = resolve(graph, target, replace(options, raised={}), aliases)
    kernels = {"linear", "matmul", "embedding", "attention"}
    if graph.is_transformer and target.abilities.compiled:
        kernels |= {"conv", "add", "mul", "concat", "softmax", "layer_norm", "gelu"}
    if "own_roots" in target.passes:  # a microcontroller has no room for their tables
        kernels -= {"softmax", "gelu"}
    found: dict[str, list[Step]] = {
        key: []
        for key, grid in plan.grids.items()
        if grid.format.bits == 8
        and (not grid.fixed or graph[grid.observed].op == SOFTMAX)
        and (graph.is_transformer or key in loops)
    }
    for step in plan.steps:
        named = *step.covers, step.output
        if any(choices[name].activation_bits is not None for name in named):
            keys = step.grid, *(plan.producers[name].grid for name in step.operands)
            found = {key: readers for key, readers in found.items() if key not in keys}
        if step.kind in (Kind.QUANTIZE, Kind.MOVE):
            continue
        read = [plan.producers[name].grid or "" for name in step.operands]
        family = step.operator(graph).family(graph[step.name], graph)
        takes_both = family in kernels and step.kind is not Kind.EMULATED
        takes_both &= not step.within or plan.hardware.is_onnx_runtime
        for key in found.keys() & {*read, step.grid}:
            if not takes_both or key == narrow_factor(step, plan, graph):
                del found[key]
            elif key in read:
                found[key].append(step)
    return found
