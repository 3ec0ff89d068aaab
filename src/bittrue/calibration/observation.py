"""One float pass that summarizes every tensor that will be quantized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.folded_run import FoldedRun, Folding
from bittrue.calibration.large_states import COMPUTED, computed_states
from bittrue.calibration.misfits import PART
from bittrue.graph.nodes import Graph, Node
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics.histogram import Histogram, summarize
from bittrue.operators import operator_for
from bittrue.planning.sharing import returned_concats
from bittrue.quantized.layers import along


@dataclass
class Statistics:
    histograms: dict[str, Histogram] = field(default_factory=dict)  # by grid
    channels: dict[str, Tensor] = field(default_factory=dict)  # by scaling: (2, channels) extremes
    batches: int = 0
    skipped: int = 0
    moments: dict[str, Tensor] = field(default_factory=dict)  # (3, channels): see `tokens.py`

    def absorb(self, other: "Statistics") -> None:
        for key, histogram in other.histograms.items():
            self.histograms[key] = (
                self.histograms[key] + histogram if key in self.histograms else histogram
            )
        for key, extremes in other.channels.items():
            self.widen(key, extremes)
        for key, moments in other.moments.items():
            self.moments[key] = self.moments.get(key, 0) + moments
        self.batches += other.batches
        self.skipped += other.skipped

    def widen(self, key: str, extremes: Tensor) -> None:
        if (old := self.channels.get(key)) is not None:
            extremes = torch.stack([old[0].minimum(extremes[0]), old[1].maximum(extremes[1])])
        self.channels[key] = extremes


class Observer(Folding):
    """What all batches share."""

    def __init__(self, qmodel: QuantizedModel, quantized_weights: bool = False) -> None:
        super().__init__(qmodel.simulation, quantized_weights)
        self.qmodel, plan, graph = qmodel, qmodel.plan, qmodel.simulation.graph
        self.watched = qmodel.simulation.bound(graph).observed
        self.parts = {name for step in returned_concats(plan, graph) for name in step.operands}
        self.flags = qmodel.quantizers.flags()
        # A clamp may overwrite a result that only it reads.
        self.in_place = {
            step.clamps[0]
            for step in plan.steps
            if step.clamps and graph[graph[step.clamps[0]].first].op in ("batch_norm", "add")
        }


class Observation(FoldedRun):
    def __init__(self, observer: Observer, graph: Graph, inputs: Sequence[Tensor]) -> None:
        super().__init__(observer, graph, inputs)
        self.observer, self.plan = observer, observer.qmodel.plan
        self.statistics = Statistics(batches=1)
        self.nonfinite: str | None = None

    def observe(self) -> list[Any]:
        """A run whose outputs nobody reads, and which need not give any."""
        return self.run()

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        if self.is_main and node.name in self.observer.in_place:
            return self.values[node.first.name].clamp_(*operator_for(node).bounds(node))
        return super().compute(node, **replaced)

    def result(self, node: Node, value: Any) -> Any:
        if self.nonfinite or not node.is_float or value.numel() == 0:
            return value
        if node.name in self.observer.parts:
            self.statistics.absorb(Statistics({node.name + PART: Histogram.of(value)}))
        if (key := self.observer.watched.get(node.name)) is None:
            if node.name in self.graph.outputs and value.isnan().any():
                self.nonfinite = node.name
            return value
        grid, scaling = self.plan.grids[key], self.plan.scaling_of(node.name)
        held = value if grid.window == grid.held_window else value.clamp(*grid.window)
        planned = self.plan.scalings[scaling] if scaling else None
        histogram, extremes = summarize(held, planned.axis if planned else None)
        if scaling and planned:
            self.statistics.widen(scaling, extremes)
            factors = self.observer.qmodel.quantizers.factors(scaling, self.observer.flags)
            if factors and not planned.smoothed:
                gain, shift = (along(factor, planned.axis, value.dim()) for factor in factors)
                histogram = Histogram.of((held - shift) * gain)
        self.statistics.absorb(Statistics({key: histogram}))
        if (later := computed_states(self.graph, node.name, value)) is not None:
            self.statistics.absorb(Statistics({key + COMPUTED: Histogram.of(later)}))
        if not math.isfinite(histogram.low + histogram.high):
            self.nonfinite = node.name
        return value
