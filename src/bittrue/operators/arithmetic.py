"""Elementwise arithmetic with tensors and scalars."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from bittrue.graph.float_run import Constants
from bittrue.graph.gates import gate_of
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.groups import BOUNDED
from bittrue.ir.types import Grid
from bittrue.ir.values import Ref
from bittrue.operators.base import Affine, Maker, Operator, Role
from bittrue.targets.arithmetic import cpus

_KINDS = {"add": "add", "sub": "sub", "rsub": "sub", "div": "div", "true_divide": "div"}


def _plain(node: Node) -> bool:
    return node.args.get("alpha", 1) == 1 and node.args.get("rounding_mode") is None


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
        kind = _KINDS.get(node.op, "mul")
        if len(axes) > 1 or (kind == "div" and not leading):
            return None
        negated = leading == (node.op == "rsub")

        def coefficients(constants: Callable[[Any], Any]) -> tuple[Any, Any]:
            c = torch.as_tensor(constants(other), dtype=torch.float64).squeeze()
            if kind == "sub":
                return (-1.0, c) if negated else (1.0, -c)
            return (1.0, c) if kind == "add" else (c if kind == "mul" else 1 / c, 0.0)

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

    def _scalar(self, node: Node, graph: Graph, constants: Constants) -> float | None:
        if (affine := self.affine(node, graph)) is None:
            return None
        gain, shift = affine.coefficients(constants)
        return float(shift if self.kernel == "add" else gain)

    def is_portable(
        self, node: Node, graph: Graph, inputs: list[Grid], out: Grid, constants: Constants
    ) -> bool:
        scalar = self._scalar(node, graph, constants)
        alike = cpus.adds_alike if self.kernel == "add" else cpus.multiplies_alike
        return alike(inputs[0], inputs[1] if scalar is None else ops.scalar_grid(scalar), out)

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return partial(ops.Add, scalar=self._scalar(node, graph, constants))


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

    def carrier(self, node: Node, graph: Graph) -> str | None:
        if node.op != "mul" and not self.affine(node, graph):
            return None
        if found := gate_of(node, graph):
            return found[0]
        operands = self.operands(node, graph)
        whole = [n for n in operands if graph[n].shape == node.shape and operands.count(n) == 1]
        return min(whole, key=lambda name: graph[name].op in BOUNDED, default=None)

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        gated = [graph[n].inputs if graph[n].op == "sigmoid" else None for n in operands[::-1]]
        source = next((i for i, name in enumerate(operands) if gated[i] == [name]), None)
        return partial(ops.Mul, scalar=self._scalar(node, graph, constants), silu_of=source)


class Concat(Operator):
    names = ("cat",)
    role = Role.ARITHMETIC
    kernel = "concat"
    elementwise = True

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return node.inputs

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"axis": node.args["dim"] % node.rank - node.rank}

    def channel_starts(self, node: Node, graph: Graph) -> list[int]:
        if node.args["dim"] % node.rank != 1 or not isinstance(node.sizes[1], int):
            return []
        return list(accumulate((graph[name].example[1] for name in node.inputs[:-1]), initial=0))

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return partial(ops.Concat, axis=node.args["dim"] % node.rank)
