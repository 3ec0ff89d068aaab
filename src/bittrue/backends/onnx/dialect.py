"""What the ways of writing integer operations have in common."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx.aten import is_inert, translate
from bittrue.backends.onnx.writer import Writer
from bittrue.ir import ops
from bittrue.ir.types import Grid, QType, Weight
from bittrue.ir.values import Value
from bittrue.targets.arithmetic import dpu

_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def _follows_product(value: ir.Value) -> bool:
    while (node := value.producer()) and node.op_type in _MOVES and node.inputs[0]:
        value = node.inputs[0]
    return node is not None and node.op_type in ("Gemm", "MatMul")


class Dialect(Writer):
    signs_constants = False
    holds_codes = True

    def quantize(self, value: ir.Value, grid: Grid) -> ir.Value:
        """To the grid's own range."""
        raise NotImplementedError

    def integer(self, op: ops.Op) -> Any:
        raise NotImplementedError

    def write(self, op: ops.Op) -> None:
        self.on_codes = self.shielded = False
        if isinstance(op, ops.Dequantize):
            self.dequantized[op.output] = op.inputs[0]
        elif isinstance(op, ops.Quantize | ops.Convert):
            value = self.read(op.inputs[0])
            if isinstance(op, ops.Quantize) and op.factors:
                gain, shift = op.factors
                value = self.op("Sub", value, self.constant(shift)) if shift.any() else value
                value = self.op("Mul", value, self.constant(gain))
            elif _follows_product(value):  # the runtime would round its sums once, and not twice
                value = self.barrier(value)
            self.values[op.output] = self.quantize(value, op.output.grid)
        elif isinstance(op, ops.Bytes):
            self.values[op.output] = self.from_bytes(op)
        elif isinstance(op, ops.FloatOp):
            self.values[op.output] = self.floating(op)
        else:
            self.values[op.output] = self._limited(self.integer(op), op)
        self.on_codes = self.shielded = False

    def from_bytes(self, op: ops.Bytes) -> ir.Value:
        x, grid = self.read(op.inputs[0]), op.output.grid
        if self.holds_codes and (grid.scale, grid.stored_zero, grid.dtype) == (1, 0, np.uint8):
            return x
        return self.quantize(self.cast(x, torch.float32), grid)

    def floating(self, op: ops.FloatOp) -> Any:
        # The runtime would quantize a float operation that it finds between a DQ and a Q node.
        self.shielded = op.partly or not is_inert(op.call)
        if op.weight:
            given, transposed = op.call.args["weight"], "transpose" in op.call.op
            self.values[given] = self.float_weight(op.weight, given, int(transposed))
        value = translate(self, op.call)
        return self.quantize(self.barrier(value), op.output.type) if op.output.type else value

    def float_weight(self, weight: Weight, real: Value, axis: int) -> ir.Value:
        """A quantized weight for a float kernel, which has its output channels along `axis`."""
        stored = self.constant(real.data, np.float32, weight.name)
        self.parameters[stored] = weight.type, axis
        return stored

    def _limited(self, codes: Any, op: ops.Op) -> Any:
        for kind, limit in zip(("Max", "Min"), op.limits, strict=True):
            if limit is None:
                continue
            if (grid := op.output.grid).storage_bits == 8 and not self.standard:
                codes = self.op(kind, codes, self.constant(limit + grid.zero_point, grid.dtype))
            else:
                real = self.op(
                    kind, self.dequantize(codes, grid), self.constant(limit * grid.scale)
                )
                codes = self.quantize(real, grid)
        return codes

    def result(self, op: ops.Op) -> ir.Value:
        """The float form of what the device computes for an operation, before it rounds."""
        if isinstance(op, ops.PRelu) and (self.standard or not op.in_float):
            return self.op("PRelu", self.read(op.inputs[0]), self.slopes(op), main=True)
        if op.approximation and op.approximation.function:
            return self._as_the_dpu(op.call.op, self.read(op.call.first))
        return self.corrected(translate(self, op.call), op)

    def _as_the_dpu(self, function: str, x: ir.Value) -> ir.Value:
        if function == "leaky_relu":
            return self.op("LeakyRelu", x, alpha=float(dpu.LEAKY_SLOPE), main=True)
        exact = self.op("HardSigmoid", x, alpha=1 / 6, beta=0.5, main=True)
        gate = self.op("Mul", exact, self.constant(float(6 * dpu.SIXTH), np.float32))
        if function == "hardsigmoid":
            return gate
        return self.op("Mul", x, self.dequantize(self.quantize(gate, dpu.GATE), dpu.GATE))

    def corrected(self, value: ir.Value, op: ops.Op) -> ir.Value:
        if (
            op.approximation
            and op.approximation.gain
            and (gain := op.approximation.gain(None)) != 1
        ):
            return self.op("Mul", value, self.constant(gain, np.float32))
        return value

    def activated(self, value: ir.Value, op: ops.Op) -> ir.Value:
        if (then := op.activation) is None:
            return value
        self.values[then.inputs[0]], scope, self.scope = value, self.scope, then.call.name
        value, self.scope = self.result(then), scope
        return value

    def slopes(self, op: ops.PRelu) -> ir.Value:
        """Stored in the width of the input, and dequantized."""
        bits, scale = op.inputs[0].grid.storage_bits, op.slopes.scale
        grid = QType(float(scale), 2 ** (bits - 1), -128, 127, bits, signed=self.signs_constants)
        codes = op.slopes.codes.to(torch.int32) + grid.stored_zero
        stored = self.constant(codes, grid.dtype, op.slopes.name)
        self.parameters[stored] = replace(op.slopes.type, bits=bits), 0
        return self.dequantize(stored, grid)
