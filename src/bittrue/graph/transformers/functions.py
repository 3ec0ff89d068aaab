"""Activations that are written out, and arithmetic that an integer device lacks."""

import math
from dataclasses import replace
from typing import Any

import torch

from bittrue.graph.editor import Editor
from bittrue.graph.nodes import Node
from bittrue.graph.transformers import norms
from bittrue.ir.composites import RSQRT
from bittrue.ir.values import Ref

_GATES = {"tanh": "tanh", "erf": "none"}  # and the `approximate` of the GELU that has each
_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "square")
_MOST_NODES = 12


def recognize(e: Editor, node: Node) -> None:
    """A GELU in any spelling: a few nodes of one tensor, which are tried on numbers."""
    if node.op not in ("mul", "div") or not node.is_float:
        return
    inside: dict[str, Node] = {node.name: node}
    edge = _tensors(e, node)
    while edge and len(inside) <= _MOST_NODES:
        gates = [n.op for n in inside.values() if n.op in _GATES]
        if len(edge) == len(gates) == 1 and _is_gelu(e, inside, Ref(*edge), _GATES[gates[0]]):
            e.add("", "gelu", e.shape(node), self=Ref(*edge), approximate=_GATES[gates[0]])
            return
        latest = next(name for name in reversed(e.nodes) if name in edge)
        if e.nodes[latest].op not in (*_ARITHMETIC, *_GATES) or e.nodes[latest].shape != node.shape:
            return
        inside[latest] = e.nodes[latest]
        edge = edge - {latest} | _tensors(e, inside[latest])


def _tensors(e: Editor, node: Node) -> set[str]:
    return {name for name in node.inputs if e.number(Ref(name)) is None}


def _is_gelu(e: Editor, inside: dict[str, Node], source: Ref, approximate: str) -> bool:
    x = torch.linspace(-6, 6, 49, dtype=torch.float64, device="cpu")
    values = {source.name: x}

    def read(argument: Any) -> Any:
        if not isinstance(argument, Ref):
            return argument
        return values.get(argument.name, torch.tensor(e.number(argument) or 0.0, device="cpu"))

    for name, node in reversed(inside.items()):
        values[name] = node.apply({key: read(value) for key, value in node.args.items()})
    expected = torch.nn.functional.gelu(x, approximate=approximate)
    fits = e[source].shape == e.node.shape
    return fits and torch.allclose(values[e.node.name], expected, 0, 1e-4)


def as_sums_and_products(e: Editor, node: Node) -> None:
    args = node.args
    if not node.is_float or node.name in e.graph.known or args.get("alpha", 1) != 1:
        return
    if node.op in ("add", "mul"):
        reals = {key: _real(e, args[key]) for key in ("self", "other")}
        e.nodes[node.name] = replace(node, args=args | reals)
    elif node.op == "masked_fill" and e.number(args["value"]) == 0:
        keep = e.add("keep", "logical_not", e.shape(args["mask"]), self=args["mask"])
        e.binary("", "mul", node.first, _real(e, e.with_(keep, dtype=torch.bool)))
    elif node.op == "neg":
        e.binary("", "mul", node.first, -1.0)
    elif node.op == "square" or (node.op == "pow" and args["exponent"] == 2):
        e.binary("", "mul", node.first, node.first)
    elif node.op in ("sub", "rsub"):
        kept, taken = (node.first, args["other"])[:: -1 if node.op == "rsub" else 1]
        if isinstance(taken, Ref) and not e[taken].is_float:
            return
        negative = e.binary("negated", "mul", taken, -1.0) if isinstance(taken, Ref) else -taken
        e.binary("", "add", *((kept, negative) if isinstance(kept, Ref) else (negative, kept)))
    elif node.op == "div" and not args.get("rounding_mode") and not norms.unit_length(e, node):
        _division(e, node.first, args["other"])
    elif node.op == "sum" and e[node.first].is_float and len(args.get("dim") or ()) == 1:
        _sum(e, node.first, args["dim"][0] % e[node.first].rank, args["keepdim"])


def _real(e: Editor, x: Any) -> Any:
    if not isinstance(x, Ref) or e[x].shape is None or e[x].is_float:
        return x
    return e.add("real", "to.dtype", e.shape(x), self=x, dtype=e.node.dtype)


def _division(e: Editor, x: Ref, divisor: Any) -> None:
    if number := e.number(divisor):
        e.with_(e.binary("", "mul", x, 1 / number), shape=e.node.shape)
    elif isinstance(divisor, Ref) and e[divisor].is_float and e.is_constant(divisor):
        e.binary("", "mul", x, e.add("inverse", "reciprocal", e.shape(divisor), self=divisor))
    elif (floor := e.maker(divisor, "clamp", "clamp_min")) and floor.is_float:
        # A count with a floor, as under a masked mean. It is positive, and so has a root.
        least = e.number(floor.args["min"]) or 0
        if 0 < least <= 1e-3 and floor.args.get("max") is None and e[floor.first].is_float:
            root = e.add("root", RSQRT, e.shape(divisor), self=floor.first, eps=least)
            half = e.binary("half", "mul", x, e.with_(root, wide=True))
            e.binary("", "mul", e.with_(half, wide=True), root)


def _sum(e: Editor, x: Ref, axis: int, keep: bool) -> None:
    """Over one of the last two axes, as a product with ones."""
    shape, place = e.shape(x), axis - e[x].rank
    if len(shape) < 2 or place < -2 or not math.prod(e[x].example):
        return
    order = slice(None, None, 1 if place == -1 else -1)
    options = {"dtype": e.node.dtype, "device": torch.device("cpu")}
    size = [e.size("count", x, axis), 1][order]
    ones = e.add("ones", "ones", [shape[axis], (1, 1)][order], size=size, **options)
    total = e.with_(e.matmul("" if keep else "total", *[x, ones][order]), wide=True)
    if not keep:
        e.add("", "squeeze.dim", e.shape(e.node), self=total, dim=axis)
