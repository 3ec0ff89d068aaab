"""What a target's operation lists and limits say about one node."""

from dataclasses import dataclass

from bittrue.capture.graph import Graph, Node
from bittrue.operators import Operator, Role, operator_for
from bittrue.targets import Target

_STAND_INS = {
    "sigmoid": "hardsigmoid",
    "gelu": "hardswish",
    "mish": "hardswish",
    "prelu": "leaky_relu",
    "elu": "leaky_relu",
}


@dataclass(frozen=True)
class Obstacle:
    reason: str
    fix: str = ""


def _listed(family: str, names: tuple[str, ...]) -> bool:
    return family in names or (family == "relu6" and "clip" in names)


def is_function(target: Target, node: Node, graph: Graph) -> bool:
    """Whether the target names the node among its functions, which get a grid of their own."""
    return _listed(operator_for(node).family(node, graph), target.functions or ())


def missing(target: Target, node: Node, graph: Graph, operator: Operator) -> Obstacle | None:
    """Set if the target lacks this kind of operation altogether."""
    family = operator.family(node, graph)
    if operator.kernel is not None:
        family, present = operator.kernel, operator.kernel in target.integer_ops
    elif operator.role is Role.TABLE:
        present = target.functions is None or family in target.functions
    else:
        present = operator.role is not Role.MOVE or target.moves is None or family in target.moves
    if present:
        return None
    fix = ""
    if _STAND_INS.get(family) in (*target.integer_ops, *(target.functions or ())):
        silu = " (hardswish for SiLU)" * (family == "sigmoid")
        fix = f"Replace {node.op} with {_STAND_INS[family]}{silu}, and fine-tune."
    elif operator.role is Role.TABLE:
        fix = f"Replace {node.op} with ReLU, and fine-tune."
    elif operator.role is Role.MOVE and operator.kernel is None:
        fix = f"Move {node.op} to the start or the end of the model, or let the CPU run it."
    name = node.op if operator.role is Role.MOVE and operator.kernel is None else family
    return Obstacle(f"the target has no integer {name}", fix)


def beyond_limits(target: Target, node: Node, graph: Graph, operator: Operator) -> Obstacle | None:
    family = operator.family(node, graph)
    limits = [limit for limit in target.limits.values() if family in limit.ops]
    if not limits:
        return None
    facts = {"rank": node.rank} | operator.facts(node, graph, target.channel_parallel)
    for limit in limits:
        if found := limit.violation(facts):
            reason = f"the target's {family.replace('_', ' ')} needs {found}"
            return Obstacle(reason, limit.fix or "Change the layer to meet that limit.")
    return None


def fuses(target: Target, family: str, follower: Node, graph: Graph) -> bool:
    """Whether an operation of `family` absorbs the activation that follows it."""
    operator = operator_for(follower)
    if operator.refusal(follower, graph):
        return False
    if target.fusions is None:
        return operator.role is Role.CLAMP
    if not _listed(operator.family(follower, graph), target.fusions.get(family, ())):  # type: ignore[call-overload]
        return False
    return operator.role is Role.CLAMP or not beyond_limits(target, follower, graph, operator)
