"""RNN, LSTM and GRU. docs/recurrent.md gives the arithmetic of a time step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from bittrue.capture.graph import Graph, Node
from bittrue.capture.recurrence import RECUR, Cell, Function
from bittrue.numerics.formats import Grid
from bittrue.operators.base import REGISTRY, Encodings, Operator, Role
from bittrue.operators.emitter import Emitter

# Libraries differ in the last bit of sigmoid, and a recurrence would feed that back. So gates
# come from a table with this many entries per unit, over this many on each side of zero.
_PER_UNIT, _REACH = 256, 12 * 256


@cache
def _rises() -> Tensor:
    """How much sigmoid grows, in 65536ths, from each entry at or above zero to the next."""
    x = torch.arange(_REACH + 1, dtype=torch.float64) / _PER_UNIT
    return (x.sigmoid() * 2**16).round().diff().float()


def _sigmoid_table() -> Tensor:
    """In 65536ths, and laid out so that a negative index finds its entry."""
    above = _rises().cumsum(0)
    return torch.cat([torch.zeros(1), above, -above.flip(0)]) + 2**15


def _emit_sigmoid_table(e: Emitter) -> str:
    """The same, from a byte for each pair of entries. The runtime unfolds it when it loads."""
    rises = e.op("Cast", e.constant(_rises(), np.uint8, "sigmoid_rises"), to=TensorProto.FLOAT)
    above = e.op("CumSum", rises, e.constant(0, np.int64))
    below = e.op("Slice", e.op("Neg", above), *(e.ints([n]) for n in (-1, -_REACH - 1, 0, -1)))
    whole = e.op("Concat", e.constant([0], np.float32), above, below, axis=0)
    return e.op("Add", whole, e.constant(2**15, np.float32))


def _gate_functions(look_up: Callable[[Any], Any]) -> dict[str, Function]:
    return {
        "sigmoid": lambda x: look_up(x * _PER_UNIT) * 2.0**-16,
        "tanh": lambda x: look_up(x * (2 * _PER_UNIT)) * 2.0**-15 - 1.0,
    }


def _fits_kernel(encodings: Encodings) -> bool:
    assert encodings.weight is not None
    return max(encodings.weight.format.bits, encodings.inputs[0].storage_bits) <= 8


@dataclass(frozen=True)
class _Value:
    """An ONNX tensor with the few methods that `Cell.step` calls."""

    e: Emitter
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> "_Value":
        names = [
            self._number(o) if isinstance(o, int | float) else getattr(o, "name", o) for o in others
        ]
        return _Value(self.e, self.e.op(kind, self.name, *names, **attributes))

    def _number(self, value: float) -> str:
        return self.e.once(repr(value), lambda: self.e.constant(value, np.float32, f"{value:g}"))

    def __add__(self, other: Any) -> "_Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "_Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "_Value":
        return self.op("Mul", other)

    def where(self, condition: "_Value", other: "_Value") -> "_Value":
        return condition.op("Where", self, other)

    def chunk(self, count: int, axis: int) -> list["_Value"]:
        names = self.e.multiple("Split", [self.name], count, axis=axis, num_outputs=count)
        return [_Value(self.e, name) for name in names]


class Recurrence(Operator):
    names = (RECUR,)
    role = Role.RECURRENT
    kernel = "recurrent"
    inert = True

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return []

    def cell(self, node: Node, graph: Graph, parts: Mapping[str, Encodings]) -> Cell:
        """What `eval()` computes at each step, given the encodings of the node's parts."""
        grid = parts["hidden"].inputs[0]
        table = _sigmoid_table().to(parts["hidden"].bias.device)  # type: ignore[union-attr]

        def product(encodings: Encodings) -> Function:
            source, weight = encodings.inputs[0], encodings.weight
            assert weight is not None
            if _fits_kernel(encodings):
                kernel = REGISTRY["linear"].integer(node, graph, encodings)
                return lambda x: kernel([source.quantize(x)])
            matrix, bias = (weight.codes * weight.scale[:, None]).T, _real_bias(encodings)
            return lambda x: snap(source)(x) @ matrix + bias

        def snap(grid: Grid) -> Function:
            return lambda x: grid.dequantize(grid.quantize(x))

        def look_up(x: Tensor) -> Tensor:
            return table[x.nan_to_num().round_().clamp_(-_REACH, _REACH).long()]

        return _assemble(node, parts, product, snap, grid, _gate_functions(look_up))

    def emit(self, e: Emitter, node: Node) -> Any:
        def product(weight: Any, bias: Any) -> Function:
            matrix, shift = e.op("Transpose", e.read(weight)), bias and e.read(bias)
            return lambda x: x.op("MatMul", matrix) + shift if bias else x.op("MatMul", matrix)

        args = node.args
        projection = args["projection"] and product(args["projection"], None)
        hidden = product(args["weight"], args["bias"])
        sigmoid, tanh = (lambda x: x.op("Sigmoid")), (lambda x: x.op("Tanh"))
        return _scan(e, node, Cell(args["mode"], hidden, projection, sigmoid=sigmoid, tanh=tanh))

    def emit_parts(self, e: Emitter, node: Node, parts: Mapping[str, Encodings]) -> list[str]:
        def product(encodings: Encodings) -> Function:
            source, weight = encodings.inputs[0], encodings.weight
            assert weight is not None
            flipped = replace(weight, name=f"{weight.name}/transposed", codes=weight.codes.T)
            stored, zero_point = e.stored_weight(flipped)
            if not _fits_kernel(encodings):
                matrix = e.dequantize_channels(stored, weight.scale, zero_point, weight.name, 1)
                shift = e.constant(_real_bias(encodings))
                return lambda x: snap(source)(x).op("MatMul", matrix) + shift
            zero_points = e.constant(source.zero_point, np.uint8), e.constant(zero_point)
            bias, unit = e.constant(encodings.bias), e.constant(weight.scale * source.scale)

            def run(x: _Value) -> _Value:
                sums = _Value(e, e.quantize(x.name, source)).op(
                    "MatMulInteger", stored, *zero_points
                )
                return (sums + bias).op("Cast", to=TensorProto.FLOAT) * unit

            return run

        def snap(grid: Grid) -> Function:
            return lambda x: _Value(e, e.dequantize(e.quantize(x.name, grid), grid))

        def look_up(x: _Value) -> _Value:
            index = x.op("Round").op("Clip", -_REACH, _REACH).op("Cast", to=TensorProto.INT32)
            return _Value(e, entries).op("Gather", index)

        entries, grid = e.once("sigmoid", lambda: _emit_sigmoid_table(e)), parts["hidden"].inputs[0]
        return _scan(e, node, _assemble(node, parts, product, snap, grid, _gate_functions(look_up)))


def _real_bias(encodings: Encodings) -> Tensor:
    assert encodings.weight is not None and encodings.bias is not None
    return encodings.bias * (encodings.weight.scale * encodings.inputs[0].scale)


def _assemble(
    node: Node,
    parts: Mapping[str, Encodings],
    product: Callable[[Encodings], Function],
    snap: Callable[[Grid], Function],
    grid: Grid,
    functions: dict[str, Function],
) -> Cell:
    projection = product(parts["projection"]) if "projection" in parts else None
    cell = Cell(node.args["mode"], product(parts["hidden"]), projection, snap(grid), **functions)
    return replace(cell, snap_cell=snap(parts["cell"].out)) if "cell" in parts else cell


def _scan(e: Emitter, node: Node, cell: Cell) -> list[str]:
    args, reverse = node.args, int(node.args["reverse"])
    carried = [key for key in ("h", "c") if args[key]]
    scanned = [key for key in ("gates", "live") if args[key]]
    snaps = {"h": cell.snap_hidden, "c": cell.snap_cell}
    first = [snaps[key](_Value(e, e.read(args[key]))) for key in carried]
    sequences = [e.read(args[key]) for key in scanned]

    def describe(value: _Value, key: str) -> Any:
        kind = TensorProto.BOOL if key == "live" else TensorProto.FLOAT
        return helper.make_tensor_value_info(value.name, kind, [None, e.graph[args[key]].sizes[-1]])

    outer, e.nodes, e.brief = e.nodes, [], True
    inside = {key: _Value(e, e.tensor_name(f"{e.scope}/{key}")) for key in carried + scanned}
    cell = replace(cell, relu=lambda x: x.op("Relu"))
    states = cell.step(inside["gates"], inside["h"], inside.get("c"), inside.get("live"))
    # Each state leaves twice: for the next step, and for the sequence.
    results = [describe(s.op("Identity"), key) for s, key in zip(states, carried, strict=False)]
    results += [describe(s.op("Identity"), key) for s, key in zip(states, carried, strict=False)]
    body = helper.make_graph(e.nodes, e.scope, [describe(v, k) for k, v in inside.items()], results)
    e.nodes, e.brief = outer, False
    outputs = e.multiple(
        "Scan",
        [*(state.name for state in first), *sequences],
        len(results),
        body=body,
        num_scan_inputs=len(scanned),
        scan_input_directions=[reverse] * len(scanned),
        scan_output_directions=[reverse] * len(carried),
    )
    whole = []
    for start, later in zip(first, outputs[len(carried) :], strict=True):
        pieces = [start.op("Unsqueeze", e.ints([0])).name, later]
        whole.append(e.op("Concat", *(pieces[::-1] if reverse else pieces), axis=0))
    return [*whole, "", ""][:3]  # nothing outside reads what the projection does
