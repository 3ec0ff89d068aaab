"""The steps of `ir.exact`, as ONNX nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from bittrue.backends.onnx.writer import Writer
from bittrue.ir import exact, ops
from bittrue.ir.types import Grid
from bittrue.ir.values import Value, map_refs
from bittrue.numerics.formats import EXACT_SUM
from bittrue.numerics.hadamard_rotation import signs

_MOST_ROWS, _FEWEST_TERMS = 48, 32
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True)
class Traced:
    """Stands in for a tensor. A step that was written before is not written again."""

    e: Writer
    value: ir.Value
    dtype: np.dtype

    def node(self, kind: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> "Traced":
        """Of these inputs, where a number or a tensor takes this one's type."""
        values = [x if x is None or isinstance(x, ir.Value) else self._read(x) for x in inputs]
        key = kind, *values, *attributes.items()
        value = self.e.once(key, lambda: self.e.op(kind, *values, **attributes))
        return Traced(self.e, value, np.dtype(dtype or self.dtype))

    def _read(self, x: Any) -> ir.Value:
        if isinstance(x, Traced):
            return x.value
        array = np.asarray(x.detach().cpu() if isinstance(x, Tensor) else x, self.dtype)
        return self.e.shared_constant(array)

    def __add__(self, other: Any) -> "Traced":
        return self.node("Add", self, other)

    def __sub__(self, other: Any) -> "Traced":
        return self.node("Sub", self, other)

    def __mul__(self, other: Any) -> "Traced":
        return self.node("Mul", self, other)

    __rmul__ = __mul__

    def __matmul__(self, other: Any) -> "Traced":
        return self.node("MatMul", self, other)

    def __gt__(self, other: Any) -> "Traced":
        return self.node("Greater", self, other, dtype=np.bool_)

    def to(self, dtype: Any) -> "Traced":
        if np.dtype(dtype) == self.dtype:
            return self
        return self.node("Cast", self, dtype=dtype, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def float(self) -> "Traced":
        return self.to(_SINGLE)

    def double(self) -> "Traced":
        return self.to(_DOUBLE)

    def abs(self) -> "Traced":
        return self.node("Abs", self)

    def round(self) -> "Traced":
        return self.node("Round", self)

    def clamp(self, min: Any, max: Any = None) -> "Traced":
        return self.node("Clip", self, min, max)

    def amax(self, axes: Sequence[int], keepdim: bool) -> "Traced":
        return self.node("ReduceMax", self, self.e.ints(axes), keepdims=int(keepdim))

    def sum(self, axes: Sequence[int], keepdim: bool) -> "Traced":
        return self.node("ReduceSum", self, self.e.ints(axes), keepdims=int(keepdim))

    def squeeze(self, axes: Sequence[int]) -> "Traced":
        return self.node("Squeeze", self, self.e.ints(axes))

    def reshape(self, shape: Sequence[int]) -> "Traced":
        return self.node("Reshape", self, self.e.ints(shape))

    def sizes(self) -> "Traced":
        return self.node("Shape", self, dtype=np.int64)

    def quantized(self, grid: Grid) -> "Traced":
        """The stored codes, over the whole range of their type."""
        zero = self.e.shared_constant(np.asarray(grid.zero_point, grid.dtype))
        return self.node("QuantizeLinear", self, grid.scale, zero, dtype=grid.dtype)


def turned(x: Traced, like: Value, size: int) -> Traced:
    """`hadamard_rotation.summed`, of a tensor that has the shape of `like`."""
    leading, width = [0] * (like.rank - 1), int(like.sizes[-1])
    return (x.reshape([*leading, width // size, size]) @ signs(size)).reshape([*leading, width])


class NodeSteps:
    def __init__(self, source: Value) -> None:
        self._source = source  # the call's first tensor

    def quotient(self, a: Any, b: Any) -> Traced:
        return (a if isinstance(a, Traced) else b).node("Div", a, b)

    def root(self, x: Traced) -> Traced:
        return x.node("Sqrt", x)

    def look_up(self, table: Tensor, x: Traced, grid: Grid) -> Traced:
        codes = x.quantized(grid).to(np.int32)
        if (grid.low, grid.high) != grid.storage_range:
            codes = codes.clamp(None, len(table) - 1)
        entries = Traced(x.e, x.e.shared_constant(table.cpu().numpy()), x.dtype)
        return self.gathered(entries, len(table), codes, x)

    def gathered(self, table: Traced, length: int, places: Traced, like: Traced) -> Traced:
        """Gather would take ten times as long. The runtime's threads share out the rows."""
        fixed = math.prod(size for size in self._source.sizes if isinstance(size, int))
        rows = math.gcd(fixed, _MOST_ROWS)
        tables = table.node("Expand", table, table.e.ints([rows, length]))
        found = table.node("GatherElements", tables, places.reshape([rows, -1]), axis=1)
        return self.viewed(found, like)

    def whole_sum(self, x: Traced, axis: int, most: int) -> Traced:
        e, length, longest = x.e, self._source.sizes[axis], EXACT_SUM // most
        if isinstance(length, int) and length > longest >= _FEWEST_TERMS and self._is_last(axis):
            # In parts that float32 holds, which is five times as fast.
            each = max(n for n in range(1, longest + 1) if not length % n)
            if each >= _FEWEST_TERMS:
                parts = x.reshape([*[0] * (self._source.rank - 1), length // each, each])
                return parts.sum([-1], keepdim=False).double().sum([-1], keepdim=True).float()
        if isinstance(length, int) or not longest:
            fits = isinstance(length, int) and length <= longest
            return (x if fits else x.double()).sum([axis], keepdim=True).float()
        # Both branches give the same sum, and float32 is five times as fast.
        branches: dict[str, Any] = {}
        for name, dtype in ("then_branch", _SINGLE), ("else_branch", _DOUBLE):
            with e.subgraph() as nodes:
                terms = (
                    x.value if dtype == _SINGLE else e.op("Cast", x.value, to=ir.DataType.DOUBLE)
                )
                total = e.cast(e.op("ReduceSum", terms, e.ints([axis])), torch.float32)
            total.type = ir.TensorType(ir.DataType.FLOAT)
            branches[name] = ir.Graph([], [total], nodes=nodes, name=name)
        size = self._sizes(x).node("Gather", self._sizes(x), [axis])
        short = size.node("LessOrEqual", size, longest, dtype=np.bool_)
        return Traced(e, e.op("If", short.value, **branches), _SINGLE)

    def _is_last(self, axis: int) -> bool:
        return axis in (-1, self._source.rank - 1)

    def _sizes(self, x: Traced) -> Traced:
        """Of a tensor that has the shape of the call's first one."""
        return x.e.once(("shape", self._source.shape), x.sizes)

    def count(self, x: Traced, axes: Sequence[int]) -> Traced:
        sizes = x.sizes()
        chosen = sizes.node("Gather", sizes, list(axes))
        return chosen.node("ReduceProd", chosen, keepdims=0).double()

    def viewed(self, x: Traced, like: Any, groups: int | None = None) -> Traced:
        return x.reshape([0, groups, -1]) if groups else x.node("Reshape", x, self._sizes(like))


def written(e: Writer, op: ops.Exact) -> ir.Value:
    """The float result. Parameters stay tensors, so that their own steps are taken here."""

    def read(x: Value) -> Any:
        if x.is_constant and (x.shape is None or x in parameters):
            return x.data
        return Traced(e, e.read(x), e.type_of(x))

    parameters = [op.call.args.get(key) for key in ("weight", "bias") if "norm" in op.call.op]
    with torch.no_grad():
        args = map_refs(op.call.args, read)
        return exact.FORMULAS[op.call.op](
            NodeSteps(op.call.first), op.call, args, op.index_bits
        ).value
