"""Adaptive pooling whose windows differ in size, or follow the size of the input."""

import numpy as np
from onnx import TensorProto

from bittrue.capture.graph import Graph, Node
from bittrue.operators.base import Operator
from bittrue.operators.emitter import Emitter


def pooled_by_axis(e: Emitter, node: Node, average: bool) -> str:
    """Output i of m reads inputs floor(i n / m) up to ceil((i + 1) n / m), axis by axis."""

    def number(value: int) -> str:
        return e.constant(value, np.int64)

    def ceil_divided(a: str, b: str) -> str:
        return e.op("Div", e.op("Add", a, e.op("Sub", b, one)), b)

    source, wanted = e.graph[node.first], node.args["output_size"]
    x, zero, one = e.read(node.first), number(0), number(1)
    for axis, size in enumerate(wanted, source.rank - len(wanted)):
        n = e.op("Squeeze", e.shape_of(node.first, axis, axis + 1))
        m = number(size) if isinstance(size, int) else e.read(size)
        rows = e.op("Unsqueeze", e.op("Range", zero, m, one), e.ints([1]))
        start = e.op("Div", e.op("Mul", rows, n), m)
        stop = ceil_divided(e.op("Mul", e.op("Add", rows, one), n), m)
        # Each window is gathered at the greatest length, with its last value repeated.
        taps = e.op("Add", start, e.op("Range", zero, e.op("Add", ceil_divided(n, m), one), one))
        x = e.op("Gather", x, e.op("Min", taps, e.op("Sub", stop, one)), axis=axis)
        if not average:
            x = e.op("ReduceMax", x, e.ints([axis + 1]), keepdims=0)
            continue
        inside, count = e.op("Less", taps, stop), e.op("Sub", stop, start)
        inside, count = (
            e.op("Reshape", part, e.ints([0, 0] + [1] * (source.rank - axis - 1)))
            for part in (inside, e.op("Cast", count, to=TensorProto.FLOAT))
        )
        total = e.op("Where", inside, x, e.constant(0, np.float32))
        total = e.op("ReduceSum", total, e.ints([axis + 1]), keepdims=1)
        x = e.op("Squeeze", e.op("Div", total, count), e.ints([axis + 1]))
    return x


def _reads_indices(node: Node, graph: Graph) -> bool:
    return any(user.args["1"] == 1 for user in graph.users[node.name])


class AdaptiveMaxPool(Operator):
    """What capture could not turn into a maximum or a max pool."""

    names = ("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")

    def emit(self, e: Emitter, node: Node) -> list[str] | None:
        return None if _reads_indices(node, e.graph) else [pooled_by_axis(e, node, False), ""]
