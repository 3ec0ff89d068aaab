"""From ranges and weights to every scale and rounded bias, for training and lowering alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bittrue.numerics.formats import MIN_SCALE, Format
from bittrue.numerics.levels import Levels, fit
from bittrue.numerics.rounding import straight_through
from bittrue.quantized.channels import Channels, with_no_grid
from bittrue.quantized.constraints import CONSTRAINTS, Constraint
from bittrue.quantized.constraints.base import Biases
from bittrue.quantized.constraints.ties import Search
from bittrue.quantized.weights import Weights

_NUDGE = 0.01  # a constraint that moves a scale by more than this share has taken it over


@dataclass(frozen=True)
class Resolved:
    """The levels pass gradients straight through to the learned ranges.

    They are on `Channels.device`. Those of weights are for the weight with everything folded in.
    """

    grids: Levels  # in the order of `Plan.grids`, and then the row `NO_GRID`
    weights: Levels  # for each channel
    biases: Biases  # whole numbers of steps
    measured: Weights

    def bias_errors(self) -> Tensor:
        """What rounding adds to each channel's bias, in float32."""
        errors = self.biases.steps * self.biases.unit - self.measured.bias
        return errors.where(self.measured.channels.reads_codes, 0.0).float()


class Resolver:
    """The constraints that one plan puts on some of its layers."""

    def __init__(
        self,
        channels: Channels,
        kinds: Iterable[type[Constraint]] = CONSTRAINTS,
        may_wait: bool = True,
    ) -> None:
        """Without `may_wait`, no value is read on the host."""
        self.channels = channels
        self.constraints = [
            kind(channels, may_wait) for kind in kinds if kind.applies(channels.plan)
        ]
        self._formats = {
            fmt: channels.each((own == fmt for own in channels.formats), torch.bool)
            for fmt in dict.fromkeys(channels.formats)
        }

    def resolve(self, weights: Weights, searches: bool = True) -> Resolved:
        quantizers, device = weights.quantizers, self.channels.device
        learned = with_no_grid(Levels(*(part.to(device) for part in quantizers.levels())))
        clips = self.clips(quantizers.current_clips())
        with torch.no_grad():
            grids = Levels(*(part.detach() for part in learned))
            for constraint in (
                c for c in self.constraints if searches or not isinstance(c, Search)
            ):
                scales = constraint.grid_scales(
                    grids, weights, partial(self._scales, weights, clips)
                )
                grids = grids._replace(scale=scales)
        levels = self.weight_levels(weights, clips, grids)
        biases = self.biases(weights.bias, levels.scale, grids)
        nudged = (grids.scale - learned.scale).abs() <= _NUDGE * grids.scale
        scale = straight_through(grids.scale, learned.scale).where(nudged, grids.scale)
        return Resolved(learned._replace(scale=scale), levels, biases, weights)

    def check(self, resolved: Resolved) -> None:
        """Raise if some constraint could not be met."""
        weights = resolved.measured
        scales = partial(self._scales, weights, self.clips(weights.quantizers.current_clips()))
        for constraint in self.constraints:
            constraint.check(resolved.grids, weights, scales)

    def clips(self, of_state: Tensor) -> Tensor:
        """For each channel, the share of its range that its levels cover."""
        return of_state.to(self.channels.device).index_select(0, self.channels.clip)

    def weight_levels(self, weights: Weights, clips: Tensor, grids: Levels) -> Levels:
        """Between activations that have these grids."""
        floor = self._floor(weights, grids)
        plain = levels = self._fitted(weights, clips, floor)
        with torch.no_grad():
            for constraint in self.constraints:
                levels = constraint.weight_levels(levels, floor, grids, weights)
        if levels is plain:
            return plain
        return Levels(straight_through(levels.scale, plain.scale), levels.low.detach(), plain.high)

    @torch.no_grad()
    def biases(self, real: Tensor, weight_scales: Tensor, grids: Levels) -> Biases:
        unit = (weight_scales * grids.scale[self.channels.source]).double()
        biases = Biases(real / unit, unit)
        for constraint in self.constraints:
            biases = constraint.biases(biases, real, grids)
        return biases._replace(steps=biases.steps.round())

    @torch.no_grad()
    def _floor(self, weights: Weights, grids: Levels) -> Tensor:
        floors: Sequence[Tensor | None] = [c.finest(grids, weights) for c in self.constraints]
        found = [torch.full_like(weights.low, MIN_SCALE), *(f for f in floors if f is not None)]
        return self.channels.most_in_scale(torch.stack(found).amax(0))

    def _fitted(self, weights: Weights, clips: Tensor, floor: Tensor | float) -> Levels:
        """The one place where a weight gets its scale."""
        of: Callable[[Format], Levels] = partial(
            fit, weights.low * clips, weights.high * clips, min_scale=floor
        )
        first, *others = self._formats or [Format()]
        levels = of(first)
        for fmt in others:
            pairs = zip(of(fmt), levels, strict=True)
            levels = Levels(*(own.where(self._formats[fmt], other) for own, other in pairs))
        return levels

    def _scales(
        self, weights: Weights, clips: Tensor, grids: Levels | None, clipped: bool = True
    ) -> Tensor:
        floor = MIN_SCALE if grids is None else self._floor(weights, grids)
        return self._fitted(weights, clips if clipped else torch.ones_like(clips), floor).scale
