"""A graph with every size fixed, for compilers that take no dynamic shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.capture.execution import FloatRun
from bittrue.capture.graph import Graph, Node
from bittrue.ir.values import map_refs


class _Measure(FloatRun):
    def __init__(self, graph: Graph, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph, model, inputs)
        self.nodes: dict[str, Node] = {}
        self._sizes: dict[str, Any] = {}

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        value = super().compute(node)
        return value.to(node.dtype) if node.op == "state" else value

    def result(self, node: Node, value: Any) -> Any:
        from_sizes = node.inputs and all(name in self._sizes for name in node.inputs)
        if isinstance(value, int | float) and (node.op.startswith("sym_") or from_sizes):
            self._sizes[node.name] = value
            if node.name not in self.graph.outputs:
                return value
        fixed = replace(node, args=map_refs(node.args, lambda ref: self._sizes.get(ref.name, ref)))
        if isinstance(value, Tensor):
            fixed = replace(fixed, shape=tuple(value.shape), example=tuple(value.shape))
        self.nodes[node.name] = fixed
        return value


@torch.no_grad()
def specialized(graph: Graph, model: nn.Module, inputs: Sequence[Tensor]) -> Graph:
    """The graph for inputs of these shapes only. Arithmetic on sizes is replaced by its result."""
    run = _Measure(graph, model, inputs)
    run.run()
    static = replace(graph, nodes=run.nodes, guards=[])
    # What was made from a size has been planned as data, and must stay so.
    vars(static)["constants"] = graph.constants
    return static
