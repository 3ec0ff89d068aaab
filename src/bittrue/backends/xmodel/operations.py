"""Each operation of a program, in the pattern that AMD's own quantizer gives its compiler."""

from functools import singledispatch

import torch

from bittrue.backends.xmodel import aten, layers
from bittrue.backends.xmodel.writer import Held, Writer
from bittrue.errors import Unwritable
from bittrue.ir import ops
from bittrue.ir.geometry import Window
from bittrue.ir.values import AtenCall
from bittrue.numerics.formats import UNBOUNDED
from bittrue.numerics.levels import position_of
from bittrue.targets.arithmetic import dpu


def written(e: Writer, op: ops.Op) -> Held:
    x = _unrounded(op, e)
    if then := op.activation:
        e.values[then.inputs[0].name] = x
        x = _unrounded(then, e)
    if op.bounds != UNBOUNDED:
        x = aten.clamped(e, x, op.bounds)
    if op.output.type:
        x = e.fix(x, position_of(op.output.type.scale))
    return x if x.shape == op.output.example else e.reshaped(x, op.output.example)


@singledispatch
def _unrounded(op: ops.Op, e: Writer) -> Held:
    if op.approximation and op.approximation.function:
        return _approximated(e, op.call)
    return aten.translate(e, op.call)


def _approximated(e: Writer, call: AtenCall) -> Held:
    x = e.read(call.first)
    if call.op == "leaky_relu":
        return e.op("leaky-relu", [x], attributes={"alpha": float(dpu.LEAKY_SLOPE)})
    gate = aten.combined(e, "mul", e.op("hard-sigmoid", [x]), float(6 * dpu.SIXTH))
    if call.op == "hardsigmoid":
        return gate
    return e.op("mul", [e.fix(gate, position_of(dpu.GATE.scale)), x])


@_unrounded.register
def _(op: ops.Quantize, e: Writer) -> Held:
    x = e.read(op.inputs[0])
    if op.factors:
        x = aten.combined(e, "mul", aten.combined(e, "sub", x, op.factors[1]), op.factors[0])
    return x


@_unrounded.register(ops.Dequantize)
@_unrounded.register(ops.Convert)
def _(op: ops.Op, e: Writer) -> Held:
    return e.read(op.inputs[0])


@_unrounded.register
def _(op: ops.Weighted, e: Writer) -> Held:
    x, unit = e.read(op.inputs[0]), position_of(float(op.unit))
    bias = None if op.bias is None or not op.bias.any() else op.real_bias
    positions = position_of(float(op.weight.scale)), unit - (op.bias_shift or 0)
    given = layers.Parameters(op.weight.real, bias, *positions)
    if isinstance(op, ops.Conv | ops.ConvTranspose):
        transposed = isinstance(op, ops.ConvTranspose)
        return layers.convolution(e, x, given, op.geometry, op.output.example, transposed)
    return (layers.linear if isinstance(op, ops.Linear) else layers.scale)(e, x, given)


@_unrounded.register(ops.AveragePool)
@_unrounded.register(ops.Mean)
def _(op: ops.AveragePool | ops.Mean, e: Writer) -> Held:
    """The factor after the pool tells the compiler the DPU's multiplier."""
    x = e.read(op.inputs[0])
    if isinstance(op, ops.AveragePool):
        y = aten.pooled(e, "avgpool2d", x, op.window, layers.planar(op.output.example))
    elif len(x.shape) == 4 and min(op.axes) > 1:
        kernel = [x.shape[axis] if axis in op.axes else 1 for axis in (2, 3)]
        shape = tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape))
        y = aten.pooled(e, "avgpool2d", x, Window(kernel, kernel, [0, 0], [0, 0], False), shape)
    else:
        y = aten.translate(e, op.call)
    gain = op.approximation and op.approximation.gain
    return aten.combined(e, "mul", y, gain(torch.empty(x.shape, device="meta")) if gain else 1.0)


@_unrounded.register(ops.Lookup)
@_unrounded.register(ops.Scan)
@_unrounded.register(ops.PRelu)
def _(op: ops.Op, e: Writer) -> Held:
    raise Unwritable(f"an integer {op.call.op}")
