"""Differentiable fake quantization, with the gradients of learned step size quantization.

With `u = x / s` and `k = clamp(round(u), lo, hi)`, it gives `y = s * k`, and takes rounding for the
identity. Inside the range, `dy/dx` is 1 and `dy/ds` is `k - u`. Outside, `dy/dx` is 0, `dy/ds` is
the limit that was reached, and that limit's own gradient is `s`. The exponent of a power-of-two
scale is passed straight through too, which gives trained thresholds.

The forward pass keeps one byte an element, `k - u` in 250ths or a mark for clipping, so the
backward pass does not need `x`.
"""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue import torch_private
from bittrue.errors import QuantizationWarning, first_line
from bittrue.numerics import kernels
from bittrue.numerics.channel_factors import NO_TILES, Factors
from bittrue.numerics.formats import Rounding
from bittrue.numerics.kernels import CLIPPED, RESIDUAL, flat, memory
from bittrue.numerics.levels import Levels
from bittrue.numerics.rounding import ROUNDINGS, round_to_integer

_NO_CODES = np.empty(0, np.uint8)


def level_table(levels: Levels, bounds: Tensor | None = None) -> Tensor:
    """Rows of (scale, lowest code, highest code, and the open interval that passes gradients).

    `bounds` (rows, 2) are the real limits of a fused ReLU or clip.
    """
    scale, low, high = levels
    pass_low, pass_high = low.detach() - 0.5, high.detach() + 0.5
    if bounds is not None:
        floor, ceiling = (bounds / scale.detach().unsqueeze(-1)).unbind(-1)
        low = torch.where(floor > low, torch.minimum(floor.round(), high.detach()), low)
        high = torch.where(ceiling < high, torch.maximum(ceiling.round(), low.detach()), high)
        pass_low, pass_high = torch.maximum(pass_low, floor), torch.minimum(pass_high, ceiling)
    return torch.stack([scale, low, high, pass_low, pass_high], -1)


def fake_quantize(
    x: Tensor,
    table: Tensor,
    rounding: Rounding = "half_even",
    in_place: bool = False,
    factors: Factors | None = None,
    codes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Snap `x` to the levels in `table`: one row for all of `x`, or one per index of axis 0.

    Returns the float32 result (float64 for float64), and how far `x` reaches below and above zero,
    which is not finite if any value is not. `in_place` allows it to overwrite `x`. `factors` apply
    before, and are undone after. `codes`, laid out like a dense `x`, get how many steps each
    value lies above the lowest level.
    """
    if x.dtype not in (torch.float32, torch.float64):
        x = x.float()
    if x.numel() == 0:
        return x, x.new_zeros(2, dtype=torch.float32)
    if factors and not (rounding != "stochastic" and kernels.is_dense(x) and factors.can_fuse(x)):
        y, extent = fake_quantize(factors.applied(x), table, rounding, True, None, codes)
        return factors.undone(y), extent
    reach: list[Tensor] = []
    table = table if table.dtype == x.dtype else table.to(x.dtype)
    return _FakeQuantize.apply(x, table, (rounding, in_place, factors, codes, reach)), reach[0]


@cache
def _triton() -> Any:
    """The CUDA kernels, or None where Triton is missing or cannot build its launcher."""
    try:
        from bittrue.numerics import triton_kernels

        x, table = torch.zeros(1, device="cuda"), torch.ones(5, device="cuda")
        triton_kernels.forward(x, table, 0, 1.0, x.clone(), x.to(torch.int8), None)
    except Exception as error:
        warnings.warn(
            f"Triton cannot run here ({first_line(error)}), so training uses PyTorch's own "
            "operations, which give the same values more slowly. Triton needs a C compiler.",
            QuantizationWarning,
            stacklevel=2,
        )
        return None
    return triton_kernels


def gpu_kernels(x: Tensor) -> Any:
    return _triton() if x.is_cuda and x.dtype == torch.float32 else None


def residual_unit(rounding: Rounding) -> float:
    # Flooring errs by up to a whole step, so its residuals take coarser units.
    return RESIDUAL / (2 if rounding in ("floor", "stochastic") else 1)


def snap(
    x: Tensor,
    table: Tensor,
    rounding: Rounding,
    codes: Tensor | None = None,
    in_place: bool = False,
    fused: Factors | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The snapped values of a dense `x`, their residuals, and its reach."""
    y, residual = x if in_place else torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)
    mode, unit = ROUNDINGS.index(rounding), residual_unit(rounding)
    if rounding != "stochastic" and kernels.usable(x):
        outputs = memory(y), memory(residual), _NO_CODES if codes is None else memory(codes)
        grid = _rows(table), fused.before if fused else NO_TILES, _tiles(fused)
        reach = kernels.fake_quantize_forward(memory(x), *grid, mode, *outputs)
        return y, residual, torch.from_numpy(reach.view("float32"))
    if rounding != "stochastic" and (gpu := gpu_kernels(x)):
        return y, residual, gpu.forward(x, table, mode, unit, y, residual, codes)
    least, greatest = torch.aminmax(x)
    scale, low, high, pass_low, pass_high = table.view(-1, 1, 5).unbind(-1)
    u = flat(x).view(len(scale), -1) / scale
    q = round_to_integer(u, rounding).clamp(low, high)
    r = torch.where(u > pass_low, ((q - u) * unit).round(), -CLIPPED)
    flat(residual).copy_(torch.where(u < pass_high, r, CLIPPED).view(-1))
    flat(y).copy_((q * scale).view(-1))
    if codes is not None:
        flat(codes).copy_((q - low).nan_to_num_().view(-1))
    return y, residual, torch.stack([-least, greatest]).clamp(min=0).float()


def decode(codes: Tensor, entry: Tensor, factors: Factors | None) -> Tensor:
    """The values that `fake_quantize` gave beside these codes, for a table of one row."""
    values = torch.empty_like(codes, dtype=torch.float32)
    if kernels.usable(values) and (factors is None or factors.can_fuse(values)):
        kernels.decode(memory(codes), _rows(entry)[0], _tiles(factors), memory(values))
        return values
    torch.add(codes, entry[1], out=values).mul_(entry[0])
    return factors.undone(values) if factors else values


def snap_backward(
    grad: Tensor,
    residual: Tensor,
    table: Tensor,
    unit: float,
    out: Tensor | None = None,
    fused: Factors | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of the table. `out`, laid out like `residual`, may hold x's."""
    gpu = gpu_kernels(grad)
    # A gradient penalty differentiates this pass again, which only torch operations allow.
    if torch.is_grad_enabled() or not (gpu or kernels.usable(grad)):
        if fused is None:
            return _plain_backward(grad, residual, table, unit)
        grad_x, grad_table = _plain_backward(grad / fused.gain, residual, table, unit)
        return grad_x * fused.gain, grad_table
    grad_x = torch.empty_like(residual, dtype=grad.dtype) if out is None else out
    if grad.stride() != residual.stride():
        grad = torch.empty_like(grad_x).copy_(grad)
    if gpu:
        return grad_x, gpu.backward(grad, residual, table, unit, grad_x)
    grad_table, grid = torch.empty_like(table), (_rows(table), _tiles(fused))
    results = memory(grad_x), _rows(grad_table)
    kernels.fake_quantize_backward(memory(grad), memory(residual), *grid, unit, *results)
    return grad_x, grad_table


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, options: tuple[Any, ...]) -> Tensor:
        rounding, in_place, ctx.fused, codes, reach = options
        per_row = table.dim() > 1 and len(table) > 1
        if not kernels.is_dense(x) or (per_row and x.stride(0) * len(x) != x.numel()):
            x, in_place = x.contiguous(), False
        if in_place := in_place and not torch_private.is_view(x):
            ctx.mark_dirty(x)
        y, residual, extent = snap(x, table, rounding, codes, in_place, ctx.fused)
        reach.append(extent)
        ctx.unit = residual_unit(rounding)
        ctx.save_for_backward(residual, table)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        residual, table = ctx.saved_tensors
        return *snap_backward(grad, residual, table, ctx.unit, None, ctx.fused), None


def _tiles(factors: Factors | None) -> np.ndarray:
    return NO_TILES if factors is None else factors.tiles


def _rows(table: Tensor) -> np.ndarray:
    return table.numpy().reshape(-1, 5)


def _plain_backward(
    grad: Tensor, residual: Tensor, table: Tensor, unit: float
) -> tuple[Tensor, Tensor]:
    scale, low, high, _, _ = table.view(-1, 5).unbind(1)
    grad_x = torch.where(residual.abs() < CLIPPED, grad, 0)
    parts = (
        grad_x * residual,
        *(torch.where(residual == mark, grad, 0) for mark in (-CLIPPED, CLIPPED)),
    )
    inside, below, above = (part.reshape(len(scale), -1).sum(1) for part in parts)
    zero = torch.zeros_like(scale)
    columns = inside / unit + below * low + above * high, below * scale, above * scale, zero, zero
    return grad_x, torch.stack(columns, 1).view_as(table)
