"""QDQ as vendors' compilers read it: each operator is a float one between DQ and Q nodes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics.formats import UNBOUNDED, Bounds, Format, Grid
from bittrue.operators.base import Encodings, IntegerWeight
from bittrue.operators.emitter import Emitter, Encoded


class StandardEmitter(Emitter):
    standard = True

    def __init__(
        self, graph: Graph, constants: Callable[[Any], Any], arithmetic: str, qnn: bool, opset: int
    ) -> None:
        super().__init__(graph, constants, False, arithmetic)
        self.qnn, self._signs, self._packs = qnn, not qnn, opset >= 21
        # What is fused into the current step.
        self.bounds: Bounds = UNBOUNDED
        self.activation: str | None = None

    def barrier(self, value: str) -> str:
        return value

    def quantize(self, value: str, grid: Grid) -> str:
        if (grid.low, grid.high) == grid.storage_range:
            return self.quantize_linear(value, grid)
        if not self.qnn:
            return self.quantize_linear(self.clip(value, *_ends(grid)), grid)
        # QNN takes a clamp only as an operator of its own, and ignores some Clip nodes even then.
        for kind, code, end in zip(
            ("Max", "Min"), (grid.low, grid.high), grid.storage_range, strict=True
        ):
            if code != end:
                limit = self.dequantize(self.constant([code + grid.stored_zero], grid.dtype), grid)
                value = self.op(kind, self.on_grid(value, grid), limit)
        return self.quantize_linear(value, grid)

    def returned(self, name: str) -> str:
        value, shape = super().returned(name), self.graph[name].example
        if not self.qnn or name in self.reals or self.codes[name][1].storage_bits > 8:
            return value
        # From 8 bits, the emulator dequantizes a large output with long rows up to a step wrong.
        large = len(shape) and shape[-1] > 200 and math.prod(shape) > 2048
        return self.on_grid(value, self.codes[name][1].widened()) if large else value

    def on_grid(self, value: str, grid: Grid) -> str:
        return self.dequantize(self.quantize_linear(value, grid), grid)

    def regridded(self, ref: Ref, grid: Grid | None) -> str:
        """An operand of an operator that only moves it to `grid`.

        Unless it is moved first, the HTP computes the layer before it again, on that grid.
        """
        value, own = self.read(ref), self.codes[ref.name][1]
        moves = grid and (own.scale, own.zero_point) != (grid.scale, grid.zero_point)
        return self.on_grid(value, grid) if self.qnn and grid and moves else value

    def reshape_result(self, codes: str, grid: Grid | None, node: Node) -> str:
        if grid is None:
            return self.reshape_like(codes, node)
        return self.quantize_linear(self.reshape_like(self.dequantize(codes, grid), node), grid)

    def finish(self, value: str, grid: Grid | None) -> str:
        """The codes of a step's result, after its fused activation."""
        if self.activation:
            value = self.applied(self.activation, value)
        return value if grid is None else self._clamped(value, grid)

    def _clamped(self, value: str, grid: Grid) -> str:
        first, last = (code * grid.scale for code in grid.storage_range)
        bounds = max(self.bounds[0], first), min(self.bounds[1], last)
        reached = [abs(a - b) <= grid.scale / 2 for a, b in zip(bounds, _ends(grid), strict=True)]
        if self.qnn or self.bounds == UNBOUNDED or not all(reached):
            return self.quantize(value, grid)
        if self.bounds == (0, math.inf):
            return self.quantize_linear(self.op("Relu", value), grid)
        # ReLU6 is known by its limits, so they stay even where the grid ends earlier.
        low, high = (b if math.isfinite(b) else e for b, e in zip(self.bounds, bounds, strict=True))
        return self.quantize_linear(self.clip(value, low, high), grid)

    def weight(self, weight: IntegerWeight, axis: int = 0) -> str:
        fmt = weight.format
        unsigned = "u" * (fmt.scheme == "asymmetric")
        dtype = np.dtype(f"{unsigned}int{fmt.storage_bits}")
        values = (weight.codes + weight.zero_point).cpu().numpy().astype(dtype)
        if fmt.bits == 4 and self._packs and len(weight.scale) > 1:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
        key = repr((weight.name, values.shape))
        stored = self.once(key, lambda: self.constant(values, dtype, weight.name))
        along = axis if len(weight.scale) > 1 else None
        self.parameters[stored] = Encoded(weight.scale.tolist(), weight.zero_point, fmt, along)
        zero_point = np.asarray(weight.zero_point, dtype)
        return self.dequantize_channels(stored, weight.scale, zero_point, weight.name, axis)

    def bias(self, encodings: Encodings) -> str:
        weight, codes, shift = encodings.weight, encodings.bias, encodings.bias_shift
        assert weight is not None and codes is not None
        scale = weight.scale * encodings.inputs[0].scale
        dtype = np.dtype("int32" if shift is None else "int8")
        if shift is not None:
            codes, scale = codes >> shift, scale * 2**shift
        stored = self.constant(codes, dtype, f"{self.scope}.bias")
        fmt = Format(8 * dtype.itemsize, "symmetric", len(scale) > 1)
        self.parameters[stored] = Encoded(scale.tolist(), 0, fmt, 0 if len(scale) > 1 else None)
        return self.dequantize_channels(stored, scale, np.zeros((), dtype), stored)


def _ends(grid: Grid) -> Bounds:
    return grid.low * grid.scale, grid.high * grid.scale
