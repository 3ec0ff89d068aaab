"""The patterns of Q and DQ nodes that ONNX Runtime fuses into its integer kernels."""

import math
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx import blocks, exact_steps
from bittrue.backends.onnx.aten import translate
from bittrue.backends.onnx.aten.layers import conv_options
from bittrue.backends.onnx.aten.pooling import averaged, outer_padded
from bittrue.backends.onnx.dialect import Dialect
from bittrue.ir import ops
from bittrue.ir.geometry import spans, undilated
from bittrue.ir.program import Program
from bittrue.ir.types import Grid, QType, Weight
from bittrue.ir.values import Value
from bittrue.numerics import pairs
from bittrue.numerics.formats import MOST_MULTIPLIER
from bittrue.targets import Target
from bittrue.targets.arithmetic.onnxruntime import OnnxRuntime


class Fused(Dialect):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target.file.opset)
        self._avoid_saturation = target.weights.avoid_saturation

    def integer(self, op: ops.Op) -> Any:
        if op.activation is None:
            return form_of(op, self)
        self.shielded = True
        sums = replace(op, output=replace(op.output, type=None))
        value = form_of(sums, self) if isinstance(op, ops.Weighted) else translate(self, op.call)
        return self.quantize(self.activated(value, op), op.output.grid)

    def floating(self, op: ops.FloatOp) -> Any:
        if not isinstance(op, ops.Exact):
            return super().floating(op)
        self.shielded = True
        return exact_steps.written(self, op)

    def quantize(self, value: ir.Value, grid: Grid) -> ir.Value:
        if grid.storage_bits == 16 and (grid.low, grid.high) != grid.storage_range:
            value = self.clip(value, grid.low * grid.scale, grid.high * grid.scale)
            return self.quantize_linear(value, grid)
        return self.clamp(self.quantize_linear(value, grid), grid)

    def finish(self, value: ir.Value, op: ops.Op) -> ir.Value:
        return self.quantize(value, op.output.type) if op.output.type else value

    def clamp(self, codes: ir.Value, grid: Grid) -> ir.Value:
        """Hold stored codes to a grid that is narrower than their type, or ends at a ReLU."""
        if (grid.low, grid.high) == grid.storage_range:
            return codes
        limits = (self.constant(k + grid.stored_zero, grid.dtype) for k in (grid.low, grid.high))
        return self.op("Clip", codes, *limits)

    def weight(
        self, weight: Weight, can_saturate: bool = True, can_overflow: bool = False
    ) -> tuple[ir.Value, np.ndarray]:
        """The weight's integers as the kernel takes them, and their zero point."""
        kind = weight.type
        is_unsafe = (can_saturate and self._avoid_saturation) or can_overflow
        if kind.bits == 8 and kind.signed and is_unsafe:
            kind = replace(kind, zero_point=128, signed=False)

        def add() -> ir.Value:
            if weight.blocks:
                return self._unfolded(weight, kind)
            packed = (ir.DataType.INT4 if kind.signed else ir.DataType.UINT4).numpy()
            codes = (weight.codes.int() + kind.zero_point).cpu().numpy().astype(kind.dtype)
            stored = self.constant(codes, packed if kind.bits <= 4 else None, weight.name)
            self.parameters[stored] = weight.type, 0
            # Kernels take 8 bits. The runtime folds this Cast when it loads the file.
            return (
                self.op("Cast", stored, to=ir.DataType.from_numpy(kind.dtype))
                if kind.bits <= 4
                else stored
            )

        stored = self.once((weight.name, kind.dtype, weight.codes.shape), add)
        return stored, np.asarray(kind.zero_point, kind.dtype)

    def _whole(self, weight: Weight) -> ir.Value:
        if weight.blocks:
            return blocks.unfolded(self, weight)
        return self.op("Cast", self.weight(weight)[0], to=ir.DataType.INT32)

    def _unfolded(self, weight: Weight, kind: QType) -> ir.Value:
        codes = self.once((weight.name, "unfolded"), lambda: blocks.unfolded(self, weight))
        if kind.bits > 8 or kind.zero_point:
            codes = self.op("Cast", codes, to=ir.DataType.from_numpy(kind.dtype))
        if kind.zero_point:  # it is 128, so this flips the sign bit
            codes = self.op("BitwiseXor", codes, self.shared_constant(np.asarray(128, np.uint8)))
        return codes

    def sums(
        self, kind: str, codes: ir.Value, zero: int, weight: Weight, **options: Any
    ) -> ir.Value:
        """The int32 result of MatMulInteger or ConvInteger. Wider weights take two of those."""

        def parts() -> list[tuple[ir.Value, Any, int]]:
            found: list[tuple[ir.Value, Any, int]]
            if weight.type.bits > 8:
                wide = self.once((weight.name, "unfolded"), lambda: self._whole(weight))
                both = blocks.halves(self, wide, MOST_MULTIPLIER if weight.blocks else 256)
                found = [(x, np.uint8(z), n) for x, z, n in both]
            else:
                found = [(*self.weight(weight, kind == "ConvInteger" or not _is_safe(weight)), 1)]
            if kind == "MatMulInteger":
                return [(self.op("Transpose", x), z, n) for x, z, n in found]
            return found

        terms: list[ir.Value] = []
        for stored, zero_point, worth in self.once((weight.name, kind), parts):
            zeros = (self.shared_constant(np.asarray(z)) for z in (np.uint8(zero), zero_point))
            terms.append(self.op(kind, codes, stored, *zeros, main=not terms, **options))
            if worth > 1:
                terms[-1] = self.op("Mul", terms[-1], self.constant(worth, np.int32))
        return self.op("Add", *terms) if terms[1:] else terms[0]

    def float_weight(self, weight: Weight, real: Value, axis: int) -> ir.Value:
        if axis:
            return super().float_weight(weight, real, axis)
        stored, zero_point = self.weight(weight, can_saturate=False)
        return self.barrier(self.dequantize_channels(stored, weight.scale, zero_point, weight.name))

    def weight_and_bias(self, op: ops.Weighted, *risks: bool) -> list[ir.Value]:
        (stored, zero_point), name = self.weight(op.weight, *risks), f"{self.scope}.bias"
        real = self.dequantize_channels(stored, op.weight.scale, zero_point, op.weight.name)
        scale = self.nodes[-1].inputs[1]
        if op.bias is None:
            return [real]
        codes = self.constant(op.bias, np.int32, name)
        if op.output.type:
            return [real, self.dequantize_channels(codes, op.unit, None, name)]
        # Deriving the scale saves four bytes a channel. The runtime folds it when it loads.
        unit = self.op("Mul", scale, self.constant(op.inputs[0].grid.scale, np.float32))
        return [real, self.op("DequantizeLinear", codes, unit, axis=0)]


def _is_safe(matrix: Weight) -> bool:
    """Whether the kernels for signed weights, which are faster, get it right on every CPU."""
    narrow = matrix.type.bits == 8 and matrix.type.low > -128
    return narrow and pairs.cannot_saturate(matrix.codes)


def _has_wide_weight(op: ops.Weighted) -> bool:
    return op.weight.type.bits > 8 and not op.in_float


def _from_sums(e: Fused, op: ops.Weighted, sums: ir.Value) -> ir.Value:
    """What a fused kernel would do with a layer's sums."""
    column, out = (-1, *[1] * (op.output.rank - 2) * (op.channel_axis == 1)), op.output.type
    if op.bias is not None:
        sums = e.op("Add", sums, e.constant(op.bias.view(column), np.int32, f"{e.scope}.bias"))
    factor = op.unit / torch.full_like(op.unit, out.scale) if out else op.unit
    y = e.op("Mul", e.op("Cast", sums, to=ir.DataType.FLOAT), e.constant(factor.view(column)))
    return e.quantize(y, replace(out, scale=1.0)) if out else y


@singledispatch
def form_of(op: ops.Op, e: Fused) -> Any:
    return e.finish(e.result(op), op)


@form_of.register
def _(op: ops.Move | ops.Clamp, e: Fused) -> ir.Value:
    if op.output.grid.storage_bits > 8:
        return e.finish(e.result(op), op)
    e.on_codes = True
    if isinstance(op, ops.Clamp):
        return e.clamp(e.stored(op.inputs[0]), op.output.grid)
    return translate(e, op.call)


@form_of.register
def _(op: ops.Piece, e: Fused) -> ir.Value:
    given = [e.stored(op.inputs[0]), e.ints(op.widths)]
    return e.once((*given,), lambda: e.node("Split", given, len(op.widths), axis=-1))[op.index]


@form_of.register
def _(op: ops.Linear, e: Fused) -> ir.Value:
    (x,), is_matrix = op.inputs, op.output.rank == 2
    if _has_wide_weight(op):
        return _from_sums(e, op, e.sums("MatMulInteger", e.stored(x), x.grid.zero_point, op.weight))
    # Only Gemm fuses with its bias into one integer kernel, and it takes matrices.
    codes = e.stored(x)
    codes = codes if is_matrix else e.op("Reshape", codes, e.ints([-1, op.weight.codes.shape[1]]))
    parameters = e.weight_and_bias(op, not _is_safe(op.weight))
    y = e.finish(e.op("Gemm", e.dequantize(codes, x.grid), *parameters, transB=1, main=True), op)
    if not is_matrix:
        return e.reshape_like(y, op.call)
    # The runtime would rather fuse a float Gemm with an activation.
    return y if op.output.type else e.barrier(y)


@form_of.register
def _(op: ops.Lookup, e: Fused) -> ir.Value:
    weight, indices = op.weight, e.read(op.call.args["indices"])
    table, zero_point = e.weight(weight, not _is_safe(weight))
    rows = e.op("Cast", e.op("Gather", table, indices, main=True), to=ir.DataType.FLOAT)
    if zero_point:
        rows = e.op("Sub", rows, e.constant(zero_point, np.float32))
    if op.rotation:
        whole = exact_steps.Traced(e, rows, np.dtype(np.float32))
        rows = exact_steps.turned(whole, op.output, op.rotation).value
    scale = e.constant(weight.scale[:, None].squeeze(0), name=f"{weight.name}/scale")
    rows = e.op("Mul", rows, e.op("Gather", scale, indices) if weight.type.block else scale)
    return rows if op.gain is None else e.op("Mul", rows, e.constant(op.gain, np.float32))


def byte_of(e: Fused, codes: ir.Value, high: bool) -> ir.Value:
    codes = e.op("Cast", codes, to=ir.DataType.UINT32)
    if high:
        codes = e.op("BitShift", codes, e.constant(8, np.uint32), direction="RIGHT")
    return e.op("Cast", codes, to=ir.DataType.UINT8)  # which keeps the lowest byte


@form_of.register
def _(op: ops.Byte, e: Fused) -> ir.Value:
    return byte_of(e, e.stored(op.inputs[0]), op.high)


@form_of.register
def _(op: ops.MatMul, e: Fused) -> ir.Value:
    if op.output.type:
        return e.finish(e.result(op), op)
    if max(x.grid.bits for x in op.inputs) <= 8:
        return e.op("MatMul", *map(e.read, op.inputs), main=True)
    # Wider codes are multiplied as whole floats, whose sums are exact in any order.
    dtype, factors = np.dtype(np.float32 if op.fits_floats else np.float64), []
    for x in op.inputs:
        codes = exact_steps.Traced(e, e.stored(x), x.grid.dtype).to(dtype)
        factors.append((codes - x.grid.zero_point if x.grid.zero_point else codes).value)
    sums = e.op("MatMul", *factors, main=True)
    # The runtime would fold a factor into a float product that it follows directly.
    sums = e.op("Cast", sums, to=ir.DataType.FLOAT) if not op.fits_floats else e.barrier(sums)
    return e.op("Mul", sums, e.constant(op.unit, np.float32))


def _in_whole_floats(e: Fused, op: ops.Weighted, codes: ir.Value, **options: Any) -> ir.Value:
    stored, zero_point = e.weight(op.weight, can_saturate=False)
    parameters = [e.op("Cast", stored, to=ir.DataType.FLOAT)]
    if zero_point:
        parameters = [e.op("Sub", parameters[0], e.constant(zero_point, np.float32))]
    if op.bias is not None:
        bias = e.constant(op.bias, np.int32, f"{e.scope}.bias")
        parameters.append(e.op("Cast", bias, to=ir.DataType.FLOAT))
    x = e.dequantize(codes, replace(op.inputs[0].grid, scale=1.0))
    # The runtime would fold the unit into the weights, and their products would then be rounded.
    sums = e.barrier(e.op("Conv", x, *parameters, main=True, **options))
    return e.op("Mul", sums, e.constant(op.unit.view(-1, *[1] * (op.weight.codes.dim() - 2))))


def _conv(e: Fused, op: ops.Weighted, codes: ir.Value, **options: Any) -> ir.Value:
    weight, grid, shape = op.weight, op.inputs[0].grid, op.weight.codes.shape
    options["kernel_shape"] = shape[2:]
    if op.in_whole_floats:
        return _in_whole_floats(e, op, codes, **options)
    if _has_wide_weight(op):
        return _from_sums(e, op, e.sums("ConvInteger", codes, grid.zero_point, weight, **options))
    if op.output.type is None and op.bias is not None and max(weight.type.bits, grid.bits) <= 8:
        stored, zero_point = e.weight(weight)
        zero_points = e.constant(grid.zero_point, np.uint8), e.constant(zero_point)
        acc = e.op("ConvInteger", codes, stored, *zero_points, main=True, **options)
        column = op.bias.view(-1, *[1] * (len(shape) - 2))
        acc = e.op("Add", acc, e.constant(column, np.int32, f"{e.scope}.bias"))
        y = e.dequantize_channels(acc, op.unit, None, e.scope, axis=1)
        # With one scale, the runtime would try to carry int32 on through a following move.
        return y if len(weight.scale) > 1 else e.barrier(y)
    # Depthwise kernels add in 32 bits on every CPU, and are faster with signed weights.
    depthwise = shape[:2] == (options["group"], 1) and options["group"] > 1
    safe = depthwise or (weight.type.bits == 8 and pairs.cannot_saturate(weight.codes))
    can_overflow = grid.storage_bits == 8 and pairs.can_overflow_on_arm(weight.codes)
    parameters = e.weight_and_bias(op, not safe, can_overflow)
    return e.finish(e.op("Conv", e.dequantize(codes, grid), *parameters, main=True, **options), op)


@form_of.register
def _(op: ops.Conv, e: Fused) -> ir.Value:
    return _conv(e, op, e.stored(op.inputs[0]), **conv_options(op.geometry))


@form_of.register
def _(op: ops.ChannelScale, e: Fused) -> ir.Value:
    codes, rank = e.stored(op.inputs[0]), op.output.rank
    shaped = op.weight.codes.view(-1, 1, *[1] * max(rank - 2, 1))
    op = replace(op, weight=replace(op.weight, codes=shaped))
    if rank > 2:
        return _conv(e, op, codes, group=len(shaped))
    y = _conv(e, op, e.op("Unsqueeze", codes, e.ints([2])), group=len(shaped))
    return e.op("Squeeze", y, e.ints([2]))


@form_of.register
def _(op: ops.ConvTranspose, e: Fused) -> ir.Value:
    """The runtime has no integer kernel for it, and is given an equal plain convolution.

    With stride s, every s-th output sees the same taps of the kernel. Each such phase becomes an
    output channel, and the phases are interleaved afterwards.
    """
    weight, geometry, dims = op.weight, op.geometry, op.output.rank - 2
    strides, reach = geometry.strides, spans(weight.codes.shape[2:], geometry.dilations)
    taps = [math.ceil(span / s) for span, s in zip(reach, strides, strict=True)]
    spread = undilated(weight.codes, geometry.dilations, np.multiply(taps, strides).tolist())
    spread = spread.view(*spread.shape[:2], *np.ravel([taps, strides], "F"))
    tap_axes, phase_axes = list(range(2, 2 + 2 * dims, 2)), list(range(3, 3 + 2 * dims, 2))
    phased = spread.flip(tap_axes).permute(0, *phase_axes, 1, *tap_axes).flatten(0, dims)
    phases = math.prod(strides)
    scale = weight.scale.repeat_interleave(phases) if weight.type.block else weight.scale
    surplus = np.multiply(taps, strides) + geometry.before - reach - geometry.output_padding
    longer = np.maximum(-(surplus // strides), 0)
    plain = replace(
        op,
        weight=Weight(weight.name, phased, replace(weight.type, scale=scale)),
        bias=None if op.bias is None else op.bias.repeat_interleave(phases),
    )
    pads = [t - 1 for t in taps] + (longer + taps - 1).tolist()
    y = _conv(e, plain, e.stored(op.inputs[0]), pads=pads, group=geometry.groups)
    y, trailing = _interleave(e, y, op), (surplus + longer * strides).tolist()
    if any(geometry.before) or any(trailing):
        ends = e.ints([-n or 2**62 for n in trailing])
        y = e.op("Slice", y, e.ints(geometry.before), ends, e.ints(range(2, dims + 2)))
    return y


def _interleave(e: Fused, y: ir.Value, op: ops.ConvTranspose) -> ir.Value:
    channels, strides, dims = len(op.weight.codes), op.geometry.strides, op.output.rank - 2
    if max(strides) == 1:
        return y
    wide = op.output.type and op.output.type.storage_bits > 8  # DepthToSpace has no such kernel
    if dims == 2 and strides[0] == strides[1] and not wide:
        return e.op("DepthToSpace", y, blocksize=strides[0], mode="CRD")
    sizes = e.op("Shape", y, start=2)
    y = e.op("Reshape", y, e.ints([0, channels, *strides, sizes]))
    y = e.op("Transpose", y, perm=[0, 1, *(a for i in range(dims) for a in (2 + dims + i, 2 + i))])
    return e.op("Reshape", y, e.ints([0, channels, e.op("Mul", sizes, e.ints(strides))]))


@form_of.register
def _(op: ops.Binary, e: Fused) -> ir.Value:
    values = [e.read(x) for x in op.inputs]
    if op.scalar is not None:
        grid: QType = replace(ops.scalar_grid(op.scalar), bits=op.inputs[0].grid.storage_bits)
        values.append(e.dequantize(e.constant(grid.low + grid.zero_point, grid.dtype), grid))
    return e.finish(e.op(type(op).__name__, *values, main=True), op)


@form_of.register
def _(op: ops.Concat, e: Fused) -> ir.Value:
    if op.output.type:
        return e.finish(e.result(op), op)
    widths, grids = [x.example[op.axis] for x in op.inputs], [x.grid for x in op.inputs]
    scale = np.repeat([grid.scale for grid in grids], widths)
    zero_point = np.repeat([grid.zero_point for grid in grids], widths).astype(np.uint8)
    codes = e.op("Concat", *map(e.stored, op.inputs), axis=op.axis, main=True)
    return e.dequantize_channels(codes, torch.from_numpy(scale), zero_point, e.scope, op.axis)


@form_of.register
def _(op: ops.Table, e: Fused) -> ir.Value:
    (x,), out = op.inputs, op.output.grid
    if op.in_float or max(x.grid.storage_bits, out.storage_bits) == 8:
        return e.finish(e.result(op), op)
    codes = torch.arange(x.grid.low, x.grid.high + 1.0)
    table = OnnxRuntime().table(op, codes) + out.stored_zero
    stored = exact_steps.Traced(e, e.stored(x), x.grid.dtype)
    places = stored.to(np.int32)
    places = places - first if (first := x.grid.low + x.grid.stored_zero) else places
    entries = exact_steps.Traced(e, e.constant(table, out.dtype), out.dtype)
    return exact_steps.NodeSteps(x).gathered(entries, len(table), places, stored).value


@form_of.register
def _(op: ops.Softmax, e: Fused) -> ir.Value:
    """The runtime's integer kernel is often a step off the true result."""
    e.shielded = True
    return e.finish(e.result(op), op)


@form_of.register
def _(op: ops.AveragePool, e: Fused) -> ir.Value:
    if not op.window.outer or (x := op.inputs[0]).grid.storage_bits > 8:
        return e.finish(e.result(op), op)
    codes = outer_padded(e, e.stored(x), op.window, e.constant(x.grid.zero_point, np.uint8))
    return e.finish(averaged(e, e.dequantize(codes, x.grid), op.window), op)


@form_of.register
def _(op: ops.Mean, e: Fused) -> ir.Value:
    """ReduceMean has no integer kernel, and GlobalAveragePool has."""
    (x,), codes = op.inputs, e.stored(op.inputs[0])
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    if kept != [0, 1]:
        codes = e.op("Flatten", e.op("Transpose", codes, perm=kept + op.axes), axis=len(kept))
        codes = e.op("Unsqueeze", codes, e.ints([0]))
    y = e.finish(e.op("GlobalAveragePool", e.dequantize(codes, x.grid), main=True), op)
    # A needless Reshape would make the runtime move the channels there and back.
    is_pool = op.call.op != "mean" or (op.keep and kept == [0, 1])
    return y if is_pool else e.reshape_like(y, op.call)
