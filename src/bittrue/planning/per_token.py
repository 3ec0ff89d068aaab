"""Planning the layers that scale each token as they run. See docs/transformers.md."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from bittrue.graph.nodes import Graph, Node
from bittrue.graph.transformers.kept import is_long
from bittrue.ir.composites import MIX, SCORES
from bittrue.numerics.hadamard_rotation import MOST_CHANNELS
from bittrue.operators import operator_for
from bittrue.operators.weighted import Weighted
from bittrue.planning.draft import Draft
from bittrue.planning.eligibility import why_float
from bittrue.planning.options import Options
from bittrue.planning.plan import Kind, Plan, ScalingPlan, Step
from bittrue.planning.reasons import Reason
from bittrue.planning.support import Obstacle


def per_token_step(draft: Draft, node: Node) -> Step | None:
    """None for a node that the other rules decide."""
    graph, choice, operator = draft.graph, draft.choices[node.name], operator_for(node)
    if choice.float_by or not (choice.per_token or node.op in (SCORES, MIX)):
        return None
    step, operands = Step(node.name, Kind.PER_TOKEN, node.name, ""), operator.operands(node, graph)
    if node.op in (SCORES, MIX) and not draft.keeps_float(*operands):
        draft.put_on_grid(operands[0], node)
        key = draft.grid_of[operands[0]]
        draft.grids[key] = replace(
            draft.grids[key], format=replace(draft.grids[key].format, scheme="symmetric")
        )
        rule = "whole numbers, scaled for each token, times a cache's integers"
        return replace(step, rule=rule, operands=tuple(operands))
    if (
        node.op != "linear"
        or node.name in graph.probes
        or why_float(draft, node, operator, operands)
    ):
        return None
    assert isinstance(operator, Weighted)
    # A fixed grid would do its input more harm than wide weights do good.
    if choice.weight_bits == "float":
        draft.note_weight(node, operator, None)
        return Obstacle("leaves its weight in float", reason=Reason.OVERRIDE).step(node)
    if choice.weight_bits > 8 or not draft.unrounded.isdisjoint(operands):
        rule = "computed in float: its weight has over 8 bits, or its input is to stay float"
        return replace(step, kind=Kind.EMULATED, rule=rule, weight=draft.weight(node, operator, ()))
    bits = draft.format(node.name, operands[0]).bits
    rule = f"integer kernel; its input has {bits} bits, scaled for each token"
    return replace(step, rule=rule, weight=draft.weight(node, operator, ()), token_bits=bits)


def with_token_scalings(plan: Plan, graph: Graph, smooths: bool, options: Options) -> Plan:
    """Smooth and turn the layers' inputs, and give each channel of a cache a scale of its own."""
    steps = {step.name: step for step in plan.steps}
    grids, weights, scalings = dict(plan.grids), dict(plan.weights), dict(plan.scalings)
    users: dict[str | None, list[Step]] = defaultdict(list)
    for step in plan.steps:
        users[step.weight].append(step)
    keys: dict[str, str] = {}  # by the tensor that they scale
    for step in (step for step in plan.steps if step.kind is Kind.PER_TOKEN):
        if step.weight is None:
            kept, key = graph[step.operands[0]], plan.producers[step.operands[0]].name
            heads = int(kept.sizes[1]) if kept.rank == 4 else 0
            channels = int(kept.sizes[-1]) * (heads or 1)
            scalings[key] = ScalingPlan(channels, kept.rank - 1, False, True, "kept", heads)
            grids[key] = replace(grids[key], scaling=key)
            steps[key] = replace(steps[key], writes_scaled=key, rule="a scale for each channel")
            steps[step.name] = replace(step, reads_scaled=key)
            continue
        source, sharers = graph[graph[step.name].first], users[step.weight]
        if not all(other.kind in (Kind.PER_TOKEN, Kind.LOOKUP) for other in sharers):
            continue
        width = source.example[-1]
        decodes = plan.can_decode and not (options.seq2seq and is_long(source))
        rotation = math.gcd(width, MOST_CHANNELS) if decodes or options.rotates else 1
        weights[step.weight] = replace(weights[step.weight], rotation=rotation)
        if smooths and sum(other.kind is Kind.PER_TOKEN for other in sharers) == 1:
            key = keys.setdefault(source.name, f"{step.name}.input")
            scalings[key] = ScalingPlan(width, source.rank - 1, True, True, "tokens")
            steps |= {other.name: replace(other, reads_scaled=key) for other in sharers}
    return replace(
        plan, steps=tuple(steps.values()), grids=grids, weights=weights, scalings=scalings
    )


def with_zeros_kept(plan: Plan, keys: Collection[str]) -> Plan:
    """The plan in which these weights, and no others, count as pruned."""
    return replace(
        plan, weights={key: replace(w, pruned=key in keys) for key, w in plan.weights.items()}
    )


def float_layers(plan: Plan, graph: Graph) -> list[str]:
    """A language model's unknown operations that read stacks of weights, as experts do."""

    def is_stack(node: Node) -> bool:
        if node.op == "state":
            return node.rank == 3 and min(node.example) > 1
        return node.name in graph.constants and any(is_stack(graph[n]) for n in node.inputs)

    floats = (s for s in plan.steps if s.kind is Kind.FLOAT and graph.is_language)
    unasked = (graph[s.name] for s in floats if s.reason is not Reason.OVERRIDE)
    return [node.name for node in unasked if any(is_stack(graph[name]) for name in node.inputs)]
