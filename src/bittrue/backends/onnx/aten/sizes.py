"""Python arithmetic on dynamic sizes, which ONNX holds as scalars."""

from typing import Any

import onnx_ir as ir
import torch

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer
from bittrue.ir.values import AtenCall

_DIRECT = {
    "operator.add": "Add", "operator.sub": "Sub", "operator.mul": "Mul", "operator.neg": "Neg",
    "operator.truediv": "Div", "operator.mod": "Mod", "operator.pow": "Pow",
    "torch.sym_max": "Max", "torch.sym_min": "Min", "builtins.max": "Max", "builtins.min": "Min",
    "torch.sym_float": "Identity",
}  # fmt: skip


_ROUNDED = {"math.floor": "Floor", "math.ceil": "Ceil", "builtins.round": "Round",
            "math.trunc": "Identity", "torch.sym_int": "Identity"}  # fmt: skip


@translates("sym_size sym_numel")
def _size(e: Writer, call: AtenCall) -> ir.Value:
    rank = call.first.rank
    if call.op == "sym_numel":
        return e.op("ReduceProd", e.shape_of(call.first, 0, rank), keepdims=0)
    axis = call.args["dim"] % rank
    return e.op("Squeeze", e.shape_of(call.first, axis, axis + 1), e.ints([0]))


@translates(" ".join([*_DIRECT, *_ROUNDED, "operator.floordiv"]))
def _arithmetic(e: Writer, call: AtenCall) -> ir.Value:
    def read(dtype: torch.dtype) -> list[ir.Value]:
        return [e.read(value, dtype) for value in call.args.values()]

    if call.op in _ROUNDED:
        return e.op("Cast", e.op(_ROUNDED[call.op], *read(torch.float32)), to=ir.DataType.INT64)
    if call.op == "operator.floordiv":  # ONNX's Div truncates; its Mod follows Python's
        a, b = read(torch.int64)
        return e.op("Div", e.op("Sub", a, e.op("Mod", a, b)), b)
    return e.op(
        _DIRECT[call.op], *read(torch.int64 if isinstance(call.example, int) else torch.float32)
    )


@translates("item _local_scalar_dense", inert=True)
def _scalar(e: Writer, call: AtenCall) -> ir.Value:
    dtype = torch.int64 if isinstance(call.example, int) else torch.float32
    return e.op("Reshape", e.read(call.first, dtype), e.ints([]))


@translates("operator.getitem")
def _item(e: Writer, call: AtenCall) -> Any:
    return e.stored(call.first)[call.args["1"]] or []  # a result that is not written is not read
