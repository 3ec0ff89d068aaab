"""Float graphs whose ranges travel beside them, or in their Clip nodes."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from bittrue.backends.onnx.standard import Standard, bias_type
from bittrue.ir import ops
from bittrue.ir.types import Grid, Weight
from bittrue.numerics.formats import UNBOUNDED, Bounds


class Float(Standard):
    """Weights are the real values of their integers, so quantizing them again changes nothing."""

    packs_blocks = holds_codes = False

    def quantize_linear(self, value: ir.Value, grid: Grid) -> ir.Value:
        self.activations[value] = grid
        return value

    def quantize(self, value: ir.Value, grid: Grid) -> ir.Value:
        return self.clamped(value, grid, UNBOUNDED)

    def dequantize(self, codes: ir.Value, grid: Grid) -> ir.Value:
        return codes

    def clamped(self, value: ir.Value, grid: Grid, bounds: Bounds) -> ir.Value:
        if bounds == (0, math.inf):
            value = self.op("Relu", value)
        elif bounds != UNBOUNDED:
            value = self.clip(value, *bounds)
        return self.quantize_linear(value, grid)

    def slopes(self, op: ops.PRelu) -> ir.Value:
        stored = self.constant(op.slopes.real, np.float32, op.slopes.name)
        self.parameters[stored] = op.slopes.type, 0
        return stored

    def _steps(self, codes: Tensor) -> Tensor:
        return codes

    def weight(self, weight: Weight, axis: int = 0) -> ir.Value:
        real = self._steps(weight.codes) * weight.scale.view(
            -1, *[1] * (weight.codes.dim() - axis - 1)
        )
        stored = self.once(
            (weight.name, real.shape), lambda: self.constant(real, None, weight.name)
        )
        if weight.blocks:
            self.blocks[stored] = weight, axis
        else:
            self.parameters[stored] = weight.type, axis
        return stored

    def code(self, code: int, grid: Grid) -> ir.Value:
        return self.constant([code * grid.scale], np.float32)

    def whole_bias(self, codes: Tensor, scale: Tensor, bits: int) -> ir.Value:
        stored = self.constant(codes * scale, np.float32, f"{self.scope}.bias")
        self.parameters[stored] = bias_type(scale, bits), 0
        return stored

    def bias(self, op: ops.Weighted) -> ir.Value | None:
        zeros = torch.zeros_like(op.unit, dtype=torch.int32).expand(len(op.weight.codes))
        return super().bias(replace(op, bias=zeros) if op.bias is None else op)


class Clip(Float):
    """TIDL takes each range from a Clip, and each weight's from its largest magnitude."""

    def clamped(self, value: ir.Value, grid: Grid, bounds: Bounds) -> ir.Value:
        first, last = grid.storage_range
        return self.clip(
            value, max(bounds[0], first * grid.scale), min(bounds[1], (last + 1) * grid.scale)
        )

    def _steps(self, codes: Tensor) -> Tensor:
        # A largest weight that is a power of two would be its own range, and lose a step to it.
        peak = float(codes.max())
        lifted = peak >= -float(codes.min()) and math.frexp(peak)[0] == 0.5
        return codes + (codes == peak) * (peak / 512 * lifted)
