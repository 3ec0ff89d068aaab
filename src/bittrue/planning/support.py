"""What a target's operation lists and limits say about one node."""

from dataclasses import dataclass

from bittrue.graph.nodes import Graph, Node
from bittrue.operators import Operator, Role, operator_for
from bittrue.planning.plan import Kind, Step
from bittrue.planning.reasons import Reason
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
    detail: str = ""
    fix: str = ""
    reason: Reason = Reason.OTHER

    def step(self, node: Node) -> Step:
        rule = self.reason.sentence(self.detail)
        return Step(node.name, Kind.FLOAT, node.name, rule, reason=self.reason, fix=self.fix)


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
    return Obstacle(name, fix, Reason.NO_KERNEL)


def beyond_limits(target: Target, node: Node, graph: Graph, operator: Operator) -> Obstacle | None:
    family = operator.family(node, graph)
    limits = [limit for limit in target.limits.values() if family in limit.ops]
    if not limits:
        return None
    facts = {"rank": node.rank} | operator.facts(node, graph, target.channel_parallel)
    for limit in limits:
        if found := limit.violation(facts):
            needs = f"{family.replace('_', ' ')} needs {found}"
            return Obstacle(
                needs, limit.fix or "Change the layer to meet that limit.", Reason.BEYOND_LIMIT
            )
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


def _family(node: Node, graph: Graph) -> str:
    return "input" if node.op == "input" else operator_for(node).family(node, graph)


def _data_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph if node.is_float and node.name not in graph.constants]


def float_weights(graph: Graph, target: Target) -> list[str]:
    listed = target.weights.float_ops
    return [n.name for n in (_data_nodes(graph) if listed else ()) if _family(n, graph) in listed]


def unrounded(graph: Graph, target: Target) -> list[str]:
    """The nodes whose results the target leaves in float."""
    listed, chains = target.activations.float_ops, target.activations.float_inside
    found = []
    for node in _data_nodes(graph) if listed or chains else ():
        user = graph.only_user(node.name)
        absorbed = user and (
            user.op == "batch_norm" or fuses(target, _family(node, graph), user, graph)
        )
        if _listed(_family(node, graph), listed) and (node.op == "input" or not absorbed):
            found.append(node.name)
        for chain in chains:
            found += _matched(node, chain, graph)[:-1]
    return found


def _matched(first: Node, chain: tuple[str, ...], graph: Graph) -> list[str]:
    """The nodes of `chain` from `first` on, with any batch norm between them."""
    names: list[str] = []
    node: Node | None = first
    for family in chain:
        while names and node and node.op == "batch_norm":
            names.append(node.name)
            node = graph.only_user(node.name)
        if node is None or not _listed(_family(node, graph), (family,)):
            return []
        names.append(node.name)
        node = graph.only_user(node.name)
    return names
