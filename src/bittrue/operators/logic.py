"""Casts and selection: what masks are made of."""

from bittrue.capture.execution import Constants
from bittrue.capture.graph import Graph, Node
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
