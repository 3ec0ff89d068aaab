"""Layers' output channels in one flat order, so that all their scales are computed at once."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.numerics.formats import Format
from bittrue.numerics.levels import Levels
from bittrue.planning import Plan, Step
from bittrue.quantized.layers import float64_device
from bittrue.quantized.quantizers import Quantizers

NO_GRID = -1  # the row that `with_no_grid` adds


def with_no_grid(grids: Levels) -> Levels:
    """With a last row of ones, for the steps that read or write floats."""
    return Levels(*(torch.nn.functional.pad(part, (0, 1), value=1.0) for part in grids))


class Channels:
    """What the plan says of them. Each tensor here has one entry for each channel."""

    def __init__(
        self, plan: Plan, graph: Graph, quantizers: Quantizers, steps: Iterable[Step]
    ) -> None:
        self.plan, self.graph, self.steps = plan, graph, list(steps)
        self.device = float64_device(quantizers.ranges.device)
        self._grid_rows = quantizers.grid_index
        biases = [quantizers.bias_spans[step.name] for step in self.steps]
        self.counts = [span.stop - span.start for span in biases]
        ends = list(accumulate(self.counts, initial=0))
        self.spans = {step.name: slice(*ends[i : i + 2]) for i, step in enumerate(self.steps)}
        self.formats = [plan.weights[step.weight or ""].format for step in self.steps]
        self.layer = self.each(range(len(self.steps)), torch.long)
        within = torch.arange(ends[-1], device=self.device) - self.each(ends[:-1], torch.long)
        starts = [quantizers.clip_spans[step.weight or ""].start for step in self.steps]
        self.per_channel = self.each((fmt.per_channel for fmt in self.formats), torch.bool)
        # Its row of the state. Channels that share a scale, in one layer or in several, share it.
        self.clip = self.each(starts, torch.long) + within * self.per_channel
        self._clips = len(quantizers.weight_clip)
        self.source = self.each((self.row_read(step) for step in self.steps), torch.long)
        self.out = self.each((self.row_of(step.grid) for step in self.steps), torch.long)
        self.reads_codes = self.source != NO_GRID
        sources = [self.format_read(step) for step in self.steps]
        self.source_bits = [self._bits_read(step) for step in self.steps]
        pairs = zip(sources, self.source_bits, strict=True)
        self._widening = self.each(2.0 ** (bits - fmt.storage_bits) for fmt, bits in pairs)
        self._symmetric = self.each((fmt.scheme != "asymmetric" for fmt in sources), torch.bool)

    def each(self, by_layer: Iterable[Any], dtype: torch.dtype = torch.float64) -> Tensor:
        counts = torch.tensor(self.counts, dtype=torch.long)
        return torch.tensor(list(by_layer), dtype=dtype).repeat_interleave(counts).to(self.device)

    def joined(self, by_layer: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        whole = torch.cat(list(by_layer)) if by_layer else torch.zeros(0, dtype=dtype)
        return whole.to(self.device)

    def table(self, rows: Sequence[Any], width: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(rows, dtype=dtype).view(len(rows), width).to(self.device)

    def row_of(self, key: str | None) -> int:
        """A grid's row of the state."""
        return NO_GRID if key is None else self._grid_rows[key]

    def rows_read(self, step: Step) -> list[int]:
        return [self.row_of(self.plan.producers[name].grid) for name in step.operands]

    def row_read(self, step: Step) -> int:
        return [*self.rows_read(step), NO_GRID][0]

    def format_read(self, step: Step) -> Format:
        key = step.operands and self.plan.producers[step.operands[0]].grid
        return self.plan.grids[key].format if key else Format()

    def _bits_read(self, step: Step) -> int:
        """Those that the layer's input is stored in, once the file has widened it if need be."""
        follows = self.plan.hardware.abilities.one_width and step.grid
        out = self.plan.grids[step.grid or ""].format.storage_bits if follows else 8
        return max(self.format_read(step).storage_bits, out)

    def source_scale(self, grids: Levels) -> Tensor:
        """In float64, and as the file has it."""
        return grids.scale[self.source].double() / self._widening

    def source_is_centred(self, grids: Levels) -> Tensor:
        return self._symmetric & (grids.low[self.source] < 0)

    def most_in_scale(self, x: Tensor) -> Tensor:
        """The greatest among the channels that share each one's scale."""
        return _most(x, self.clip, self._clips)[self.clip]

    def most_by_layer(self, x: Tensor) -> Tensor:
        """(layers,)"""
        return _most(x, self.layer, len(self.steps))


def _most(x: Tensor, groups: Tensor, count: int) -> Tensor:
    return x.new_zeros(count).scatter_reduce_(0, groups, x, "amax", include_self=False)
