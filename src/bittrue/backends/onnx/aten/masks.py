"""What masks and positions are made of: logic, counting and indexing."""

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer
from bittrue.ir.values import END, AtenCall, Value

_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}


@translates(
    "__and__ __or__ __xor__ bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or "
    "logical_xor logical_not",
    inert=True,
)
def _logic(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.dtype != torch.bool:
        return None
    kind = _LOGIC[call.op.strip("_").rpartition("_")[2]]
    return e.op(kind, *(e.read(x, torch.bool) for x in call.args.values()), main=True)


@translates("arange", inert=True)
def _range(e: Writer, call: AtenCall) -> ir.Value | None:
    ends = call.args.get("start", 0), call.args["end"], call.args.get("step", 1)
    if not all(type(x.example if isinstance(x, Value) else x) is int for x in ends):
        return None
    whole = e.op("Range", *(e.read(x, torch.int64) for x in ends), main=True)
    return whole if call.dtype == torch.int64 else e.cast(whole, call.dtype)


@translates("tril triu", inert=True)
def _triangle(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.dtype not in (torch.bool, torch.int64, torch.float32) or e.on_codes:
        return None
    x, diagonal = e.read(call.first), e.read(call.args["diagonal"], torch.int64)
    return e.op("Trilu", x, diagonal, upper=int(call.op == "triu"), main=True)


@translates("cumsum", inert=True)
def _running_count(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.dtype != torch.int64 or not call.rank:
        return None
    axis = e.constant(call.args["dim"], np.int64)
    return e.op("CumSum", e.read(call.first, call.dtype), axis, main=True)


@translates("diff", inert=True)
def _difference(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.args["n"] != 1 or call.dtype == torch.bool:
        return None
    given, axis = (call.args[key] for key in ("prepend", "self", "append")), call.args["dim"]
    x = e.op("Concat", *(e.read(part, call.dtype) for part in given if part), axis=axis)
    ends = ([1], [END], [axis]), ([0], [-1], [axis])
    return e.op("Sub", *(e.op("Slice", x, *map(e.ints, cut)) for cut in ends), main=True)


@translates("gather")
def _gather(e: Writer, call: AtenCall) -> ir.Value | None:
    x, index = call.first, call.args["index"]
    if not (x.rank and index.rank) or 0 in (*x.sizes, *index.sizes):
        return None
    return e.op("GatherElements", e.read(x), e.read(index), axis=call.args["dim"], main=True)


@translates("index")
def _index(e: Writer, call: AtenCall) -> ir.Value | None:
    """By whole numbers along the leading axes."""
    x, indices = call.first, call.args["indices"]
    if not all(
        index is not None and index.dtype in (torch.int32, torch.int64) for index in indices
    ):
        return None
    places = [e.read(index, torch.int64) for index in indices]
    if len(places) == 1:
        return e.op("Gather", e.read(x), places[0], main=True)
    shape = e.op("Shape", e.op("Max", *places))
    columns = [e.op("Unsqueeze", e.op("Expand", at, shape), e.ints([-1])) for at in places]
    return e.op("GatherND", e.read(x), e.op("Concat", *columns, axis=-1), main=True)


@translates("repeat_interleave")
def _repeat_each(e: Writer, call: AtenCall) -> ir.Value | None:
    repeats, axis = call.args.get("repeats"), call.args.get("dim")
    if type(repeats) is not int or axis is None or not isinstance(call.sizes[axis], int):
        return None
    order = np.arange(call.example[axis]) // repeats
    return e.op("Gather", e.read(call.first), e.constant(order, np.int64), axis=axis, main=True)
