"""A graph with every size fixed, for compilers that take no dynamic shapes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.capture.calls import Call, DynamicAxes
from bittrue.graph.float_run import FloatRun, as_captured
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import map_refs

Axes = tuple[int, ...]


@torch.no_grad()
def specialized(graph: Graph, model: nn.Module, inputs: Sequence[Tensor]) -> Graph:
    """The graph for inputs of these shapes only. Arithmetic on sizes is replaced by its result."""
    nodes, sizes = dict[str, Node](), dict[str, Any]()

    def measure(node: Node, value: Any) -> Any:
        from_sizes = node.inputs and all(name in sizes for name in node.inputs)
        if isinstance(value, int | float) and (node.op.startswith("sym_") or from_sizes):
            sizes[node.name] = value
            if node.name not in graph.outputs:
                return value
        fixed = replace(node, args=map_refs(node.args, lambda ref: sizes.get(ref.name, ref)))
        if isinstance(value, Tensor):
            fixed = replace(fixed, shape=tuple(value.shape), example=tuple(value.shape))
        nodes[node.name] = fixed
        return as_captured(node, value)

    FloatRun(graph, model, inputs, tap=measure).run()
    static = replace(graph, nodes=nodes, guards=[])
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
