"""Replacing the nodes of a named graph. New nodes are named after the one that they stand for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import Ref, map_refs

# For each axis: its size or symbol, and the example's size.
Shape = list[tuple[int | str, int]]
ONE = 1, 1


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = zip(*([ONE] * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return [next((size for size in sizes if size != ONE), ONE) for sizes in axes]


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, dict[str, Node]()
        self.node = next(iter(graph))  # the one that is being replaced

    def __getitem__(self, ref: Ref) -> Node:
        return self.nodes[ref.name]

    def shape(self, x: Ref | Node) -> Shape:
        node = self[x] if isinstance(x, Ref) else x
        return list(zip(node.sizes, node.example, strict=True))

    def maker(self, x: Any, *ops: str) -> Node | None:
        """The node that gives `x`, if it is one of these operations with no unusual option."""
        if not isinstance(x, Ref) or (node := self[x]).op not in ops:
            return None
        return None if node.args.get("alpha", 1) != 1 or node.args.get("rounding_mode") else node

    def is_constant(self, x: Any) -> bool:
        if not isinstance(x, Ref) or x.name in self.graph.nodes:
            return self.graph.is_constant(x)
        return all(self.is_constant(Ref(name)) for name in self[x].inputs)

    def number(self, x: Any) -> float | None:
        """The value of an argument that has only one, whatever the weights and the inputs."""
        if not isinstance(x, Ref):
            return float(x) if isinstance(x, int | float) else None
        node = self[x]
        if node.op == "literal" and node.args["value"].numel() == 1:
            return float(node.args["value"])
        if node.op in ("to", "detach", "expand"):
            return self.number(node.first)
        if "full" in node.op or node.op == "scalar_tensor":
            return self.number(node.args.get("fill_value", node.first))
        fills = node.op.removeprefix("new_").removesuffix("_like")
        return {"zeros": 0.0, "ones": 1.0}.get(fills)

    def factor(self, x: Any) -> tuple[Ref, float] | None:
        """The tensor and the number, if `x` is their product."""
        if (node := self.maker(x, "mul", "div")) is None:
            return None
        for tensor, other in (node.args["self"], "other"), (node.args["other"], "self"):
            number = self.number(node.args[other])
            if number and isinstance(tensor, Ref) and self[tensor].shape == node.shape:
                if node.op == "mul":
                    return tensor, number
                return (tensor, 1 / number) if other == "other" else None
        return None

    def add(self, label: str, op: str, shape: Shape | None, /, **args: Any) -> Ref:
        """`op` is `name` or `name.overload`. An empty `label` replaces the current node.

        The type is that of the current node. `with_` changes it.
        """
        node, (name, _, overload) = self.node, op.partition(".")
        own = f"{node.name}.{label}" if label else node.name
        while label and (own in self.nodes or own in self.graph.nodes):
            own += "_"
        sizes, example = (None, None) if shape is None else map(tuple, _columns(shape))
        form: Any = {"shape": sizes, "example": example, "origin": node.origin or node.name}
        self.nodes[own] = replace(
            node, name=own, op=name, overload=overload or "default", args=args, impure=False, **form
        )
        return Ref(own)

    def with_(self, ref: Ref, **changes: Any) -> Ref:
        self.nodes[ref.name] = replace(self[ref], **changes)
        return ref

    def binary(self, label: str, op: str, a: Ref, b: Any) -> Ref:
        shape = broadcast(*(self.shape(x) for x in (a, b) if isinstance(x, Ref)))
        return self.add(label, f"{op}.Tensor", shape, self=a, other=b)

    def matmul(self, label: str, a: Ref, b: Ref) -> Ref:
        left, right = self.shape(a), self.shape(b)
        shape = [*broadcast(left[:-2], right[:-2]), left[-2], right[-1]]
        return self.add(label, "matmul", shape, self=a, other=b)

    def permuted(self, label: str, x: Ref, order: Sequence[int]) -> Ref:
        shape = [self.shape(x)[axis] for axis in order]
        return self.add(label, "permute", shape, self=x, dims=list(order))

    def unsqueezed(self, label: str, x: Ref, axis: int) -> Ref:
        shape = self.shape(x)
        shape.insert(axis % (len(shape) + 1), ONE)
        ref = self.add(label, "unsqueeze", shape, self=x, dim=axis)
        return self.with_(ref, dtype=self[x].dtype)

    def size(self, label: str, x: Ref, axis: int) -> Any:
        size, example = self.shape(x)[axis]
        if isinstance(size, int):
            return size
        ref = self.add(label, "sym_size.int", None, self=x, dim=axis % self[x].rank)
        return self.with_(ref, dtype=None, example=example)

    def literal(self, label: str, value: torch.Tensor) -> Ref:
        shape: Shape = [(size, size) for size in value.shape]
        return self.add(label, "literal", shape, value=value.to(self.node.dtype))

    def between(self, source: Ref, reader: Node, make: Callable[[], Ref]) -> None:
        """Put new nodes between an earlier node and its only reader."""
        order, current, self.node = list(self.nodes), self.node, self[source]
        new = make()
        args = map_refs(reader.args, lambda ref: new if ref == source else ref)
        self.nodes[reader.name], self.node = replace(reader, args=args), current
        for name in order[order.index(reader.name) :]:
            self.nodes[name] = self.nodes.pop(name)


def _columns(shape: Shape) -> tuple[list[Any], list[Any]]:
    return [size for size, _ in shape], [example for _, example in shape]


def edited(graph: Graph, edit: Callable[[Editor, Node], object]) -> Graph:
    """`edit` is shown each node, and may replace it. What nothing reads any more is dropped."""
    editor = Editor(graph)
    for node in graph:
        editor.node = node
        edit(editor, node)
        editor.nodes.setdefault(node.name, node)
    live = {*graph.inputs, *graph.outputs, *graph.probes}
    for node in reversed(editor.nodes.values()):
        if node.name in live or node.impure:
            live.update([node.name, *node.inputs])
    return replace(graph, nodes={name: n for name, n in editor.nodes.items() if name in live})
