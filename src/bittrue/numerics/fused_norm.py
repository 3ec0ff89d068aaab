"""Batch norm and the fake quantization after it, in two passes forward and two back.

It takes float32 on a CPU, with the channels innermost. Anything else runs the two apart.
"""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from bittrue.numerics import kernels
from bittrue.numerics.channel_factors import NO_TILES, Factors, tiled
from bittrue.numerics.fake_quant import residual_unit, snap_backward
from bittrue.numerics.formats import Rounding
from bittrue.numerics.kernels import CLIPPED, kernel, memory
from bittrue.numerics.rounding import ROUNDINGS

_TASKS = 32  # a fixed number, so that sums do not depend on the threads


@dataclass(frozen=True)
class Norm:
    """The arguments of a batch norm that has parameters and running statistics."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    training: bool
    momentum: float
    eps: float


def can_fuse(x: Tensor) -> bool:
    plain = kernels.usable(x) and kernels.is_dense(x) and x.dim() > 1
    return plain and x.stride(1) == 1 and 1 < x.shape[1] < x.numel()


def normalized_and_snapped(
    x: Tensor,
    norm: Norm,
    table: Tensor,
    rounding: Rounding,
    factors: Factors | None,
    codes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`fake_quantize` of the batch norm of `x`, whose running statistics it updates."""
    reach: list[Tensor] = []
    options = norm, rounding, factors, codes, reach
    return _Fused.apply(x, norm.weight, norm.bias, table, options), reach[0]


def _vector(x: Tensor) -> np.ndarray:
    return kernels.array(x.detach().contiguous())


def _measured(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    values, channels = memory(x), x.shape[1]
    count, first = x.numel() // channels, values[:channels]  # which keeps float32 sums sound
    sums = _moments(values, tiled(first[None])[0]).reshape(2, -1, channels).sum(1) / count
    return first + sums[0], (sums[1] - sums[0] ** 2).clip(0)


@np.errstate(all="ignore")
def mean_and_variance(x: Tensor) -> Tensor:
    """(2, channels), unbiased. PyTorch's own is slow with the channels innermost."""
    if not can_fuse(x):
        return torch.stack(torch.var_mean(x, [0, *range(2, x.dim())])[::-1])
    (mean, variance), count = _measured(x), x.numel() // x.shape[1]
    return torch.from_numpy(np.stack([mean, variance * count / (count - 1)])).float()


def _statistics(x: Tensor, norm: Norm) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and one over the deviation."""
    mean, variance = (_vector(t).astype(np.float64) for t in (norm.running_mean, norm.running_var))
    if norm.training:
        old, (mean, variance), count = (mean, variance), _measured(x), x.numel() // x.shape[1]
        news = mean, variance * count / (count - 1)
        for buffer, was, new in zip((norm.running_mean, norm.running_var), old, news, strict=True):
            buffer.data.copy_(torch.from_numpy(was + norm.momentum * (new - was)))
    return mean.astype(np.float32), (1 / np.sqrt(variance + norm.eps)).astype(np.float32)


class _Fused(torch.autograd.Function):
    @staticmethod
    @np.errstate(all="ignore")  # the guard reports a batch that is not finite
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, table: Tensor, options: Any
    ) -> Tensor:
        ctx.norm, rounding, ctx.factors, codes, reach = options
        ctx.mean, ctx.inverse = _statistics(x, ctx.norm)
        before = tiled(np.stack([ctx.mean, ctx.inverse * _vector(weight), _vector(bias)]))
        after = ctx.factors.tiles if ctx.factors else NO_TILES
        if ctx.factors:
            before[2] -= after[1]
            before[1:] *= after[0]
        y, residual = torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)
        outputs = (
            memory(y),
            memory(residual),
            np.empty(0, np.uint8) if codes is None else memory(codes),
        )
        grid = table.numpy().reshape(1, 5), before, after, ROUNDINGS.index(rounding)
        peaks = kernels.fake_quantize_forward(memory(x), *grid, *outputs)
        reach.append(torch.from_numpy(peaks.view("float32")))
        ctx.unit = residual_unit(rounding)
        ctx.save_for_backward(x, weight, bias, residual, table)
        return y

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, residual, table = ctx.saved_tensors
        if torch.is_grad_enabled() or not kernels.usable(grad):
            return _plain_backward(ctx, grad, (x, weight, bias), residual, table)
        grad_x, grad_table = torch.empty_like(x), torch.empty_like(table)
        grad = grad if grad.stride() == x.stride() else grad_x.copy_(grad).clone()
        given, mean = (memory(grad), memory(residual), memory(x)), tiled(ctx.mean[None])[0]
        weights = 1 / ctx.factors.tiles[0] if ctx.factors else np.ones_like(mean)
        sums = _gradient_sums(*given, mean, weights, table.numpy(), ctx.unit, grad_table.numpy())
        total, moment = sums.reshape(2, -1, x.shape[1]).sum(1)
        share = ctx.norm.training * x.shape[1] / x.numel()
        terms = (
            ctx.mean,
            total * share,
            moment * ctx.inverse**2 * share,
            ctx.inverse * _vector(weight),
        )
        _input_gradient(*given, tiled(np.stack(terms).astype(np.float32)), memory(grad_x))
        grad_weight, grad_bias = (
            torch.from_numpy(g).float() for g in (moment * ctx.inverse, total)
        )
        return grad_x, grad_weight, grad_bias, grad_table, None


def _plain_backward(
    ctx: Any, grad: Tensor, inputs: tuple[Tensor, Tensor, Tensor], residual: Tensor, table: Tensor
) -> tuple[Tensor | None, ...]:
    """In operations that can be differentiated again."""
    grad, grad_table = snap_backward(grad, residual, table, ctx.unit, None, ctx.factors)
    norm, again = ctx.norm, torch.is_grad_enabled()
    running = [None if norm.training else t for t in (norm.running_mean, norm.running_var)]
    with torch.enable_grad():
        x, *affine = sources = [
            t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs
        ]
        y = F.batch_norm(
            x, running[0], running[1], affine[0], affine[1], norm.training, 0.0, norm.eps
        )
    return *torch.autograd.grad(y, sources, grad, create_graph=again), grad_table, None


@kernel(fastmath={"contract"})
def _moments(x: Any, centre: Any) -> Any:
    """For each place in a tile, the sums of `x - centre` and of its square."""
    size, tiles = centre.size, (x.size + centre.size - 1) // centre.size
    sums = np.empty((_TASKS, 2, size), np.float32)
    for task in prange(_TASKS):
        total, squares = sums[task, 0], sums[task, 1]
        total[:], squares[:] = 0, 0
        for tile in range(tiles * task // _TASKS, tiles * (task + 1) // _TASKS):
            xs = x[tile * size : (tile + 1) * size]
            for i in range(xs.size):
                value = xs[i] - centre[i]
                total[i] += value
                squares[i] += value * value
    return _over_tasks(sums)


@numba.njit
def _over_tasks(sums: Any) -> Any:
    result = np.zeros(sums.shape[1:])
    for task in range(sums.shape[0]):
        for k in range(sums.shape[1]):
            for i in range(sums.shape[2]):
                result[k, i] += sums[task, k, i]
    return result


@kernel(fastmath={"reassoc", "contract"})
def _gradient_sums(
    grad: Any,
    residual: Any,
    x: Any,
    mean: Any,
    weights: Any,
    entry: Any,
    unit: float,
    grad_entry: Any,
) -> Any:
    """For each place in a tile, the sums of the gradient that passes and of it times x - mean."""
    size, tiles = mean.size, (x.size + mean.size - 1) // mean.size
    sums, partial = np.empty((_TASKS, 2, size), np.float32), np.empty((_TASKS, 3))
    zero, mark = np.float32(0), np.float32(CLIPPED)
    for task in prange(_TASKS):
        total, moment = sums[task, 0], sums[task, 1]
        total[:], moment[:], partial[task] = 0, 0, 0
        for tile in range(tiles * task // _TASKS, tiles * (task + 1) // _TASKS):
            part = slice(tile * size, (tile + 1) * size)
            gs, rs, xs, inside, clipped, signed = (
                grad[part],
                residual[part],
                x[part],
                zero,
                zero,
                zero,
            )
            for i in range(gs.size):
                r = np.float32(rs[i])
                passed, blocked = (gs[i], zero) if abs(r) < mark else (zero, gs[i])
                total[i] += passed
                moment[i] += passed * (xs[i] - mean[i])
                inside += passed * weights[i] * r
                clipped += blocked * weights[i]
                signed += blocked * weights[i] * r
            partial[task, 0] += inside
            partial[task, 1] += clipped
            partial[task, 2] += signed
    kernels.finish_gradient(partial, entry, unit, grad_entry)
    return _over_tasks(sums)


@kernel(fastmath={"contract"})
def _input_gradient(grad: Any, residual: Any, x: Any, terms: Any, out: Any) -> None:
    size, zero = terms.shape[1], np.float32(0)
    for tile in prange((x.size + size - 1) // size):
        part = slice(tile * size, (tile + 1) * size)
        gs, rs, xs, results = grad[part], residual[part], x[part], out[part]
        mean, average, slope, gain = terms[0], terms[1], terms[2], terms[3]
        for i in range(gs.size):
            passed = gs[i] if abs(np.float32(rs[i])) < np.float32(CLIPPED) else zero
            results[i] = (passed - average[i] - (xs[i] - mean[i]) * slope[i]) * gain[i]
