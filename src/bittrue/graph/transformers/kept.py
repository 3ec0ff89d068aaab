"""Attention's products in the form that a cache wants: keys and values once, as they are kept."""

import torch

from bittrue.graph.editor import Editor
from bittrue.graph.nodes import Graph, Node
from bittrue.graph.transformers.attention import PRODUCTS, is_attention, softmax_of
from bittrue.ir.composites import HELD, MIX, SCORES
from bittrue.ir.groups import RESHAPES
from bittrue.ir.values import Ref

_LONG = 256


def is_long(node: Node) -> bool:
    """Whether it has many rows, and always as many, as an encoder of sound or pictures has."""
    return node.rank > 2 and isinstance(rows := node.sizes[-2], int) and rows >= _LONG


def attention_products(graph: Graph, but_long: bool) -> dict[str, str]:
    """By node, which of the two it is."""
    found: dict[str, str] = {}
    for node in (node for node in graph if node.op in PRODUCTS and is_attention(node, graph)):
        if but_long and is_long(node):
            continue
        found[node.name], pending = MIX, [softmax_of(node, graph).first.name]
        for name in pending:
            source = graph[name]
            if source.op in PRODUCTS and graph.known.isdisjoint(source.inputs):
                found.setdefault(name, SCORES)
            elif source.is_float and not (name in graph.known or "weight" in source.args):
                pending += [other for other in source.inputs if other not in pending]
    return found


def as_kept(e: Editor, node: Node, products: dict[str, str]) -> None:
    if (op := products.get(node.name)) is None:
        return
    first, second = node.args.values()
    rank, width = node.rank, e[second].sizes[-2 if op == SCORES else -1]
    if {e[first].rank, e[second].rank} != {rank} or rank < 2 or not isinstance(width, int):
        return
    heads = [e[x].sizes[1] for x in (first, second)]
    counted = isinstance(heads[0], int) and isinstance(heads[1], int) and heads[0] >= heads[1]
    if 0 in node.sizes or 0 in e[second].sizes or (rank == 4 and not counted):
        return
    second = _unrepeated(e, _as_rows(e, second) if op == SCORES else second)
    kept = e.add("keys" if op == SCORES else "values", HELD, e.shape(second), self=second)
    e.add("", op, e.shape(node), self=first, other=kept)


def _as_rows(e: Editor, columns: Ref) -> Ref:
    rank = e[columns].rank
    order = [*range(rank - 2), rank - 1, rank - 2]
    if (move := e.maker(columns, *e.graph.rearrangements - RESHAPES)) is not None:
        probe = torch.empty(tuple(range(2, rank + 2)), device="meta")
        if [size - 2 for size in move.of(probe).shape] == order:
            return move.first
    return e.permuted("rows", columns, order)


def _unrepeated(e: Editor, x: Ref) -> Ref:
    """Before each head was copied for the others of its group."""
    if e[x].rank != 4:
        return x
    source = None
    if repeat := e.maker(x, "repeat_interleave"):
        plain = isinstance(repeat.args.get("repeats"), int) and repeat.args["dim"] in (1, -3)
        source = repeat.first if plain else None
    elif (
        (merged := e.maker(x, "reshape"))
        and (copies := e.maker(merged.first, "expand"))
        and (apart := e.maker(copies.first, "unsqueeze"))
        and apart.rank == 5
        and apart.args["dim"] in (2, -3)
    ):
        source = apart.first
    if source is None or not isinstance(e[source].sizes[1], int):
        return x
    ours, theirs = (e[each].example for each in (x, source))
    return source if (ours[0], *ours[2:]) == (theirs[0], *theirs[2:]) else x
