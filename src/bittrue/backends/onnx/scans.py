"""Recurrences as Scan nodes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.fused import Fused, byte_of, form_of
from bittrue.backends.onnx.writer import Writer
from bittrue.ir import gates, ops
from bittrue.ir.recurrence import RECUR, Cell, Function
from bittrue.ir.types import Grid
from bittrue.ir.values import AtenCall


@dataclass(frozen=True)
class _Tensor:
    """An ONNX value with the few methods that `Cell.step` calls."""

    e: Writer
    value: ir.Value

    def op(self, kind: str, *others: Any, **attributes: Any) -> _Tensor:
        return _Tensor(
            self.e, self.e.op(kind, self.value, *map(self._operand, others), **attributes)
        )

    def _operand(self, x: Any) -> ir.Value:
        if isinstance(x, int | float):
            return self.e.once(repr(x), lambda: self.e.constant(x, np.float32, f"{x:g}"))
        return x.value if isinstance(x, _Tensor) else x

    def __add__(self, other: Any) -> _Tensor:
        return self.op("Add", other)

    def __sub__(self, other: Any) -> _Tensor:
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> _Tensor:
        return self.op("Mul", other)

    def where(self, condition: _Tensor, other: _Tensor) -> _Tensor:
        return condition.op("Where", self, other)

    def chunk(self, count: int, axis: int) -> list[_Tensor]:
        parts = self.e.node("Split", [self.value], count, axis=axis, num_outputs=count)
        return [_Tensor(self.e, part) for part in parts]


@translates(RECUR, inert=True)
def _in_float(e: Writer, call: AtenCall) -> Any:
    def product(weight: Any, bias: Any) -> Function:
        matrix, shift = e.op("Transpose", e.read(weight)), bias and e.read(bias)
        return lambda x: x.op("MatMul", matrix) + shift if bias else x.op("MatMul", matrix)

    args = call.args
    projection = args["projection"] and product(args["projection"], None)
    hidden = product(args["weight"], args["bias"])
    sigmoid, tanh = (lambda x: x.op("Sigmoid")), (lambda x: x.op("Tanh"))
    return _scan(e, call, Cell(args["mode"], hidden, projection, sigmoid=sigmoid, tanh=tanh))


def _sigmoid_table(e: Writer) -> ir.Value:
    """From a byte for each pair of entries. The runtime unfolds it when it loads."""
    rises = e.op("Cast", e.constant(gates.rises(), np.uint8, "sigmoid_rises"), to=ir.DataType.FLOAT)
    above = e.op("CumSum", rises, e.constant(0, np.int64))
    below = e.op("Slice", e.op("Neg", above), *(e.ints([n]) for n in (-1, -gates.REACH - 1, 0, -1)))
    whole = e.op("Concat", e.constant([0], np.float32), above, below, axis=0)
    return e.op("Add", whole, e.constant(2**15, np.float32))


@form_of.register
def _in_integers(op: ops.Scan, e: Fused) -> Any:
    def product(linear: ops.Linear) -> Function:
        source, weight = linear.inputs[0].grid, linear.weight
        flipped = replace(weight, name=f"{weight.name}/transposed", codes=weight.codes.T)
        stored, zero_point = e.weight(weight if weight.blocks else flipped)
        stored = e.op("Transpose", stored) if weight.blocks else stored
        if linear.in_float:
            matrix = e.dequantize_channels(stored, weight.scale, zero_point, weight.name, 1)
            shift = e.constant(linear.real_bias)
            return lambda x: snap(source)(x).op("MatMul", matrix) + shift
        high_zero, low_zero = divmod(source.zero_point, 256)
        zero_points = e.constant(low_zero, np.uint8), e.constant(zero_point)
        bias, unit = e.constant(linear.bias), e.constant(linear.unit)

        def run(x: _Tensor) -> _Tensor:
            low = codes = e.quantize(x.value, source)
            if source.storage_bits > 8:  # a byte at a time
                high, low = (byte_of(e, codes, is_high) for is_high in (True, False))
            sums = _Tensor(e, low).op("MatMulInteger", stored, *zero_points)
            if source.storage_bits > 8:
                zero = e.constant(high_zero, np.uint8)
                more = _Tensor(e, high).op("MatMulInteger", stored, zero, zero_points[1])
                sums = sums + more * e.constant(256, np.int32)
            return (sums + bias).op("Cast", to=ir.DataType.FLOAT) * unit

        return run

    def snap(grid: Grid) -> Function:
        return lambda x: _Tensor(e, e.dequantize(e.quantize(x.value, grid), grid))

    def look_up(x: _Tensor) -> _Tensor:
        index = x.op("Round").op("Clip", -gates.REACH, gates.REACH).op("Cast", to=ir.DataType.INT32)
        return _Tensor(e, entries).op("Gather", index)

    entries = e.once("sigmoid", lambda: _sigmoid_table(e))
    return _scan(e, op.call, gates.cell_of(op, product, snap, look_up))


def _scan(e: Writer, call: AtenCall, cell: Cell) -> list[ir.Value | None]:
    args, reverse = call.args, int(call.args["reverse"])
    carried = [key for key in ("h", "c") if args[key]]
    scanned = [key for key in ("gates", "live") if args[key]]
    snaps = {"h": cell.snap_hidden, "c": cell.snap_cell}
    first = [snaps[key](_Tensor(e, e.read(args[key]))) for key in carried]
    sequences = [e.read(args[key]) for key in scanned]

    def typed(x: _Tensor, key: str) -> ir.Value:
        x.value.type = ir.TensorType(ir.DataType.BOOL if key == "live" else ir.DataType.FLOAT)
        x.value.shape = ir.Shape([None, args[key].sizes[-1]])
        return x.value

    with e.subgraph(brief=True) as nodes:
        names = {key: e.tensor_name(f"{e.scope}/{key}") for key in carried + scanned}
        inside = {key: _Tensor(e, ir.Value(name=name)) for key, name in names.items()}
        cell = replace(cell, relu=lambda x: x.op("Relu"))
        states = cell.step(inside["gates"], inside["h"], inside.get("c"), inside.get("live"))
        # Each state leaves twice: for the next step, and for the sequence.
        results = [
            typed(s.op("Identity"), key) for s, key in [*zip(states, carried, strict=False)] * 2
        ]
    outputs = e.node(
        "Scan",
        [*(state.value for state in first), *sequences],
        len(results),
        body=ir.Graph([typed(x, k) for k, x in inside.items()], results, nodes=nodes, name=e.scope),
        num_scan_inputs=len(scanned),
        scan_input_directions=[reverse] * len(scanned),
        scan_output_directions=[reverse] * len(carried),
    )
    whole = []
    for start, later in zip(first, outputs[len(carried) :], strict=True):
        pieces = [start.op("Unsqueeze", e.ints([0])).value, later]
        whole.append(e.op("Concat", *(pieces[::-1] if reverse else pieces), axis=0))
    return [*whole, None, None][:3]  # nothing outside reads what the projection does
