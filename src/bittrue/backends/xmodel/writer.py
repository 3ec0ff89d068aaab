"""Building an XIR graph, whose images have their channels last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bittrue.errors import Unwritable
from bittrue.ir.layout import NHWC, Laid, Order, plain
from bittrue.ir.values import Value


@dataclass(frozen=True)
class Held(Laid):
    """An operator's result."""

    op: str
    position: int | None = None  # set if it comes from a `fix`
    image: "Held | None" = None  # what it is the flattening of


@dataclass
class Node:
    kind: str
    layer: str
    shape: list[int]
    arguments: dict[str, list[str]]
    attributes: dict[str, Any]


@dataclass
class Writer:
    nodes: dict[str, Node] = field(default_factory=dict)
    values: dict[str, Held] = field(default_factory=dict)
    scope: str = ""  # the layer that is being written
    _moved: dict[tuple[str, Order], Held] = field(default_factory=dict)

    def op(
        self,
        kind: str,
        inputs: Sequence[Held],
        shape: Sequence[int] | None = None,
        order: Order | None = None,
        *,
        name: str = "",
        arguments: Mapping[str, Held | None] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> Held:
        """The shape and the order default to those of the first input."""
        name = self.unused(name or f"{self.scope}/{kind}")
        shape = inputs[0].shape if shape is None else tuple(shape)
        result = Held(shape, inputs[0].order if order is None else order, name)
        if 0 in shape:
            raise Unwritable("an empty tensor")
        read = {key: [x.op] for key, x in (arguments or {}).items() if x}
        read |= {"input": [x.op for x in inputs]} if inputs else {}
        self.nodes[name] = Node(kind, self.scope, result.stored_shape, read, dict(attributes or {}))
        return result

    def unused(self, name: str) -> str:
        found, count = name, 1
        while found in self.nodes:
            found, count = f"{name}_{count}", count + 1
        return found

    def data(self, value: Value) -> Held:
        if not value.is_float:
            raise Unwritable(f"an input of {value.dtype}")
        order = NHWC if value.rank == 4 else plain(value.rank)
        x = self.op("data", [], value.example, order, name=value.name)
        self.nodes[x.op].attributes = {"shape": x.stored_shape, "data_type": "FLOAT32"}
        return x

    def constant(
        self, data: Any, name: str = "", order: Order | None = None, whole: bool = False
    ) -> Held:
        """Float32 numbers, or int32 ones if they are to be `whole`."""
        data = torch.as_tensor(data).detach().to("cpu", torch.int32 if whole else torch.float32)
        order = order or plain(data.dim())
        x = self.op("const", [], data.shape, order, name=name and f"{self.scope}.{name}")
        self.nodes[x.op].attributes = {
            "shape": x.stored_shape,
            "data_type": "INT32" if whole else "FLOAT32",
            "data": data.permute(order).numpy().tobytes(),
        }
        return x

    def fix(self, x: Held, position: int | None, name: str = "") -> Held:
        """Round to 8 bits at this position, if there is one."""
        if position is None or (x.position == position and not name):
            return x
        rules = {"fix_point": position, "bit_width": 8, "if_signed": True}
        attributes = rules | {"round_mode": "DPU_ROUND"}
        fixed = self.op("fix", [x], name=name or f"{x.op}_fix", attributes=attributes)
        return replace(fixed, position=position)

    def read(self, value: Value, order: Order | None = None) -> Held:
        if value.is_constant:
            return self.constant(value.data, order=order)
        x = self.values[value.name]
        return x if order is None else self.arranged(x, order)

    def arranged(self, x: Held, order: Order) -> Held:
        """The same tensor, stored in another order."""
        moved = replace(x, order=order)
        if x.lies_as(order):
            return self.recut(x, x.shape, order)
        if (key := (x.op, tuple(map(x.axis, order)))) not in self._moved:
            y = self.op("transpose", [x], None, order, attributes={"order": list(key[1])})
            self._moved[key] = self.fix(y, x.position)
        return replace(moved, op=self._moved[key].op)

    def recut(self, x: Held, shape: Sequence[int], order: Order, anew: bool = False) -> Held:
        """The same stored numbers as a tensor of another shape."""
        y = Held(tuple(shape), order, x.op, x.position)
        if y.stored_shape == x.stored_shape and not anew:
            return y
        y = self.op("reshape", [x], shape, order, attributes={"shape": y.stored_shape})
        return self.fix(y, x.position)

    def reshaped(self, x: Held, shape: Sequence[int]) -> Held:
        """As PyTorch reshapes. Axes of size 1 come and go without a transpose."""
        old, new = ([a for a, n in enumerate(sizes) if n > 1] for sizes in (x.shape, shape))
        kept = [new[old.index(a)] for a in x.order if a in old] if len(old) == len(new) else []
        if [x.shape[a] for a in old] == [shape[a] for a in new] and kept != new:
            is_image = len(shape) == 4 and [a for a in NHWC if a in new] == kept
            ones = [a for a in range(len(shape)) if a not in new]
            return self.recut(x, shape, NHWC if is_image else (*ones, *kept))
        if kept != new or x.order != NHWC:
            x = self.arranged(x, plain(len(x.shape)))
        return self.recut(x, shape, plain(len(shape)))
