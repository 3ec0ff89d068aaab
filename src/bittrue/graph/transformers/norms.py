"""Layer and RMS norms: finding those that are written out, and writing them out in integers."""

import math
from typing import Any

import torch

from bittrue.graph.editor import Editor
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.composites import RSQRT
from bittrue.ir.geometry import epsilon
from bittrue.ir.values import Ref

_MOST_PIECES = 10
_SQUARES = "square", "pow", "mul"
_BETWEEN = *_SQUARES, "add", "sub", "div", "maximum", "clamp", "clamp_min", "reshape", "expand"


def is_norm(node: Node) -> bool:
    return node.op in ("layer_norm", "rms_norm")


def _over_last(e: Editor, x: Any, *ops: str) -> Ref | None:
    """The tensor of which `x` is such a reduction over the last axis, which stays."""
    node = e.maker(x, *ops)
    plain = node and node.args.get("keepdim") and node.args.get("ord", 2) == 2
    return node.first if node and plain and node.args["dim"] in ([-1], [node.rank - 1]) else None


def _squared(e: Editor, x: Any) -> Ref | None:
    if (node := e.maker(x, "pow", "square", "mul")) is None:
        return None
    return node.first if list(node.args.values())[1:] in ([], [2], [node.first]) else None


def _centred(e: Editor, x: Any) -> Ref | None:
    node = e.maker(x, "sub")
    return node.first if node and _over_last(e, node.args["other"], "mean") == node.first else None


def _spread(e: Editor, x: Any, numerator: Ref) -> float | None:
    """The epsilon, if `x` is that plus the mean square of `numerator`."""
    if (node := e.maker(x, "add")) is None or (eps := e.number(node.args["other"])) is None:
        return None
    source = _centred(e, numerator)
    squared = _squared(e, _over_last(e, node.first, "mean"))
    if squared == numerator or (source and _centred(e, squared) == source):
        return eps
    if source and _over_last(e, node.first, "var") == source:
        options = e[node.first].args
        return eps if options.get("correction", options.get("unbiased")) == 0 else None
    return None


def _under_root(e: Editor, x: Any, exponent: float) -> Any:
    node = e.maker(x, "pow", "sqrt" if exponent > 0 else "rsqrt")
    return node.first if node and node.args.get("exponent", exponent) == exponent else None


def recognize(e: Editor, node: Node) -> None:
    """A norm, and then the constant weight and bias that follow it."""
    if node.op not in ("mul", "div", "add") or node.args.get("alpha", 1) != 1:
        return
    if node.args.get("rounding_mode") or not node.rank or not isinstance(node.sizes[-1], int):
        return
    pair = node.args["self"], node.args["other"]
    for x, other in (pair, pair[::-1])[: 1 if node.op == "div" else 2]:
        if not isinstance(x, Ref) or (e[x].shape, e[x].dtype) != (node.shape, node.dtype):
            continue
        if is_norm(norm := e[x]) and norm.origin and node.op != "div":
            key = "weight" if node.op == "mul" else "bias"
            free = norm.args.get(key, 0) is None and norm.args.get("bias") is None
            fits = isinstance(other, Ref) and e[other].sizes == node.sizes[-1:]
            if free and fits and e.is_constant(other) and e.graph.only_user(x.name):
                e.add("", norm.op, e.shape(node), **norm.args | {key: other})
        root = _under_root(e, other, 0.5 if node.op == "div" else -0.5)
        if node.op != "add" and (eps := _spread(e, root, x)) is not None:
            source, options = _centred(e, x), {"normalized_shape": [node.sizes[-1]], "weight": None}
            if source:
                e.add("", "layer_norm", e.shape(node), input=source, **options, bias=None, eps=eps)
            else:
                e.add("", "rms_norm", e.shape(node), input=x, **options, eps=eps)


def has_norm_from_sums(graph: Graph) -> bool:
    """Whether a sequence is divided by a deviation that comes from two sums, as in Flax."""
    for root in (node for node in graph if node.op in ("sqrt", "rsqrt")):
        sums, near = set(), [root]
        for _ in range(_MOST_PIECES):
            sums |= {graph[x.first].op in _SQUARES for x in near if _sums_a_sequence(x, graph)}
            inner = (x for x in near if x.op in _BETWEEN or x is root)
            near = [graph[name] for name in {name for x in inner for name in x.inputs}]
        if sums == {True, False}:
            return True
    return False


def _sums_a_sequence(node: Node, graph: Graph) -> bool:
    return node.op in ("sum", "mean") and graph[node.first].rank == 3


def unit_length(e: Editor, node: Node) -> bool:
    """`F.normalize` over the last axis, as an RMS norm."""
    divisor, width = node.args["other"], node.sizes[-1] if node.rank else ""
    while wrapper := e.maker(divisor, "expand", "clamp_min", "clamp"):
        if wrapper.op != "expand" and not 0 < (e.number(wrapper.args["min"]) or 0) <= 1e-6:
            return False
        divisor = wrapper.first
    if not isinstance(width, int) or _over_last(e, divisor, "linalg_vector_norm") != node.first:
        return False
    weight = e.literal("weight", torch.full((width,), width**-0.5))
    options = {"normalized_shape": [width], "weight": weight, "eps": 1e-12}
    e.add("", "rms_norm", e.shape(node), input=node.first, **options)
    return True


def take_apart(e: Editor, node: Node, whole: tuple[str, ...]) -> None:
    """Products, sums and one table. All but the result have 16 bits."""
    if not is_norm(node) or len(node.args["normalized_shape"]) != 1 or not 1 < node.rank < 5:
        return
    x, weight, bias, width = node.first, node.args["weight"], node.args.get("bias"), node.sizes[-1]
    if (node.op in whole and e.is_constant([weight, bias])) or not isinstance(width, int):
        return
    if node.op == "layer_norm":
        shares = e.literal("shares", torch.full((width, 1), -1 / width))
        mean = e.with_(e.matmul("mean", x, shares), wide=True)
        x = e.with_(e.binary("centred", "add", x, mean), wide=True)
    # One product gives the sum of squares unrounded, however far apart the values lie.
    row, column = e.unsqueezed("row", x, -2), e.unsqueezed("column", x, -1)
    squares = e.with_(e.matmul("squares", row, column), wide=True)
    eps = max(epsilon(node) * width, 1e-30)
    inverse = e.add("inverse", RSQRT, e.shape(squares), self=squares, eps=eps)
    options = {"self": e.with_(inverse, wide=True), "dim": node.rank}
    factor = e.add("factor", "squeeze.dim", e.shape(squares)[:-1], **options)
    x = e.with_(e.binary("unit", "mul", x, factor), wide=True)
    gain = math.sqrt(width) if weight is None else e.binary("gain", "mul", weight, math.sqrt(width))
    x = e.binary("" if bias is None else "scaled", "mul", x, gain)
    if bias is not None:
        e.binary("", "add", e.with_(x, wide=True), bias)
