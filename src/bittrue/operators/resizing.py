"""Nearest-neighbour and linear resizing."""

from typing import Any

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.operators.base import Maker, Operator, Role


def _factors(node: Node, graph: Graph) -> list[float]:
    return [o / i for i, o in zip(graph[node.first].example[2:], node.example[2:], strict=True)]


def _facts(node: Node, graph: Graph) -> dict[str, Any]:
    factors, corners = _factors(node, graph), bool(node.args.get("align_corners"))
    return {"factor": factors, "equal_factors": len(set(factors)) == 1, "align_corners": corners}


class Nearest(Operator):
    names = tuple(
        f"{kind}{d}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for d in (1, 2, 3)
    )
    role = Role.MOVE

    def family(self, node: Node, graph: Graph) -> str:
        return "nearest"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _facts(node, graph)

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return True

    def depends_on_layout(self, node: Node) -> bool:
        return not all(float(f).is_integer() for f in node.args.get("scale_factors") or ())


class Interpolate(Operator):
    names = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
    role = Role.ARITHMETIC
    kernel = "resize"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _facts(node, graph)

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.Resize
