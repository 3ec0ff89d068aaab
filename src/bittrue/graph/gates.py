"""Gated activations, `x * gate(x)`, in a form that lets each channel of `x` have its own scale.

A channel's scale passes through the product if the gate reads `x` through a depthwise layer that
undoes it. That layer's result needs only the gate's own range, such as -3 to 3.
"""

import math
from collections.abc import Collection

import torch

from bittrue.graph.editor import Editor, edited
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import Ref, map_refs

UNSCALED = "unscaled"  # labels a product with ones, which becomes that layer
NORMAL_CDF = "special_ndtr"
_CURVES = {"sigmoid", "hardsigmoid", "tanh", "softplus", NORMAL_CDF}
_CLAMPS = {"relu6", "hardtanh", "clamp"}
_STEPS = _CURVES | _CLAMPS | {"add", "sub", "mul", "div", "relu"}
_NOTHING = 0.015  # a result of the activation that is as good as zero


def _source(node: Node, graph: Graph) -> str | None:
    """The one tensor that it is a function of, if its other arguments are plain numbers."""
    tensors = [name for name in node.inputs if not _is_number(graph[name])]
    return tensors[0] if node.op in _STEPS and len(tensors) == 1 else None


def _is_number(node: Node) -> bool:
    return node.op == "literal" and node.args["value"].numel() == 1


def gate_of(product: Node, graph: Graph) -> tuple[str, list[Node]] | None:
    """For `x * gate(x)`: the name of `x`, and the nodes of the gate in their order."""
    if product.op != "mul" or len(set(product.inputs)) != 2:
        return None
    for x, name in product.inputs, product.inputs[::-1]:
        chain: list[Node] = []
        while name != x and (source := _source(graph[name], graph) or _unscaled(graph[name])):
            chain.insert(0, graph[name])
            name = source
        if name == x and any(node.op in _CURVES | _CLAMPS for node in chain):
            return x, chain
    return None


def _unscaled(node: Node) -> str | None:
    return node.first.name if is_unscaling(node) else None


def is_unscaling(node: Node) -> bool:
    return bool(node.origin) and node.name.rstrip("_").endswith(f".{UNSCALED}")


def dies_at(chain: list[Node], graph: Graph) -> float:
    """The value below which the activation gives next to nothing."""
    x = gate = torch.linspace(-16, 16, 513)
    for node in (node for node in chain if not is_unscaling(node)):

        def read(ref: Ref, gate: torch.Tensor = gate) -> torch.Tensor:
            own = graph[ref]
            return own.args["value"].cpu().reshape(()) if _is_number(own) else gate

        gate = node.apply(map_refs(node.args, read))
    first = int(((x * gate).abs() > _NOTHING * gate.abs().max()).int().argmax())
    return min(float(x[first - 1]), 0.0) if first else -math.inf


def gated(graph: Graph, with_gelu: bool) -> list[str]:
    """The results of the activations that `split` takes."""

    def is_gated(node: Node) -> bool:
        is_gelu = with_gelu and node.op == "gelu" and node.args.get("approximate") != "tanh"
        return is_gelu or node.op == "hardswish" or gate_of(node, graph) is not None

    data = (n for n in graph if n.dtype == torch.float32 and n.name not in graph.known)
    wide = (n for n in data if 2 <= n.rank <= 5 and isinstance(n.sizes[1], int) and n.sizes[1] > 1)
    return [node.name for node in wide if is_gated(node)]


def excitations(graph: Graph) -> dict[str, str]:
    """Each hard-sigmoid that weighs another tensor's channels, and their product."""
    pairs = ((n, graph.only_user(n.name)) for n in graph if n.op == "hardsigmoid")
    found = ((gate, user) for gate, user in pairs if user and user.op == "mul")
    return {gate.name: user.name for gate, user in found if graph.only_user(gate.first.name)}


def split(graph: Graph, names: Collection[str], fuses_clip: bool) -> Graph:
    """Where a layer takes in a clamp, it is the whole gate of a hard-swish. One of `excitations`
    becomes part of the layer before it in the same way, so that its result can have scales too.
    """

    def hard_gate(e: Editor, x: Ref, label: str) -> Ref:
        line = e.binary("shifted", "add", e.binary("sixth", "div", x, 6.0), 0.5)
        return e.add(label, "hardtanh", e.shape(x), self=line, min_val=0.0, max_val=1.0)

    def unscaled(e: Editor, x: Ref) -> Ref:
        ones = torch.ones(e[x].example[1], *[1] * (e[x].rank - 2))
        return e.binary(UNSCALED, "mul", x, e.literal("ones", ones))

    def edit(e: Editor, node: Node) -> None:
        if node.name not in names:
            return
        if found := gate_of(node, graph):
            x, first = Ref(found[0]), found[1][0]
            e.between(x, e.nodes[first.name], lambda: unscaled(e, x))
        elif node.op == "hardsigmoid":
            hard_gate(e, node.first, "")
        elif node.op in ("hardswish", "gelu"):
            gate, shape = unscaled(e, node.first), e.shape(node)
            if node.op == "hardswish" and fuses_clip:
                gate = hard_gate(e, gate, "gate")
            else:
                curve = NORMAL_CDF if node.op == "gelu" else "hardsigmoid"
                gate = e.add("gate", curve, shape, self=gate)
            e.binary("", "mul", node.first, gate)

    return edited(graph, edit)
