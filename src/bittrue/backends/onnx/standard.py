"""QDQ as vendors' compilers read it: each operator is a float one between DQ and Q nodes."""

import math
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np
import onnx_ir as ir
import torch.nn.functional as F
from torch import Tensor

from bittrue.backends.onnx import blocks
from bittrue.backends.onnx.aten import translate
from bittrue.backends.onnx.aten.layers import conv_options, transposed_ending
from bittrue.backends.onnx.dialect import Dialect
from bittrue.backends.onnx.opsets import EXPANDED_BEFORE, RMS_NORM_FROM
from bittrue.errors import QuantizationError
from bittrue.ir import ops
from bittrue.ir.geometry import padded, swapped_channels
from bittrue.ir.program import Program
from bittrue.ir.types import Grid, QType, Weight
from bittrue.numerics.formats import UNBOUNDED, Bounds
from bittrue.targets import Target


def _ends(grid: Grid) -> Bounds:
    return grid.low * grid.scale, grid.high * grid.scale


def bias_type(scale: Tensor, bits: int) -> QType[Tensor]:
    limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return QType(scale, 0, *limits, bits, signed=True, block=(1,) * (len(scale) > 1))


class Standard(Dialect):
    standard = packs_blocks = True

    def __init__(self, program: Program, target: Target) -> None:
        # Written out in opset 17, Mish would need a Softplus, which TIDL lacks.
        has_mish = any(isinstance(op, ops.Table) and op.call.op == "mish" for op in program)
        has_rms = any(isinstance(op, ops.Norm) and not op.centres for op in program)
        least = max(EXPANDED_BEFORE["Mish"] * has_mish, RMS_NORM_FROM * has_rms)
        super().__init__(program, max(target.file.opset, least))
        self.signs_constants, self._clips = target.abilities.signed_types, target.abilities.clips

    def integer(self, op: ops.Op) -> Any:
        return _standard(op, self)

    def quantize(self, value: ir.Value, grid: Grid) -> ir.Value:
        if (grid.low, grid.high) == grid.storage_range:
            return self.quantize_linear(value, grid)
        if self._clips:
            return self.quantize_linear(self.clip(value, *_ends(grid)), grid)
        # QNN takes a clamp only as an operator of its own, and ignores some Clip nodes even then.
        ends = zip(("Max", "Min"), (grid.low, grid.high), grid.storage_range, strict=True)
        for kind, code, end in ends:
            if code != end:
                limit = self.code(code, grid)
                value = self.op(kind, self.on_grid(value, grid), limit)
        return self.quantize_linear(value, grid)

    def code(self, code: int, grid: Grid) -> ir.Value:
        """The real value of one centred code."""
        return self.dequantize(self.constant([code + grid.stored_zero], grid.dtype), grid)

    def on_grid(self, value: ir.Value, grid: Grid) -> ir.Value:
        return self.dequantize(self.quantize_linear(value, grid), grid)

    def reshaped(self, codes: ir.Value, op: ops.Op) -> ir.Value:
        """The result in the operation's own shape."""
        if (grid := op.output.type) is None:
            return self.reshape_like(codes, op.call)
        return self.quantize_linear(self.reshape_like(self.dequantize(codes, grid), op.call), grid)

    def finish(self, value: ir.Value, op: ops.Op) -> ir.Value:
        """The codes of a result, after its fused activation."""
        value = self.activated(value, op)
        return self.clamped(value, op.output.type, op.bounds) if op.output.type else value

    def clamped(self, value: ir.Value, grid: Grid, bounds: Bounds) -> ir.Value:
        first, last = _ends(grid.unclamped())
        held = max(bounds[0], first), min(bounds[1], last)
        reached = [abs(a - b) <= grid.scale / 2 for a, b in zip(held, _ends(grid), strict=True)]
        if not self._clips or bounds == UNBOUNDED or not all(reached):
            return self.quantize(value, grid)
        if bounds == (0, math.inf):
            return self.quantize_linear(self.op("Relu", value), grid)
        # ReLU6 is known by its limits, so they stay even where the grid ends earlier.
        low, high = (b if math.isfinite(b) else e for b, e in zip(bounds, held, strict=True))
        return self.quantize_linear(self.clip(value, low, high), grid)

    def weight(self, weight: Weight, axis: int = 0) -> ir.Value:
        kind, dtype = weight.type, weight.type.dtype
        values = (weight.codes.int() + kind.zero_point).cpu().numpy().astype(dtype)
        if kind.bits == 4 and self.opset >= 21 and kind.block:
            dtype = ir.DataType.INT4.numpy()
        stored = self.once(
            (weight.name, values.shape), lambda: self.constant(values, dtype, weight.name)
        )
        self.parameters[stored] = kind, axis
        zero_point = np.asarray(kind.zero_point, dtype)
        return self.dequantize_channels(stored, weight.scale, zero_point, weight.name, axis)

    def bias(self, op: ops.Weighted) -> ir.Value | None:
        if op.bias is None:
            return None
        shift, bits = op.bias_shift or 0, 32 if op.bias_shift is None else 8
        return self.whole_bias(op.bias >> shift, op.unit * 2**shift, bits)

    def whole_bias(self, codes: Tensor, scale: Tensor, bits: int) -> ir.Value:
        kind = bias_type(scale, bits)
        stored = self.constant(codes, kind.dtype, f"{self.scope}.bias")
        self.parameters[stored] = kind, 0
        return self.dequantize_channels(
            stored, kind.scale, np.zeros((), kind.dtype), f"{stored.name}"
        )


@singledispatch
def _standard(op: ops.Op, e: Standard) -> Any:
    return e.finish(e.result(op), op)


@_standard.register
def _(op: ops.Move | ops.Clamp, e: Standard) -> ir.Value:
    return e.quantize_linear(translate(e, op.call), op.output.grid)


@_standard.register
def _(op: ops.Fence, e: Standard) -> ir.Value:
    grid = op.output.grid
    least = e.code(grid.low, grid)
    return e.quantize_linear(e.op("Max", e.read(op.inputs[0]), least), grid)


@_standard.register
def _(op: ops.Lookup, e: Standard) -> ir.Value:
    rows = e.op("Gather", e.weight(op.weight), e.read(op.call.args["indices"]), main=True)
    return e.finish(rows, op)


@_standard.register
def _(op: ops.Softmax, e: Standard) -> ir.Value:
    if op.keep is None:
        return e.finish(e.result(op), op)
    keep, grid, out = e.read(op.keep), op.inputs[0].grid, op.output.grid
    scores = e.op("Where", keep, e.read(op.inputs[0]), e.code(grid.storage_range[0], grid))
    shares = e.op("Softmax", e.on_grid(scores, grid), axis=op.call.args["dim"], main=True)
    return e.finish(e.op("Where", keep, e.on_grid(shares, out), e.code(0, out)), op)


@_standard.register
def _(op: ops.Norm, e: Standard) -> ir.Value:
    inputs = [e.read(op.inputs[0]), e.weight(op.gains)]
    if op.bias is not None:
        inputs.append(e.whole_bias(op.bias, op.gains.scale / op.BIAS_PARTS, 32))
    kind = "LayerNormalization" if op.centres else "RMSNormalization"
    return e.finish(e.op(kind, *inputs, axis=-1, epsilon=op.eps, main=True), op)


@_standard.register
def _(op: ops.Linear, e: Standard) -> ir.Value:
    x, is_matrix = e.read(op.inputs[0]), op.output.rank == 2
    if not is_matrix:
        x = e.on_grid(e.op("Reshape", x, e.ints([-1, op.weight.codes.shape[1]])), op.inputs[0].grid)
    if op.weight.blocks and e.packs_blocks:  # QNN takes these only in a MatMul, without a bias
        y = e.finish(e.op("MatMul", x, blocks.as_columns(e, op.weight), main=True), op)
    else:
        y = e.finish(e.op("Gemm", x, e.weight(op.weight), e.bias(op), transB=1, main=True), op)
    return y if is_matrix else e.reshaped(y, op)


def _conv(e: Standard, op: ops.Weighted, x: ir.Value, codes: Any, **options: Any) -> ir.Value:
    if codes.shape[1:] == (1, 1, 1) and options["group"] > 1:
        # TIDL has no 1x1 depthwise kernel, and Qualcomm's emulator gets it wrong.
        codes = F.pad(codes, [1] * 4)
        options |= {"pads": [pad + 1 for pad in options["pads"]], "dilations": [1, 1]}
    inputs = x, e.weight(replace(op.weight, codes=codes)), e.bias(op)
    return e.finish(e.op("Conv", *inputs, kernel_shape=codes.shape[2:], main=True, **options), op)


@_standard.register
def _(op: ops.Conv, e: Standard) -> ir.Value:
    return _conv(e, op, e.read(op.inputs[0]), op.weight.codes, **conv_options(op.geometry))


@_standard.register
def _(op: ops.ChannelScale, e: Standard) -> ir.Value:
    x, codes, is_planar = (
        e.read(op.inputs[0]),
        op.weight.codes.view(-1, 1, 1, 1),
        op.output.rank == 4,
    )
    if not is_planar:
        x = e.on_grid(e.op("Reshape", x, e.ints([0, len(codes), 1, -1])), op.inputs[0].grid)
    y = _conv(e, op, x, codes, group=len(codes), pads=[0] * 4)
    return y if is_planar else e.reshaped(y, op)


@_standard.register
def _(op: ops.ConvTranspose, e: Standard) -> ir.Value:
    taps, options = transposed_ending(op.geometry)
    codes = swapped_channels(padded(op.weight.codes, [0] * len(taps), taps), op.geometry.groups)
    if op.weight.type.block and op.geometry.groups > 1:
        raise QuantizationError(
            f"{e.scope!r} is a grouped transposed convolution with a scale for each channel, and "
            "ONNX's layout of its weight has no axis for those. Quantize it with "
            f"overrides={{{e.scope!r}: {{'per_channel': False}}}}."
        )
    stored = e.weight(replace(op.weight, codes=codes), axis=1)
    inputs, options["kernel_shape"] = (e.read(op.inputs[0]), stored, e.bias(op)), codes.shape[2:]
    return e.finish(e.op("ConvTranspose", *inputs, main=True, **options), op)


@_standard.register
def _(op: ops.Mean, e: Standard) -> ir.Value:
    rank = op.inputs[0].rank
    if rank < 3 or op.axes != list(range(2, rank)):
        return e.finish(e.result(op), op)
    pooled = e.op("GlobalAveragePool", e.read(op.inputs[0]), main=True)
    codes = e.finish(e.corrected(pooled, op), op)
    return codes if op.keep else e.reshaped(codes, op)
