"""Cutting a graph into runs of a few layers, at places where few tensors pass."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.graph.gates import is_unscaling
from bittrue.graph.nodes import Graph, Node
from bittrue.methods.measures import unmasked
from bittrue.model.padding import without_padding
from bittrue.numerics.formats import UNBOUNDED
from bittrue.planning import Plan, Step, regions
from bittrue.planning.blocks import vocabulary

_FEWEST_LAYERS, _MOST_LAYERS = 2, 6
_MASKED = 1e18  # a sum of squares that only stand-ins for infinity reach


@dataclass(frozen=True)
class Block:
    nodes: list[Node]
    layers: list[Step]
    results: list[str]  # its nodes that later layers depend on, and those of last layers
    live: set[str]  # all that is read after it


def distance(exact: Any, given: Any, tokens: Tensor | None) -> list[Tensor]:
    """A result's noise as a share of its signal, or nothing if it holds no floats."""
    if not (isinstance(exact, Tensor) and exact.is_floating_point() and exact.numel()):
        return []
    exact, given = (without_padding(x, tokens) for x in (exact, given))
    if not (signal := torch.linalg.vector_norm(exact) ** 2) < _MASKED:
        exact, given = unmasked(exact, exact), unmasked(given, exact)
        signal = exact.square().sum()
    return [F.mse_loss(given, exact, reduction="sum") / (signal + 1e-30)]


def blocks_of(plan: Plan, graph: Graph) -> list[Block]:
    """A residual block is one of them. What follows the last layer is in none."""
    nodes, place = list(graph), {node.name: index for index, node in enumerate(graph)}
    heads, feeding = vocabulary(graph), regions.before_layers(graph)
    layers = [step for step in plan.layers.values() if step.name in place]
    real = (s for s in layers if s.has_bias and not is_unscaling(graph[s.name]))
    counted = [place[step.name] for step in real if step.name not in heads]
    inside: set[int] = set()  # the nodes after which a step is still open
    for step in (step for step in plan.steps if step.name in place and step.output in place):
        inside.update(range(place[step.within or step.name], place[step.output]))
    alive, live = [], set[str]()
    for node, dead in zip(graph, graph.dead_after, strict=True):
        alive.append(live := (live | {node.name}) - set(dead))
    # Beyond its window, such a tensor may be as far from float as it likes.
    cut_off = {g.observed for g in plan.grids.values() if g.window != UNBOUNDED}
    passing = [len(names & feeding - graph.known) + len(names & cut_off) for names in alive]
    found, start = list[Block](), 0
    while left := [index for index in counted if index >= start]:
        first = left[min(_FEWEST_LAYERS, len(left)) - 1]
        limit = left[_MOST_LAYERS] if len(left) > _MOST_LAYERS else len(nodes)
        ends = [i for i in range(first, len(nodes)) if i not in inside]
        # It goes on to the last such place before the next layer, and so takes in an activation.
        end = min(
            [i for i in ends if i < limit] or ends[:1],
            key=lambda i: (
                max(passing[i], 1),
                sum(x <= i for x in left),
                i * (-1 if passing[i] else 1),
            ),
        )
        own = {node.name for node in nodes[start : end + 1]}
        steps = [step for step in layers if step.name in own]
        last = {s.output for s in steps if s.has_bias and not s.within} - feeding
        results = sorted(
            (alive[end] & feeding & own - cut_off | last) - graph.known, key=place.__getitem__
        )
        found.append(Block(nodes[start : end + 1], steps, results, alive[end] | set(graph.inputs)))
        start = end + 1
    return found
