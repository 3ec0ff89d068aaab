"""Choosing each activation range by its effect on the model's outputs."""

import numpy as np
import torch
from torch import Tensor

from bittrue.calibration.bounded import bounded_grids
from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import returned_grids
from bittrue.methods.clipping import harms
from bittrue.methods.halves import factors_from, smoothed_grids
from bittrue.methods.method import Method
from bittrue.methods.reconstruction import QUICK, reconstruct
from bittrue.methods.samples import Sample
from bittrue.methods.sensitivity import by_channel, probe
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics.formats import Format
from bittrue.numerics.histogram import Histogram
from bittrue.numerics.levels import fit
from bittrue.numerics.ranges import choose_range

_CANDIDATES = 24
_MOST_ROOM = 3.0  # times the calibrated range
_NEARLY_SHUT = 0.7  # of the way to where a gate shuts. A power of two may end there, to save a bit


def _overshoots(fmt: Format) -> bool:
    return fmt.scheme != "asymmetric" or fmt.power_of_two


def _interpolated(at: Tensor, limits: Tensor, harm: Tensor) -> Tensor:
    return torch.from_numpy(np.interp(at.numpy(), limits.numpy(), harm.numpy()))


def tuned_ranges(
    qmodel: QuantizedModel, samples: list[Sample], statistics: Statistics, progress: bool | None
) -> Tensor:
    """(grids, 2)."""
    halves = samples[::2], samples[1::2]
    others = [factors_from(qmodel, half) for half in halves[::-1]]
    unseen = {id(s.inputs): found for half, found in zip(halves, others, strict=True) for s in half}
    plan, quantizers, graph = qmodel.plan, qmodel.quantizers, qmodel.simulation.graph
    whole = returned_grids(qmodel) | bounded_grids(plan, graph).keys()
    current = quantizers.current_ranges().abs().cpu()
    limits: dict[str, Tensor] = {}  # (2, candidates): distances from zero, below and above
    for key, grid in plan.grids.items():
        if key in whole or grid.fixed or grid.never_clips(graph) or plan.is_kept(key):
            continue
        histogram: Histogram = statistics.histograms[key]
        widest = current[quantizers.grid_index[key]]
        narrowest = widest / 4
        if not (grid.scaling and plan.scalings[grid.scaling].smoothed):
            widest = torch.tensor(
                [-max(histogram.low, grid.held_window[0]), min(histogram.high, grid.held_window[1])]
            ).clamp(min=0)
            # Gradients say nothing about large changes, so stay near the range of least error.
            narrowest = (
                torch.tensor(
                    choose_range(histogram, grid.format, "mse", window=grid.held_window)
                ).abs()
                * 0.5
            )
        if grid.window != grid.held_window:  # where a gate is shut, no gradient tells of clipping
            widest[0] = current[quantizers.grid_index[key], 0]
            narrowest[0] = widest[0] * (_NEARLY_SHUT if grid.format.power_of_two else 1)
        widest = widest * _MOST_ROOM if key in others[0] else widest
        shares = torch.linspace(0, 1, _CANDIDATES)
        if widest.any():
            limits[key] = narrowest[:, None] ** (1 - shares) * widest[:, None] ** shares
    keys = {name: key for key in limits for name in plan.grids[key].nodes}
    clipping = {key: torch.zeros(2, _CANDIDATES, dtype=torch.float64) for key in limits}
    rounding = dict.fromkeys(limits, 0.0)

    def visit(sample: Sample, name: str, x: Tensor, grad: Tensor) -> None:
        key, gain, shift = keys[name], x.new_ones(1), x.new_zeros(1)
        scaling = plan.scaling_of(name)
        if scaling and (own := quantizers.factors(scaling)):
            gain, shift = unseen[id(sample.inputs)].get(key, own)
            x, grad = by_channel(plan.scalings[scaling].axis, x, grad)
        else:  # any order will do, and this one is that of an image's memory
            x, grad = by_channel(
                1 if x.dim() == 4 else -1, *(t[..., None] if t.dim() < 2 else t for t in (x, grad))
            )
        of_noise, of_limits = harms(x, grad, gain, shift, limits[key])
        rounding[key] += of_noise
        clipping[key] += of_limits

    probe(qmodel, samples, keys, visit, progress)
    ranges = quantizers.current_ranges()
    for key, (below, above) in limits.items():
        if rounding[key] > 0:
            low, high = torch.cartesian_prod(-below, above).double().unbind(1)
            scale, first, last = fit(low, high, plan.grids[key].format)
            # A symmetric or power-of-two grid reaches further than it is asked to.
            ends = (
                (-first * scale, last * scale)
                if _overshoots(plan.grids[key].format)
                else (-low, high)
            )
            harm = rounding[key] * scale**2 / 12
            for side, end in enumerate(ends):
                harm = harm + _interpolated(end, limits[key][side].double(), clipping[key][side])
            best = harm.argmin()
            ranges[quantizers.grid_index[key]] = torch.stack([low[best], high[best]]).float()
    return ranges


class TuneRanges(Method):
    name = "tune_ranges"

    def applies(self) -> bool:
        plan = self.qmodel.plan
        return self.job.range_method == "auto" and not all(map(plan.is_kept, plan.grids))

    def tuned(self) -> Tensor:
        if "ranges" not in (job := self.job).notes:
            job.notes["ranges"] = tuned_ranges(
                job.qmodel, job.fitting, job.statistics, job.progress
            )
        return job.notes["ranges"]

    def run(self) -> None:
        self.qmodel.quantizers.set_ranges(self.tuned().tolist())

    def may_appeal(self) -> bool:
        return True


class LeaveRoom(TuneRanges):
    """The same, for smoothed tensors only."""

    name = "leave_room"
    is_judged = False  # the judge's samples have set the smoothing too, so it cannot see the gain

    def applies(self) -> bool:
        return super().applies() and bool(smoothed_grids(self.qmodel))

    def run(self) -> None:
        quantizers = self.qmodel.quantizers
        rows = [quantizers.grid_index[key] for key in smoothed_grids(self.qmodel)]
        quantizers.ranges[rows] = self.tuned()[rows]


class TuneAndRound(TuneRanges):
    """Far from float, errors that rounding would remove can hide all that tuning gains."""

    name = "tune_and_round"

    def applies(self) -> bool:
        refused = any(x.name == TuneRanges.name and not x.kept for x in self.job.tried)
        return refused and self.job.judge is not None and self.job.judge.margin < 0

    def run(self) -> None:
        super().run()
        reconstruct(self.qmodel, self.job.fitting, QUICK, self.job.progress)

    def may_appeal(self) -> bool:
        return False
