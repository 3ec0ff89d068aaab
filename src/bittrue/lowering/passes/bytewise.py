"""Layers with 16-bit activations, for a runtime whose integer kernels take 8 bits."""

from dataclasses import replace

import torch

from bittrue.ir import ops
from bittrue.ir.exact import FINE
from bittrue.ir.program import Program
from bittrue.ir.types import QType
from bittrue.ir.values import Value
from bittrue.numerics.formats import EXACT_SUM
from bittrue.targets.arithmetic import integer


def bytewise(program: Program) -> Program:
    """Each byte of a wide input is multiplied by itself, and a wide result is rounded after."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.Weighted) or op.in_float or op.activation or op.in_whole_floats:
            return [op]
        (x,), grid = op.inputs, op.output.type
        if x.grid.bits <= 8 and (grid is None or grid.bits <= 8):
            return [op]
        sums = replace(op.output, name=f"{op.call.name}/sums", type=None) if grid else op.output
        steps = _by_bytes(op, sums) if x.grid.bits > 8 else [_into(op, sums)]
        last = ops.Quantize(inputs=(sums,), output=op.output, limits=op.limits)
        return [*steps, last] if grid else steps

    return program.rewritten(rewrite)


def largest_sum(op: ops.Weighted) -> float:
    """That a partial sum of the layer can reach, with its bias."""
    bias = 0 if op.bias is None else int(op.bias.abs().max())
    return integer.largest_sum(op.weight.codes.float().flatten(1), op.inputs[0].grid) + bias


def whole_floats(program: Program) -> Program:
    """ONNX Runtime's float convolution is faster than the integer one that hands on its sums."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.Conv | ops.ConvTranspose | ops.ChannelScale):
            return [op]
        grid, bits = op.output.type, max(op.inputs[0].grid.bits, op.weight.type.bits)
        is_plain = not (op.in_float or op.activation or op.weight.blocks or op.in_whole_floats)
        if not is_plain or (grid and max(grid.bits, bits) <= 8) or largest_sum(op) > EXACT_SUM:
            return [op]
        sums = replace(op.output, name=f"{op.call.name}/sums", type=None) if grid else op.output
        last = ops.Quantize(inputs=(sums,), output=op.output, limits=op.limits)
        return [_into(replace(op, in_whole_floats=True), sums), *[last] * bool(grid)]

    return program.rewritten(rewrite)


def _into(op: ops.Weighted, sums: Value) -> ops.Op:
    return replace(op, output=sums, limits=(None, None))


def _by_bytes(op: ops.Weighted, sums: Value) -> list[ops.Op]:
    (x,), steps, parts = op.inputs, list[ops.Op](), {}
    no_bias = None if op.bias is None else torch.zeros_like(op.bias)
    for key, zero_point in zip(("self", "other"), divmod(x.grid.zero_point, 256), strict=True):
        high = key == "self"
        name = f"{op.call.name}/{'high' if high else 'low'}"
        grid = QType(x.grid.scale * 256**high, zero_point, -zero_point, 255 - zero_point)
        byte, parts[key] = replace(x, name=name, type=grid), replace(sums, name=f"{name}/sums")
        layer = replace(op.reading(byte), bias=no_bias if high else op.bias)
        steps += [ops.Byte(inputs=(x,), output=byte, high=high), _into(layer, parts[key])]
    call = replace(op.call, op="add", overload="Tensor", args=parts)
    return [*steps, ops.FloatOp(inputs=tuple(parts.values()), output=sums, aten=call)]


def wide_means(program: Program) -> Program:
    """A wide tensor's mean is taken in float, by steps that give the same bits on every CPU."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not (isinstance(op, ops.Mean) and op.in_float):
            return [op]
        x = replace(op.inputs[0], name=f"{op.call.name}/real", type=None)
        y = replace(op.output, name=f"{op.call.name}/mean", type=None)
        args = {"self": x, "dim": op.axes, "keepdim": op.keep, "dtype": None}
        call = replace(op.call, op="mean", overload="dim", args=args)
        return [
            ops.Dequantize(inputs=op.inputs, output=x),
            ops.Exact(inputs=(x,), output=y, aten=call, index_bits=FINE),
            ops.Quantize(inputs=(y,), output=op.output),
        ]

    return program.rewritten(rewrite)


def wide_tables(program: Program) -> Program:
    """A function of few enough codes is looked up, since the runtime's own differs between CPUs."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        is_wide = isinstance(op, ops.Table) and op.in_float and op.call.op != "leaky_relu"
        return [replace(op, in_float=False) if is_wide and op.inputs[0].grid.bits <= FINE else op]

    return program.rewritten(rewrite)
