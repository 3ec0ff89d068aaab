"""Softmax and attention."""

from typing import Any, ClassVar

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.composites import MIX, SCORES, SOFTMAX
from bittrue.operators.base import Maker, Operator, Role


class Softmax(Operator):
    """Float, unless the target has a kernel for it and its input is on a grid already."""

    names: ClassVar[tuple[str, ...]] = (
        "softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax",
    )  # fmt: skip
    role = Role.SENSITIVE

    def family(self, node: Node, graph: Graph) -> str:
        return node.op.removeprefix("_")

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"axis": node.args["dim"] % max(node.rank, 1) - node.rank}

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.Softmax


class MaskedSoftmax(Softmax):
    """Every softmax of a transformer that has been taken apart."""

    names = (SOFTMAX,)

    def family(self, node: Node, graph: Graph) -> str:
        return "softmax"

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "its mask cannot be told from its scores" if node.args["bias"] else None


class Attention(Operator):
    names = ("scaled_dot_product_attention",)
    role = Role.SENSITIVE


class KeptProduct(Operator):
    """Either product of an attention whose queries and shares are scaled for each token."""

    names = (SCORES, MIX)
    role = Role.SENSITIVE
    kernel = "attention"

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return [node.args["other"].name]
