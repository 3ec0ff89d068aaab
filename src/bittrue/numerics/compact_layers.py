"""Layers that keep little for the backward pass.

An input on an 8-bit grid is kept as its codes. A quantized weight is not kept at all: the
parameter is there anyway, and is snapped again. One that takes longer to round is kept as codes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue import torch_private
from bittrue.numerics.channel_factors import Factors
from bittrue.numerics.fake_quant import decode, fake_quantize, residual_unit, snap, snap_backward
from bittrue.numerics.formats import Rounding


@dataclass(frozen=True)
class Geometry:
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups


class Packed(NamedTuple):
    """An activation, as `decode` takes it."""

    codes: Tensor
    entry: Tensor
    factors: Factors | None


class PackedWeight(NamedTuple):
    codes: Tensor
    decode: Callable[[Tensor], Tensor]


@dataclass
class Snapping:
    """How a weight is quantized. The layer leaves the weight's reach here."""

    rounding: Rounding
    offset: Tensor | None
    factors: Factors | None = None  # of its columns
    reach: Tensor | None = None

    def moved(self, weight: Tensor) -> Tensor:
        return weight if self.offset is None else weight + self.offset


def compact_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry | None,
    packed: Packed | None = None,
    table: Tensor | None = None,
    snapping: Snapping | None = None,
    packed_weight: PackedWeight | None = None,
) -> Tensor:
    """A float32 convolution, or with no geometry a linear layer.

    With a `table` and its `snapping`, the weight is fake-quantized first. With `packed_weight`,
    it already is.
    """
    sources = _Source.apply(x) if packed else x, _Source.apply(weight) if packed_weight else weight
    options = x, weight, geometry, packed, snapping, packed_weight
    return _Layer.apply(*sources, bias, table, options)


class _Source(torch.autograd.Function):
    """Zeros that take no memory, and pass their gradient on to `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight_source: Tensor,
        bias: Tensor | None,
        table: Tensor | None,
        options: tuple[Any, ...],
    ) -> Tensor:
        x, weight, ctx.geometry, packed, ctx.snapping, packed_weight = options
        codes, entry, ctx.factors = packed or (x, None, None)
        kept, ctx.decode = packed_weight or (weight if table is None else table, None)
        # Hooks would copy these, to the host for instance, though they cost nothing here.
        ctx.source = source if packed else None
        ctx.weight_source = weight_source if packed_weight else None
        ctx.weight = None if table is None else (weight, torch_private.version_of(weight))
        ctx.save_for_backward(codes, entry, kept)
        if table is not None:
            weight, _, ctx.snapping.reach = _snapped(weight, table, ctx.snapping)
        if ctx.geometry is None:
            return F.linear(x, weight, bias)
        return torch.convolution(x, weight, bias, *ctx.geometry.arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, entry, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, wants_table = ctx.needs_input_grad[:4]
        wanted, again = (wants_x, wants_weight or wants_table, wants_bias), torch.is_grad_enabled()
        if ctx.source is not None:
            x = decode(x, entry, ctx.factors)
            x = x + ctx.source if again else x
        if ctx.decode:
            weight = ctx.decode(weight) + ctx.weight_source if again else ctx.decode(weight)
        if ctx.weight is None:
            return *_gradients(grad, x, weight, ctx.geometry, wanted), None, None
        (weight, version), table, snapping = ctx.weight, weight, ctx.snapping
        if torch_private.version_of(weight) != version:
            raise RuntimeError(
                "A weight that the backward pass needs has been modified by an inplace operation "
                "since the forward pass. Call backward() before the optimizer's step."
            )
        with torch.no_grad():
            snapped, residual, _ = _snapped(weight, table, snapping)
        if again:
            way = snapping.rounding, False, snapping.factors
            snapped = fake_quantize(snapping.moved(weight), table, *way)[0]
        grad_x, grad_weight, grad_bias = _gradients(grad, x, snapped, ctx.geometry, wanted)
        grad_table = None
        if grad_weight is not None:
            rest = table, residual_unit(snapping.rounding), snapped, snapping.factors
            grad_weight, grad_table = snap_backward(grad_weight, residual, *rest)
        return grad_x, grad_weight, grad_bias, grad_table, None


def _snapped(weight: Tensor, table: Tensor, snapping: Snapping) -> tuple[Tensor, Tensor, Tensor]:
    moved = snapping.moved(weight)
    return snap(moved, table, snapping.rounding, None, moved is not weight, snapping.factors)


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of the input, the weight and the bias that are wanted."""
    if geometry is not None:
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], *geometry.arguments, wanted
        )
        return grad_x, grad_weight if wanted[1] else None, grad_bias if wanted[2] else None
    rows = grad.reshape(-1, grad.shape[-1])
    return (
        grad @ weight if wanted[0] else None,
        rows.T @ x.reshape(-1, x.shape[-1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


class MaxPool(torch.autograd.Function):
    """`max_pool2d`, whose backward pass needs only where each maximum was."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *window: Any) -> Tensor:
        y, places = torch.ops.aten.max_pool2d_with_indices(x, *window)
        ctx.window, ctx.layout = window, (x.shape, x.stride())
        ctx.save_for_backward(
            places.to(torch.int16 if x.shape[-2:].numel() <= 2**15 else torch.int32)
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unread, places = grad.new_empty_strided(*ctx.layout), ctx.saved_tensors[0].long()
        grad = torch.ops.aten.max_pool2d_with_indices_backward(grad, unread, *ctx.window, places)
        return grad, *[None] * len(ctx.window)
