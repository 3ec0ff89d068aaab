"""Until checkpoint version 8, three names for a transpose hid a transformer's attention."""

from dataclasses import replace

from bittrue.capture.checking import Capture
from bittrue.graph.transformers import respelled
from bittrue.ir.groups import TRANSPOSES
from bittrue.planning.planar import lifted

_UNSEEN = {"swapdims", "moveaxis", "numpy_T"}


def with_transposes_unseen(capture: Capture) -> list[Capture]:
    """The capture as those releases made it, if that can be another."""
    graph = capture.graph
    if graph.spelling is None or not any(node.op in _UNSEEN for node in graph.captured):
        return []
    spelling = replace(graph.spelling, transposes=TRANSPOSES - _UNSEEN)
    return [replace(capture, graph=lifted(respelled(graph.captured, spelling), graph.lift))]
