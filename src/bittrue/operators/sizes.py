"""Python arithmetic on dynamic sizes, which ONNX holds as scalars."""

from typing import Any

import torch
from onnx import TensorProto

from bittrue.capture.graph import Node, Ref
from bittrue.operators.base import Operator
from bittrue.operators.emitter import Emitter

_DIRECT = {
    "operator.add": "Add", "operator.sub": "Sub", "operator.mul": "Mul", "operator.neg": "Neg",
    "operator.truediv": "Div", "operator.mod": "Mod", "operator.pow": "Pow",
    "torch.sym_max": "Max", "torch.sym_min": "Min", "builtins.max": "Max", "builtins.min": "Min",
    "torch.sym_float": "Identity",
}  # fmt: skip
_ROUNDED = {"math.floor": "Floor", "math.ceil": "Ceil", "builtins.round": "Round",
            "math.trunc": "Identity", "torch.sym_int": "Identity"}  # fmt: skip


class Size(Operator):
    names = ("sym_size", "sym_numel")

    def emit(self, e: Emitter, node: Node) -> str:
        rank = e.graph[node.first].rank
        if node.op == "sym_numel":
            return e.op("ReduceProd", e.shape_of(node.first, 0, rank), keepdims=0)
        axis = node.args["dim"] % rank
        return e.op("Squeeze", e.shape_of(node.first, axis, axis + 1), e.ints([0]))


class SizeArithmetic(Operator):
    names = (*_DIRECT, *_ROUNDED, "operator.floordiv")

    def emit(self, e: Emitter, node: Node) -> str:
        def read(dtype: torch.dtype) -> list[str]:
            return [e.read(value, dtype) for value in node.args.values()]

        if node.op in _ROUNDED:
            return e.op("Cast", e.op(_ROUNDED[node.op], *read(torch.float32)), to=TensorProto.INT64)
        if node.op == "operator.floordiv":  # ONNX's Div truncates; its Mod follows Python's
            a, b = read(torch.int64)
            return e.op("Div", e.op("Sub", a, e.op("Mod", a, b)), b)
        return e.op(
            _DIRECT[node.op], *read(torch.int64 if isinstance(node.example, int) else torch.float32)
        )


class Scalar(Operator):
    names = ("item", "_local_scalar_dense")
    inert = True

    def emit(self, e: Emitter, node: Node) -> str:
        dtype = torch.int64 if isinstance(node.example, int) else torch.float32
        return e.op("Reshape", e.read(node.first, dtype), e.ints([]))


class Item(Operator):
    names = ("operator.getitem",)

    def emit(self, e: Emitter, node: Node) -> Any:
        results: Ref = node.first
        return e.reals[results.name][node.args["1"]]
