"""Which nodes pass through in float, and the parts that they form.

They are those that have no PyTorch form here, and those whose result has a size that depends on
values. Such a size must come out as in the float model, so if layers follow, all that decides it
passes too. If none follow, all that comes after it does.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor

from bittrue.importers.onnx_model import recurrent
from bittrue.importers.onnx_model.operators import CONVERTERS
from bittrue.importers.onnx_model.operators.random import RANDOM

_SIZED = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If"}
_LAYERS = {"Conv", "ConvTranspose", "MatMul", "Gemm", *recurrent.KINDS}
_MOST_FLAGS = 8  # elements of an input that may choose a branch


@dataclass(frozen=True)
class Part:
    nodes: list[ir.Node]  # with those that work out their sizes
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from around it."""
    graphs = [a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH]
    own = {x for g in graphs for x in (*g.inputs, *g.initializers.values())}
    own |= {y for g in graphs for inner in g for y in inner.outputs}
    inside = [x for g in graphs for x in (*(x for inner in g for x in reads(inner)), *g.outputs)]
    return list(dict.fromkeys(x for x in (*node.inputs, *inside) if x and x not in own))


def _is_flag(x: ir.Value) -> bool:
    if x.dtype is None or x.dtype.is_floating_point() or x.shape is None:
        return False
    return x.shape.is_static() and math.prod(x.shape.numpy()) <= _MOST_FLAGS


class Flow:
    """What each value of a graph depends on."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.reads = graph, {node: reads(node) for node in graph}
        # The inputs whose values matter to it. None stands for random numbers.
        self.sources: dict[ir.Value, frozenset[ir.Value | None]] = defaultdict(frozenset)
        self.sources |= {x: frozenset({x}) for x in graph.inputs}
        for node in (node for node in graph if node.op_type not in ("Shape", "Size")):
            found = frozenset().union(*map(self.sources.__getitem__, self.reads[node]))
            found = frozenset({None}) if node.op_type in RANDOM else found
            self.sources |= dict.fromkeys(node.outputs, found)

    def flags(self) -> list[str]:
        """The inputs of a few whole numbers, such as a sample rate, that alone choose a branch."""
        conditions = (self.sources[self.reads[n][0]] for n in self.graph if n.op_type == "If")
        chosen = {x for each in conditions if self._are_flags(each) for x in each}
        return [f"{x.name}" for x in self.graph.inputs if x in chosen]

    def _are_flags(self, sources: Iterable[ir.Value | None]) -> bool:
        return all(x is not None and _is_flag(x) for x in sources)

    def _has_size_from_values(self, node: ir.Node) -> bool:
        if node.op_type == "If":
            return not self._are_flags(self.sources[self.reads[node][0]])
        if node.op_type in _SIZED:
            return any(self.sources[x] for x in self.reads[node])
        if (converter := CONVERTERS.get(node.op_type)) is None:
            return False
        sizes = (x for at, x in enumerate(node.inputs) if converter.name_of(at) in converter.plain)
        return any(x and self.sources[x] and not x.is_graph_input() for x in sizes)

    def passed(self, unknown: Collection[ir.Node]) -> set[ir.Node]:
        nodes, before_layers = list(self.graph), set[ir.Value]()
        for node in reversed(nodes):
            is_layer = node.op_type in _LAYERS and any(
                not self.sources[x] for x in self.reads[node]
            )
            if is_layer or not before_layers.isdisjoint(node.outputs):
                before_layers.update(self.reads[node])
        sized = {node for node in nodes if self._has_size_from_values(node)}
        if not unknown and all(node.op_type == "NonZero" for node in sized):
            return set()  # which PyTorch's tracer follows itself
        early = {node for node in sized if not before_layers.isdisjoint(node.outputs)}
        found, deciding, following = {*unknown, *sized}, set[ir.Value](), set[ir.Value]()
        for node in reversed(nodes):
            if node in early or not deciding.isdisjoint(node.outputs):
                deciding.update(
                    x for x in self.reads[node] if node.op_type not in ("Shape", "Size")
                )
                found.update([node] * any(self.sources[y] - {None} for y in node.outputs))
        read, made, late = self._read_by_value(), set[ir.Value](), sized - early
        for node in nodes:
            if node in late or not following.isdisjoint(self.reads[node]):
                following.update(node.outputs)
                found.add(node)
            is_idle = read.isdisjoint(node.outputs) and any(self.sources[y] for y in node.outputs)
            if node in found or (is_idle and not made.isdisjoint(self.reads[node])):
                made.update(node.outputs)  # one that only gives a shape would cut a part in two
                found.add(node)
        # PyTorch draws random numbers, so that the float and the quantized model can draw alike.
        return {node for node in found if node.op_type not in RANDOM or node in unknown}

    def _read_by_value(self) -> set[ir.Value]:
        found = set(self.graph.outputs)
        for node in reversed(self.graph):
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.outputs):
                found.update(self.reads[node])
        return found

    def in_order(self, passed: set[ir.Node]) -> list[ir.Node | Part]:
        """The other nodes that are needed, and the parts, in an order in which they can run."""
        levels: dict[ir.Value, int] = defaultdict(int)  # even for the others, and odd for parts
        for node in self.graph:
            level = max(map(levels.__getitem__, self.reads[node]), default=0)
            is_sizes = not any(self.sources[y] for y in node.outputs)
            level += level % 2 != (node in passed) and (node in passed or not is_sizes)
            levels |= dict.fromkeys(node.outputs, level)
        by_level: dict[int, list[ir.Node]] = defaultdict(list)
        for node in self.graph:
            by_level[levels[node.outputs[0]]].append(node)
        order, needed = list[ir.Node | Part](), set(self.graph.outputs)
        for level in sorted(by_level, reverse=True):
            for node in (node for node in reversed(by_level[level]) if node not in passed):
                if not needed.isdisjoint(node.outputs):
                    order.append(node)
                    needed.update(self.reads[node])
            own = [node for node in by_level[level] if node in passed]
            if outputs := [y for node in own for y in node.outputs if y in needed]:
                order.append(part := self._part(set(own), outputs, passed))
                needed.update(part.inputs)
        return order[::-1]

    def _part(self, own: set[ir.Node], outputs: list[ir.Value], passed: set[ir.Node]) -> Part:
        nodes, needed = [], dict.fromkeys(outputs)
        for node in (n for n in reversed(self.graph) if not needed.keys().isdisjoint(n.outputs)):
            is_sizes = node not in passed and not any(self.sources[y] for y in node.outputs)
            if node in own or (is_sizes and get_const_tensor(node.outputs[0]) is None):
                nodes.append(node)
                needed |= dict.fromkeys(self.reads[node])
        made = {y for node in nodes for y in node.outputs}
        return Part(nodes[::-1], [x for x in needed if x not in made], outputs)
