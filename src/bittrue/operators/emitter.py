"""The services that operators use to write their ONNX form."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics.formats import Grid
from bittrue.operators.base import IntegerWeight, operator_for
from bittrue.operators.fallback import Fallback
from bittrue.operators.onnx_graph import OnnxGraph, numpy_type, onnx_type


def storage_type(grid: Grid) -> type[np.unsignedinteger]:
    return np.uint8 if grid.storage_bits == 8 else np.uint16


class Emitter(OnnxGraph):
    def __init__(
        self, graph: Graph, constants: Callable[[Any], Any], avoid_saturation: bool
    ) -> None:
        super().__init__()
        self.graph, self.constants = graph, constants
        self.reals: dict[str, Any] = {}
        self.codes: dict[str, tuple[str, Grid]] = {}
        # How the current step reads its operands.
        self.as_codes: Sequence[str] = ()
        self.dequantized: Sequence[str] = ()
        self.shielded = False
        self._avoid_saturation = avoid_saturation
        self._shared: dict[Any, str] = {}
        self._fallback = Fallback()

    def translate(self, node: Node) -> Any:
        value = operator_for(node).emit(self, node)
        return self._fallback.emit(self, node) if value is None else value

    def read(self, argument: Any, dtype: torch.dtype | None = None) -> Any:
        """The ONNX value of an argument, cast to `dtype` if one is given."""
        if not isinstance(argument, Ref):
            return self.constant(argument, numpy_type(dtype))
        name, node = argument.name, self.graph[argument]
        if name in self.as_codes:
            return self.codes[name][0]
        if name in self.graph.constants and name not in self.reals:
            self.reals[name] = self.constant(self.constants(argument), self.type_of(node), name)
        if name in self.dequantized or name not in self.reals:
            value = self.dequantize(*self.codes[name])
            if self.shielded:  # the runtime would quantize a float op between DQ and Q
                value = self.barrier(value)
        else:
            value = self.reals[name]
        if dtype is not None and numpy_type(dtype) != self.type_of(node):
            value = self.op("Cast", value, to=onnx_type(dtype))
        return value

    def once(self, key: str, add: Callable[[], str]) -> str:
        """A value that all layers share."""
        if key not in self._shared:
            self._shared[key] = add()
        return self._shared[key]

    def barrier(self, value: str) -> str:
        """The same float value, behind a node that the runtime fuses nothing across."""
        value = self.op("Sum", value)
        self.nodes[-1].name = self.node_name(f"{self.scope}/keep_float")
        return value

    def type_of(self, node: Node) -> np.dtype:
        if node.name in self.as_codes:
            return np.dtype(storage_type(self.codes[node.name][1]))
        if node.dtype is None:
            return np.dtype({bool: np.bool_, int: np.int64}.get(type(node.example), np.float32))
        return numpy_type(node.dtype)

    def ints(self, values: Sequence[Any]) -> str:
        """An int64 vector of numbers, size nodes, and ONNX vectors given by name."""
        if all(isinstance(value, int) for value in values):
            return self.constant(list(values), np.int64)
        parts = [
            self.op("Reshape", self.read(value, torch.int64), self.ints([1]))
            if isinstance(value, Ref)
            else value
            if isinstance(value, str)
            else self.ints([value])
            for value in values
        ]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def shape_of(self, ref: Ref, start: int, end: int) -> str:
        value = self.reals[ref.name] if ref.name in self.reals else self.codes[ref.name][0]
        return self.op("Shape", value, start=start, end=end)

    def reshape_like(self, value: str, node: Node) -> str:
        """Reshape to the node's shape, taking dynamic sizes from the tensors that it reads."""
        known = {
            size: (Ref(name), axis)
            for name in node.inputs
            for axis, size in enumerate(self.graph[name].sizes)
            if isinstance(size, str)
        }
        dynamic = [size for size in node.sizes if isinstance(size, str)]
        sizes: list[Any] = []
        for size in node.sizes:
            if isinstance(size, str) and len(dynamic) > 1 and size in known:
                ref, axis = known[size]
                sizes.append(self.shape_of(ref, axis, axis + 1))
            else:
                sizes.append(size if isinstance(size, int) else -1)
        return self.op("Reshape", value, self.ints(sizes))

    def _parameters(self, grid: Grid) -> tuple[str, str]:
        key = grid.scale, grid.zero_point, grid.storage_bits
        if (key, "scale") not in self._shared:
            self._shared[key, "scale"] = self.constant(
                grid.scale, np.float32, f"{self.scope}/scale"
            )
            self._shared[key, "zero"] = self.constant(
                grid.zero_point, storage_type(grid), f"{self.scope}/zero_point"
            )
        return self._shared[key, "scale"], self._shared[key, "zero"]

    def quantize(self, value: str, grid: Grid) -> str:
        if grid.storage_bits == 16 and (grid.low, grid.high) != grid.storage_range:
            limits = (
                self.constant(code * grid.scale, np.float32) for code in (grid.low, grid.high)
            )
            return self.op(
                "QuantizeLinear", self.op("Clip", value, *limits), *self._parameters(grid)
            )
        return self.clamp(self.op("QuantizeLinear", value, *self._parameters(grid)), grid)

    def clamp(self, codes: str, grid: Grid) -> str:
        """Hold stored codes to a grid that is narrower than their type, or ends at a ReLU."""
        if (grid.low, grid.high) == grid.storage_range:
            return codes
        limits = (
            self.constant(k + grid.zero_point, storage_type(grid)) for k in (grid.low, grid.high)
        )
        return self.op("Clip", codes, *limits)

    def dequantize(self, codes: str, grid: Grid) -> str:
        return self.op("DequantizeLinear", codes, *self._parameters(grid))

    def stored_weight(
        self, weight: IntegerWeight, can_saturate: bool = True
    ) -> tuple[str, np.ndarray]:
        """The weight's integers as the kernel takes them, and their zero point."""
        bits, wide = weight.format.bits, weight.format.bits > 8
        zero_point, unsigned = weight.zero_point, weight.format.scheme == "asymmetric"
        if bits == 8 and can_saturate and self._avoid_saturation and not unsigned:
            zero_point, unsigned = 128, True
        dtype = np.dtype(f"{'u' * unsigned}int{16 if wide else 8}")
        key = weight.name, dtype, weight.codes.shape
        if key not in self._shared:
            stored = (weight.codes + zero_point).cpu().numpy().astype(dtype)
            if bits <= 4:
                # Kernels take 8 bits. The runtime folds this Cast when it loads the file.
                packed = onnx.TensorProto.UINT4 if unsigned else onnx.TensorProto.INT4
                name = self.constant(
                    stored, onnx.helper.tensor_dtype_to_np_dtype(packed), weight.name
                )
                self._shared[key] = self.op(
                    "Cast", name, to=onnx.helper.np_dtype_to_tensor_dtype(dtype)
                )
            else:
                self._shared[key] = self.constant(stored, name=weight.name)
        return self._shared[key], np.asarray(zero_point, dtype)

    def dequantize_channels(
        self, codes: str, scale: torch.Tensor, zero_point: Any, name: str, axis: int = 0
    ) -> str:
        scale = scale.squeeze(0)  # one scale must be a scalar
        inputs = [codes, self.constant(scale, np.float32, f"{name}/scale")]
        if zero_point is not None:  # int32 has none
            zero_points = np.broadcast_to(zero_point, scale.shape)
            inputs.append(self.constant(zero_points, name=f"{name}/zero_point"))
        return self.op("DequantizeLinear", *inputs, axis=axis if scale.dim() else None)
