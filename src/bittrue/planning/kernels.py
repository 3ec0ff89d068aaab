"""The step of an integer kernel, with what is folded and fused into it."""

from dataclasses import replace

from bittrue.graph.nodes import Node
from bittrue.numerics.formats import Format
from bittrue.operators import Operator, Role, operator_for
from bittrue.operators.approximations import approximation
from bittrue.operators.convolution import CHANNEL_AFFINE
from bittrue.operators.weighted import Weighted
from bittrue.planning import support
from bittrue.planning.draft import Draft
from bittrue.planning.partly_float import partly_float_step
from bittrue.planning.plan import Kind, Step


def kernel_step(draft: Draft, node: Node, operator: Operator, operands: list[str]) -> Step:
    graph, last = draft.graph, node.name
    folded = [node.name] if operator is CHANNEL_AFFINE else []
    while isinstance(operator, Weighted) and (user := draft.follower(last)):
        affine = operator_for(user).affine(user, graph)
        if affine is None or affine.axis not in (None, operator.channel_axis(node)):
            break
        folded.append(last := user.name)
    weight = draft.weight(node, operator, tuple(folded)) if isinstance(operator, Weighted) else None
    formats = [draft.grids[draft.grid_of[name]].format for name in operands]
    formats += [draft.weights[weight].format] if weight else []
    step = Step(node.name, Kind.INTEGER, last, "", tuple(operands), tuple(folded), weight=weight)
    fused = _fuse(draft, step, node, operator)
    unrounded = draft.keeps_float(*fused.covers)
    # Wide activations may be multiplied byte by byte, or as whole floats.
    product = node.name in draft.transformer.products
    any_width = product or bool(weight and draft.goes_by_bytes(formats[-1]))
    if product or (weight and (unrounded or draft.hands_on_sums(node, last))):
        draft.unrounded.update([last] * unrounded)
        if not (any_width or _fit_kernels(draft, formats)):
            rule = "float: the runtime's integer kernels take 8 bits"
            return replace(step, kind=Kind.EMULATED, rule=rule)
        return replace(step, rule="integer kernel; its whole accumulator is handed on")
    if unrounded:
        return partly_float_step(draft, node, operator, operands)
    step = fused
    planned = draft.add_grid(node.name, step)
    fmt, fixed = planned.format, planned.fixed
    kind, rule = Kind.INTEGER, "integer kernel"
    if not ((any_width and not step.activation) or _fit_kernels(draft, [*formats, fmt])):
        kind, rule = (
            Kind.EMULATED,
            "computed in float: the runtime's integer kernels take 8 bits",
        )
    elif step.activation and not weight:
        kind, rule = Kind.EMULATED, "computed in float"
    elif operator.role is Role.TABLE and draft.target.functions is None:
        rule = f"computed in float, exactly: the runtime has no integer kernel for {node.op}"
    if inside := [*step.clamps, *filter(None, [step.activation])]:
        rule += f", with {', '.join(inside)} fused"
    rule += f"; the target fixes its range at {fixed[0]:g} to {fixed[1]:g}" if fixed else ""
    if found := approximation(graph[step.activation or node.name], graph, draft.target.arithmetic):
        rule += f"; approximated with {found.note}"
    return replace(step, kind=kind, rule=rule, grid=node.name)


def _fit_kernels(draft: Draft, formats: list[Format]) -> bool:
    return all(fmt.bits <= draft.target.abilities.kernel_bits for fmt in formats)


def _fuse(draft: Draft, step: Step, node: Node, operator: Operator) -> Step:
    """The step with the clamps, or else the one activation, that the target runs inside it."""
    graph, family = draft.graph, operator.family(node, draft.graph)
    step = replace(step, bounds=operator.bounds(node))
    while (user := draft.follower(step.output)) and support.fuses(
        draft.target, family, user, graph
    ):
        if operator_for(user).role is not Role.CLAMP:
            return step if step.clamps else replace(step, output=user.name, activation=user.name)
        floor, ceiling = operator_for(user).bounds(user)
        bounds = max(step.bounds[0], floor), min(step.bounds[1], ceiling)
        step = replace(step, output=user.name, clamps=(*step.clamps, user.name), bounds=bounds)
    return step
