"""Exact sums of products of codes, from PyTorch's float32 kernels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.geometry import spans
from bittrue.ir.types import Grid, QType
from bittrue.numerics.formats import EXACT_SUM
from bittrue.numerics.precision import DIRECT_SUMS, whole_product
from bittrue.targets.arithmetic import Arithmetic, integer
from bittrue.targets.arithmetic.base import Sums

# Sixteen-bit codes are multiplied a byte at a time, and either byte lies on this grid.
_BYTES = QType(1.0, 0, -256, 255)
_Part = tuple[tuple[int, int] | None, Tensor]  # the first input channel and their number; weights


def layer(op: ops.Weighted, arithmetic: Arithmetic) -> Callable[[Tensor], Tensor]:
    """From the input's codes to the output's, or to its real values if it has no type."""
    codes, source, out, axis = (
        op.weight.codes.float(),
        op.inputs[0].grid,
        op.output.type,
        op.channel_axis,
    )
    wide, window = source.storage_bits > 8, None
    grouped = isinstance(op, ops.Conv | ops.ConvTranspose) and op.geometry.groups > 1
    if isinstance(op, ops.Conv) and op.is_depthwise:
        window = spans(codes.shape[2:], op.geometry.dilations), op.geometry.strides
    parts = _exact_parts(codes, _BYTES if wide else source, grouped)
    bias = codes.new_zeros(len(codes)).int() if op.bias is None else op.bias
    scale, rows = op.weight.scale.expand(len(bias)).contiguous(), codes.flatten(1).sum(1).double()
    sums = Sums(source, scale, bias, rows, window)
    finish = arithmetic.dequantizer(sums) if out is None else arithmetic.requantizer(sums, out)

    def accumulate(x: Tensor) -> Tensor:
        with DIRECT_SUMS:
            results = [
                op.product(x if span is None else x.narrow(axis, *span), part).movedim(axis, -1)
                for span, part in parts
            ]
        return torch.stack(results).int().sum(0, dtype=torch.int32) if results[1:] else results[0]

    def run(k: Tensor) -> Tensor:
        if not wide:
            return finish(accumulate(k)).movedim(-1, axis)
        high = (k / 256).floor_()
        acc = accumulate(high).double() * 256 + accumulate(k - 256 * high)
        return finish(acc).movedim(-1, axis)

    return run


def _exact_parts(codes: Tensor, grid: Grid, grouped: bool) -> list[_Part]:
    """Split the weight until no float32 sum over one part can lose a bit."""

    def fits(part: Tensor) -> bool:
        return integer.largest_sum(part.flatten(1), grid) <= EXACT_SUM

    def split(start: int, part: Tensor) -> list[_Part]:
        width = part.shape[1]
        if fits(part):
            layout = torch.channels_last if part.dim() == 4 else torch.contiguous_format
            span = None if width == codes.shape[1] else (start, width)
            return [(span, part.contiguous(memory_format=layout))]
        if width > 1 and not grouped:
            half = math.ceil(width / 2)
            return split(start, part[:, :half]) + split(start + half, part[:, half:])
        rows = part.flatten(1)
        odd = ((rows != 0).cumsum(1) % 2).view(part.shape)
        return split(start, part * odd) + split(start, part * (1 - odd))

    return split(0, codes)


def in_float(op: ops.Weighted, x: Tensor) -> Tensor:
    y, places = op.product(x, op.weight.real), [1] * (op.output.rank - 2) * (op.channel_axis == 1)
    return y + op.real_bias.view(-1, *places)


def of_activations(op: ops.MatMul, arithmetic: Arithmetic, a: Tensor, b: Tensor) -> Tensor:
    (left, right), span = (x.grid for x in op.inputs), EXACT_SUM // 255**2
    is_short = max(left.storage_bits, right.storage_bits) <= 8 and a.shape[-1] <= span
    if op.fits_floats or (op.output.type is None and is_short):
        acc = whole_product(a, b)
    elif max(left.storage_bits, right.storage_bits) > 8:
        acc = a.double() @ b.double()
    else:
        pairs = zip(a.split(span, -1), b.split(span, -2), strict=True)
        acc = torch.stack([(p @ q).int() for p, q in pairs]).sum(0)
    if op.output.type is None:
        return acc.float() * op.unit
    return arithmetic.matrix_product(acc, left, right, op.output.grid, b)
