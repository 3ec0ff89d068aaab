"""The parts that integer kernels are made of, on centred codes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bittrue.ir.types import Grid
from bittrue.numerics import kernels
from bittrue.numerics.rounding import ROUNDINGS, round_to_integer


def to_codes(steps: Tensor, out: Grid, zero_point: int = 0) -> Tensor:
    """Round and clamp values that are counted in output steps from `zero_point`."""
    return (round_to_integer(steps, out.rounding) - zero_point).clamp_(out.low, out.high).float()


def requantize(acc: Tensor, bias: Tensor, multiplier: Tensor, out: Grid) -> Tensor:
    """Codes for accumulators whose last axis is the channel. May overwrite `acc`."""
    if not kernels.usable(acc):
        return to_codes((acc.int() + bias).float() * multiplier, out)
    acc = acc.contiguous()
    limits = np.float32(out.low), np.float32(out.high)
    rows = acc.view(-1, acc.shape[-1])
    kernels.requantize(
        rows.numpy(), bias.numpy(), multiplier.numpy(), *limits, ROUNDINGS.index(out.rounding)
    )
    return acc


def largest_sum(rows: Tensor, grid: Grid) -> float:
    """A bound on any partial sum of one row of weight codes times codes of `grid`."""
    positive = rows.clamp(min=0).sum(1, dtype=torch.float64)
    negative = positive - rows.sum(1, dtype=torch.float64)
    up, down = max(grid.high, 0), max(-grid.low, 0)
    return float(
        torch.maximum(positive * up + negative * down, positive * down + negative * up).max()
    )


def all_codes(grid: Grid) -> Tensor:
    first, last = grid.storage_range
    return torch.arange(first, last + 1, dtype=torch.float32)


def look_up(table: Tensor, codes: list[Tensor], grids: list[Grid]) -> Tensor:
    """Index a table, with an axis per operand, by the stored form of one or two code tensors."""
    a, b = torch.broadcast_tensors(codes[0], codes[-1])
    stride = table.shape[1] if len(codes) == 2 else 0
    offset = grids[0].zero_point * stride + grids[-1].zero_point
    if not kernels.usable(a):
        return table.to(a.device).view(-1)[a.long() * stride + b.long() + offset]
    a = a if kernels.is_dense(a) else a.contiguous()
    out = torch.empty_like(a)
    b = b if b.stride() == a.stride() else torch.empty_like(a).copy_(b)
    first, second, entries, results = map(kernels.memory, (a, b, table, out))
    kernels.look_up(first, second, stride, offset, entries, results)
    return out


def near_tie(function: Callable[[Tensor], Tensor], source: Grid, out: Grid) -> bool:
    """Whether some input code lands so near a rounding tie that two libraries could disagree."""
    x = torch.arange(source.low, source.high + 1, dtype=torch.float32) * source.scale
    y = function(x.double())
    steps = y / out.scale
    # A few float32 roundings of the result, and the absolute error of polynomial approximations.
    doubt = (4e-7 * y.abs() + 2e-7 * x.abs().clamp(1, 4) * (x != 0)) / out.scale
    near = (steps - steps.floor() - 0.5).abs() < doubt.clamp(max=1e-3)
    return bool((near & (steps > out.low) & (steps < out.high)).any())
