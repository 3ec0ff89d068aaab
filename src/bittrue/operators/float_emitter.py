"""A float graph whose ranges travel beside it, or in its Clip nodes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bittrue.capture.graph import Graph
from bittrue.numerics.formats import UNBOUNDED, Format, Grid
from bittrue.operators.base import Encodings, IntegerWeight
from bittrue.operators.emitter import Encoded
from bittrue.operators.standard_emitter import StandardEmitter


class FloatEmitter(StandardEmitter):
    """Weights are the real values of their integers, so quantizing them again changes nothing."""

    def __init__(self, graph: Graph, constants: Callable[[Any], Any], arithmetic: str) -> None:
        super().__init__(graph, constants, arithmetic, False, 21)

    def quantize_linear(self, value: str, grid: Grid) -> str:
        self.activations[value] = grid
        return value

    def quantize(self, value: str, grid: Grid) -> str:
        return self.quantize_linear(value, grid)

    def dequantize(self, codes: str, grid: Grid) -> str:
        return codes

    def _clamped(self, value: str, grid: Grid) -> str:
        if self.bounds == (0, math.inf):
            value = self.op("Relu", value)
        elif self.bounds != UNBOUNDED:
            value = self.clip(value, *self.bounds)
        return self.quantize_linear(value, grid)

    def quantized_constant(self, codes: torch.Tensor, grid: Grid, like: Grid, name: str) -> str:
        stored = self.constant(codes * grid.scale, np.float32, name)
        self.parameters[stored] = Encoded([grid.scale], 0, Format(8, "symmetric"))
        return stored

    def _real(self, weight: IntegerWeight, axis: int) -> torch.Tensor:
        return weight.codes * weight.scale.view(-1, *[1] * (weight.codes.dim() - axis - 1))

    def weight(self, weight: IntegerWeight, axis: int = 0) -> str:
        values = self._real(weight, axis)
        key = repr((weight.name, values.shape))
        stored = self.once(key, lambda: self.constant(values, np.float32, weight.name))
        along = axis if len(weight.scale) > 1 else None
        self.parameters[stored] = Encoded(
            weight.scale.tolist(), weight.zero_point, weight.format, along
        )
        return stored

    def bias(self, encodings: Encodings) -> str:
        assert encodings.weight is not None and encodings.bias is not None
        real = encodings.bias * (encodings.weight.scale * encodings.inputs[0].scale)
        return self.constant(real, np.float32, f"{self.scope}.bias")


class ClipEmitter(FloatEmitter):
    """TIDL takes each range from a Clip, and each weight's from its largest magnitude."""

    def quantize(self, value: str, grid: Grid) -> str:
        first, last = grid.storage_range
        low = max(self.bounds[0], first * grid.scale)
        return self.clip(value, low, min(self.bounds[1], (last + 1) * grid.scale))

    _clamped = quantize

    def _real(self, weight: IntegerWeight, axis: int) -> torch.Tensor:
        # A largest weight that is a power of two would be its own range, and lose a step to it.
        peak = float(weight.codes.max())
        lifted = peak >= -float(weight.codes.min()) and math.frexp(peak)[0] == 0.5
        codes = weight.codes + (weight.codes == peak) * (peak / 512 * lifted)
        return codes * weight.scale
