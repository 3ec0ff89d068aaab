"""A graph with every size fixed, for compilers that take no dynamic shapes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.capture.calls import Call, DynamicAxes
from bittrue.graph.float_run import FloatRun
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import map_refs

Axes = tuple[int, ...]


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


def squeezed_axes(graph: Graph, model: nn.Module, example: Call, axes: DynamicAxes) -> list[Axes]:
    """For each output, the dynamic axes that a `squeeze()` takes from it when their size is 1."""
    found: list[list[int]] = [[] for _ in graph.outputs]
    squeezes = (graph[node.first] for node in graph if node.op == "squeeze")
    reached = {size for x in squeezes for size in x.sizes if isinstance(size, str)}
    named = zip(graph.inputs, axes, strict=True)
    symbols = {graph[x].sizes[axis]: name for x, dynamic in named for axis, name in dynamic.items()}
    for symbol in reached & symbols.keys():
        with suppress(RuntimeError, IndexError):  # the model does not take that size
            at_one = specialized(graph, model, example.resized(axes, {symbols[symbol]: 1}).tensors)
            for own, name in zip(found, graph.outputs, strict=True):
                places = [axis for axis, size in enumerate(graph[name].sizes) if size == symbol]
                own += places * (at_one[name].rank == graph[name].rank - len(places))
    return [tuple(sorted(own)) for own in found]
