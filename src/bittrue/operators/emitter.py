"""The services that operators use to write their ONNX form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics.formats import Format, Grid
from bittrue.operators.approximations import approximation
from bittrue.operators.base import IntegerWeight, operator_for
from bittrue.operators.fallback import Fallback
from bittrue.operators.onnx_graph import OnnxGraph, numpy_type, onnx_type


@dataclass(frozen=True)
class Encoded:
    """How the file quantizes one of its constants."""

    scale: list[float]
    zero_point: int  # nonzero only for the asymmetric scheme
    format: Format
    axis: int | None = None


class Emitter(OnnxGraph):
    """Writes the forms that ONNX Runtime fuses into its integer kernels."""

    standard = False
    _signs = False  # whether symmetric constants are stored signed

    def __init__(
        self,
        graph: Graph,
        constants: Callable[[Any], Any],
        avoid_saturation: bool,
        arithmetic: str,
        portable: bool = False,
    ) -> None:
        super().__init__()
        self.graph, self.constants = graph, constants
        self.reals: dict[str, Any] = {}
        self.codes: dict[str, tuple[str, Grid]] = {}
        self.scales: dict[str, str] = {}  # of each dequantized constant
        self.parameters: dict[str, Encoded] = {}  # by initializer
        self.activations: dict[str, Grid] = {}  # by the float tensor that is quantized
        # How the current step reads its operands.
        self.as_codes: Sequence[str] = ()
        self.dequantized: Sequence[str] = ()
        self.shielded = False
        self._avoid_saturation, self._arithmetic = avoid_saturation, arithmetic
        self._portable = portable
        self.overflowing: list[str] = []  # the layers whose weights Arm64 may get wrong
        self._shared: dict[Any, str] = {}
        self._fallback = Fallback()

    def result(self, node: Node) -> str:
        """The float form of what the device computes for an integer step."""
        found = approximation(node, self.graph, self._arithmetic)
        if found and found.emit:
            return found.emit(self, self.read(node.first))
        return self.corrected(self.translate(node), node)

    def corrected(self, value: str, node: Node) -> str:
        found = approximation(node, self.graph, self._arithmetic)
        if found and found.gain and (gain := found.gain(None)) != 1:
            return self.op("Mul", value, self.constant(gain, np.float32))
        return value

    def applied(self, activation: str, value: str) -> str:
        """A fused activation of `value`, which stands for the node before it."""
        node, scope = self.graph[activation], self.scope
        self.reals[node.first.name], self.scope = value, activation
        value = self.result(node)
        self.scope = scope
        return value

    def translate(self, node: Node) -> Any:
        if 0 in node.sizes and all(isinstance(size, int) for size in node.sizes):
            return self.constant(np.zeros(node.example, self.type_of(node)))  # kernels refuse these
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

    def returned(self, name: str) -> str:
        """The real value of one of the graph's outputs."""
        return self.read(Ref(name))

    def rename(self, old: str, new: str, since: int) -> None:
        """Rename a value that only the nodes from index `since` on know."""
        for node in self.nodes[since:]:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]
        if old in self.activations:
            self.activations[new] = self.activations.pop(old)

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
            return self.codes[node.name][1].dtype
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
        key = grid.scale, grid.stored_zero, grid.dtype
        if (key, "scale") not in self._shared:
            self._shared[key, "scale"] = self.constant(
                grid.scale, np.float32, f"{self.scope}/scale"
            )
            self._shared[key, "zero"] = self.constant(
                grid.stored_zero, grid.dtype, f"{self.scope}/zero_point"
            )
        return self._shared[key, "scale"], self._shared[key, "zero"]

    def quantize_linear(self, value: str, grid: Grid) -> str:
        self.activations[value] = grid
        return self.op("QuantizeLinear", value, *self._parameters(grid))

    def clip(self, value: str, low: float, high: float) -> str:
        return self.op("Clip", value, *(self.constant(end, np.float32) for end in (low, high)))

    def quantize(self, value: str, grid: Grid) -> str:
        if grid.storage_bits == 16 and (grid.low, grid.high) != grid.storage_range:
            value = self.clip(value, grid.low * grid.scale, grid.high * grid.scale)
            return self.quantize_linear(value, grid)
        return self.clamp(self.quantize_linear(value, grid), grid)

    def quantized_constant(self, codes: torch.Tensor, grid: Grid, like: Grid, name: str) -> str:
        """Centred 8-bit codes, stored in the type of the grid `like`, and dequantized."""
        bits = like.storage_bits
        grid = replace(grid, zero_point=2 ** (bits - 1), storage_bits=bits, signed=self._signs)
        stored = self.constant(codes + grid.stored_zero, grid.dtype, name)
        fmt = Format(bits, "symmetric")
        self.parameters[stored] = Encoded([grid.scale], 0, fmt)
        return self.dequantize(stored, grid)

    def clamp(self, codes: str, grid: Grid) -> str:
        """Hold stored codes to a grid that is narrower than their type, or ends at a ReLU."""
        if (grid.low, grid.high) == grid.storage_range:
            return codes
        limits = (self.constant(k + grid.stored_zero, grid.dtype) for k in (grid.low, grid.high))
        return self.op("Clip", codes, *limits)

    def dequantize(self, codes: str, grid: Grid) -> str:
        return self.op("DequantizeLinear", codes, *self._parameters(grid))

    def stored_weight(
        self, weight: IntegerWeight, can_saturate: bool = True, can_overflow: bool = False
    ) -> tuple[str, np.ndarray]:
        """The weight's integers as the kernel takes them, and their zero point."""
        bits, wide = weight.format.bits, weight.format.bits > 8
        zero_point, unsigned = weight.zero_point, weight.format.scheme == "asymmetric"
        if bits == 8 and not unsigned:
            if (can_saturate and self._avoid_saturation) or (can_overflow and self._portable):
                zero_point, unsigned = 128, True
            elif can_overflow:
                self.overflowing.append(self.scope)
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
                name = self._shared[key] = self.constant(stored, name=weight.name)
            axis = 0 if len(weight.scale) > 1 else None
            self.parameters[name] = Encoded(
                weight.scale.tolist(), weight.zero_point, weight.format, axis
            )
        return self._shared[key], np.asarray(zero_point, dtype)

    def real_weight(self, weight: IntegerWeight, layout: Callable[[Any], Any]) -> str:
        """A quantized weight for a float kernel. `layout` arranges it as PyTorch has it."""
        if layout(weight.codes) is weight.codes and not self.standard:
            stored, zero_point = self.stored_weight(weight, can_saturate=False)
            return self.barrier(
                self.dequantize_channels(stored, weight.scale, zero_point, weight.name)
            )
        name = self.constant(layout(weight.real), np.float32, weight.name)
        axis = int(layout(weight.codes) is not weight.codes) if len(weight.scale) > 1 else None
        self.parameters[name] = Encoded(
            weight.scale.tolist(), weight.zero_point, weight.format, axis
        )
        return name

    def dequantize_channels(
        self, codes: str, scale: torch.Tensor, zero_point: Any, name: str, axis: int = 0
    ) -> str:
        scale = scale.squeeze(0)  # one scale must be a scalar
        inputs = [codes, self.constant(scale, np.float32, f"{name}/scale")]
        if zero_point is not None:  # int32 has none
            zero_points = np.broadcast_to(np.squeeze(zero_point), scale.shape)
            inputs.append(self.constant(zero_points, name=f"{name}/zero_point"))
        real = self.op("DequantizeLinear", *inputs, axis=axis if scale.dim() else None)
        self.scales[real] = inputs[1]
        return real
