"""Pools and reductions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer
from bittrue.ir.geometry import (
    Window,
    per_axis,
    pooling_window,
    pools_everything,
    reduced_axes,
    sliding_window,
)
from bittrue.ir.values import AtenCall


def outer_padded(e: Writer, x: ir.Value, window: Window, fill: ir.Value | None) -> ir.Value:
    if not window.outer:
        return x
    dims = len(window.kernel)
    return e.op("Pad", x, e.ints([0, 0, *window.outer[:dims], 0, 0, *window.outer[dims:]]), fill)


def _options(window: Window) -> dict[str, Any]:
    pads = window.before + window.after
    return {"kernel_shape": window.kernel, "strides": window.strides, "pads": pads, "main": True}


def averaged(e: Writer, x: ir.Value, window: Window) -> ir.Value:
    counted = int(window.counts_padding)
    return e.op("AveragePool", x, count_include_pad=counted, **_options(window))


def _in_batch(e: Writer, call: AtenCall, pool: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """ONNX pools take a batch axis, which PyTorch's can do without."""
    x = e.read(call.first)
    if call.rank == int(call.op[-2]) + 2:
        return pool(x)
    return e.op("Squeeze", pool(e.op("Unsqueeze", x, e.ints([0]))), e.ints([0]))


@translates("max_pool1d max_pool2d max_pool3d")
def _max_pool(e: Writer, call: AtenCall) -> ir.Value | None:
    if len(call.inputs) > 1:
        return None
    window = pooling_window(call, call.first) or sliding_window(call, [])
    dilations = per_axis(call.args["dilation"], len(window.kernel))
    lowest = 0 if e.on_codes else -np.inf

    def pool(x: ir.Value) -> ir.Value:
        x = outer_padded(e, x, window, e.constant(lowest, e.type_of(call.first)))
        return e.op("MaxPool", x, dilations=dilations, **_options(window))

    return _in_batch(e, call, pool)


@translates(" ".join(f"{kind}avg_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3)))
def _average_pool(e: Writer, call: AtenCall) -> ir.Value | None:
    if pools_everything(call, call.first):
        return e.op("GlobalAveragePool", e.read(call.first), main=True)
    found, divisor = pooling_window(call, call.first), call.args.get("divisor_override")
    if found is None and call.op.startswith("adaptive"):
        return _pooled_by_axis(e, call, average=True)
    if len(call.inputs) > 1:
        return None
    window = found or sliding_window(call, [])
    y = _in_batch(e, call, lambda x: averaged(e, outer_padded(e, x, window, None), window))
    if not divisor:
        return y
    return e.op("Mul", y, e.constant(math.prod(window.kernel) / divisor, np.float32))


def _pooled_by_axis(e: Writer, call: AtenCall, average: bool) -> ir.Value:
    """Output i of m reads inputs floor(i n / m) up to ceil((i + 1) n / m), axis by axis."""

    def number(value: int) -> ir.Value:
        return e.constant(value, np.int64)

    def ceil_divided(a: ir.Value, b: ir.Value) -> ir.Value:
        return e.op("Div", e.op("Add", a, e.op("Sub", b, one)), b)

    source, wanted = call.first, call.args["output_size"]
    x, zero, one = e.read(call.first), number(0), number(1)
    for axis, size in enumerate(wanted, source.rank - len(wanted)):
        n = e.op("Squeeze", e.shape_of(call.first, axis, axis + 1))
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
            for part in (inside, e.op("Cast", count, to=ir.DataType.FLOAT))
        )
        total = e.op("Where", inside, x, e.constant(0, np.float32))
        total = e.op("ReduceSum", total, e.ints([axis + 1]), keepdims=1)
        x = e.op("Squeeze", e.op("Div", total, count), e.ints([axis + 1]))
    return x


@translates("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(e: Writer, call: AtenCall) -> list[ir.Value | None] | None:
    """What capture could not turn into a maximum or a max pool. PyTorch writes its indices."""
    readers = (op.call for op in e.program if op.aten and call.name in op.call.inputs)
    return (
        None if any(r.args["1"] == 1 for r in readers) else [_pooled_by_axis(e, call, False), None]
    )


@translates("mean")
def _mean(e: Writer, call: AtenCall) -> ir.Value:
    axes, keep = e.ints(reduced_axes(call, call.first)), int(call.args.get("keepdim", 0))
    return e.op("ReduceMean", e.read(call.first, call.dtype), axes, keepdims=keep, main=True)


@translates("sum", inert=True)
def _sum(e: Writer, call: AtenCall) -> ir.Value:
    axes, keep = e.ints(reduced_axes(call, call.first)), int(call.args.get("keepdim", 0))
    return e.op("ReduceSum", e.read(call.first, call.dtype), axes, keepdims=keep, main=True)


@translates("amax amin")
def _extreme(e: Writer, call: AtenCall) -> ir.Value:
    kind = "ReduceMax" if call.op == "amax" else "ReduceMin"
    axes, keep = e.ints(reduced_axes(call, call.first)), int(call.args["keepdim"])
    return e.op(kind, e.read(call.first), axes, keepdims=keep, main=True)
