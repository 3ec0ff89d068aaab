"""Taking the mask out of a softmax's scores, so that no grid has to hold it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from bittrue.graph.editor import Editor
from bittrue.graph.nodes import Graph, Node
from bittrue.graph.transformers.attention import softmax
from bittrue.ir.composites import SOFTMAX
from bittrue.ir.values import Ref

MASKED = -100.0  # a term this low leaves nothing of a score
_PICKS = ("expand", "slice", "select", "repeat")
_SCALINGS = ("add", "sub", "rsub", "mul", "div", "neg")
_CHOICES = ("where", "masked_fill")
_PASSED_ON = {*_SCALINGS, *_CHOICES, "to", "triu", "tril", "cat", "pad"}
# What is added to the scores, and where they count. None stands for nothing, and for everywhere.
Parts = tuple[Ref | None, Ref | None]


@dataclass(frozen=True)
class _TwoValued:
    condition: Ref
    chosen: float
    other: float


class Separator:
    def __init__(self, graph: Graph, parameters: frozenset[str], wide: bool) -> None:
        self._wide, self._known = wide, dict[str, Parts]()
        # What comes out of a layer or a parameter is data. Anything else may be a mask.
        self._suspects: set[str] = set()
        for node in graph:
            floats = [name for name in node.inputs if graph[name].is_float]
            if node.op == "state":
                suspect = node.args["path"] not in parameters
            elif node.op in _CHOICES or not floats:
                suspect = node.rank > 0
            else:
                passes_on = node.op in _PASSED_ON or _moves(node, graph)
                suspect = passes_on and not self._suspects.isdisjoint(floats)
            self._suspects.update([node.name] * (suspect and node.is_float))

    def __call__(self, e: Editor, node: Node) -> None:
        if node.op != SOFTMAX:
            return
        x, dim, keep, bias = node.args.values()
        parts: Parts = self._split(e, x) if e[x].op in ("add", *_CHOICES) else (x, None)
        parts = _joined(e, parts, (None, keep))
        scores, keep = _joined(e, parts, self._split(e, bias)) if bias else parts
        if scores is not None and e[scores].shape == node.shape:
            e.with_(softmax(e, "", scores, dim, keep, None), wide=self._wide)

    def _split(self, e: Editor, x: Ref) -> Parts:
        if x.name not in self._known:
            self._known[x.name] = self._parts(e, x) if x.name in self._suspects else (x, None)
        return self._known[x.name]

    def _parts(self, e: Editor, x: Ref) -> Parts:
        node = e[x]
        if e.number(x) == 0:
            return None, None
        found = _two_valued(e, x)
        if found and max(both := (found.chosen, found.other)) == 0 and min(both) <= MASKED:
            return None, _truth(e, found.condition, found.chosen == 0)
        if e.maker(x, "add") and isinstance(node.args["other"], Ref):
            return _joined(e, self._split(e, node.first), self._split(e, node.args["other"]))
        if choice := _choice(node):
            condition, *sides = choice
            for holds, (kept, fill) in zip((True, False), (sides, sides[::-1]), strict=True):
                if isinstance(kept, Ref) and (e.number(fill) or 0) <= MASKED:
                    return _joined(e, self._split(e, kept), (None, _truth(e, condition, holds)))
        if _moves(node, e.graph):
            value, keep = self._split(e, node.first)
            if all(part is None or e[part].shape == e[node.first].shape for part in (value, keep)):
                return value and _moved(e, node, value), keep and _moved(e, node, keep)
        keep = _logical(e, e.add("keep", "gt.Scalar", e.shape(x), self=x, other=MASKED))
        return e.binary("rest", "mul", _clamped(e, x), keep), keep


def _moves(node: Node, graph: Graph) -> bool:
    return node.op in _PICKS or node.op in graph.rearrangements


def _clamped(e: Editor, x: Ref) -> Ref:
    return e.add("finite", "clamp_min", e.shape(x), self=x, min=MASKED)


def _logical(e: Editor, x: Ref) -> Ref:
    return e.with_(x, dtype=torch.bool)


def _truth(e: Editor, x: Ref, holds: bool) -> Ref:
    """Where `x` is not zero, or with `holds` false, where it is."""
    if e[x].dtype == torch.bool and holds:
        return x
    if e[x].dtype == torch.bool:
        return _logical(e, e.add("keep", "logical_not", e.shape(x), self=x))
    test = "ne.Scalar" if holds else "eq.Scalar"
    return _logical(e, e.add("keep", test, e.shape(x), self=x, other=0))


def _joined(e: Editor, a: Parts, b: Parts) -> Parts:
    value = e.binary("biased", "add", a[0], b[0]) if a[0] and b[0] else a[0] or b[0]
    keep = _logical(e, e.binary("both", "__and__", a[1], b[1])) if a[1] and b[1] else a[1] or b[1]
    return value, keep


def _moved(e: Editor, move: Node, x: Ref) -> Ref:
    call = f"{move.op}.{move.overload}"
    return e.with_(e.add("mask", call, e.shape(move), **move.args | {"self": x}), dtype=e[x].dtype)


def _choice(node: Node) -> tuple[Ref, Any, Any] | None:
    """The condition, what it chooses, and the other."""
    if node.op not in _CHOICES or len(node.args) != 3:
        return None
    a, b, c = node.args.values()
    return (a, b, c) if node.op == "where" else (b, c, a)


def _two_valued(e: Editor, x: Ref) -> _TwoValued | None:
    """At the root of its arithmetic, a tensor counts as ones and zeros."""
    node = e[x]
    if choice := _choice(node):
        chosen, other = map(e.number, choice[1:])
        return None if chosen is None or other is None else _TwoValued(choice[0], chosen, other)
    if not (node.op in (*_SCALINGS, "to") or _moves(node, e.graph)):
        return _TwoValued(x, 1, 0)
    others = [value for value in node.args.values() if isinstance(value, Ref)][1:]
    if (node.op in _SCALINGS and others) or (found := _two_valued(e, node.first)) is None:
        return None
    if _moves(node, e.graph):
        whole = e[found.condition].shape == e[node.first].shape
        return replace(found, condition=_moved(e, node, found.condition)) if whole else None
    values = node.of(torch.tensor([found.chosen, found.other], dtype=torch.float32, device="cpu"))
    return _TwoValued(found.condition, *values.float().tolist())
