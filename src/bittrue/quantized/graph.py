"""Where a plan's steps and quantizers lie in one capture of the model."""

from dataclasses import dataclass
from functools import cached_property

from bittrue.graph.nodes import Graph
from bittrue.operators import Operator
from bittrue.operators.approximations import Approximation
from bittrue.planning import Kind, Plan, Step
from bittrue.quantized.steps import steps_for


@dataclass(frozen=True)
class QuantGraph:
    """Each table is by the name of a node of `graph`, in the order of execution."""

    plan: Plan
    main: Graph  # the capture that was planned
    graph: Graph

    @cached_property
    def steps(self) -> list[Step]:
        """Those that a device runs. It is an error if the graph takes an unplanned path."""
        return steps_for(self.plan, self.main, self.graph)

    @cached_property
    def observed(self) -> dict[str, str]:
        """The grid whose range the node's values help to set."""
        return {name: key for key, grid in self.plan.grids.items() for name in grid.nodes}

    @cached_property
    def activations(self) -> dict[str, Step]:
        """The step that rounds the node's result. One of the kind QUANTIZE leaves the result as
        it is, and rounds it for the `entries` that name it.
        """
        rounding = (s for s in self.plan.steps if s.grid and s.kind is not Kind.MOVE)
        return {step.output: step for step in rounding if step.output in self.graph.nodes}

    @cached_property
    def entries(self) -> dict[str, dict[str, str]]:
        """For each such operand, its key of `activations`."""
        entering = {name for name, step in self.activations.items() if step.kind is Kind.QUANTIZE}

        def of(step: Step) -> dict[str, str]:
            both = (step.operator(g).operands(g[step.name], g) for g in (self.graph, self.main))
            pairs = zip(*both, strict=False)
            return {name: key for name, key in pairs if key in step.operands and key in entering}

        return {s.name: of(s) for s in self.plan.steps if s.operands and s.name in self.graph.nodes}

    @cached_property
    def weights(self) -> dict[str, Step]:
        """The step whose weight the node multiplies by."""
        layers = self.plan.layers.items()
        return {n: s for n, s in layers if n in self.graph.nodes and n not in s.folded}

    @cached_property
    def biases(self) -> dict[str, Step]:
        """The step whose bias is complete in the node's result."""
        return {s.last_folded: s for s in self.plan.layers.values() if s.has_bias and not s.within}

    @cached_property
    def kernels(self) -> dict[str, Operator]:
        """Those with constants but no weight, which may round them."""
        main, steps = self.main, (s for s in self.activations.values() if not s.weight)
        steps = (s for s in steps if s.operands and main.constants & set(main[s.name].inputs))
        return {step.name: step.operator(main) for step in steps}

    @cached_property
    def loops(self) -> dict[str, dict[str, Step]]:
        """A recurrence's `Plan.parts`."""
        names = (step.name for step in self.plan.steps if step.kind is Kind.RECURRENT)
        return {name: self.plan.parts(name, self.main) for name in names}

    @cached_property
    def approximations(self) -> dict[str, Approximation]:
        found = ((s, s.approximation(self.plan, self.main)) for s in self.activations.values())
        return {step.activation or step.name: each for step, each in found if each}
