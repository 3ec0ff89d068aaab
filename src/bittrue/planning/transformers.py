"""What the plan does for a transformer that has been taken apart. See docs/transformers.md."""

from dataclasses import dataclass, field, replace

import torch

from bittrue.graph.nodes import Graph, Node
from bittrue.graph.transformers.attention import PRODUCTS, is_attention
from bittrue.ir import exact
from bittrue.ir.composites import RSQRT, SOFTMAX
from bittrue.ir.values import map_refs
from bittrue.numerics.formats import Format
from bittrue.operators import operator_for
from bittrue.planning import regions
from bittrue.planning.plan import GridPlan, Kind, Plan
from bittrue.targets import Target

EXACT = "in float, by operations that give the same bits on every CPU"
# A row of these times 8-bit values adds up to less than 2 ** 24, however long it is.
SHARES = GridPlan(Format(16, "asymmetric"), "", fixed=(0.0, 65535 / 32768))
MASK_MARGIN = 12.0  # a score this far below the others weighs less than half of 2 ** -16


@dataclass(frozen=True)
class Transformer:
    """The first three sets are for a CPU, where the residual stream stays float."""

    graph: Graph
    target: Target
    products: set[str] = field(default_factory=set)  # the two of each attention
    shares: set[str] = field(default_factory=set)  # the softmaxes, as those read them
    projections: set[str] = field(default_factory=set)  # what only they read, once it is moved

    positions: set[str] = field(default_factory=set)

    hidden: set[str] = field(default_factory=set)  # what some layer comes after

    @classmethod
    def of(cls, graph: Graph, target: Target) -> "Transformer":
        if not graph.is_transformer:
            return cls(graph, target)
        found = cls(graph, target, positions=_positions(graph), hidden=regions.before_layers(graph))
        masked, rounded = regions.masked(graph), regions.after_layers(graph)
        for node in graph if found.is_exact else ():
            if node.op not in PRODUCTS or not (masked | graph.known).isdisjoint(node.inputs):
                continue
            if node.name not in rounded:  # all before it is exact, and so it is left exact too
                continue
            if is_attention(node, graph):
                found.shares.add(node.first.name)
            elif not gives_scores(node, graph):
                continue
            found.products.add(node.name)
            for name in node.inputs:
                while graph.only_user(name) and graph[name].op in graph.rearrangements:
                    name = graph[name].first.name
                found.projections.update([name] * bool(graph.only_user(name)))
        return found

    @property
    def integers_only(self) -> bool:
        return self.graph.in_integers

    @property
    def is_exact(self) -> bool:
        return self.graph.is_transformer and not self.integers_only

    def has_kernel(self, node: Node) -> bool:
        """Whether a device of integers runs it, beside what its target file lists."""
        norms = self.target.abilities.whole_norms
        return self.integers_only and node.op in (SOFTMAX, RSQRT, "embedding", *norms)

    def index_bits(self, node: Node, activation_bits: int, is_fine: bool | None = None) -> int:
        """Zero unless the node is to take an exact formula. A short table is the faster."""
        if not (
            self.is_exact and exact.has_formula(node, map_refs(node.args, self.graph.__getitem__))
        ):
            return 0
        by_token = self.target.transformers == "per_token"
        if node.op == "tanh" and by_token:  # a soft cap scales its error by 30 or 50
            return exact.SLOPED
        hidden = node.name in self.shares or (node.op != SOFTMAX and node.name in self.hidden)
        # Scores from 8-bit queries and keys have more noise than a short table adds.
        is_fine = (by_token if is_fine is None else is_fine) and node.name not in self.shares
        coarse = hidden and activation_bits <= 8 and not is_fine
        return exact.COARSE if coarse else exact.FINE


def _positions(graph: Graph) -> set[str]:
    """Floats that are made from whole inputs alone, and become angles or whole numbers again."""
    data = {name for name in graph.inputs if graph[name].is_float}
    for node in graph:
        if node.op == "embedding" or not (node.reads_shapes_only or data.isdisjoint(node.inputs)):
            data.add(node.name)
    found: set[str] = set()
    for node in reversed(graph.nodes.values()):
        ends = node.op in ("sin", "cos") or node.dtype in (torch.int32, torch.int64)
        if (ends or node.name in found) and node.name not in data:
            found.update(name for name in node.inputs if graph[name].is_float)
    return found


def gives_scores(node: Node, graph: Graph) -> bool:
    while (user := graph.only_user(node.name)) and user.op != SOFTMAX:
        if not (operator_for(user).elementwise or user.op in graph.rearrangements):
            return False
        node = user
    return user is not None


def with_margins(plan: Plan, graph: Graph) -> Plan:
    """A masked score takes the lowest code, so that has to lie well below all others."""
    grids = dict(plan.grids)
    for step in plan.steps:
        masks = step.kind is Kind.INTEGER and graph[step.name].args.get("keep")
        if masks and (key := plan.producers[step.operands[0]].grid):
            grids[key] = replace(grids[key], margin=MASK_MARGIN)
    return replace(plan, grids=grids)
