"""Differentiable fake quantization. docs/arithmetic.md derives the gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics import kernels
from bittrue.numerics.formats import Levels
from bittrue.numerics.kernels import CLIPPED, RESIDUAL, flat, memory
from bittrue.numerics.rounding import ROUNDINGS, Rounding, round_to_integer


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
    x: Tensor, table: Tensor, rounding: Rounding = "half_even"
) -> tuple[Tensor, Tensor]:
    """Snap `x` to the levels in `table`: one row for all of `x`, or one per index of axis 0.

    Returns the float32 result (float64 for float64), and how far `x` reaches below and above zero,
    which is not finite if any value is not.
    """
    if x.dtype not in (torch.float32, torch.float64):
        x = x.float()
    if x.numel() == 0:
        return x, x.new_zeros(2, dtype=torch.float32)
    reach: list[Tensor] = []
    return _FakeQuantize.apply(
        x, table if table.dtype == x.dtype else table.to(x.dtype), rounding, reach
    ), reach[0]


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, table: Tensor, rounding: Rounding, reach: list[Tensor]
    ) -> Tensor:
        per_row = table.dim() > 1 and len(table) > 1
        if not kernels.is_dense(x) or (per_row and x.stride(0) * len(x) != x.numel()):
            x = x.contiguous()
        # Flooring errs by up to a whole step, so its residuals take coarser units.
        ctx.unit = RESIDUAL / (2 if rounding in ("floor", "stochastic") else 1)
        y, residual = torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)
        if kernels.usable(x) and rounding != "stochastic":
            arrays = memory(x), _rows(table), ROUNDINGS.index(rounding), memory(y), memory(residual)
            reach.append(torch.from_numpy(kernels.fake_quantize_forward(*arrays).view("float32")))
        else:
            scale, low, high, pass_low, pass_high = table.view(-1, 1, 5).unbind(-1)
            u = flat(x).view(len(scale), -1) / scale
            q = round_to_integer(u, rounding).clamp(low, high)
            r = torch.where(u > pass_low, ((q - u) * ctx.unit).round(), -CLIPPED)
            flat(residual).copy_(torch.where(u < pass_high, r, CLIPPED).view(-1))
            flat(y).copy_((q * scale).view(-1))
            least, greatest = torch.aminmax(x)
            reach.append(torch.stack([-least, greatest]).clamp(min=0).float())
        ctx.save_for_backward(residual, table)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        residual, table = ctx.saved_tensors
        # A gradient penalty differentiates this pass again, which only torch operations allow.
        if torch.is_grad_enabled() or not kernels.usable(grad):
            return *_plain_backward(grad, residual, table, ctx.unit), None, None
        grad_x, grad_table = torch.empty_like(residual, dtype=grad.dtype), torch.empty_like(table)
        if grad.stride() != residual.stride():
            grad = torch.empty_like(grad_x).copy_(grad)
        results = memory(grad_x), _rows(grad_table)
        kernels.fake_quantize_backward(
            memory(grad), memory(residual), _rows(table), ctx.unit, *results
        )
        return grad_x, grad_table, None, None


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
