"""How each tensor's values lie on its grid."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bittrue.execution import Values
from bittrue.graph.float_run import FloatRun, as_captured
from bittrue.graph.nodes import Node
from bittrue.ir.program import Stage
from bittrue.methods.isolation import Errors, Key
from bittrue.methods.samples import Sample, decibels
from bittrue.numerics.formats import Bounds
from bittrue.numerics.histogram import Histogram
from bittrue.quantized.layers import Layer, rows_like


@dataclass
class Profile:
    """An activation in the units of its grid, or a weight in steps."""

    histogram: Histogram
    peaks: Tensor  # the largest magnitude in each channel
    limits: Bounds
    step: float
    window: Bounds = (-math.inf, math.inf)
    energies: list[float] = field(default_factory=lambda: [0.0, 0.0])  # signal; error so far

    @property
    def accumulated(self) -> float | None:
        return decibels(*self.energies) if any(self.energies) else None

    @property
    def clipped(self) -> float:
        values, counts = self.histogram.sorted_values()
        values = values.clamp(*self.window)
        # A bin is known to one part in 128, so values at the very end do not count.
        low, high = (limit * (1 + 2**-7) for limit in self.limits)
        outside = (values < low - self.step / 2) | (values > high + self.step / 2)
        return float(counts[outside].sum() / counts.sum())

    @property
    def levels_used(self) -> float:
        """The share of the levels that 99% of the values other than zero lie on."""
        values, counts = self.histogram.sorted_values()
        codes = (values.clamp(*self.limits) / self.step).round()
        widths = (values.abs() / 128 / self.step).clamp(min=1)  # a bin may span many fine levels
        distinct, index = codes[values != 0].unique(return_inverse=True)
        held = torch.zeros_like(distinct).index_add_(0, index, counts[values != 0])
        spans = torch.ones_like(distinct).scatter_(0, index, widths[values != 0])
        order = (held / spans).argsort(descending=True)
        needed = held[order].cumsum(0) - held[order] < 0.99 * held.sum()
        levels = (self.limits[1] - self.limits[0]) / self.step + 1
        return min(float(spans[order][needed].sum()) / levels, 1.0)

    def is_cramped(self, share: float) -> bool:
        """Whether the values keep to that share of the grid.

        A few values always lie on few levels, so they must also lie close together.
        """
        values, counts = self.histogram.sorted_values()
        if self.levels_used >= share or not (values != 0).any():
            return False
        values, below = values[values != 0], counts[values != 0].cumsum(0)
        low, high = (values[(below < part * below[-1]).sum()] for part in (0.15, 0.85))
        return bool(high - low < share * (self.limits[1] - self.limits[0]))

    @property
    def spread(self) -> float:
        """The widest channel over the median of those that are not always zero."""
        live = self.peaks[self.peaks > 0]
        return float(live.max() / live.median()) if len(live) else 1.0

    @property
    def dead(self) -> float:
        return float((self.peaks == 0).float().mean())


def weight_profile(errors: Errors, layer: Layer) -> Profile:
    kind = errors.deployment.weight_of(layer.step.name).type
    weight = layer.folded(layer.raw, layer.row_gain)  # `layer.weight` would keep this copy
    steps = weight / rows_like(kind.scale, weight)
    peaks = weight.flatten(1).abs().amax(1).cpu()
    return Profile(Histogram.of(steps), peaks, (kind.low, kind.high), 1.0)


def _in_float(errors: Errors, sample: Sample) -> dict[str, Tensor]:
    """By node, the values that each grid would have to hold."""
    kept, sites = dict[str, Tensor](), errors.bound.activations

    def keep(node: Node, value: Any) -> Any:
        if node.name in sites:
            grid = errors.plan.grids[sites[node.name].grid or ""]
            held = value if grid.window == grid.held_window else value.clamp(*grid.window)
            kept[node.name] = errors.scaled(node.name, held)[0]
        return as_captured(node, value)

    FloatRun(sample.graph, errors.qmodel.model, sample.inputs, tap=keep).run()
    return kept


def profiles(errors: Errors, samples: list[Sample]) -> dict[Key, Profile]:
    plan, q = errors.plan, errors.qmodel
    found = {
        ("weight", key): weight_profile(errors, errors.layers[planned.step])
        for key, planned in plan.weights.items()
    }
    observers = {step.name: step for step in plan.steps if step.grid}
    for sample in samples:
        recorded = _in_float(errors, sample)
        for key, planned in plan.grids.items():
            if planned.observed in recorded:
                _absorb(found, errors, key, recorded[planned.observed])

        def tap(stage: Stage, values: Values, kept: dict[str, Tensor] = recorded) -> None:
            if (step := observers.get(stage.name)) is None or step.output not in kept:
                return
            if (planned := plan.grids[key := step.grid or ""]).observed == step.output:
                exact = kept.pop(step.output).clamp(*planned.held_window)
                for index, x in enumerate((exact, values.real(stage.output) - exact)):
                    found["activation", key].energies[index] += float(x.square().sum())

        q.simulation.interpreter(sample.graph).run(sample.inputs, tap)
    return found


def _absorb(found: dict[Key, Profile], errors: Errors, key: str, x: Tensor) -> None:
    planned, grid = errors.plan.grids[key], errors.deployment.grids[key]
    last = any(
        user.op == "linear" for user in errors.qmodel.simulation.graph.users[planned.observed]
    )
    axis = (
        -1
        if last or x.dim() < 3 or errors.qmodel.simulation.graph[planned.observed].op == "linear"
        else 1
    )
    x = torch.atleast_1d(x)
    peaks = x.abs().movedim(axis, 0).reshape(x.shape[axis], -1).amax(1).cpu()
    if old := found.get(("activation", key)):
        old.histogram += Histogram.of(x)
        old.peaks = old.peaks.maximum(peaks) if old.peaks.shape == peaks.shape else old.peaks
    else:
        limits = grid.low * grid.scale, grid.high * grid.scale
        found["activation", key] = Profile(
            Histogram.of(x), peaks, limits, grid.scale, planned.held_window
        )
