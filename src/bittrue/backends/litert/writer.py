"""Building a LiteRT graph, whose images have their channels last.

Each tensor is kept in whatever order its operator gave it, and is transposed only for a reader that
needs another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from bittrue.errors import Unwritable
from bittrue.ir.layout import Laid, Order, plain
from bittrue.ir.types import Grid
from bittrue.ir.values import Value
from bittrue.targets import Target
from bittrue.targets.arithmetic.litert import stored_offset

MOST_JOINED = 10  # inputs of one CONCATENATION, on tflite-micro


@dataclass(eq=False)
class Tensor:
    name: str
    shape: list[int]
    type: str
    scales: list[float] = field(default_factory=list)
    zero_point: int = 0
    axis: int = 0  # which the scales run along
    data: np.ndarray | None = None
    maker: "Operator | None" = None
    packs: bool = False  # its codes have 4 bits, and are stored two to a byte

    @property
    def numbers(self) -> list[Any]:
        assert self.data is not None
        return self.data.tolist()

    @property
    def stored_type(self) -> str:
        return "INT4" if self.packs else self.type

    @property
    def stored_bytes(self) -> bytes:
        assert self.data is not None
        if not self.packs:
            return self.data.tobytes()
        halves = np.append(self.data.view(np.uint8), np.zeros(self.data.size % 2, np.uint8)) & 15
        return (halves[::2] | halves[1::2] << 4).tobytes()


def numbers(values: Any) -> Tensor:
    data = np.asarray(values, np.int32)
    return Tensor("", list(data.shape), "INT32", data=data)


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list[Tensor]
    output: Tensor
    options: dict[str, Any]  # by the names in the schema

    @property
    def outputs(self) -> list[Tensor]:
        return [self.output]


@dataclass(frozen=True)
class Subgraph:
    operators: list[Operator]
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def makers(self) -> dict[Tensor, Operator]:
        return {y: op for op in self.operators for y in op.outputs}


@dataclass(eq=False)
class Loop(Operator):
    results: list[Tensor]  # one for each input
    test: Subgraph
    body: Subgraph

    @property
    def outputs(self) -> list[Tensor]:
        return self.results


def needed_for(outputs: Sequence[Tensor], operators: Sequence[Operator]) -> list[Operator]:
    """The operators that these depend on, in their own order as far as that can run."""
    makers = {y: op for op in operators for y in op.outputs}
    needed, pending = set[Operator](), list(outputs)
    while pending:
        if (op := makers.get(pending.pop())) and op not in needed:
            needed.add(op)
            pending += op.inputs
    done: dict[Operator, None] = {}
    waiting = [op for op in reversed(operators) if op in needed]
    while waiting:
        earlier = [makers[x] for x in waiting[-1].inputs if x in makers and makers[x] not in done]
        if not earlier:
            done[waiting.pop()] = None
        waiting += earlier
    return list(done)


@dataclass(frozen=True)
class Held(Laid):
    tensor: Tensor
    grid: Grid | None
    source: "Held | None" = None  # what it is the reshaping of


def type_of(grid: Grid | None, dtype: torch.dtype | None = torch.float32) -> str:
    if grid is not None:
        return f"INT{grid.storage_bits}"
    if dtype is None or dtype.is_complex:
        raise Unwritable(f"a value of the type {dtype}")
    return "FLOAT32" if dtype.is_floating_point else str(dtype).removeprefix("torch.").upper()


def _tensor(
    name: str, shape: Sequence[int], grid: Grid | None, dtype: Any = torch.float32
) -> Tensor:
    if 0 in shape:
        raise Unwritable("an empty tensor")
    scaled = ([grid.scale], stored_offset(grid)) if grid else ([], 0)
    return Tensor(name, list(shape), type_of(grid, dtype), *scaled)


_SAME: Any = object()


@dataclass
class Writer:
    target: Target
    operators: list[Operator] = field(default_factory=list)
    values: dict[str, Held] = field(default_factory=dict)
    scope: str = ""  # the layer that is being written
    _moved: dict[tuple[Tensor, Order], Tensor] = field(default_factory=dict)

    def input(self, value: Value, order: Order, grid: Grid | None) -> Held:
        shape = Laid(value.example, order).stored_shape
        return Held(value.example, order, _tensor(value.name, shape, grid, value.dtype), grid)

    def op(
        self,
        kind: str,
        inputs: Sequence[Held | Tensor],
        shape: Sequence[int] | None = None,
        order: Order | None = None,
        grid: Grid | None = _SAME,
        **options: Any,
    ) -> Held:
        """The shape, the order and the grid default to those of the first held input."""
        like = next(x for x in inputs if isinstance(x, Held))
        laid = Laid(
            like.shape if shape is None else tuple(shape), like.order if order is None else order
        )
        result = _tensor(self.scope, laid.stored_shape, like.grid if grid is _SAME else grid)
        result.type = like.tensor.type if grid is _SAME else result.type
        read = [x.tensor if isinstance(x, Held) else x for x in inputs]
        result.maker = Operator(kind, read, result, options)
        self.operators.append(result.maker)
        return Held(laid.shape, laid.order, result, like.grid if grid is _SAME else grid)

    numbers = staticmethod(numbers)

    def constant(self, data: Any, order: Order | None = None, grid: Grid | None = None) -> Held:
        """Real values, or with a `grid` its centred codes."""
        data = torch.as_tensor(data).detach().cpu()
        laid = Laid(tuple(data.shape), order or plain(data.dim()))
        tensor = _tensor("", laid.stored_shape, grid, data.dtype)
        stored = data.permute(laid.order)
        stored = stored.int() + stored_offset(grid) if grid else stored
        stored = stored.float() if stored.is_floating_point() else stored
        tensor.data = stored.numpy().astype(tensor.type.lower())
        return Held(laid.shape, laid.order, tensor, grid)

    def filled(self, like: Held, number: float) -> Held:
        """One real value or code, which broadcasts against `like`."""
        return self.constant(
            torch.full((1,) * len(like.shape), float(number)), like.order, like.grid
        )

    def read(self, value: Value, order: Order | None = None) -> Held:
        if value.is_constant:
            return self.constant(value.data, order, value.type)
        x = self.values[value.name]
        return x if order is None else self.arranged(x, order)

    def arranged(self, x: Held, order: Order) -> Held:
        """The same tensor, stored in another order."""
        if x.lies_as(order):
            return self.recut(x, x.shape, order)
        if x.tensor.data is not None:
            data = x.tensor.data.transpose(tuple(map(x.axis, order)))
            tensor = replace(x.tensor, shape=list(data.shape), data=data)
            return replace(x, order=order, tensor=tensor, source=None)
        if (key := (x.tensor, tuple(map(x.axis, order)))) not in self._moved:
            self._moved[key] = self.op("TRANSPOSE", [x, self.numbers(key[1])], None, order).tensor
        return replace(x, order=order, tensor=self._moved[key], source=None)

    def recut(self, x: Held, shape: Sequence[int], order: Order, anew: bool = False) -> Held:
        """The same stored numbers as a tensor of another shape."""
        y = Held(tuple(shape), order, x.tensor, x.grid)
        while not anew and y.tensor.shape != y.stored_shape and _is_reshaped(y.tensor):
            y = replace(y, tensor=y.tensor.maker.inputs[0])  # type: ignore[union-attr]
        if y.tensor.shape == y.stored_shape and not anew:
            return y
        if y.tensor.data is not None and not anew:
            data = y.tensor.data.reshape(y.stored_shape)
            return replace(y, tensor=replace(y.tensor, shape=list(y.stored_shape), data=data))
        return self.op("RESHAPE", [y, self.numbers(y.stored_shape)])

    def reshaped(self, x: Held, shape: Sequence[int]) -> Held:
        """As PyTorch reshapes."""
        if tuple(shape) == x.shape:
            return x
        if (order := x.order_as(shape)) is not None:
            return replace(self.recut(x, shape, order), source=x.source)
        return replace(self.reshaped(self.arranged(x, x.order_for(shape)), shape), source=x)


def _is_reshaped(tensor: Tensor) -> bool:
    return tensor.maker is not None and tensor.maker.kind == "RESHAPE"
