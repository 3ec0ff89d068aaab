"""Whether a node runs in integers, and if not, why."""

import torch

from bittrue.graph.nodes import Node
from bittrue.operators import Operator, Role
from bittrue.operators.base import Affine
from bittrue.operators.convolution import CHANNEL_AFFINE
from bittrue.planning import regions, sums, support
from bittrue.planning.draft import Draft
from bittrue.planning.options import RAISED
from bittrue.planning.reasons import Reason
from bittrue.planning.support import Obstacle

_UNEVEN = Obstacle(
    "its parts differ too much in size for one scale", "Return the parts as separate outputs."
)
_TOO_LARGE = Obstacle(
    "its input passes 127, where the target's unit would clip it", "Normalize its input."
)


def as_depthwise(draft: Draft, node: Node, operator: Operator) -> Affine | None:
    """Set if the node is a scale and shift that is best run as a depthwise convolution."""
    affine, abilities = operator.affine(node, draft.graph), draft.target.abilities
    if affine is None or node.rank > 5 or not draft.suits_integers(node, [affine.operand]):
        return None
    if (
        abilities.compiled
        and affine.operand in draft.in_float
        and draft.graph.only_user(affine.operand)
    ):
        return None  # the CPU has the tensor anyway
    # Where no grid holds a scalar exactly, a weight comes close.
    scalar = affine.axis is None and not abilities.exact_scalars
    scalar = scalar and node.rank > 1 and isinstance(node.sizes[1], int)
    return affine if affine.axis == 1 or scalar else None


def reads_bytes(draft: Draft, node: Node) -> bool:
    """Whether it makes floats of uint8 data, such as pixels, which the device takes as codes."""
    if not (draft.target.uint8_inputs and node.op == "to" and regions.is_data(node)):
        return False
    source, choice = draft.graph[node.first], draft.choices[node.name]
    wanted = node.name in draft.before_layers and node.name not in draft.floating
    activations = draft.target.activations
    fits = 8 in activations.bits and activations.scheme in ("asymmetric", "unsigned")
    free = fits and not choice.float_by and choice.activation_bits is None
    return source.dtype == torch.uint8 and source.name not in draft.graph.known and wanted and free


def why_float(draft: Draft, node: Node, operator: Operator, operands: list[str]) -> Obstacle | None:
    graph, target = draft.graph, draft.target
    if glob := draft.choices[node.name].float_by:
        return Obstacle(glob if glob == RAISED else repr(glob), reason=Reason.OVERRIDE)
    if node.name in draft.options.left_float:
        return _UNEVEN if node.op == "cat" else _TOO_LARGE
    if node.name in graph.precomputed and operator.role is not Role.LOOKUP:
        return Obstacle("it depends on the inputs' sizes at most")
    if node.name in draft.transformer.positions:
        return Obstacle("it works out positions, which no scale is fine enough for")
    if draft.transformer.has_kernel(node) and regions.is_data(node):
        reason = operator.refusal(node, graph)
        return Obstacle(reason) if reason else support.beyond_limits(target, node, graph, operator)
    if operator.role is Role.SENSITIVE:
        known = operator.family(node, graph) in target.integer_ops
        if not (known and draft.available(operands[0])):
            return Obstacle(f"{node.op} needs more than integers' precision")
        return support.beyond_limits(target, node, graph, operator)
    if operator.role is Role.FLOAT:
        return Obstacle(f"the runtime has no integer kernel for {node.op}")
    if not all(regions.is_data(graph[name]) for name in (node.name, *operands)):
        return Obstacle("an operand is not a float32 tensor")
    if lacking := support.missing(target, node, graph, operator):
        return lacking
    if refused := _refusal(draft, node, operator, operands):
        return refused
    if beyond := support.beyond_limits(target, node, graph, operator):
        return beyond
    if large := sums.overflowing(draft, node, operator, operands):
        return large
    return _why_not_here(draft, node, operator.role, operands)


def _refusal(draft: Draft, node: Node, operator: Operator, operands: list[str]) -> Obstacle | None:
    graph = draft.graph
    if operator is not CHANNEL_AFFINE:
        if operator.affine(node, graph) and (
            operator.role is Role.WEIGHTED or not draft.target.abilities.exact_scalars
        ):
            return Obstacle(reason=Reason.FLOAT_STRETCH)
        if reason := operator.refusal(node, graph):
            return Obstacle(reason)
    if any(name in graph.constants for name in operands):
        return Obstacle("its constant operand keeps full precision")
    return None


def _why_not_here(draft: Draft, node: Node, role: Role, operands: list[str]) -> Obstacle | None:
    """Why an operation that could run in integers is better off without, where it stands."""
    if role in (Role.WEIGHTED, Role.LOOKUP) or node.name in draft.transformer.products:
        return None
    if node.name in draft.pieces:
        return Obstacle("it is a piece of a norm, a magnitude or a gate that is written out")
    if draft.transformer.index_bits(node, 8) and draft.format(node.name).bits > 8:
        return Obstacle("over 8 bits are too many for a table")
    if role is not Role.ARITHMETIC and not draft.available(operands[0]):
        return Obstacle(reason=Reason.FLOAT_INPUT)
    if role in (Role.MOVE, Role.CLAMP):
        return None
    if node.name in draft.floating or node.name in draft.feeding_sensitive:
        return Obstacle(reason=Reason.BESIDE_SENSITIVE)
    return None if draft.suits_integers(node, operands) else Obstacle(reason=Reason.FLOAT_INPUT)
