"""Arithmetic, functions of one variable, comparisons and casts."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer, onnx_type
from bittrue.ir.geometry import (
    clamp_bounds,
)
from bittrue.ir.values import AtenCall, Value

_BINARY = {
    "add": "Add",
    "sub": "Sub",
    "rsub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "true_divide": "Div",
}


_ONNX = {
    "sigmoid": "Sigmoid", "tanh": "Tanh", "mish": "Mish", "abs": "Abs",
    "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "erf": "Erf", "sin": "Sin", "cos": "Cos",
    "reciprocal": "Reciprocal", "floor": "Floor", "ceil": "Ceil", "round": "Round", "sign": "Sign",
}  # fmt: skip
_HALVES = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}


_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


@translates("add sub rsub mul div true_divide neg")
def _arithmetic(e: Writer, call: AtenCall) -> ir.Value | None:
    has_options = call.args.get("alpha", 1) != 1 or call.args.get("rounding_mode")
    if has_options or call.dtype == torch.bool:
        return None
    if call.op == "neg":
        return e.op("Neg", e.read(call.first), main=True)
    a, b = (e.read(value, call.dtype) for value in (call.first, call.args["other"]))
    return e.op(_BINARY[call.op], *((b, a) if call.op == "rsub" else (a, b)), main=True)


@translates("relu relu6 hardtanh clamp clamp_min clamp_max")
def _clamp(e: Writer, call: AtenCall) -> ir.Value | None:
    if len(call.inputs) > 1 or not call.is_float:
        return None
    x, bounds = e.read(call.first, call.dtype), clamp_bounds(call)
    if bounds == (0, math.inf):
        return e.op("Relu", x, main=True)
    limits = (e.constant(b, np.float32) if math.isfinite(b) else None for b in bounds)
    return e.op("Clip", x, *limits, main=True)


@translates("sigmoid leaky_relu")
@translates(
    "exp log sqrt rsqrt reciprocal pow square sin cos erf floor ceil round sign tanh "
    "hardsigmoid hardswish gelu mish elu selu celu softplus abs special_ndtr",
    inert=True,
)
def _unary(e: Writer, call: AtenCall) -> ir.Value | None:
    if not call.is_float or call.args.get("decimals"):
        return None
    form: tuple[str, dict[str, Any]] | None = None
    if call.op in _ONNX:
        form = _ONNX[call.op], {}
    elif call.op == "hardsigmoid":
        form = "HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}
    elif call.op == "hardswish":  # the runtime would expand HardSwish into unnamed nodes
        x = e.read(call.first)
        if e.standard:
            return e.op("HardSwish", x, main=True)
        return e.op("Mul", x, e.op("HardSigmoid", x, alpha=1 / 6, beta=0.5), main=True)
    elif call.op == "gelu":
        form = "Gelu", {"approximate": call.args["approximate"]}
    elif call.op == "special_ndtr":
        half, root = (e.read(number, call.dtype) for number in (0.5, math.sqrt(0.5)))
        erf = e.op("Erf", e.op("Mul", e.read(call.first, call.dtype), root))
        return e.op("Add", e.op("Mul", erf, half), half, main=True)
    elif call.op == "leaky_relu":
        form = "LeakyRelu", {"alpha": float(call.args["negative_slope"])}
    elif call.op == "rsqrt":
        return e.op("Reciprocal", e.op("Sqrt", e.read(call.first, call.dtype)))
    elif call.op in ("pow", "square"):
        values = call.first, call.args.get("exponent", 2)
        return e.op("Pow", *(e.read(value, call.dtype) for value in values), main=True)
    if form is None:
        return None
    return e.op(form[0], e.read(call.first, call.dtype), main=True, **form[1])


@translates("prelu", inert=True)
def _prelu(e: Writer, call: AtenCall) -> ir.Value:
    slopes, shape = call.args["weight"], [-1] + [1] * (call.rank - 2) if call.rank else []
    if slopes.is_constant:
        slope = e.constant(slopes.data.view(shape), np.float32, slopes.name)
    else:
        slope = e.op("Reshape", e.read(slopes), e.ints(shape))
    return e.op("PRelu", e.read(call.first), slope, main=True)


@translates("eq ne lt le gt ge", inert=True)
def _compare(e: Writer, call: AtenCall) -> ir.Value:
    values = list(call.args.values())
    floating = any(v.is_float if isinstance(v, Value) else isinstance(v, float) for v in values)
    dtype = torch.float32 if floating else torch.int64
    result = e.op(_COMPARISONS[call.op], *(e.read(value, dtype) for value in values), main=True)
    return e.op("Not", result) if call.op == "ne" else result


@translates("to", inert=True)
def _cast(e: Writer, call: AtenCall) -> ir.Value:
    x = e.read(call.first)
    if call.dtype in _HALVES and not e.standard:  # the result is held as float32, but rounded
        x = e.op("Cast", x, to=_HALVES[call.dtype])
    return e.op("Cast", x, to=onnx_type(call.dtype), main=True)


@translates("where masked_fill")
def _where(e: Writer, call: AtenCall) -> ir.Value | None:
    if len(call.args) != 3 or call.dtype == torch.bool:
        return None
    a, b, c = call.args.values()
    condition, chosen, other = (a, b, c) if call.op == "where" else (b, c, a)
    values = e.read(chosen, call.dtype), e.read(other, call.dtype)
    return e.op("Where", e.read(condition, torch.bool), *values, main=True)


@translates(
    "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full", inert=True
)
def _fill(e: Writer, call: AtenCall) -> ir.Value:
    value = call.args.get("fill_value", int("ones" in call.op))
    like = call.op.endswith("_like")
    shape = e.shape_of(call.first, 0, call.rank) if like else e.ints(call.args["size"])
    return e.op("Expand", e.read(value, call.dtype), shape, main=True)
