"""Differentiable fake quantization. docs/arithmetic.md derives the gradients."""

from typing import Any

import torch
from torch import Tensor

from bittrue.numerics import kernels
from bittrue.numerics.formats import Levels
from bittrue.numerics.kernels import CLIPPED, RESIDUAL, flat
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
    return _FakeQuantize.apply(x, table.to(x.dtype).view(-1, 5), rounding, reach), reach[0]


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, table: Tensor, rounding: Rounding, reach: list[Tensor]
    ) -> Tensor:
        if not kernels.is_dense(x) or (len(table) > 1 and x.stride(0) * len(x) != x.numel()):
            x = x.contiguous()
        # Flooring errs by up to a whole step, so its residuals take coarser units.
        ctx.unit = RESIDUAL / 2 if rounding in ("floor", "stochastic") else RESIDUAL
        y, residual = torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)
        if kernels.usable(x) and rounding != "stochastic":
            mode = ROUNDINGS.index(rounding)
            arrays = (
                flat(x),
                flat(x).view(torch.int32),
                table.contiguous(),
                mode,
                flat(y),
                flat(residual),
            )
            peaks = kernels.fake_quantize_forward(*arrays)
            reach.append(torch.from_numpy(peaks.max(1).view("float32")))
        else:
            scale, low, high, pass_low, pass_high = table.unsqueeze(1).unbind(-1)
            u = flat(x).view(len(table), -1) / scale
            q = round_to_integer(u, rounding).clamp(low, high)
            r = torch.where(u > pass_low, ((q - u) * ctx.unit).round(), -CLIPPED)
            flat(residual).copy_(torch.where(u < pass_high, r, CLIPPED).view(-1))
            flat(y).copy_((q * scale).view(-1))
            least, greatest = torch.aminmax(x)
            reach.append(torch.stack([-least, greatest]).clamp(min=0).float())
        ctx.save_for_backward(residual, table)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        residual, table = ctx.saved_tensors
        grad_x = torch.empty_like(residual, dtype=grad.dtype)
        if grad.stride() != residual.stride():
            grad = torch.empty_like(grad_x).copy_(grad)
        rows = len(table)
        if kernels.usable(grad):
            partial = kernels.fake_quantize_backward(flat(grad), flat(residual), rows, flat(grad_x))
            sums = torch.from_numpy(partial.reshape(rows, -1, 3).sum(1))
        else:
            g, r = flat(grad).view(rows, -1), flat(residual).view(rows, -1)
            passed = torch.where(r.abs() < CLIPPED, g, 0)
            flat(grad_x).copy_(passed.view(-1))
            parts = passed * r, torch.where(r == -CLIPPED, g, 0), torch.where(r == CLIPPED, g, 0)
            sums = torch.stack([part.sum(1) for part in parts], 1)
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None, None
        grad_table = torch.zeros_like(table)
        grad_table[:, 0] = sums[:, 0] / ctx.unit + (sums[:, 1:] * table[:, 1:3]).sum(1)
        grad_table[:, 1:3] = sums[:, 1:] * table[:, :1]
        return grad_x, grad_table, None, None
