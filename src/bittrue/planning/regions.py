"""Facts about the graph's shape that decide where integers would cost accuracy."""

import math
from collections.abc import Collection

import torch

from bittrue.graph.gates import dies_at, gate_of, is_unscaling
from bittrue.graph.nodes import Graph, Node
from bittrue.numerics.formats import UNBOUNDED, Bounds
from bittrue.operators import Role, operator_for

_MASK_SIZE = 1e4


def _passes_through(node: Node) -> bool:
    operator = operator_for(node)
    return operator.elementwise or (operator.role is Role.MOVE and operator.kernel is None)


def _is_sensitive(node: Node) -> bool:
    # Hand-written layer and RMS norms show themselves by their reciprocal square root.
    return operator_for(node).role is Role.SENSITIVE or node.op == "rsqrt"


def feeding_sensitive(graph: Graph, products: Collection[str] = ()) -> set[str]:
    """Nodes whose values reach a softmax, attention or layer norm with no layer in between.

    `products` are those of attention that has been taken apart.
    """
    found: set[str] = set()
    for node in reversed(graph.nodes.values()):
        reduces = (
            node.op in ("mean", "sum")
            and node.args.get("keepdim")
            and node.args["dim"] in ([-1], [node.rank - 1])
        )
        if operator_for(node).role is Role.RECURRENT:
            found.add(node.first.name)
        elif (
            node.name in products
            or _is_sensitive(node)
            or (node.name in found and (reduces or _passes_through(node)))
        ):
            found.update(node.inputs)
    return found


def _makes_mask(node: Node) -> bool:
    numbers = [value for value in node.args.values() if isinstance(value, int | float)]
    if node.op == "literal":
        numbers = [float(node.args["value"].float().min())] if node.args["value"].numel() else []
    operator = operator_for(node)
    sets_values = operator.elementwise or node.op in ("literal", "pad") or "full" in node.op
    return operator.masks or (sets_values and any(number <= -_MASK_SIZE for number in numbers))


def masked(graph: Graph) -> set[str]:
    """Nodes that may hold a mask."""
    found: set[str] = set()
    for node in graph:
        # A mask's finite part has been clamped, where it was taken out of the scores.
        ends = node.op == "linear" or (node.op == "clamp_min" and node.origin)
        holds = _makes_mask(node) or not (ends or found.isdisjoint(node.inputs))
        if holds and _carries_floats(node) and not _starts_stretch(node):
            found.add(node.name)
    return found


def _starts_stretch(node: Node) -> bool:
    return _is_sensitive(node) or operator_for(node).role is Role.LOOKUP


def _carries_floats(node: Node) -> bool:
    others = node.op == "sym_size" or node.op.startswith("conv")
    return not others and (node.dtype is None or node.is_float)


def floating(graph: Graph, by_token: Collection[str] = ()) -> set[str]:
    """Nodes in the float stretches of a transformer, and anything that may hold a mask.

    A stretch starts at a softmax, attention, layer norm or embedding. It runs through linear
    layers, which then hand on their whole accumulator, and ends at a convolution. One also
    starts at whatever gathers the input of the layers `by_token`, which read floats.
    """
    normalized = set(by_token)
    for node in reversed(graph.nodes.values()) if by_token else ():
        gathers = node.op == "cat" or operator_for(node).role is Role.MOVE
        users = [user.name for user in graph.users[node.name]]
        if gathers and users and node.name not in graph.constants and normalized.issuperset(users):
            normalized.add(node.name)
    for node in filter(_carries_floats, graph):
        if _starts_stretch(node) or not normalized.isdisjoint(node.inputs):
            normalized.add(node.name)
    return normalized | masked(graph)


def before_layers(graph: Graph) -> set[str]:
    """Nodes with a convolution or linear layer somewhere after them."""
    found: set[str] = set()
    for node in reversed(graph.nodes.values()):
        if (
            node.op != "sym_size"
            and node.name not in graph.probes
            and (node.name in found or operator_for(node).role is Role.WEIGHTED)
        ) or (node.op == "operator.getitem" and node.name in found):
            found.update(node.inputs)
    return found


def after_layers(graph: Graph) -> set[str]:
    """Nodes with a convolution, a linear layer or an embedding somewhere before them."""
    found: set[str] = set()
    for node in graph:
        is_layer = operator_for(node).role in (Role.WEIGHTED, Role.LOOKUP)
        if is_layer or not (node.reads_shapes_only or found.isdisjoint(node.inputs)):
            found.add(node.name)
    return found


def only_returned(graph: Graph) -> set[str]:
    """Nodes whose values are merely rearranged on their way to the model's outputs."""
    found: set[str] = set()
    for node in reversed(graph.nodes.values()):
        if all(
            user.name in found and (user.op == "cat" or operator_for(user).role is Role.MOVE)
            for user in graph.users[node.name]
        ):
            found.add(node.name)
    return found


def window_of(graph: Graph, name: str) -> Bounds:
    """The interval outside which no reader of the node tells its values apart."""
    users = graph.users[name]
    if name in graph.outputs:
        return UNBOUNDED
    if len(users) == 1 and users[0].op in graph.rearrangements:
        return window_of(graph, users[0].name)
    if len(users) == 1:
        return operator_for(users[0]).window(users[0])
    found = gate_of(users[1], graph) if len(users) == 2 else None
    if found and found[0] == name and is_unscaling(found[1][0]):
        alone = all(graph.only_user(node.name) for node in found[1])
        return (dies_at(found[1], graph), math.inf) if alone else UNBOUNDED
    gated = len(users) == 2 and users[1].op == "mul" and graph.only_user(users[0].name) is users[1]
    if gated and users[0].op in ("sigmoid", "hardsigmoid"):  # x * gate(x) dies away with the gate
        return operator_for(users[0]).window(users[0])[0], math.inf
    return UNBOUNDED


def is_data(node: Node) -> bool:
    return node.dtype == torch.float32 and 0 not in node.sizes
