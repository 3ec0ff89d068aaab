"""What a target asks of the grids that an operation reads and writes."""

from dataclasses import replace

from bittrue.graph.nodes import Graph
from bittrue.numerics.formats import UNBOUNDED
from bittrue.planning import regions
from bittrue.planning.plan import Kind, Plan, Step
from bittrue.targets import Target
from bittrue.targets.arithmetic import ARITHMETIC

_BY_STRICTNESS = ("asymmetric", "unsigned", "symmetric", "narrow")


def _touched(plan: Plan, step: Step) -> list[str]:
    keys = [step.grid, *(plan.producers[name].grid for name in step.operands)]
    return [key for key in dict.fromkeys(keys) if key is not None]


def narrow_factor(step: Step, plan: Plan, graph: Graph) -> str | None:
    """The grid of a transformer's second factor, on a device that takes it as it takes weights."""
    is_product = step.kind is Kind.INTEGER and step.operator(graph).kernel == "matmul"
    narrow = graph.is_transformer and ARITHMETIC[plan.hardware.arithmetic].narrow_factors
    return plan.producers[step.operands[1]].grid if is_product and narrow else None


def restrict_schemes(plan: Plan, graph: Graph, target: Target) -> Plan:
    """A grid takes the strictest scheme that any operation on it asks for."""
    grids, schemes = dict(plan.grids), {str(k): v for k, v in target.activations.schemes.items()}
    for step in plan.steps if schemes else ():
        if step.kind is Kind.FLOAT:
            continue
        enters = step.kind is Kind.QUANTIZE
        family = "input" if enters else step.operator(graph).family(graph[step.name], graph)
        keys = _touched(plan, step) if family in schemes else []
        if factor := narrow_factor(step, plan, graph):
            keys, fmt = [factor] * bool(keys), grids[factor].format
            grids[factor] = replace(grids[factor], format=replace(fmt, bits=min(fmt.bits, 8)))
        for key in keys:
            fmt = grids[key].format
            scheme = max(fmt.scheme, schemes[family], key=_BY_STRICTNESS.index)
            grids[key] = replace(grids[key], format=replace(fmt, scheme=scheme))
    return replace(plan, grids=grids)


def share_grids(plan: Plan, graph: Graph, target: Target) -> Plan:
    """Give one grid to the operands and the result of each operation in `shared_grids`."""
    grids, order = dict(plan.grids), list(plan.grids)
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        return root(parent[key]) if key in parent else key

    for step in plan.steps:
        if not (step.operands and step.operator(graph).kernel in target.shared_grids):
            continue
        keys = sorted({root(key) for key in _touched(plan, step)}, key=order.index)
        keys = [key for key in keys if not grids[key].fixed]
        for key in keys[1:]:
            if grids[key].format == grids[keys[0]].format:
                also = *grids[keys[0]].also, *grids.pop(key).nodes
                grids[keys[0]] = replace(grids[keys[0]], also=also, window=UNBOUNDED)
                parent[key] = keys[0]
    steps = [replace(s, grid=root(s.grid)) if s.grid in parent else s for s in plan.steps]
    return replace(plan, steps=tuple(steps), grids=grids)


def returned_concats(plan: Plan, graph: Graph) -> list[Step]:
    """Those that put the parts of an output, such as boxes and scores, on one grid."""
    steps = [s for s in plan.steps if s.kind is Kind.INTEGER and graph[s.name].op == "cat"]
    returned = regions.only_returned(graph) if steps else ()
    return [step for step in steps if step.grid and step.output in returned]
