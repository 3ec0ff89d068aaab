"""Steps in which some tensors are quantized and others, by request, are not."""

from dataclasses import replace

from bittrue.graph.nodes import Node
from bittrue.operators import Operator, Role
from bittrue.operators.convolution import CHANNEL_AFFINE
from bittrue.operators.weighted import Weighted
from bittrue.planning import support
from bittrue.planning.draft import Draft
from bittrue.planning.plan import Kind, Step


def is_partly_float(draft: Draft, node: Node, operator: Operator, operands: list[str]) -> bool:
    if isinstance(operator, Weighted) and draft.choices[node.name].weight_bits == "float":
        return bool(operator.weight(node)) or not draft.unrounded.isdisjoint(operands)
    rounds = operator.role not in (Role.MOVE, Role.WEIGHTED, Role.LOOKUP)
    return not draft.unrounded.isdisjoint(operands) or (rounds and draft.keeps_float(node.name))


def partly_float_step(draft: Draft, node: Node, operator: Operator, operands: list[str]) -> Step:
    """A float kernel, around which every tensor is rounded that has not been let off."""
    graph, rule = draft.graph, "computed in float: not all of its tensors are quantized"
    rounded = tuple(
        name
        for name in operands
        if name not in draft.unrounded and (isinstance(operator, Weighted) or draft.available(name))
    )
    for name in rounded:
        draft.put_on_grid(name, node)
    step = Step(node.name, Kind.EMULATED, node.name, rule, rounded)
    if isinstance(operator, Weighted) and operator is not CHANNEL_AFFINE:
        if draft.choices[node.name].weight_bits == "float":
            draft.note_weight(node, operator, None)
        else:
            step = replace(step, weight=draft.weight(node, operator, ()))
    user, family = draft.follower(node.name), operator.family(node, graph)
    if operator is CHANNEL_AFFINE and operands[0] in draft.absorbs:
        family = draft.absorbs[operands[0]]
    absorbed = user is not None and (
        support.fuses(draft.target, family, user, graph)
        or (isinstance(operator, Weighted) and user.op == "batch_norm")
    )
    if operator.role is Role.WEIGHTED and draft.hands_on_sums(node, node.name):
        return step
    if absorbed or operator.role in (Role.MOVE, Role.LOOKUP) or draft.keeps_float(node.name):
        draft.absorbs[node.name] = family
        draft.unrounded.update([node.name] * (operator.role is not Role.LOOKUP))
        return step if step.weight or rounded else replace(step, kind=Kind.FLOAT)
    draft.add_grid(node.name, step)
    return replace(step, grid=node.name)
