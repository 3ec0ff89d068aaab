"""Below 8 bits, only what gains from it is narrowed: large weights, and what products read."""

import math
from collections import defaultdict
from collections.abc import Collection

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.composites import MIX, SCORES
from bittrue.operators import Role, operator_for
from bittrue.operators.weighted import Weighted
from bittrue.planning import regions

SPARED_BITS = 8
_SMALL_SHARE = 0.1  # of all weights, for the first and last layers together


def small_ends(graph: Graph) -> set[str]:
    """The first and last layers, from the smallest on, while they are a small share."""
    users: dict[str, list[Node]] = defaultdict(list)
    for node in graph:
        operator = operator_for(node)
        if not isinstance(operator, Weighted) or node.name in graph.constants:
            continue
        if (ref := operator.weight(node)) and ref.name in graph.constants:
            users[ref.name].append(node)
    after, before = regions.after_layers(graph), regions.before_layers(graph)

    def is_end(node: Node) -> bool:
        inner = node.name in before and not after.isdisjoint(node.inputs)
        return not (inner or node.name in graph.probes)

    sizes = {name: math.prod(graph[name].example) for name in users}
    room, found = _SMALL_SHARE * sum(sizes.values()), set[str]()
    for name in sorted(users, key=sizes.__getitem__):
        if all(map(is_end, users[name])) and sizes[name] <= room:
            room -= sizes[name]
            found.update(node.name for node in users[name])
    return found


def _multiplies(node: Node) -> bool:
    operator = operator_for(node)
    is_product = operator.kernel == "matmul" or node.op in (SCORES, MIX)
    return is_product or operator.role is Role.WEIGHTED


def narrow_activations(graph: Graph, ends: Collection[str], shared: Collection[str]) -> set[str]:
    """The nodes whose codes are read by a product other than `ends`, and are no input or output.

    `shared` names the kernels whose operands and result have one grid.
    """
    parent: dict[str, str] = {}

    def root(name: str) -> str:
        while name in parent:
            name = parent[name]
        return name

    data = [n for n in graph if n.name not in graph.constants]
    for node in data:
        operator = operator_for(node)
        keeps_codes = operator.role in (Role.MOVE, Role.CLAMP) or operator.kernel in shared
        for name in operator.operands(node, graph) if keeps_codes or node.op == "cat" else ():
            # A layer that only feeds a concatenation writes straight onto its grid.
            joins = keeps_codes or (graph.only_user(name) and root(name) not in graph.inputs)
            if joins and root(name) != root(node.name):
                parent[root(node.name)] = root(name)
    products = (n for n in data if _multiplies(n) and n.name not in ends)
    read = {root(name) for n in products for name in operator_for(n).operands(n, graph)}
    read -= {root(name) for name in (*graph.inputs, *graph.outputs)}
    return {node.name for node in data if root(node.name) in read}
