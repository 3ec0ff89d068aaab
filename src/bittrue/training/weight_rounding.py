"""Rounding a weight that is scaled, turned or in blocks, with no whole copy of it on the way."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bittrue.numerics import blocks
from bittrue.numerics.compact_layers import PackedWeight
from bittrue.numerics.fake_quant import residual_unit, snap, snap_backward
from bittrue.numerics.formats import Rounding
from bittrue.numerics.hadamard_rotation import turned
from bittrue.numerics.rounding import round_to_integer
from bittrue.numerics.rows import spans
from bittrue.quantized.layers import Layer, rows_like

_AT_ONCE = 2**17  # weights, which then stay in a CPU's cache


def _parts(weight: Tensor) -> Iterable[slice]:
    return spans(weight, _AT_ONCE) if weight.is_cpu else [slice(None)]


@dataclass(frozen=True)
class WeightRounding:
    """A canonical weight goes to its deployed units, is rounded there, and comes back."""

    layer: Layer
    table: Tensor
    rounding: Rounding

    def __call__(self, weight: Tensor, packs: bool) -> tuple[Tensor, Tensor, PackedWeight | None]:
        """Also its reach and, if it `packs` and a byte holds each weight, those bytes.

        A weight in blocks has the gradients of its channels' finer grids.
        """
        offset, packed = self.layer.quantizers.offset(self.layer.key), None
        if packs and self.layer.format.code_bits <= 8:
            packed = PackedWeight(weight.new_empty(weight.shape, dtype=torch.int8), self._decoded)
        offset = offset if offset is None else offset.view(weight.shape)
        table = self.table.to(torch.promote_types(weight.dtype, torch.float32))
        with torch.autocast(weight.device.type, enabled=False):
            rounded, reach = _Rounded.apply(weight, offset, table, (self, packed))
        return rounded, reach, packed

    def _gain(self, rows: slice) -> Tensor | None:
        if not (factors := self.layer.input_factors):
            return None
        return gain if len(gain := self.layer.by_input_channel(factors[0])) == 1 else gain[rows]

    def entered(self, x: Tensor, rows: slice, power: int = -1) -> Tensor:
        """A gradient takes the same way as the weight, with the opposite `power` of the gain."""
        if (gain := self._gain(rows)) is not None:
            x = x / gain if power < 0 else x * gain
        return turned(x, self.layer.rotation)

    def left(self, x: Tensor, rows: slice, power: int = 1) -> Tensor:
        x, gain = turned(x, self.layer.rotation), self._gain(rows)
        return x if gain is None else x / gain if power < 0 else x * gain

    def levels(self, rows: slice) -> tuple[Tensor, Tensor]:
        """The scales, and the codes that are packed as zero."""
        scale, low, high = (rows_like(x, self.layer.raw) for x in self.table.detach()[rows].T[:3])
        return scale, ((low + high) / 2).ceil()

    def in_blocks(self, steps: Tensor) -> Tensor:
        fmt, half = self.layer.format, 2 ** (self.layer.format.bits - 1)
        each = blocks.spread(blocks.multipliers(steps, fmt), steps, fmt.block)
        return round_to_integer(steps / each, self.rounding).clamp_(-half, half - 1).mul_(each)

    def _decoded(self, codes: Tensor) -> Tensor:
        weight = torch.empty_like(codes, dtype=torch.float32)
        for rows in _parts(codes):
            scale, middle = self.levels(rows)
            weight[rows] = self.left((codes[rows] + middle).mul_(scale), rows)
        return weight


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, offset: Tensor | None, table: Tensor, options: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        way, packed = options
        result = torch.empty_like(weight, dtype=table.dtype)
        residual, reaches = weight.new_empty(weight.shape, dtype=torch.int8), []
        for rows in _parts(weight):
            moved = weight[rows].to(table.dtype)
            held = way.entered(moved if offset is None else moved + offset[rows], rows).contiguous()
            y, residual[rows], reach = snap(held, table[rows], way.rounding)
            scale, middle = way.levels(rows)
            if way.layer.format.block:
                y = way.in_blocks(held / scale).mul_(scale)
            if packed:
                packed.codes[rows] = (y / scale).sub_(middle).round_()
            result[rows] = way.left(y, rows)
            reaches.append(reach)
        ctx.way = way
        ctx.save_for_backward(residual, table)
        ctx.mark_non_differentiable(reach := torch.stack(reaches).amax(0))
        return result, reach

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (residual, table), way = ctx.saved_tensors, ctx.way
        whole, tables, unit = torch.empty_like(grad), [], residual_unit(way.rounding)
        with torch.autocast(grad.device.type, enabled=False):
            for rows in _parts(grad):
                held = way.entered(grad[rows], rows, 1)
                passed, own = snap_backward(held, residual[rows], table[rows], unit)
                whole[rows] = way.left(passed, rows, -1)
                tables.append(own)
        of_weight, of_offset = (whole if wants else None for wants in ctx.needs_input_grad[:2])
        return of_weight, of_offset, torch.cat(tables), None
