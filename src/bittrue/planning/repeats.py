"""Giving the time steps of an unrolled recurrence the same scales, so that a file can loop."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.ir.recurrence import LEAST_LOOPED
from bittrue.ir.values import Ref, map_refs
from bittrue.numerics.formats import UNBOUNDED
from bittrue.planning.plan import Kind, Plan, Step


def share_repeats(plan: Plan, graph: Graph) -> Plan:
    """Each step that does what the one a time step before it did takes that one's encodings."""
    first: dict[str, Step] = {}
    order = {key: at for at, key in enumerate(plan.grids)}
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while key in parent:
            key = parent[key]
        return key

    def own(key: str | None) -> bool:  # an input may hold several states, of unlike ranges
        return key is not None and key not in graph.inputs

    for earlier, later in _repeats(plan, graph):
        first[later.name] = first.setdefault(earlier.name, earlier)
        for pair in zip(_grids(plan, earlier), _grids(plan, later), strict=True):
            keys = sorted({root(key or "") for key in filter(own, pair)}, key=order.__getitem__)
            if len({(plan.grids[key].format, plan.grids[key].fixed) for key in keys}) == 1:
                parent |= dict.fromkeys(keys[1:], keys[0])
    grids = {key: grid for key, grid in plan.grids.items() if key not in parent}
    also: dict[str, list[str]] = defaultdict(list)
    for key in parent:
        also[kept := root(key)] += plan.grids[key].nodes
        if plan.grids[key].window != grids[kept].window:
            grids[kept] = replace(grids[kept], window=UNBOUNDED)
    grids |= {key: replace(grids[key], also=(*grids[key].also, *also[key])) for key in also}
    steps = [replace(s, grid=root(s.grid)) if s.grid in parent else s for s in plan.steps]
    steps = [
        replace(s, weight=model.weight, repeats=model.name) if (model := first.get(s.name)) else s
        for s in steps
    ]
    used = {step.weight for step in steps}
    weights = {key: weight for key, weight in plan.weights.items() if key in used}
    return replace(plan, steps=tuple(steps), grids=grids, weights=weights)


def _grids(plan: Plan, step: Step) -> list[str | None]:
    return [step.grid, *(plan.producers[name].grid for name in step.operands)]


def _repeats(plan: Plan, graph: Graph) -> Iterator[tuple[Step, Step]]:
    """Pairs that lie one period apart in a long periodic run. A shared weight shows the period."""
    steps = [step for step in plan.steps if step.grid and step.kind is not Kind.MOVE]
    uses: dict[str, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        uses[step.weight or ""] += [at] * bool(step.weight)
    gaps = [Counter(b - a for a, b in pairwise(x)) for x in uses.values() if x[LEAST_LOOPED:]]
    marks = list(map(_Marks(plan, graph).of, steps)) if gaps else []
    for period in dict.fromkeys(each.most_common(1)[0][0] for each in gaps):
        alike = (marks[at] == marks[at + period] for at in range(len(steps) - period))
        for is_alike, run in groupby(enumerate(alike), lambda pair: pair[1]):
            places = [at for at, _ in run]
            if is_alike and len(places) >= (LEAST_LOOPED - 1) * period:
                yield from ((steps[at], steps[at + period]) for at in places)


class _Marks:
    """What a step computes, without what it computes that of."""

    def __init__(self, plan: Plan, graph: Graph) -> None:
        self._plan, self._graph, self._constants = plan, graph, dict[str, int]()
        found: dict[str, int] = {}
        for node in (node for node in graph if node.name in graph.constants):
            # Each time step has its own nodes for what it makes of a parameter.
            held = [x.tolist() for x in node.args.values() if isinstance(x, Tensor)]
            mark = repr(held or (node.name if node.op == "state" else self._call(node.name)))
            self._constants[node.name] = found.setdefault(mark, len(found))

    def _call(self, name: str) -> object:
        def constant(ref: Ref) -> int | None:
            return self._constants.get(ref.name)

        node = self._graph[name]
        return node.op, node.sizes, map_refs(node.args, constant)

    def of(self, step: Step) -> str:
        grid, weight = self._plan.grids[step.grid or ""], self._plan.weights.get(step.weight or "")
        calls = [self._call(name) for name in step.covers]
        return repr((step.kind, calls, grid.format, grid.fixed, weight and weight.format))
