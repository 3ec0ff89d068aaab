"""Every number that quantization adds to a model.

Each kind lies in one flat tensor, so that optimizers and DDP see two more parameters, not
hundreds, and all the scales of a training step are computed at once.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.graph.nodes import Graph
from bittrue.numerics.device_constants import indices
from bittrue.numerics.formats import Format
from bittrue.numerics.levels import Levels, fit
from bittrue.operators.weighted import Weighted
from bittrue.planning import Plan

RangeMode = Literal["learned", "tracked", "frozen"]

# A learned range is its calibrated value times exp(gain). Any gain gives a positive range, and
# weight decay pulls it back to the calibrated one instead of to zero.
MAX_GAIN = 8.0
TRACKING_RATE = 0.01
_EXTENT_RATE = 0.1
OPTIONAL = ("frozen", "frozen_weights", "weight_ranges")
# An older state lacks these, and gets zeros.
ADDED_LATER = ("corrected_weights", "paired", "recentring")


def _spans(sizes: Mapping[str, int]) -> tuple[dict[str, slice], int]:
    spans, start = {}, 0
    for key, size in sizes.items():
        spans[key] = slice(start, start + size)
        start += size
    return spans, start


def fit_each(low: Tensor, high: Tensor, groups: Mapping[Format, list[int]]) -> Levels:
    """`fit`, where `groups` gives the positions that have each format."""
    if len(groups) <= 1:
        return fit(low, high, next(iter(groups), Format()))
    picks = {fmt: indices(rows, low.device) for fmt, rows in groups.items()}
    parts = [
        torch.stack(fit(low.index_select(0, i), high.index_select(0, i), fmt))
        for fmt, i in picks.items()
    ]
    listed = [row for rows in groups.values() for row in rows]
    order = indices(sorted(range(len(listed)), key=listed.__getitem__), low.device)
    return Levels(*torch.cat(parts, 1).index_select(1, order))


@dataclass(frozen=True)
class Flags:
    """What the host must know of the state in order to run the model."""

    calibrated: bool
    scaled: frozenset[str]  # the scalings that change something
    shifted: frozenset[str]  # those of them that have a shift


class Quantizers(nn.Module):
    calibrated: Tensor
    learning: Tensor  # 1 if the gains count
    tracking: Tensor  # 1 if ranges follow the batches
    ranges: Tensor  # (grids, 2): lowest and highest real value
    extent: Tensor  # (grids, 2): moving average of how far training batches reach from zero
    fixed: Tensor  # (grids, 2): the target's own range, or zeros
    margins: Tensor | None  # (grids,): how much lower than its range each grid reaches
    blind_ends: Tensor | None  # (grids, 2): true for an end that gets no gradient
    # These three exist only once an encoding has been set or frozen.
    frozen: Tensor | None  # (grids, 1): 1 if nothing may change the range
    frozen_weights: Tensor | None  # (clips,)
    weight_ranges: Tensor | None  # (2, clips): a range in place of the weight's own, or zeros
    batches: Tensor
    weight_clip: Tensor  # the share of each weight's own range that its grid covers
    paired: Tensor  # (clips,): 1 if the row's scale leaves room for its pairs: see numerics.pairs
    weight_offset: Tensor  # what rounding methods add to the weights; empty until one has run
    bias_offset: Tensor
    corrected_weights: Tensor  # (layers, 2): marks of the weights that both offsets were fitted to
    scaling: Tensor  # (2, channels): gain and shift
    channel_ranges: Tensor  # (2, channels): each scaled channel's unscaled range in calibration
    recentring: Tensor  # (2,): see `recentring_state`
    _has_trained = False
    _recentring: tuple[int, int] | None = None
    # While a method learns the offsets by gradient: their parts of `weight_offset`, as leaves.
    learned_offsets: dict[str, Tensor] | None = None

    def __init__(self, plan: Plan, graph: Graph) -> None:
        super().__init__()
        shapes = {}
        for name, step in plan.layers.items():
            operator, node = step.operator(graph), graph[name]
            assert isinstance(operator, Weighted)
            ref = operator.weight(node)
            shape = graph[ref].example if ref else (node.example[1], 1)
            shapes[name] = operator.canonical(node, torch.empty(shape, device="meta")).shape
        self.grid_index = {key: index for index, key in enumerate(plan.grids)}
        self.clip_spans, clips = _spans(
            {k: shapes[w.step][0] if w.format.per_channel else 1 for k, w in plan.weights.items()}
        )
        self.weight_spans, self.weight_count = _spans(
            {k: shapes[w.step].numel() for k, w in plan.weights.items()}
        )
        owners = {name: step.repeats or name for name, step in plan.layers.items()}
        spans, biases = _spans({owners[name]: shape[0] for name, shape in shapes.items()})
        self.bias_spans = {name: spans[owner] for name, owner in owners.items()}
        self.scaling_spans, channels = _spans({k: s.channels for k, s in plan.scalings.items()})
        self.take_formats(plan)
        is_large = graph.is_language and plan.scales_tokens

        self.range_gain = nn.Parameter(torch.zeros(len(plan.grids), 2))
        self.weight_gain = nn.Parameter(torch.zeros(clips))
        for name, value in {
            "calibrated": torch.zeros(()),
            "learning": torch.ones(()),
            "tracking": torch.zeros(()),
            "ranges": torch.zeros(len(plan.grids), 2),
            "extent": torch.zeros(len(plan.grids), 2),
            "batches": torch.zeros(()),
            "weight_clip": torch.ones(clips),
            "paired": torch.zeros(clips),
            # For a language model these are as many as the parameters, and few bits do.
            "weight_offset": torch.zeros(0, dtype=torch.bfloat16 if is_large else None),
            "bias_offset": torch.zeros(biases),
            "corrected_weights": torch.zeros(len(shapes), 2),
            "scaling": torch.stack([torch.ones(channels), torch.zeros(channels)]),
            "channel_ranges": torch.zeros(2, channels),
            "recentring": torch.zeros(2),
        }.items():
            self.register_buffer(name, value)
        fixed = torch.tensor([grid.fixed or (0.0, 0.0) for grid in plan.grids.values()])
        self.register_buffer("fixed", fixed.view(-1, 2).float(), persistent=False)
        margins = torch.tensor([grid.margin for grid in plan.grids.values()])
        self.register_buffer("margins", margins if margins.any() else None, persistent=False)
        # Where a gate is shut, no gradient tells of what a range has clipped.
        blind = [(grid.window != grid.held_window, False) for grid in plan.grids.values()]
        blind_ends = torch.tensor(blind) if any(map(any, blind)) else None
        self.register_buffer("blind_ends", blind_ends, persistent=False)
        self._any_fixed = bool(fixed.any())
        self._known: tuple[object, Flags] | None = None
        for name in OPTIONAL:
            self.register_buffer(name, None)

    def take_formats(self, plan: Plan) -> None:
        self.grid_formats: dict[Format, list[int]] = defaultdict(list)
        for index, grid in enumerate(plan.grids.values()):
            self.grid_formats[grid.format].append(index)

    def pins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The optional buffers, made if need be."""
        if self.frozen is None or self.frozen_weights is None or self.weight_ranges is None:
            self.frozen = self.ranges.new_zeros(len(self.ranges), 1)
            self.frozen_weights = torch.zeros_like(self.weight_clip)
            self.weight_ranges = self.weight_clip.new_zeros(2, len(self.weight_clip))
        return self.frozen, self.frozen_weights, self.weight_ranges

    def is_frozen(self, key: str) -> bool:
        """For a key of `Plan.weights`."""
        return self.frozen_weights is not None and bool(
            self.frozen_weights[self.clip_spans[key]].any()
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Quantizers":
        # Follow the model to another device, but never to a type that would blur the scales.
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(convert, recurse)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if f"{prefix}frozen" in state_dict:
            self.pins()
        elif f"{prefix}ranges" in state_dict:
            self.frozen = self.frozen_weights = self.weight_ranges = None
        for name in ADDED_LATER if f"{prefix}ranges" in state_dict else ():
            state_dict.setdefault(prefix + name, torch.zeros_like(getattr(self, name)))
        offset = state_dict.get(f"{prefix}weight_offset")
        if (
            offset is not None
            and len(offset) in (0, self.weight_count)
            and len(offset) != len(self.weight_offset)
        ):
            self.weight_offset = self.weight_offset.new_zeros(len(offset))
        if (
            gain := state_dict.get(f"{prefix}range_gain")
        ) is not None and self.range_gain.dim() == 1:
            state_dict[f"{prefix}range_gain"] = gain.flatten()
        self._has_trained, self._recentring = False, None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.range_gain.dim() == 1:
            destination[f"{prefix}range_gain"] = destination[f"{prefix}range_gain"].view(-1, 2)

    @property
    def range_gains(self) -> Tensor:
        """(grids, 2). The parameter itself may be flat, since some scripts index it as a vector."""
        return self.range_gain.view(-1, 2)

    def _factor(self, gain: Tensor) -> Tensor:
        # Buffers enter autograd as copies: the next forward pass may change them before backward.
        bounded = (gain * self.learning.clone()).nan_to_num(0.0).clamp(-MAX_GAIN, MAX_GAIN)
        if bounded.requires_grad:
            bounded.register_hook(lambda grad: grad.nan_to_num(0.0, 0.0, 0.0))
        # In float64, so that every machine's exp() rounds to the same float32.
        return bounded.exp() if bounded.is_mps else bounded.double().exp().float()

    def current_ranges(self) -> Tensor:
        gain = self.range_gains if self.frozen is None else self.range_gains * (1 - self.frozen)
        gain = gain if self.blind_ends is None else gain.detach().where(self.blind_ends, gain)
        ranges = self.ranges.clone() * self._factor(gain)
        if self._any_fixed:
            ranges = torch.where(self.fixed.any(1, keepdim=True), self.fixed, ranges)
        return ranges

    def current_clips(self) -> Tensor:
        gain: Tensor = self.weight_gain
        if self.frozen_weights is not None:
            gain = gain * (1 - self.frozen_weights)
        if len(self.weight_offset) and self.learned_offsets is None:
            # Learned rounding suits one set of scales: a change of 0.4% moves a code of 127 by
            # half a step. The zero gradient keeps the parameter in use for DDP.
            gain = gain.detach() + 0 * gain
        return self.weight_clip.clone() * self._factor(gain)

    def levels(self) -> Levels:
        low, high = self.current_ranges().unbind(1)
        low = low if self.margins is None else low - self.margins
        return fit_each(low, high, self.grid_formats)

    def flags(self) -> Flags:
        """Reading a GPU's memory waits for it, so there they are kept until a buffer is written."""
        sources = self.calibrated, self.scaling
        cacheable = not (self.scaling.is_cpu or any(t.is_inference() for t in sources))
        stamp = (
            [(t.data_ptr(), torch_private.version_of(t)) for t in sources] if cacheable else None
        )
        if stamp is None or self._known is None or self._known[0] != stamp:
            calibrated, (gain, shift) = (t.numpy(force=True) for t in sources)
            moved = (gain != 1) | (shift != 0)
            spans = self.scaling_spans.items() if moved.any() else ()
            scaled = frozenset(key for key, span in spans if moved[span].any())
            shifted = frozenset(key for key in scaled if shift[self.scaling_spans[key]].any())
            self._known = stamp, Flags(bool(calibrated > 0.5), scaled, shifted)
        return self._known[1]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_known": None}

    def starts_training(self) -> bool:
        """True once, before the first training batch. Only that call waits for a GPU.

        Calibrating again does not renew it: one rank may do that alone, and all must agree here.
        """
        known, self._has_trained = self._has_trained, True
        return not (known or self.batches)

    @property
    def recentring_state(self) -> tuple[int, int]:
        """A `model.recentring.Source`, and the batches that it has taken. A GPU is asked once."""
        if self._recentring is None:
            source, batches = map(round, self.recentring.tolist())
            self._recentring = source, batches
        return self._recentring

    @recentring_state.setter
    def recentring_state(self, state: tuple[int, int]) -> None:
        self._recentring = state
        for entry, value in zip(self.recentring.data, state, strict=True):
            entry.fill_(value)

    def is_still_on_cpu(self) -> bool:
        """Whether ranges are neither learned nor tracked. Asking a GPU that would wait for it."""
        return self.learning.is_cpu and not (self.learning or self.tracking)

    def is_scaled(self) -> bool:
        return bool(self.flags().scaled)

    def factors(self, key: str | None, flags: Flags | None = None) -> tuple[Tensor, Tensor] | None:
        """A scaling's gain and shift, or None while it changes nothing."""
        if key is None or key not in (flags or self.flags()).scaled:
            return None
        gain, shift = self.scaling[:, self.scaling_spans[key]].clone()
        return gain, shift

    def offset(self, key: str) -> Tensor | None:
        if self.learned_offsets and key in self.learned_offsets:
            return self.learned_offsets[key]
        return self.weight_offset[self.weight_spans[key]] if len(self.weight_offset) else None

    @torch.no_grad()
    def set_offset(self, key: str, offset: Tensor) -> None:
        if not len(self.weight_offset):
            self.weight_offset = self.weight_offset.new_zeros(self.weight_count)
        self.weight_offset[self.weight_spans[key]] = offset.flatten()

    @torch.no_grad()
    def set_ranges(self, ranges: Sequence[tuple[float, float]]) -> None:
        new = torch.tensor(ranges).view(-1, 2).to(self.ranges)
        self.ranges.copy_(new if self.frozen is None else new.where(self.frozen == 0, self.ranges))
        self.range_gain.zero_()
        self.batches.zero_()
        self.calibrated.fill_(1)

    @property
    def mode(self) -> RangeMode:
        return "learned" if self.learning > 0.5 else "tracked" if self.tracking > 0.5 else "frozen"

    @torch.no_grad()
    def set_mode(self, mode: RangeMode) -> None:
        self.ranges.copy_(self.current_ranges())
        self.weight_clip.copy_(self.current_clips())
        self.range_gain.zero_()
        self.weight_gain.zero_()
        self.learning.fill_(mode == "learned")
        self.tracking.fill_(mode == "tracked")

    @torch.no_grad()
    def follow(self, reach: Tensor, slack: Tensor) -> None:
        """Take note of how far one training batch reached; a row of zeros says nothing.

        Tracked ranges move toward it. Tracked and learned ones are also kept between 1/slack
        and 8 times its average, which only matters when the network changes faster than they
        can, as it does from a random start.
        """
        seen = reach.sum(1, keepdim=True) > 0
        self.batches += seen.any()
        rate = (1 / self.batches).clamp(_EXTENT_RATE, 1)
        self.extent.copy_(torch.where(seen, self.extent.lerp(reach, rate), self.extent))
        signs = indices([-1, 1], reach.device)
        factor = self._factor(self.range_gains)
        size = self.ranges * signs * factor
        wanted = size.lerp(reach, TRACKING_RATE * self.tracking)
        widest = 8 * self.extent.amax(1, keepdim=True)
        wanted = torch.minimum(torch.maximum(wanted, self.extent / slack), widest)
        moves = seen & (wanted != size) & (self.learning + self.tracking > 0.5)
        if self.frozen is not None:
            moves &= self.frozen == 0
        self.ranges.copy_(torch.where(moves, wanted * signs / factor, self.ranges))
