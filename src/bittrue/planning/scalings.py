"""Finding the tensors whose channels can be rescaled without changing the model's function.

A *family* is a set of tensors that have the same factors, such as a layer's result and its pooled
form. It becomes one scaling. A concat or a slice ties the channels of several families together.
Where a layer with a clamp makes a gate, the product has the factors of both of its operands.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from bittrue.graph.gates import is_unscaling
from bittrue.graph.nodes import Graph
from bittrue.numerics.formats import UNBOUNDED
from bittrue.operators import Role
from bittrue.operators.weighted import Weighted
from bittrue.planning.plan import Kind, Plan, ScalingPlan, Step


def _connected(names: Iterable[str], near: Callable[[str], Iterable[str]]) -> Iterator[list[str]]:
    seen: set[str] = set()
    for start in (name for name in names if name not in seen):
        seen.add(start)
        members = [start]
        for name in members:  # grows as it goes
            members += (new := [other for other in dict.fromkeys(near(name)) if other not in seen])
            seen.update(new)
        yield members


class _Finder:
    def __init__(
        self, plan: Plan, graph: Graph, entering: set[str], deep: bool, products: set[str]
    ) -> None:
        self.products = products
        self.plan, self.graph, self.entering = plan, graph, entering
        self.readers: dict[str, list[Step]] = defaultdict(list)
        self.grid_writers: dict[str | None, set[str]] = defaultdict(set)
        self.lookups: dict[str | None, list[Step]] = defaultdict(list)
        self.weight_uses = Counter(step.weight for step in plan.steps)
        self.carried: dict[str, list[str]] = {}  # the operands whose factors a step's result has
        self.tying: set[str] = set()  # the steps that do so for some of the channels
        for step in plan.steps:
            for name in step.operands:
                self.readers[name].append(step)
            if step.kind is not Kind.MOVE:
                self.grid_writers[step.grid].add(step.output)
            self.lookups[step.weight] += [step] * (step.kind is Kind.LOOKUP and not step.grid)
            self.carried[step.name] = self._carried(step, deep)

    def _carried(self, step: Step, deep: bool) -> list[str]:
        plain = step.bounds in (UNBOUNDED, (0, math.inf)) and step.grid and step.operands
        if not plain or step.activation or step.name in self.products:
            return []
        operator, node = step.operator(self.graph), self.graph[step.name]
        if len(operator.operands(node, self.graph)) != len(step.operands):
            return []
        if operator.keeps_channels(node, self.graph):
            return list(step.operands)
        if deep and operator.channel_starts(node, self.graph):
            self.tying.add(step.name)
            return list(step.operands)
        return [name] if deep and (name := operator.carrier(node, self.graph)) else []

    def near(self, name: str, with_ties: bool) -> list[str]:
        def links(step: Step) -> list[str]:
            return self.carried[step.name] if with_ties or step.name not in self.tying else []

        later = [reader.output for reader in self.readers[name] if name in links(reader)]
        return links(self.plan.producers[name]) + later

    def writers(self, names: list[str]) -> list[Step]:
        return [s for s in map(self.plan.producers.__getitem__, names) if not self.carried[s.name]]

    def users(self, names: list[str]) -> list[Step]:
        return [s for name in names for s in self.readers[name] if name not in self.carried[s.name]]

    def _is_layer(self, step: Step, tied: bool = False) -> bool:
        uses = self.weight_uses[step.weight] - len(self.lookups[step.weight]) * tied
        whole = step.weight and step.operands and uses == 1
        return bool(whole) and step.operator(self.graph).role is Role.WEIGHTED

    def _can_scale(self, step: Step) -> bool:
        """Whether the layer's fused activation still means the same on rescaled channels."""
        if step.activation:
            return self.graph[step.activation].op == "leaky_relu"
        by_channel = self.plan.hardware.clamps_by_channel
        return by_channel or step.bounds == UNBOUNDED or step.bounds[0] == 0

    def is_smoothed(self, members: list[str]) -> bool:
        enters = self.plan.producers[members[0]].kind is Kind.QUANTIZE
        return enters and len(members) == 1 and members[0] in self.entering

    def axis(self, members: list[str]) -> int | None:
        """That of the channels, if these tensors can all be rescaled."""
        plan, graph, smoothed = self.plan, self.graph, self.is_smoothed(members)
        writers, users = self.writers(members), self.users(members)
        in_product = any(step.name in self.products for step in writers + users)
        if any(step.name in self.products for step in writers):  # whose factors are not free
            if writers[1:] or any(is_unscaling(graph[step.name]) for step in users):
                return None
            writers = []
        is_read, users = bool(users), [step for step in users if step.name not in self.products]
        if smoothed:
            possible = all(graph[step.name].op == "linear" for step in users)
        else:
            possible = all(
                step.kind is not Kind.QUANTIZE and self._is_layer(step) and self._can_scale(step)
                for step in writers
            ) and all(
                name not in graph.outputs
                and len(graph.users[name]) == len({reader.name for reader in self.readers[name]})
                and self.grid_writers[plan.producers[name].grid].issubset(members)
                and not plan.grids[plan.producers[name].grid or ""].fixed
                for name in members
            )
        # An embedding that shares a layer's weight can undo the gains on the rows that it reads.
        tied = smoothed and graph.is_transformer
        if not (possible and is_read and all(self._is_layer(step, tied) for step in users)):
            return None
        axes = {_axis(step, graph) for step in users + ([] if smoothed else writers)}
        axis = (axes := axes | ({1} if in_product else set())).pop()
        fixed = all(isinstance(graph[name].sizes[axis], int) for name in members[:1])
        return None if axes or (axis != 1 and len(members) > 1) or not fixed else axis

    def is_shiftable(self, members: list[str]) -> bool:
        by_channel = self.plan.hardware.clamps_by_channel
        return (
            len(members) == 1
            and self.products.isdisjoint(
                s.name for s in self.writers(members) + self.users(members)
            )
            and not any(_pads(step, self.graph) for step in self.users(members))
            and not any(
                step.activation or not (by_channel or step.bounds[1] == math.inf)
                for step in self.writers(members)
            )
        )


def _is_gated_product(step: Step, plan: Plan, graph: Graph) -> bool:
    node = graph[step.name] if step.kind is Kind.INTEGER else None
    if not (node and node.op == "mul" and len(set(step.operands)) == 2 and node.rank > 1):
        return False
    gates = (plan.producers[name] for name in step.operands)
    has_gate = any(
        s.weight and s.bounds == (0, 1) and not is_unscaling(graph[s.name]) for s in gates
    )
    alike = all(
        graph[x].rank == node.rank and graph[x].sizes[1] == node.sizes[1] for x in step.operands
    )
    return has_gate and alike and step.bounds == UNBOUNDED and not step.activation


def _sets(
    plan: Plan, graph: Graph, entering: set[str], deep: bool
) -> tuple[_Finder, list[tuple[list[str], int]]]:
    """The tensors that can be rescaled, in sets that are tied together, each with its axis."""
    products = [step for step in plan.steps if deep and _is_gated_product(step, plan, graph)]
    while True:
        finder = _Finder(plan, graph, entering, deep, {step.name for step in products})
        starts = (name for name in plan.producers if name not in graph.probes)
        sets = _connected(starts, partial(finder.near, with_ties=True))
        found = [(members, axis) for members in sets if (axis := finder.axis(members)) is not None]
        scaled = {name for members, _ in found for name in members}
        whole = [step for step in products if scaled.issuperset([step.output, *step.operands])]
        if len(whole) == len(products):
            return finder, found
        products = whole


def find_scalings(plan: Plan, graph: Graph, entering: set[str], deep: bool) -> Plan:
    """`entering` are the float tensors that may be smoothed. Only if `deep` do factors pass
    through products, concats and slices.
    """
    finder, found = _sets(plan, graph, entering, deep)
    steps, grids, scalings = {step.name: step for step in plan.steps}, dict(plan.grids), {}
    for members, axis in found:
        smoothed, shiftable = finder.is_smoothed(members), finder.is_shiftable(members)
        families = list(_connected(members, lambda name: finder.near(name, False)))
        for family in families:
            key = plan.producers[family[0]].name
            users = [step for step in finder.users(family) if step.name not in finder.products]
            scalings[key] = ScalingPlan(graph[family[0]].example[axis], axis, shiftable, smoothed)
            for step in finder.writers(family):
                rule = step.rule + "; outlier channels smoothed" * smoothed
                steps[step.name] = replace(steps[step.name], writes_scaled=key, rule=rule)
            for step in users + [table for user in users for table in finder.lookups[user.weight]]:
                steps[step.name] = replace(steps[step.name], reads_scaled=key)
            for step in map(plan.producers.__getitem__, family):
                if families[1:]:
                    steps[step.name] = replace(steps[step.name], scaling=key)
                if not families[1:] or grids[step.grid or ""].observed == step.output:
                    grids[step.grid or ""] = replace(grids[step.grid or ""], scaling=key)
    return replace(plan, steps=tuple(steps.values()), grids=grids, scalings=scalings)


def ties(plan: Plan, graph: Graph) -> Iterator[tuple[str, str, int]]:
    """Two scalings, and the channel of the first at which the second starts. It may be negative."""
    for step in (step for step in plan.steps if step.scaling and not step.weight):
        starts = step.operator(graph).channel_starts(graph[step.name], graph)
        for name, start in zip(step.operands, starts, strict=False):
            yield step.scaling or "", plan.scaling_of(name) or "", start


def products(plan: Plan) -> list[tuple[str, ...]]:
    """Each scaling whose gains are the product of two others', and then those two."""
    steps = (step for step in plan.steps if step.writes_scaled and len(step.operands) == 2)
    return [tuple(plan.scaling_of(x) or "" for x in (s.output, *s.operands)) for s in steps]


def tied_sets(plan: Plan, graph: Graph, with_products: bool = True) -> list[list[str]]:
    """The scalings, in sets whose factors have to change together."""
    near: dict[str, list[str]] = defaultdict(list)
    pairs = [(first, second) for first, second, _ in ties(plan, graph)]
    pairs += [(key, other) for key, *others in products(plan) for other in others if with_products]
    for first, second in pairs:
        near[first].append(second)
        near[second].append(first)
    return list(_connected(plan.scalings, near.__getitem__))


def _axis(step: Step, graph: Graph) -> int:
    operator = step.operator(graph)
    assert isinstance(operator, Weighted)
    return operator.channel_axis(graph[step.name])


def _pads(step: Step, graph: Graph) -> bool:
    operator = step.operator(graph)
    return isinstance(operator, Weighted) and operator.pads_with_zeros(graph[step.name], graph)
