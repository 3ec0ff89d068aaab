"""Casts and selection: what masks are made of."""

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.operators.base import Maker, Operator


class Cast(Operator):
    names = ("to",)
    elementwise = True

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.Bytes


class Where(Operator):
    names = ("where", "masked_fill")
    elementwise = True
    masks = True
