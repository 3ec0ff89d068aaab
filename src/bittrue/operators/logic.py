"""Comparisons, casts and selection: what masks are made of."""

import torch
from onnx import TensorProto

from bittrue.capture.graph import Node, Ref
from bittrue.operators.base import Operator
from bittrue.operators.emitter import Emitter
from bittrue.operators.onnx_graph import onnx_type

_HALVES = {torch.float16: TensorProto.FLOAT16, torch.bfloat16: TensorProto.BFLOAT16}
_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


class Compare(Operator):
    names = tuple(_COMPARISONS)
    inert = True

    def emit(self, e: Emitter, node: Node) -> str:
        values = list(node.args.values())
        floating = any(
            e.graph[v].is_float if isinstance(v, Ref) else isinstance(v, float) for v in values
        )
        dtype = torch.float32 if floating else torch.int64
        result = e.op(_COMPARISONS[node.op], *(e.read(value, dtype) for value in values), main=True)
        return e.op("Not", result) if node.op == "ne" else result


class Cast(Operator):
    names = ("to",)
    elementwise = True
    inert = True

    def emit(self, e: Emitter, node: Node) -> str:
        x = e.read(node.first)
        if node.dtype in _HALVES and not e.standard:  # the result is held as float32, but rounded
            x = e.op("Cast", x, to=_HALVES[node.dtype])
        return e.op("Cast", x, to=onnx_type(node.dtype), main=True)


class Where(Operator):
    names = ("where", "masked_fill")
    elementwise = True
    masks = True

    def emit(self, e: Emitter, node: Node) -> str | None:
        if len(node.args) != 3 or node.dtype == torch.bool:
            return None
        a, b, c = node.args.values()
        condition, chosen, other = (a, b, c) if node.op == "where" else (b, c, a)
        values = e.read(chosen, node.dtype), e.read(other, node.dtype)
        return e.op("Where", e.read(condition, torch.bool), *values, main=True)


class Fill(Operator):
    names = (
        "zeros",
        "ones",
        "full",
        "zeros_like",
        "ones_like",
        "full_like",
        "new_zeros",
        "new_ones",
        "new_full",
    )
    inert = True

    def emit(self, e: Emitter, node: Node) -> str:
        value = node.args.get("fill_value", int("ones" in node.op))
        like = node.op.endswith("_like")
        shape = e.shape_of(node.first, 0, node.rank) if like else e.ints(node.args["size"])
        return e.op("Expand", e.read(value, node.dtype), shape, main=True)
