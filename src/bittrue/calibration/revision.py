"""Changing a plan for what calibration has found."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from bittrue.errors import QuantizationWarning, and_more
from bittrue.graph.nodes import Graph
from bittrue.model.encodings.replanning import replan
from bittrue.model.simulation import Simulation
from bittrue.planning.per_token import with_zeros_kept

_MOST_BYTES = 2**28
_PRUNED = 0.01  # the share of zeros, in the rows that are not all zero


class Spare:
    """An evenly spread share of the batches, since the data may not be readable twice."""

    def __init__(self) -> None:
        self.calls: list[tuple[Graph, list[Tensor]]] = []
        self._seen, self._stride, self._bytes = 0, 1, 0

    def __call__(self, graph: Graph, inputs: list[Tensor]) -> None:
        if self._seen % self._stride == 0:
            with torch.inference_mode(False):  # loaders may reuse their buffers
                self.calls.append((graph, [x.detach().clone() for x in inputs]))
            self._bytes += sum(x.nbytes for x in inputs)
        self._seen += 1
        if self._bytes > _MOST_BYTES and len(self.calls) > 2:
            self.calls, self._stride = self.calls[::2], self._stride * 2
            self._bytes = sum(x.nbytes for _, inputs in self.calls for x in inputs)


def leave_in_float(simulation: Simulation, names: list[str]) -> None:
    options, target = simulation.setup.options, simulation.target
    # A joined output costs a phone nothing, but other devices hand the work to their CPU.
    named = [n for n in names if simulation.graph[n].op != "cat" or target.abilities.integers_only]
    revised = replace(options, left_float=(*options.left_float, *names))
    if named:
        rule = simulation.planned(revised)[named[0]].rule
        warnings.warn(
            f"On the target {target.name!r}, {and_more(named)} is left to the CPU, in float: "
            f"{rule}.",
            QuantizationWarning,
            stacklevel=5,
        )
    replan(simulation, revised)


def keep_pruned_zeros(simulation: Simulation) -> None:
    """A rotation would fill them, so pruned weights get none."""
    plan = simulation.plan

    def is_pruned(layer: str) -> bool:
        counts = (rows := simulation.layer(plan.layers[layer]).raw).count_nonzero(1)
        return bool(counts.sum() < (1 - _PRUNED) * counts.count_nonzero() * rows.shape[1])

    keys = {key for key, w in plan.weights.items() if w.rotation > 1 and is_pruned(w.step)}
    simulation.reformat(simulation.target, with_zeros_kept(plan, keys))
