"""What each operation's ONNX form is written with: nodes, constants and the program's values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx import opsets
from bittrue.ir.program import Program
from bittrue.ir.types import Grid, QType, Weight
from bittrue.ir.values import AtenCall, Shaped, Value, as_pairs, refs_in


def numpy_type(dtype: torch.dtype | None) -> np.dtype:
    """Every float is exported as float32, and a complex number as two."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return np.dtype(np.float32)
    return torch.empty(0, dtype=dtype).numpy().dtype


def onnx_type(dtype: torch.dtype | None) -> ir.DataType:
    return ir.DataType.from_numpy(numpy_type(dtype))


def _claim(name: str, taken: dict[str, int]) -> str:
    candidate = name
    while candidate in taken:
        taken[name] += 1
        candidate = f"{name}_{taken[name]}"
    taken[candidate] = 0
    return candidate


class Writer:
    """New nodes and tensors are named after `scope`, the layer that they belong to."""

    standard = False  # whether a vendor's compiler is to read the file

    def __init__(self, program: Program, opset: int) -> None:
        self.program, self.opset, self.scope = program, opset, ""
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self.domains: dict[str, int] = {}  # and their versions, of nodes that pass through
        self.values: dict[Value, Any] = {}
        # A DQ node is written for each reader, so a Dequantize only notes its codes here.
        self.dequantized: dict[Value, Value] = {}
        # How the current operation reads codes: as they are, or dequantized behind a barrier.
        self.on_codes = self.shielded = False
        self.activations: dict[ir.Value, Grid] = {}  # by the float tensor that is quantized
        self.parameters: dict[ir.Value, tuple[QType, int]] = {}  # with the axis of their scales
        self.blocks: dict[ir.Value, tuple[Weight, int]] = {}  # the same, by their packed codes
        self._brief = False  # inside a loop, where long names would rival a small model's weights
        self._depth = 0  # of subgraphs
        self._shared: dict[Any, Any] = {}
        self._tensors: dict[str, int] = {}
        self._node_names: dict[str, int] = {}

    def tensor_name(self, name: str) -> str:
        return _claim("t" if self._brief and "/" in name else name, self._tensors)

    def node(
        self, kind: str, inputs: Sequence[Any], count: int, label: str = "", /, **attributes: Any
    ) -> list[ir.Value]:
        """Add a node with `count` outputs. `label` is its name, if not the usual one."""
        if self.opset < opsets.EXPANDED_BEFORE.get(kind, 0):
            number = partial(self.constant, dtype=np.float32)
            return [opsets.expanded(kind, inputs[0], attributes, self.op, number)]
        usual = f"{self.scope}/{kind}"
        outputs = [ir.Value(name=self.tensor_name(usual)) for _ in range(count)]
        name = _claim(label or usual, self._node_names)
        self.nodes.append(ir.node(kind, inputs, attributes, outputs=outputs, name=name))
        opsets.adapt(self.nodes[-1], self.opset)
        return outputs

    def op(self, kind: str, *inputs: Any, main: bool = False, **attributes: Any) -> ir.Value:
        """Add a node with one output. The `main` node of a layer bears the layer's own name."""
        return self.node(kind, inputs, 1, self.scope * main, **attributes)[0]

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> ir.Value:
        if isinstance(value, torch.Tensor):
            value = np.from_dlpack(as_pairs(value.detach().cpu()))  # which pins no storage
        name, array = self.tensor_name(name or f"{self.scope}/constant"), np.asarray(value, dtype)
        self.initializers.append(ir.Value(name=name, const_value=ir.Tensor(array, name=name)))
        return self.initializers[-1]

    def shared_constant(self, array: np.ndarray) -> ir.Value:
        key = array.dtype, array.shape, array.tobytes()
        return self.once(key, lambda: self.constant(array))

    def once(self, key: Any, add: Callable[[], Any]) -> Any:
        """What all layers share."""
        if key not in self._shared:
            self._shared[key] = add()
        return self._shared[key]

    @contextmanager
    def subgraph(self, brief: bool = False, shares: bool = True) -> Iterator[list[ir.Node]]:
        """Unless it `shares`, nothing that is made `once` inside is used again outside."""
        outer, self.nodes, self._brief = (self.nodes, self._brief), [], brief
        shared, self._shared = self._shared, self._shared if shares else dict(self._shared)
        self._depth += 1
        yield self.nodes
        self._depth -= 1
        (self.nodes, self._brief), self._shared = outer, shared

    def stored(self, value: Value) -> Any:
        """The value as the file holds it, which for a dequantized one is codes."""
        if value.is_constant and value not in self.values:
            data, dtype = value.data, self.type_of(value)
            if grid := value.type:
                data, dtype = data.int() + grid.stored_zero, grid.dtype
            self.values[value] = self.constant(data, dtype, value.name)
        return self.values[self.dequantized.get(value, value)]

    def read(self, argument: Any, dtype: torch.dtype | None = None) -> Any:
        """The ONNX value of a call's argument, cast to `dtype` if one is given."""
        if not isinstance(argument, Value):
            return self.constant(argument, numpy_type(dtype))
        value = self.stored(argument)
        if argument.type and self.on_codes:
            return value
        if grid := self.dequantized.get(argument, argument).type:
            value = self.dequantize(value, grid)
            value = self.barrier(value) if self.shielded else value
        if dtype is not None and numpy_type(dtype) != self.type_of(argument):
            value = self.cast(value, dtype)
        return value

    def cast(self, value: ir.Value, dtype: torch.dtype | None) -> ir.Value:
        return self.op("Cast", value, to=onnx_type(dtype))

    def type_of(self, value: Shaped) -> np.dtype:
        if self.on_codes and isinstance(value, Value) and value.type:
            return value.type.dtype
        if value.dtype is None:
            return np.dtype({bool: np.bool_, int: np.int64}.get(type(value.example), np.float32))
        return numpy_type(value.dtype)

    def ints(self, values: Sequence[Any]) -> ir.Value:
        """An int64 vector of numbers, the program's sizes, and ONNX vectors."""
        if all(isinstance(value, int) for value in values):
            return self.shared_constant(np.asarray(list(values), np.int64))
        parts = [
            self.op("Reshape", self.read(value, torch.int64), self.ints([1]))
            if isinstance(value, Value)
            else value
            if isinstance(value, ir.Value)
            else self.ints([value])
            for value in values
        ]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def shape_of(self, value: Value, start: int, end: int) -> ir.Value:
        return self.op("Shape", self.stored(value), start=start, end=end)

    def reshape_like(self, value: ir.Value, call: AtenCall) -> ir.Value:
        return self.op("Reshape", value, self.sizes_once(call, partial(self._sizes_of, call)))

    def sizes_once(self, like: Shaped, make: Callable[[], ir.Value]) -> ir.Value:
        """What reshapes a tensor to this shape. Outside a loop, all layers share it."""
        return make() if self._depth else self.once(("sizes", like.shape), make)

    def _sizes_of(self, call: AtenCall) -> ir.Value:
        """Dynamic ones come from the tensors that it reads."""
        known = {size: (x, axis) for x in refs_in(call.args) for axis, size in enumerate(x.sizes)}
        several = sum(isinstance(size, str) for size in call.sizes) > 1
        sizes: list[Any] = []
        for size in call.sizes:
            if isinstance(size, str) and several and size in known:
                x, axis = known[size]
                sizes.append(self.shape_of(x, axis, axis + 1))
            else:
                sizes.append(size if isinstance(size, int) else -1)
        return self.ints(sizes)

    def clip(self, value: ir.Value, low: float, high: float) -> ir.Value:
        return self.op("Clip", value, *(self.constant(end, np.float32) for end in (low, high)))

    def barrier(self, value: ir.Value) -> ir.Value:
        """The same float value, behind a node that the runtime fuses nothing across."""
        return (
            value if self.standard else self.node("Sum", [value], 1, f"{self.scope}/keep_float")[0]
        )

    def _scale_and_zero(self, grid: Grid) -> list[ir.Value]:
        parts = (grid.scale, np.float32, "scale"), (grid.stored_zero, grid.dtype, "zero_point")
        return self.once(
            (grid.scale, grid.stored_zero, grid.dtype),
            lambda: [self.constant(x, dtype, f"{self.scope}/{name}") for x, dtype, name in parts],
        )

    def quantize_linear(self, value: ir.Value, grid: Grid) -> ir.Value:
        """Over the whole range of the grid's storage type."""
        self.activations[value] = grid
        return self.op("QuantizeLinear", value, *self._scale_and_zero(grid))

    def dequantize(self, codes: ir.Value, grid: Grid) -> ir.Value:
        return self.op("DequantizeLinear", codes, *self._scale_and_zero(grid))

    def dequantize_channels(
        self, codes: ir.Value, scale: torch.Tensor, zero_point: Any, name: str, axis: int = 0
    ) -> ir.Value:
        scale = scale.squeeze(0)  # one scale must be a scalar
        inputs = [codes, self.constant(scale, np.float32, f"{name}/scale")]
        if zero_point is not None:  # int32 has none
            zero_points = np.broadcast_to(np.squeeze(zero_point), scale.shape)
            inputs.append(self.constant(zero_points, name=f"{name}/zero_point"))
        return self.op("DequantizeLinear", *inputs, axis=axis if scale.dim() else None)
