"""Passing the user's data, batches or a callback, to a function of the eval graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.model import batches
from bittrue.model.quantized_model import QuantizedModel
from bittrue.terminal import progress as progress_bar


def is_function(data: Any) -> bool:
    return callable(data) and not hasattr(data, "__iter__")


def feed(
    qmodel: QuantizedModel,
    data: Any,
    run: Callable[[Graph, list[Tensor]], list[Any]],
    label: str,
    progress: bool | None,
) -> None:
    """`run` returns the graph's outputs, which only a callback reads."""

    def step(graph: Graph, inputs: list[Tensor]) -> list[Any]:
        with torch.no_grad(), torch.autocast(qmodel.simulation.device.type, enabled=False):
            outputs = run(graph, inputs)
        advance()
        return outputs

    with (
        progress_bar(label, batches.count(data), progress) as advance,
        qmodel.simulation.intercepted(step),
    ):
        if is_function(data):
            data(qmodel)
            return
        given = batches.iterate(data, "calibration")
        for call in qmodel.simulation.calls(given, "Calibration batch"):
            if call.tensors[0].numel():
                step(qmodel.simulation.graph_for(call), call.tensors)
