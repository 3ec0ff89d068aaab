"""Elementwise arithmetic with tensors and scalars."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics import cpus, integer
from bittrue.numerics.formats import Grid, as_float32
from bittrue.operators.base import Affine, Encodings, IntegerKernel, Operator, Role
from bittrue.operators.emitter import Emitter
from bittrue.operators.standard_emitter import StandardEmitter

_ONNX = {
    "add": "Add",
    "sub": "Sub",
    "rsub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "true_divide": "Div",
}


def _plain(node: Node) -> bool:
    return node.args.get("alpha", 1) == 1 and node.args.get("rounding_mode") is None


def _scalar_grid(value: float) -> tuple[Grid, float]:
    """A grid that holds `value` exactly, and its code there."""
    return Grid(as_float32(abs(value)) or 1.0, int(value < 0), -1, 1), float(np.sign(value))


class Arithmetic(Operator):
    """With one constant operand these are affine, and fold into the layer before them."""

    role = Role.ARITHMETIC
    elementwise = True

    def operands(self, node: Node, graph: Graph) -> list[str]:
        names = [n for n in node.inputs if n not in graph.constants]
        # QLinearAdd's rounding depends on the order, and it swaps a broadcast first operand.
        return sorted(names, key=lambda name: graph[name].shape != node.shape)

    def affine(self, node: Node, graph: Graph) -> Affine | None:
        operands = self.operands(node, graph)
        if len(operands) != 1 or graph[operands[0]].shape != node.shape or not _plain(node):
            return None
        leading = node.first == Ref(operands[0])
        other = node.args.get("other", -1) if leading else node.first
        sizes = graph[other].sizes if isinstance(other, Ref) else ()
        axes = [node.rank - len(sizes) + axis for axis, size in enumerate(sizes) if size != 1]
        kind = _ONNX.get(node.op, "Mul")
        if len(axes) > 1 or (kind == "Div" and not leading):
            return None
        negated = leading == (node.op == "rsub")

        def coefficients(constants: Callable[[Any], Any]) -> tuple[Any, Any]:
            c = torch.as_tensor(constants(other), dtype=torch.float64).squeeze()
            if kind == "Sub":
                return (-1.0, c) if negated else (1.0, -c)
            return (1.0, c) if kind == "Add" else (c if kind == "Mul" else 1 / c, 0.0)

        return Affine(operands[0], axes[0] if axes else None, coefficients)

    def refusal(self, node: Node, graph: Graph) -> str | None:
        operands = self.operands(node, graph)
        if not _plain(node):
            return "the runtime has no integer kernel for these options"
        if len(operands) == 2:
            if node.op not in ("add", "mul"):
                return f"the runtime has no integer kernel for {node.op}"
            whole = graph[operands[0]].shape == node.shape
            return None if whole or node.op == "mul" else "both operands are broadcast"
        affine = self.affine(node, graph)
        if affine is None or affine.axis is not None:
            return "its constant operand keeps full precision"
        return None

    def _scalar(self, node: Node, graph: Graph, constants: Callable[[Any], Any]) -> float:
        affine = self.affine(node, graph)
        assert affine is not None
        gain, shift = affine.coefficients(constants)
        return float(shift if self.kernel == "add" else gain)

    def is_portable(
        self,
        node: Node,
        graph: Graph,
        inputs: list[Grid],
        out: Grid,
        constants: Callable[[Any], Any],
    ) -> bool:
        other = inputs[-1]
        if len(inputs) == 1:
            grid, code = _scalar_grid(self._scalar(node, graph, constants))
            other = replace(grid, low=int(code), high=int(code))
        alike = cpus.adds_alike if self.kernel == "add" else cpus.multiplies_alike
        return alike(inputs[0], other, out)

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        engine, grids, out = encodings.engine, encodings.inputs, encodings.out
        combine = engine.add if self.kernel == "add" else engine.multiply
        first = integer.all_codes(grids[0])
        if len(grids) == 1:
            grid, code = _scalar_grid(self._scalar(node, graph, encodings.constants))
            table = combine(first, torch.tensor(code), grids[0], grid, out)
        elif max(grid.storage_bits for grid in grids) > 8:
            return lambda codes: combine(codes[0], codes[1], grids[0], grids[1], out)
        else:
            table = combine(first[:, None], integer.all_codes(grids[1]), grids[0], grids[1], out)
        return lambda codes: integer.look_up(table, codes, grids)

    def emit(self, e: Emitter, node: Node) -> str | None:
        if not _plain(node) or node.dtype == torch.bool:
            return None
        if node.op == "neg":
            return e.op("Neg", e.read(node.first), main=True)
        a, b = (e.read(value, node.dtype) for value in (node.first, node.args["other"]))
        return e.op(_ONNX[node.op], *((b, a) if node.op == "rsub" else (a, b)), main=True)

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        values = [e.read(Ref(name)) for name in self.operands(node, e.graph)]
        if len(values) == 1:
            grid, code = _scalar_grid(self._scalar(node, e.graph, encodings.constants))
            stored = e.constant(
                code + grid.zero_point,
                np.uint16 if encodings.inputs[0].storage_bits > 8 else np.uint8,
            )
            grid = Grid(grid.scale, grid.zero_point, -1, 1, encodings.inputs[0].storage_bits)
            values.append(e.dequantize(stored, grid))
        kind = "Add" if self.kernel == "add" else "Mul"
        return e.quantize(e.op(kind, *values, main=True), encodings.out)


class Add(Arithmetic):
    names = ("add", "sub", "rsub")
    kernel = "add"

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return [graph[name].shape for name in self.operands(node, graph)] == [node.shape] * 2

    def refusal(self, node: Node, graph: Graph) -> str | None:
        operands = self.operands(node, graph)
        if node.op != "add" and (node.first == Ref(operands[0])) == (node.op == "rsub"):
            return "the runtime has no integer kernel for sub"
        return super().refusal(node, graph)


class Multiply(Arithmetic):
    names = ("mul", "div", "true_divide", "neg")
    kernel = "mul"

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        operands = self.operands(node, graph)
        gated = [graph[n].inputs if graph[n].op == "sigmoid" else None for n in operands[::-1]]
        source = next((i for i, name in enumerate(operands) if gated[i] == [name]), None)
        if source is None or not encodings.engine.fuses_silu:
            return super().integer(node, graph, encodings)
        grid = encodings.inputs[source]
        exact = F.silu(integer.all_codes(grid).double() * grid.scale)
        table = encodings.engine.tabulate(exact, encodings.out)
        return lambda codes: integer.look_up(table, [codes[source]], [grid])


class Concat(Operator):
    names = ("cat",)
    role = Role.ARITHMETIC
    kernel = "concat"
    elementwise = True

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return node.inputs

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"axis": node.args["dim"] % node.rank - node.rank}

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        out = encodings.out

        def rescale(codes: Tensor, grid: Grid) -> Tensor:
            if (grid.scale, grid.zero_point) == (out.scale, out.zero_point):
                return codes.clamp(out.low, out.high)
            return encodings.engine.rescale(codes, grid, out)

        return lambda codes: torch.cat(
            list(map(rescale, codes, encodings.inputs)), node.args["dim"]
        )

    def emit(self, e: Emitter, node: Node) -> str:
        parts = [e.read(ref, node.dtype) for ref in node.first]
        return e.op("Concat", *parts, axis=node.args["dim"] % node.rank, main=True)

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        parts = [e.regridded(ref, encodings.output) for ref in node.first]
        y = e.op("Concat", *parts, axis=node.args["dim"] % node.rank, main=True)
        return e.finish(y, encodings.output)
