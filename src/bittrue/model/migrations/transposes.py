"""Until checkpoint version 8, three names for a transpose hid a transformer's attention."""

from dataclasses import replace

from bittrue.capture.checking import Capture
from bittrue.graph.nodes import Graph

_UNSEEN = {"swapdims", "moveaxis", "numpy_T"}


def _unseen(graph: Graph) -> Graph:
    return replace(graph, rearrangements=graph.rearrangements - _UNSEEN)


def with_transposes_unseen(capture: Capture) -> list[Capture]:
    """The capture as those releases made it, if that can be another."""
    graph = capture.graph
    differs = graph.rewrites and any(node.op in _UNSEEN for node in graph.captured)
    return [capture.rewritten((_unseen, *graph.rewrites))] if differs else []
