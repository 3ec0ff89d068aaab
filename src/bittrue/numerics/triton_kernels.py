"""Fused CUDA kernels for fake quantization: the twins of those in `kernels`."""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from bittrue.numerics.kernels import CLIPPED

_BLOCK = 2048


@triton.jit
def _nearest(u):
    """Ties go to even."""
    below = tl.floor(u)
    odd = below - 2.0 * tl.floor(below * 0.5)
    rest = u - below
    return below + tl.where(rest == 0.5, odd, tl.where(rest > 0.5, 1.0, 0.0))


@triton.jit
def _round(u, MODE: tl.constexpr):
    """`MODE` indexes `rounding.ROUNDINGS`."""
    if MODE == 4:
        q = tl.floor(u)
    else:
        q = _nearest(u)
        if MODE == 1:
            q = tl.where(tl.abs(u - q) == 0.5, u + 0.5, q)
        elif MODE != 0:
            nudge = tl.where((u > 0) == (MODE == 2), 0.5, -0.5)
            q = tl.where(tl.abs(u - q) == 0.5, u + nudge, q)
    return q


@triton.jit
def _forward(
    x, table, y, residual, codes, peaks, width, blocks, unit,
    MODE: tl.constexpr, CODES: tl.constexpr, MARK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    task = tl.program_id(0).to(tl.int64)
    row = task // blocks
    column = task % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, at, entry = column < width, row * width + column, table + row * 5
    scale, low, high = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    values = tl.load(x + at, inside, 0.0)
    u = tl.math.div_rn(values, scale)  # plain division is approximate here
    q = _round(u, MODE)
    q = tl.where(q < low, low, q)
    q = tl.where(q > high, high, q)
    tl.store(y + at, q * scale, inside)
    if CODES:
        tl.store(codes + at, (q - low).to(tl.int32).to(tl.uint8), inside)
    r = tl.where(u > tl.load(entry + 3), _nearest((q - u) * unit), -1.0 * MARK)
    r = tl.where(u < tl.load(entry + 4), r, 1.0 * MARK)
    tl.store(residual + at, r.to(tl.int8), inside)
    # Comparing bit patterns lets NaN and infinity win.
    words = values.to(tl.int32, bitcast=True)
    tl.atomic_max(peaks, tl.max(tl.where(words < 0, words & 0x7FFFFFFF, 0), 0), sem="relaxed")
    tl.atomic_max(peaks + 1, tl.max(words, 0), sem="relaxed")


@triton.jit
def _backward(
    grad, residual, table, grad_x, partial, width, blocks, unit,
    MARK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    task = tl.program_id(0).to(tl.int64)
    row = task // blocks
    column = task % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, at, entry = column < width, row * width + column, table + row * 5
    g = tl.load(grad + at, inside, 0.0)
    r = tl.load(residual + at, inside, 0).to(tl.float32)
    passed = tl.where(tl.abs(r) < MARK, g, 0.0)
    tl.store(grad_x + at, passed, inside)
    below, above = tl.sum(tl.where(r == -MARK, g, 0.0), 0), tl.sum(tl.where(r == MARK, g, 0.0), 0)
    scale, out = tl.load(entry), partial + task * 5
    clipped = below * tl.load(entry + 1) + above * tl.load(entry + 2)
    tl.store(out, tl.sum(passed * r, 0) / unit + clipped)
    tl.store(out + 1, below * scale)
    tl.store(out + 2, above * scale)
    tl.store(out + 3, 0.0)
    tl.store(out + 4, 0.0)


def _layout(x: Tensor, table: Tensor) -> tuple[int, int, int]:
    rows = table.numel() // 5
    return rows, x.numel() // rows, triton.cdiv(x.numel() // rows, _BLOCK)


def forward(
    x: Tensor,
    table: Tensor,
    mode: int,
    unit: float,
    y: Tensor,
    residual: Tensor,
    codes: Tensor | None,
) -> Tensor:
    """Fill `y`, `residual` and any `codes`. Returns x's reach from zero."""
    (rows, width, blocks), peaks = _layout(x, table), x.new_zeros(2, dtype=torch.int32)
    outputs = y, residual, residual if codes is None else codes, peaks
    with torch.cuda.device_of(x):
        _forward[(rows * blocks,)](
            x, table, *outputs, width, blocks, unit, mode, codes is not None, CLIPPED, _BLOCK
        )
    return peaks.view(torch.float32)


def backward(grad: Tensor, residual: Tensor, table: Tensor, unit: float, grad_x: Tensor) -> Tensor:
    """Fill `grad_x`. Returns the table's gradient, summed in a fixed order."""
    rows, width, blocks = _layout(grad, table)
    partial = grad.new_empty(rows, blocks, 5)
    with torch.cuda.device_of(grad):
        _backward[(rows * blocks,)](
            grad, residual, table, grad_x, partial, width, blocks, unit, CLIPPED, _BLOCK
        )
    return (partial if blocks == 1 else partial.sum(1)).view_as(table)
