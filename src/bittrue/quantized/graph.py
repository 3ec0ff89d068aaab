"""Where a plan's quantizers lie in one capture of the model."""

from dataclasses import dataclass

from bittrue.graph.nodes import Graph
from bittrue.operators import Operator
from bittrue.operators.approximations import Approximation
from bittrue.planning import Kind, Plan, Step


@dataclass(frozen=True)
class QuantGraph:
    """Each table is by the name of a node of `graph`, in the order of execution."""

    plan: Plan
    main: Graph  # the capture that was planned
    graph: Graph
    # The step that rounds the node's result. One of the kind QUANTIZE leaves the result as it is,
    # and rounds it for the `entries` that name it.
    activations: dict[str, Step]
    entries: dict[str, dict[str, str]]  # for each such operand, its key of `activations`
    weights: dict[str, Step]  # the step whose weight the node multiplies by
    biases: dict[str, Step]  # the step whose bias is complete in the node's result
    kernels: dict[str, Operator]  # those with constants but no weight, which may round them
    loops: dict[str, dict[str, Step]]  # a recurrence's `Plan.parts`
    approximations: dict[str, Approximation]


def bind(plan: Plan, main: Graph, graph: Graph) -> QuantGraph:
    rounding = [s for s in plan.steps if s.grid and s.kind is not Kind.MOVE]
    activations = {step.output: step for step in rounding if step.output in graph.nodes}
    entering = {name for name, step in activations.items() if step.kind is Kind.QUANTIZE}

    def entries(step: Step) -> dict[str, str]:
        ours, planned = (step.operator(g).operands(g[step.name], g) for g in (graph, main))
        pairs = zip(ours, planned, strict=False)
        return {name: key for name, key in pairs if key in step.operands and key in entering}

    approximations = {s.activation or s.name: s.approximation(plan, main) for s in rounding}
    return QuantGraph(
        plan,
        main,
        graph,
        activations,
        {s.name: entries(s) for s in plan.steps if s.operands and s.name in graph.nodes},
        {n: s for n, s in plan.layers.items() if n in graph.nodes and n not in s.folded},
        {s.last_folded: s for s in plan.layers.values() if s.has_bias and not s.within},
        {
            s.name: s.operator(main)
            for s in activations.values()
            if s.operands and not s.weight and not main.constants.isdisjoint(main[s.name].inputs)
        },
        {s.name: plan.parts(s.name, main) for s in plan.steps if s.kind is Kind.RECURRENT},
        {name: found for name, found in approximations.items() if found},
    )
