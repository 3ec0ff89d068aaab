"""Masks and positions: tensors of truth values and of whole numbers."""

import math
from functools import partial
from typing import Any

import torch

from bittrue.backends.litert.writer import Held, Writer, type_of
from bittrue.errors import Unwritable
from bittrue.ir.layout import plain
from bittrue.ir.values import AtenCall, Shaped, Value

_COMPARISONS = {
    "eq": "EQUAL", "ne": "NOT_EQUAL", "lt": "LESS", "le": "LESS_EQUAL", "gt": "GREATER",
    "ge": "GREATER_EQUAL",
}  # fmt: skip
_LOGIC = {
    form.format(word): f"LOGICAL_{word.upper()}"
    for word in ("and", "or", "not")
    for form in ("__{}__", "bitwise_{}", "logical_{}")
}
_ARITHMETIC = {"add": "ADD", "sub": "SUB", "rsub": "SUB", "mul": "MUL"}


def translate(e: Writer, call: AtenCall) -> Held | None:
    """None unless the call casts, compares, gathers by an input, or works on whole numbers."""
    given = list(call.args.values())[:2]
    if call.op == "to":
        return read(e, call.first, call.dtype, call.rank)
    if call.op == "gather" and call.rank and not call.args["index"].is_constant:
        return _gathered(e, call)
    if call.op in _COMPARISONS:
        kinds = {x.dtype if isinstance(x, Value) else type(x) for x in given}
        common = torch.float32 if kinds & {float, torch.float32} else call.first.dtype
        common = torch.int32 if common == torch.bool else common
        return _elementwise(e, _COMPARISONS[call.op], call, given, common)
    if call.op in _LOGIC and call.dtype == torch.bool:
        return _elementwise(e, _LOGIC[call.op], call, given, torch.bool)
    if call.dtype not in (torch.int32, torch.int64) or call.args.get("alpha", 1) != 1:
        return None
    if call.op == "where":  # tflite-micro selects no whole numbers
        truth, *choices = call.args.values()
        holds = read(e, truth, torch.bool, call.rank)
        gates = (
            _typed(e.op("CAST", [x]), call.dtype) for x in (holds, e.op("LOGICAL_NOT", [holds]))
        )
        terms = [
            [gate, read(e, x, call.dtype, call.rank)]
            for gate, x in zip(gates, choices, strict=True)
        ]
        shapes = (torch.broadcast_shapes(*(x.shape for x in pair)) for pair in terms)
        return e.op("ADD", list(map(partial(e.op, "MUL"), terms, shapes)), call.example)
    if call.op == "cumsum":
        x = read(e, call.first, call.dtype, call.rank)
        return e.op("CUMSUM", [x, e.numbers(call.args["dim"] % call.rank)])
    if call.op not in _ARITHMETIC:
        return None
    given = given[:: -1 if call.op == "rsub" else 1]
    return _elementwise(e, _ARITHMETIC[call.op], call, given, call.dtype)


def _gathered(e: Writer, call: AtenCall) -> Held:
    """Each index is turned into a place in the flattened source."""
    source, axis, index = call.first, call.args["dim"], call.args["index"]
    places = torch.arange(math.prod(source.example)).view(source.example)
    firsts = places.gather(axis, torch.zeros(index.example, dtype=torch.int64))
    steps = _elementwise(e, "MUL", index, [index, places.stride(axis)], index.dtype)
    at = e.op("ADD", [steps, read(e, firsts, index.dtype, index.rank)])
    flat = e.reshaped(e.read(source), (places.numel(),))
    return e.op("GATHER", [flat, at], call.example, plain(call.rank), axis=0)


def _typed(x: Held, dtype: torch.dtype | None) -> Held:
    x.tensor.type = type_of(None, dtype)
    return x


def _elementwise(e: Writer, kind: str, call: Shaped, given: list[Any], common: Any) -> Held:
    operands = [read(e, x, common, call.rank) for x in given]
    return _typed(e.op(kind, operands, call.example, plain(call.rank), None), call.dtype)


def read(e: Writer, x: Any, dtype: torch.dtype | None, rank: int) -> Held:
    """A value or a number in this type, with `rank` axes in PyTorch's order."""
    if dtype is None or dtype in (torch.float16, torch.bfloat16):
        raise Unwritable(f"a value of the type {dtype}")
    if not isinstance(x, Value) or x.is_constant:
        data = torch.as_tensor(x.data if isinstance(x, Value) else x).to(dtype)
        return e.constant(data.reshape((1,) * (rank - data.dim()) + data.shape))
    held = e.arranged(e.reshaped(e.read(x), (1,) * (rank - x.rank) + x.example), plain(rank))
    if held.tensor.type == type_of(None, dtype):
        return held
    if dtype == torch.bool:
        return _typed(e.op("NOT_EQUAL", [held, read(e, 0, x.dtype, rank)], grid=None), dtype)
    return _typed(e.op("CAST", [held], grid=None), dtype)


def selected(e: Writer, keep: Value, x: Held, other: float) -> Held:
    """`x` where `keep` holds, and elsewhere a real value or a code."""
    condition = e.arranged(read(e, keep, torch.bool, len(x.shape)), x.order)
    return e.op("SELECT_V2", [condition, x, e.filled(x, other)], x.shape, x.order, x.grid)
