"""Giving grids to the constants that an integer kernel reads beside an activation."""

from dataclasses import replace
from typing import Any

import torch

from bittrue.graph.editor import Editor
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.composites import HELD
from bittrue.ir.values import Ref


def _folds(e: Editor, node: Node) -> bool:
    """Whether the layer before a scale or a shift takes it into its own weight or bias."""
    varying = [Ref(name) for name in node.inputs if not e.is_constant(Ref(name))]
    if len(varying) != 1 or node.op not in ("add", "mul", "batch_norm"):
        return False
    layer = e[varying[0]]
    if layer.shape != node.shape or not e.graph.only_user(layer.name):
        return False
    while layer.op in ("add", "mul", "batch_norm") and _folds(e, layer):
        layer = next(e[Ref(name)] for name in layer.inputs if not e.is_constant(Ref(name)))
    if layer.op != "linear" and not layer.op.startswith("conv"):
        return False
    channels = -1 if layer.op == "linear" else 1 - node.rank
    constants = [e[Ref(name)].sizes for name in node.inputs if Ref(name) not in varying]
    axes = {axis for sizes in constants for axis in range(-len(sizes), 0) if sizes[axis] != 1}
    return node.op == "batch_norm" or axes <= {channels}


def hold(e: Editor, node: Node) -> None:
    if node.op not in ("add", "mul", "matmul", "bmm", "cat") or not node.is_float:
        return
    if node.name in e.graph.known or _folds(e, node):
        return

    def held(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(held, x))
        if not e.is_constant(x) or (isinstance(x, Ref) and e[x].shape is None):
            return x
        x = x if isinstance(x, Ref) else e.literal("number", torch.tensor([float(x)]))
        return e.with_(e.add("constant", HELD, e.shape(x), self=x), wide=False)

    if node.rank:
        operands = {key: held(x) for key, x in node.args.items() if key not in ("alpha", "dim")}
        overload = "Tensor" if node.op in ("add", "mul") else node.overload
        e.nodes[node.name] = replace(node, args=node.args | operands, overload=overload)


def with_wide_decoding(graph: Graph) -> Graph:
    """16 bits for the sums and products that make a detector's boxes of its last layers' results.

    At 8, a place among 80 cells would be known to a third of a cell.
    """
    joins: dict[str, bool] = {}  # for what no layer reads: whether a concat follows
    for node in reversed(graph.nodes.values()):
        users = [user.name for user in graph.users[node.name]]
        if node.op in ("add", "mul", "cat", *graph.rearrangements) and joins.keys() >= {*users}:
            joins[node.name] = node.op == "cat" or any(map(joins.get, users))
    wide = (n for n in graph if joins.get(n.name) and n.op in ("add", "mul") and n.is_float)
    held = {
        n.name: n
        for n in wide
        if any(graph[x].op == HELD for x in n.inputs) or len({*n.inputs}) == 1
    }
    return replace(graph, nodes=graph.nodes | {k: replace(n, wide=True) for k, n in held.items()})
