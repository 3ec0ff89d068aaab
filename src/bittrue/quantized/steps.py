"""The plan's steps for any capture of the model."""

from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Graph
from bittrue.ir.exact import FINE
from bittrue.planning import Kind, Plan, Step


def steps_for(plan: Plan, main: Graph, graph: Graph) -> list[Step]:
    """What only `graph` has stays float."""
    if graph.constants is main.constants:  # it is `main`, or that with its sizes fixed
        return [step for step in plan.steps if step.output in graph.nodes]
    planned = {step.name: step for step in plan.steps if step.kind is not Kind.QUANTIZE}
    steps: list[Step] = []
    exact_bits = FINE * plan.can_decode  # every call of a language model gives the same bits
    covered, on_grid = set(graph.constants) | set(graph.inputs), set()

    def reads(source: Graph, name: str) -> list[str]:
        return [n for n in source[name].inputs if source[n].is_float and n not in source.constants]

    for node in graph:
        if node.name in covered:
            continue
        other = Step(node.name, Kind.FLOAT, node.name, "not in the example", index_bits=exact_bits)
        step = planned.get(node.name, other)
        by_token = step.kind is Kind.PER_TOKEN and set(step.operands) <= set(node.inputs)
        fits = (
            by_token
            or step.kind in (Kind.FLOAT, Kind.RECURRENT)
            or (
                all(
                    name in graph.nodes and reads(graph, name) == reads(main, name)
                    for name in step.covers
                )
                and all(graph.only_user(name) for name in step.covers if name != step.output)
                and (step.weight is not None or not step.operator(graph).refusal(node, graph))
            )
        )
        unplanned_layer = node.name not in planned and any(
            graph[name].op == "state" and graph[name].rank > 1 for name in node.inputs
        )
        if not fits or unplanned_layer:
            raise QuantizationError(
                f"These inputs take another path through {node.place} than the example did, and "
                "only the example's path is quantized. Prepare the model with inputs like these."
            )
        for name in step.operands:
            if name not in on_grid:
                steps.append(plan.producers[name])
        steps.append(step)
        covered.update(step.covers)
        on_grid.update([*step.operands, *[step.output] * bool(step.grid)])
    return steps
