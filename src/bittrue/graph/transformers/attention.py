"""Attention as two products with a softmax between them."""

import re
from dataclasses import replace

import torch

from bittrue.graph.editor import Editor
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.composites import SOFTMAX
from bittrue.ir.values import Ref

_FUSED = "scaled_dot_product_attention"
_SOFTMAXES = ("softmax", "_softmax")
PRODUCTS = ("matmul", "bmm", "mm")


def softmax_of(product: Node, graph: Graph) -> Node:
    """What gives its first factor. That is a softmax if the product ends an attention."""
    source = graph[product.first]
    while source.op in graph.rearrangements or source.op in ("dropout", "to"):
        source = graph[source.first]
    return source


def is_attention(node: Node, graph: Graph) -> bool:
    if node.op not in PRODUCTS:
        return node.op == _FUSED
    return softmax_of(node, graph).op in (*_SOFTMAXES, SOFTMAX)


def products_as_matmul(e: Editor, node: Node) -> None:
    args = node.args
    if node.op == "baddbmm" and args["beta"] in (0, 1):
        product = e.matmul("product", args["batch1"], args["batch2"])
        if args["alpha"] != 1 or not args["beta"]:
            product = e.binary("scaled" * bool(args["beta"]), "mul", product, args["alpha"])
        if args["beta"]:
            e.binary("", "add", product, args["self"])
    elif node.op == "einsum" and len(args["tensors"]) == 2:
        _einsum(e, args["equation"].replace(" ", ""), *args["tensors"])


def _einsum(e: Editor, equation: str, a: Ref, b: Ref) -> None:
    """Only one that has a single axis of each kind, beside those of the batch."""
    if not (found := re.fullmatch(r"(\w+),(\w+)->(\w+)", equation)):
        return
    left, right, out = found.groups()
    batch = [axis for axis in out if axis in left and axis in right]
    kinds = set(left) - set(right), set(left) - set(out), set(right) - set(left)
    lengths = {len(batch) + 2, *(len(x) for axes in (left, right, out) for x in (axes, set(axes)))}
    if len(lengths) > 1 or any(len(kind) != 1 for kind in kinds) or not kinds[1] <= set(right):
        return
    (row,), (inner,), (column,) = kinds
    a = e.permuted("left", a, [left.index(axis) for axis in (*batch, row, inner)])
    b = e.permuted("right", b, [right.index(axis) for axis in (*batch, inner, column)])
    if e[a].example[-1] == e[b].example[-2]:
        e.permuted("", e.matmul("product", a, b), [[*batch, row, column].index(x) for x in out])


def take_apart(e: Editor, node: Node) -> None:
    args = node.args
    if node.op in _SOFTMAXES and node.rank and node.dtype == e[node.first].dtype:
        softmax(e, "", node.first, args["dim"] % node.rank - node.rank, None, None)
    if node.op != _FUSED:
        return
    query, key, value, mask = (args[name] for name in ("query", "key", "value", "attn_mask"))
    sizes = [size for x in (query, key, value) for size in e[x].sizes]
    fixed = (
        e[query].sizes[-1:] * (args["scale"] is None) + e[query].sizes[-3:-2] * args["enable_gqa"]
    )
    if 0 in sizes or any(isinstance(size, str) for size in fixed):
        return
    if args["enable_gqa"]:
        key, value = (_for_each_head(e, x, query, n) for x, n in ((key, "keys"), (value, "values")))
    rank = e[key].rank
    columns = e.permuted("columns", key, [*range(rank - 2), rank - 1, rank - 2])
    scale = e[query].example[-1] ** -0.5 if args["scale"] is None else args["scale"]
    scores = e.matmul("scores", _scaled(e, query, e.node, scale), columns)
    if args["is_causal"]:
        mask = _causal(e, query, key)
    elif mask is not None and not e[mask].rank:
        mask = e.unsqueezed("mask", mask, 0)
    is_bias = mask is not None and e[mask].is_float
    weights = softmax(e, "softmax", scores, -1, *((None, mask) if is_bias else (mask, None)))
    if args["dropout_p"]:
        options = {"input": weights, "p": args["dropout_p"], "train": True}
        weights = e.with_(e.add("dropout", "dropout", e.shape(weights), **options), impure=True)
    e.with_(e.matmul("", weights, value), shape=node.shape)


def softmax(e: Editor, label: str, x: Ref, dim: int, keep: Ref | None, bias: Ref | None) -> Ref:
    return e.add(label, SOFTMAX, e.shape(x), self=x, dim=dim, keep=keep, bias=bias)


def _for_each_head(e: Editor, x: Ref, query: Ref, label: str) -> Ref:
    shape, heads = e.shape(x), e.shape(query)[-3]
    if (repeats := heads[1] // shape[-3][1]) == 1:
        return x
    shape[-3] = heads
    return e.add(label, "repeat_interleave.self_int", shape, self=x, repeats=repeats, dim=-3)


def _causal(e: Editor, query: Ref, key: Ref) -> Ref:
    shape = [e.shape(query)[-2], e.shape(key)[-2]]
    size = [e.size("queries", query, -2), e.size("length", key, -2)]
    every = e.add("every", "ones", shape, size=size, dtype=torch.bool, device=torch.device("cpu"))
    earlier = e.add("causal", "tril", shape, self=e.with_(every, dtype=torch.bool), diagonal=0)
    return e.with_(earlier, dtype=torch.bool)


def scale_queries(e: Editor, node: Node) -> None:
    """A number that multiplies a product of activations goes to its first factor."""
    e.nodes[node.name] = node
    if (found := e.factor(Ref(node.name))) is None or not node.is_float:
        return
    product = e.maker(found[0], *PRODUCTS)
    if product is None or not e.graph.only_user(product.name) or e.is_constant(product.first):
        return
    del e.nodes[node.name]
    args = product.args | {"self": _scaled(e, product.first, product, found[1])}
    e.nodes[node.name] = replace(product, name=node.name, args=args)


def _scaled(e: Editor, x: Ref, product: Node, scale: float) -> Ref:
    """The multiplication goes right after the layer that gives `x`, which then takes it in."""
    if scale == 1:
        return x
    source, reader = x, None
    while source.name in e.graph.nodes and e.graph.only_user(source.name):
        if e[source].op == "linear" and reader and product.inputs.count(x.name) < 2:
            e.between(source, reader, lambda: e.binary("scaled", "mul", source, scale))  # noqa: B023
            return x
        if e[source].op not in e.graph.rearrangements:
            break
        source, reader = e[source].first, e[source]
    return e.binary("queries_scaled", "mul", x, scale)
