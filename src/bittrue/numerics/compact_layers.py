"""Layers that keep their quantized weight for the backward pass as codes, not as floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bittrue.numerics.fake_quant import decode, fake_quantize, residual_unit, snap, snap_backward
from bittrue.numerics.rounding import Rounding


@dataclass(frozen=True)
class Geometry:
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups


def compact_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    rounding: Rounding,
    geometry: Geometry | None,
) -> tuple[Tensor, Tensor]:
    """A convolution, or with no geometry a linear layer, of the fake-quantized weight.

    The codes must fit int8, and everything be float32. Also returns the weight's reach.
    """
    reach: list[Tensor] = []
    return _CompactLayer.apply(x, weight, bias, table, rounding, geometry, reach), reach[0]


class _CompactLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        table: Tensor,
        rounding: Rounding,
        geometry: Geometry | None,
        reach: list[Tensor],
    ) -> Tensor:
        codes = torch.empty_like(weight, dtype=torch.int8)
        snapped, residual, extent = snap(weight, table, rounding, codes)
        reach.append(extent)
        ctx.save_for_backward(x, codes, residual, table)
        # Only a gradient of the gradient reads the parameter again.
        ctx.weight, ctx.rounding, ctx.geometry = weight, rounding, geometry
        if geometry is None:
            return torch.nn.functional.linear(x, snapped, bias)
        return torch.convolution(x, snapped, bias, *geometry.arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, codes, residual, table = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, wants_table = ctx.needs_input_grad[:4]
        wanted = wants_x, wants_weight or wants_table, wants_bias
        again = torch.is_grad_enabled()
        snapped = (
            fake_quantize(ctx.weight, table, ctx.rounding)[0] if again else decode(codes, table)
        )
        if ctx.geometry is None:
            rows = grad.reshape(-1, grad.shape[-1])
            grad_x = grad @ snapped if wanted[0] else None
            grad_weight = rows.T @ x.reshape(-1, x.shape[-1]) if wanted[1] else None
            grad_bias = rows.sum(0) if wanted[2] else None
        else:
            grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
                grad, x, snapped, [len(snapped)], *ctx.geometry.arguments, wanted
            )
        grad_table = None
        if grad_weight is not None:
            unit = residual_unit(ctx.rounding)
            grad_weight, grad_table = snap_backward(grad_weight, residual, table, unit, snapped)
        return grad_x, grad_weight, grad_bias if wants_bias else None, grad_table, None, None, None
