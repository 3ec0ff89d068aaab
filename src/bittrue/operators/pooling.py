"""Maximum and average pooling, and means."""

import math
from functools import partial
from typing import Any

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.geometry import Window, per_axis, pooling_window, pools_everything, reduced_axes
from bittrue.operators.base import Maker, Operator, Role


def _global_facts(node: Node, graph: Graph, axes: list[int]) -> dict[str, Any]:
    source = graph[node.first]
    kernel = [source.example[axis] for axis in axes]
    counted = [axis - source.rank for axis in axes]
    whole = {"global": True, "kernel": kernel, "area": math.prod(kernel), "axis": counted}
    return whole | {"rank": source.rank, "axes": len(axes)}


def _window_facts(node: Node, window: Window | None) -> dict[str, Any]:
    if window is None:
        return {"global": False, "even_windows": False}
    dims = len(window.kernel)
    return {
        "global": False,
        "kernel": window.kernel,
        "area": math.prod(window.kernel),
        "stride": window.strides,
        "dilation": per_axis(node.args.get("dilation", 1), dims),
        "square": len(set(window.kernel)) == 1,
        "equal_strides": len(set(window.strides)) == 1,
        "padding": list(window.outer[:dims] or window.before),
        "trailing_padding": window.after,
        "equal_padding": len(set(zip(window.before, window.after, strict=True))) == 1,
        "even_windows": window.is_even,
    }


class MaxPool(Operator):
    names = ("max_pool1d", "max_pool2d", "max_pool3d")
    role = Role.MOVE
    kernel = "max_pool"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _window_facts(node, pooling_window(node, graph[node.first]))

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return node.rank == int(node.op[-2]) + 2


class AveragePool(Operator):
    names = tuple(f"{kind}avg_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3))
    role = Role.ARITHMETIC
    kernel = "average_pool"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        if pools_everything(node, graph[node.first]):
            return _global_facts(node, graph, list(range(2, node.rank)))
        return _window_facts(node, pooling_window(node, graph[node.first]))

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if node.args.get("divisor_override"):
            return "the runtime has no integer kernel for divisor_override"
        regular = pools_everything(node, graph[node.first]) or pooling_window(
            node, graph[node.first]
        )
        return None if regular else "the runtime has no integer kernel for windows of uneven size"

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return True

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        if pools_everything(node, graph[node.first]):
            return partial(ops.Mean, axes=list(range(2, node.rank)), keep=True)
        window = pooling_window(node, graph[node.first])
        assert window is not None, "uneven windows are refused"
        return partial(ops.AveragePool, window=window)


class Mean(Operator):
    names = ("mean",)
    role = Role.ARITHMETIC
    kernel = "average_pool"

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return None if graph[node.first].rank else "its input is a scalar"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _global_facts(node, graph, reduced_axes(node, graph[node.first]))

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return min(reduced_axes(node, graph[node.first])) > 1

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        axes = reduced_axes(node, graph[node.first])
        return partial(ops.Mean, axes=axes, keep=node.args.get("keepdim", False))


class Extreme(Operator):
    names = ("amax", "amin")
    role = Role.MOVE

    def family(self, node: Node, graph: Graph) -> str:
        return "extreme"
