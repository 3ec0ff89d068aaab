"""Finding the input axes that a recurrent model reads as time and as batch."""

import re

from torch import nn

from bittrue.capture.calls import BATCH, Call, DynamicAxes
from bittrue.capture.checking import checked_trace, isolated
from bittrue.ir.recurrence import RECUR


def sequence_axes(model: nn.Module, call: Call, default: DynamicAxes) -> DynamicAxes:
    """Trace with every axis free, and see which sizes arrive at the recurrences."""
    free: DynamicAxes = [{a: "" for a, n in enumerate(t.shape) if n > 1} for t in call.tensors]
    with isolated(call.tensors[0].device):
        graph = checked_trace(model, call.resized(free, {}), free)
    names: dict[int | str, str] = {}
    for node in graph:
        if node.op == RECUR:
            time, batch = (re.findall(r"s\d+", str(size)) for size in graph[node.first].sizes[:2])
            for symbol in time:
                others = sum(name != BATCH for name in names.values())
                names.setdefault(symbol, f"length_{others}" if others else "length")
            if len(batch) == 1 and BATCH not in names.values():
                names.setdefault(batch[0], BATCH)
    axes = [
        {axis: names[size] for axis, size in enumerate(graph[name].sizes) if size in names}
        for name in graph.inputs
    ]
    if axes[0].get(0, BATCH) != BATCH:  # time comes first
        return axes
    for found, usual, name in zip(axes, default, graph.inputs, strict=True):
        # A batch of one, or an input that meets the batch only later, keeps the usual rule.
        varies = usual and (isinstance(graph[name].sizes[0], str) or graph[name].sizes[0] == 1)
        if varies and 0 not in found and BATCH not in found.values():
            found[0] = BATCH
    return axes
