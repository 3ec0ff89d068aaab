"""Each operation of a program as LiteRT's operators."""

import math
from dataclasses import replace
from functools import singledispatch

import torch

from bittrue.backends.litert import aten, layers, logic, moves
from bittrue.backends.litert.flatbuffer import schema
from bittrue.backends.litert.writer import Held, Operator, Tensor, Writer
from bittrue.errors import Unwritable
from bittrue.ir import ops
from bittrue.ir.composites import OWN_RSQRT
from bittrue.ir.types import Grid
from bittrue.targets.arithmetic import ARITHMETIC, integer
from bittrue.targets.arithmetic.litert import (
    own_grid,
    shares_grid,
    shifted_by_epsilon,
    stored_offset,
)

_LANES = 16
_FUSING = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MUL"}
_FUSED = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def written(e: Writer, op: ops.Op) -> Held:
    """A held tensor's grid gives the codes that it can reach, which may be more than it is to."""
    start = len(e.operators)
    x = _unclamped(op, e)
    if grid := op.output.type:
        x = _rescaled(e, x, grid)
        x = _clamped(e, x, grid, [new for new in e.operators[start:] if new.kind != "RESHAPE"])
    return e.reshaped(x, op.output.example)


def _whole(op: ops.Op) -> Grid:
    return op.output.grid.unclamped()


def _rescaled(e: Writer, x: Held, grid: Grid) -> Held:
    if x.grid is None or shares_grid(x.grid, grid):
        return x
    return aten.combined(e, "ADD", x, e.filled(x, 0), grid=grid.unclamped())


def _clamped(e: Writer, x: Held, grid: Grid, made: list[Operator]) -> Held:
    """`made` are the operators that have given `x`, the last of which may take the clamp in."""
    assert x.grid is not None
    reach = x.grid.low, x.grid.high
    if made and made[-1].kind in _FUSING and reach != (grid.low, grid.high):
        for name, bounds in _FUSED.items():
            low, high = (min(max(end / grid.scale, reach[0]), reach[1]) for end in bounds)
            # Runtimes differ on which code a limit halfway between two is.
            if max(abs(low - grid.low), abs(high - grid.high)) < 0.499:
                code = getattr(schema.ActivationFunctionType, name)
                made[-1].options["fusedActivationFunction"] = code
                return replace(x, grid=grid)
    if grid.low > reach[0]:
        x = e.op("MAXIMUM", [x, e.filled(x, grid.low)])
    if grid.high < reach[1]:
        x = e.op("MINIMUM", [x, e.filled(x, grid.high)])
    return replace(x, grid=grid)


@singledispatch
def _unclamped(op: ops.Op, e: Writer) -> Held:
    """Moves, linear resizing and float operations."""
    return aten.translate(e, op.call)


@_unclamped.register(ops.Quantize)
@_unclamped.register(ops.Convert)
def _(op: ops.Op, e: Writer) -> Held:
    x = e.read(op.inputs[0])
    if isinstance(op, ops.Quantize) and op.factors:
        x = aten.combined(e, "MUL", aten.combined(e, "SUB", x, op.factors[1]), op.factors[0])
    if isinstance(op, ops.Quantize) and x.grid:  # the file takes this input as integers
        return x
    if x.grid is None and op.output.grid.bits > 8 and e.target.arithmetic == "xnnpack":
        # How LiteRT rounds to 16 bits depends on the CPU, so it is given nothing to round.
        scale = torch.tensor(op.output.grid.scale)
        x = aten.combined(e, "MUL", e.op("ROUND", [aten.combined(e, "MUL", x, 1 / scale)]), scale)
    return e.op("QUANTIZE", [x], grid=_whole(op))


@_unclamped.register
def _(op: ops.Bytes, e: Writer) -> Held:
    x = e.read(op.inputs[0])
    tensor: Tensor | None = x.tensor
    while tensor and tensor.type == "UINT8":  # with a scale, they are codes
        tensor.scales, tensor = [1.0], tensor.maker.inputs[0] if tensor.maker else None
    return e.op("QUANTIZE", [x], grid=_whole(op))


@_unclamped.register
def _(op: ops.Dequantize, e: Writer) -> Held:
    return e.op("DEQUANTIZE", [e.read(op.inputs[0])], grid=None)


@_unclamped.register(ops.Rescale)
@_unclamped.register(ops.Clamp)
@_unclamped.register(ops.Fence)
def _(op: ops.Op, e: Writer) -> Held:
    return e.read(op.inputs[0])


@_unclamped.register
def _(op: ops.Weighted, e: Writer) -> Held:
    x, kind = e.read(op.inputs[0]), op.weight.type
    if kind.zero_point or kind.bits > 8:
        raise Unwritable("weights that are asymmetric, or have more than 8 bits")
    given = layers.Parameters(op.weight.codes, op.bias, kind.scale, kind.bits)
    if isinstance(op, ops.Conv | ops.ConvTranspose):
        write = layers.convolution if isinstance(op, ops.Conv) else layers.transposed_convolution
        return write(e, x, given, op.geometry, op.output.example, _whole(op))
    return (layers.linear if isinstance(op, ops.Linear) else layers.scale)(e, x, given, _whole(op))


@_unclamped.register
def _(op: ops.MatMul, e: Writer) -> Held:
    return aten.product(e, e.read(op.inputs[0]), e.read(op.inputs[1]), _whole(op))


@_unclamped.register
def _(op: ops.Binary, e: Writer) -> Held:
    if isinstance(op, ops.Mul):
        return aten.combined(e, "MUL", *op.inputs, grid=_whole(op))
    if op.output.grid.bits <= 8 or e.target.arithmetic != "xnnpack":
        return aten.combined(e, "ADD", *op.inputs, grid=_whole(op))
    # Other kernels, which round otherwise, take broadcasts and what is left after each 16 values.
    shape, count = op.output.example, math.prod(op.output.example)
    parts = [_broadcast(e, e.read(x), shape) for x in op.inputs]
    if not count % _LANES:
        return aten.combined(e, "ADD", *parts, grid=_whole(op))
    rows = [moves.padded(e, e.reshaped(x, (count,)), [(0, -count % _LANES)], 0) for x in parts]
    return moves.sliced(e, aten.combined(e, "ADD", *rows, grid=_whole(op)), {0: range(count)})


def _broadcast(e: Writer, x: Held, shape: tuple[int, ...]) -> Held:
    x = e.reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    sizes = e.numbers(x.by_stored_axis(shape))
    return x if x.shape == shape else e.op("BROADCAST_TO", [x, sizes], shape)


@_unclamped.register
def _(op: ops.Concat, e: Writer) -> Held:
    parts = [_rescaled(e, e.read(x), op.output.grid) for x in op.inputs]
    ends = [end for x in parts if x.grid for end in (x.grid.low, x.grid.high)]
    reach = replace(op.output.grid, low=min(ends), high=max(ends))
    return replace(aten.joined(e, parts, op.axis), grid=reach)


@_unclamped.register
def _(op: ops.Mean, e: Writer) -> Held:
    return aten.reduced(e, "MEAN", e.read(op.inputs[0]), op.axes, _whole(op))


@_unclamped.register
def _(op: ops.AveragePool, e: Writer) -> Held:
    return layers.pooled(e, "AVERAGE_POOL_2D", e.read(op.inputs[0]), op.window, op.output.example)


def _narrow(op: ops.Op, e: Writer) -> Held:
    if op.output.grid.bits > 8:
        raise Unwritable(f"a {op.call.op} of 16 bits")
    return e.read(op.inputs[0])


@_unclamped.register
def _(op: ops.PRelu, e: Writer) -> Held:
    x, codes = _narrow(op, e), op.slopes.codes
    grid = replace(op.output.grid, scale=float(op.slopes.scale), zero_point=128)
    slopes = e.constant(
        codes.view((1,) * (len(x.shape) - codes.dim()) + codes.shape), x.order, grid
    )
    return e.op("PRELU", [x, slopes], grid=_whole(op))


@_unclamped.register
def _(op: ops.Softmax, e: Writer) -> Held:
    x = aten.along_last(e, e.read(op.inputs[0]), op.call.args["dim"])
    if op.output.grid.bits > 8 and e.target.file.form == "tflite-micro":
        raise Unwritable("a softmax of 16 bits")  # its tables are not quite LiteRT's
    x = logic.selected(e, op.keep, x, op.inputs[0].grid.storage_range[0]) if op.keep else x
    y = e.op("SOFTMAX", [x], grid=own_grid("softmax", op.output.grid), beta=1.0)
    return logic.selected(e, op.keep, y, 0) if op.keep else y


@_unclamped.register
def _(op: ops.Table, e: Writer) -> Held:
    x, name, narrow = e.read(op.inputs[0]), op.call.op, op.output.grid.bits <= 8
    if name in ("sigmoid", "tanh"):
        return e.op(aten.kind_of(op.call), [x], grid=own_grid(name, op.output.grid))
    if name == "leaky_relu":
        return e.op("LEAKY_RELU", [x], grid=_whole(op), alpha=op.call.args["negative_slope"])
    if name == OWN_RSQRT:
        shift = e.filled(x, int(shifted_by_epsilon(op, torch.tensor(0))))
        x = aten.combined(e, "ADD", x, shift, grid=op.inputs[0].grid.unclamped())
        x.tensor.maker.options["fusedActivationFunction"] = schema.ActivationFunctionType.RELU  # type: ignore[union-attr]
        return e.op("RSQRT", [x], grid=_whole(op))
    if name == "hardswish" and narrow:
        return e.op("HARD_SWISH", [x], grid=_whole(op))
    if name == "gelu" and narrow and e.target.file.form != "tflite-micro":
        return e.op("GELU", [x], grid=_whole(op), approximate=op.call.args["approximate"] != "none")
    # The table itself, with the stored codes counted from 0 as its indices.
    codes = integer.all_codes(source := op.inputs[0].grid)
    table = e.constant(ARITHMETIC[e.target.arithmetic].table(op, codes), grid=op.output.grid)
    indices = e.op("CAST", [x], grid=None)
    indices.tensor.type = "INT32"
    first = e.constant(torch.tensor(-int(codes[0]) - stored_offset(source), dtype=torch.int32))
    return e.op("GATHER", [table, e.op("ADD", [indices, first])], x.shape, x.order, axis=0)


@_unclamped.register(ops.Lookup)
@_unclamped.register(ops.Scan)
def _(op: ops.Op, e: Writer) -> Held:
    raise Unwritable(f"an integer {op.call.op}")
