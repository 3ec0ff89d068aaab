"""Finding the tensors whose channels can be rescaled without changing the model's function."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from bittrue.graph.nodes import Graph
from bittrue.numerics.formats import UNBOUNDED
from bittrue.operators import Role
from bittrue.operators.weighted import Weighted
from bittrue.planning.plan import Kind, Plan, ScalingPlan, Step


def find_scalings(plan: Plan, graph: Graph, floating: set[str]) -> Plan:
    readers: dict[str, list[Step]] = defaultdict(list)
    for step in plan.steps:
        for name in step.operands:
            readers[name].append(step)
    weight_uses = Counter(step.weight for step in plan.steps)
    grid_writers: dict[str | None, set[str]] = defaultdict(set)
    for step in plan.steps:
        if step.kind is not Kind.MOVE:
            grid_writers[step.grid].add(step.output)

    lookups: dict[str | None, list[Step]] = defaultdict(list)
    for step in plan.steps:
        lookups[step.weight] += [step] * (step.kind is Kind.LOOKUP and not step.grid)

    def is_layer(step: Step, tied: bool = False) -> bool:
        uses = weight_uses[step.weight] - len(lookups[step.weight]) * tied
        whole = step.weight and step.operands and uses == 1
        return bool(whole) and step.operator(graph).role is Role.WEIGHTED

    def can_scale(step: Step) -> bool:
        """Whether the layer's fused activation still means the same on rescaled channels."""
        if step.activation:
            return graph[step.activation].op == "leaky_relu"
        return plan.hardware.clamps_by_channel or step.bounds == UNBOUNDED or step.bounds[0] == 0

    def links(step: Step) -> bool:
        plain = step.bounds in (UNBOUNDED, (0, math.inf)) and step.grid and step.operands
        reads = step.operator(graph).operands(graph[step.name], graph) if plain else []
        if step.activation or len(reads) != len(step.operands):
            return False
        return bool(plain) and step.operator(graph).keeps_channels(graph[step.name], graph)

    steps = {step.name: step for step in plan.steps}
    grids, scalings = dict(plan.grids), {}
    seen: set[str] = set()
    for start in plan.producers:
        if start in seen or start in graph.probes:
            continue
        members = [start]
        for name in members:  # grows as it goes
            source = plan.producers[name]
            near = [*source.operands] if links(source) else []
            near += [reader.output for reader in readers[name] if links(reader)]
            members += [other for other in dict.fromkeys(near) if other not in members]
        seen.update(members)
        sources = [plan.producers[name] for name in members]
        writers = [step for step in sources if not links(step)]
        users = [step for name in members for step in readers[name] if not links(step)]
        tables = [t for step in users for t in lookups[step.weight]]
        smoothed = sources[0].kind is Kind.QUANTIZE and members == [start] and start in floating
        if smoothed:
            possible = all(graph[step.name].op == "linear" for step in users)
        else:
            possible = all(
                step.kind is not Kind.QUANTIZE and is_layer(step) and can_scale(step)
                for step in writers
            ) and all(
                name not in graph.outputs
                and len(graph.users[name]) == len({reader.name for reader in readers[name]})
                and grid_writers[plan.producers[name].grid].issubset(members)
                and not plan.grids[plan.producers[name].grid or ""].fixed
                for name in members
            )
        # An embedding that shares a layer's weight can undo the gains on the rows that it reads.
        tied = smoothed and graph.is_transformer
        if not (possible and users and all(is_layer(step, tied) for step in users)):
            continue
        axes = {_axis(step, graph) for step in users + ([] if smoothed else writers)}
        axis = axes.pop()
        channels = graph[start].sizes[axis]
        if axes or (axis != 1 and len(members) > 1) or not isinstance(channels, int):
            continue
        key = sources[0].name
        shiftable = len(members) == 1 and not any(_pads(step, graph) for step in users)
        shiftable &= not any(
            step.activation or not (plan.hardware.clamps_by_channel or step.bounds[1] == math.inf)
            for step in writers
        )
        scalings[key] = ScalingPlan(channels, axis, shiftable, smoothed)
        for step in writers:
            rule = step.rule + "; outlier channels smoothed" * smoothed
            steps[step.name] = replace(steps[step.name], writes_scaled=key, rule=rule)
        for step in users + tables:
            steps[step.name] = replace(steps[step.name], reads_scaled=key)
        for step in sources:
            assert step.grid is not None
            grids[step.grid] = replace(grids[step.grid], scaling=key)
    return replace(plan, steps=tuple(steps.values()), grids=grids, scalings=scalings)


def _axis(step: Step, graph: Graph) -> int:
    operator = step.operator(graph)
    assert isinstance(operator, Weighted)
    return operator.channel_axis(graph[step.name])


def _pads(step: Step, graph: Graph) -> bool:
    operator = step.operator(graph)
    return isinstance(operator, Weighted) and operator.pads_with_zeros(graph[step.name], graph)
