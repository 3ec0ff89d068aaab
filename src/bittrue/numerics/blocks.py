"""Weights with a small whole-number scale for each block of inputs, under a scale for each channel.

A weight is its channel's scale, times its block's *multiplier*, times a code of few bits. The last
two make one whole number, so every kernel for weights with a scale for each channel computes it.
Weights here are laid out (output channels, input channels, *kernel).
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from bittrue.numerics import kernels
from bittrue.numerics.formats import MOST_MULTIPLIER, Format

# Errors are counted in whole parts of a step, so their sums are the same in any order.
_PARTS = 16


@kernels.kernel(fastmath={"reassoc"})
def _least_errors(rows: Any, size: int, half: Any, best: Any) -> None:
    for row in prange(len(rows)):
        for block in range(best.shape[1]):
            values, least = rows[row, block * size : (block + 1) * size], np.inf
            for multiplier in range(1, MOST_MULTIPLIER + 1):
                step, total = np.float32(multiplier * _PARTS), 0.0
                for i in range(len(values)):
                    code = min(max(np.rint(values[i] / step), -half), half - np.float32(1))
                    total += np.float64(values[i] - code * step) ** 2
                if total < least:
                    least, best[row, block] = total, multiplier


def multipliers(steps: Tensor, fmt: Format) -> Tensor:
    """(channels, blocks): those that round `steps` best, even if that clips a block's largest.

    `steps` is the weight over its channels' scales. A row's last block may be shorter.
    """
    half, size = 2 ** (fmt.bits - 1), min(fmt.block, steps.shape[1]) * steps.shape[2:].numel()
    rows = (steps.detach().flatten(1) * _PARTS).round_().contiguous()
    best = rows.new_ones(len(rows), -(-rows.shape[1] // size))
    if kernels.usable(rows):
        _least_errors(kernels.array(rows), size, np.float32(half), best.numpy())
        return best
    blocks = F.pad(rows, (0, -rows.shape[1] % size)).view(*best.shape, size)
    least = torch.full_like(best, torch.inf, dtype=torch.float32 if rows.is_mps else torch.float64)
    for multiplier in range(1, MOST_MULTIPLIER + 1):
        step = blocks.new_full((1,), multiplier * _PARTS)
        errors = blocks - (blocks / step).round_().clamp_(-half, half - 1) * step
        total = errors.to(least.dtype).square_().sum(2)
        best, least = best.masked_fill(total < least, multiplier), least.minimum(total)
    return best


def spread(by_block: Tensor, like: Tensor, size: int) -> Tensor:
    """A number for each block, shaped to broadcast against the weight."""
    by_input = by_block.repeat_interleave(min(size, like.shape[1]), 1)[:, : like.shape[1]]
    return by_input.view(*by_input.shape, *[1] * (like.dim() - 2))


def rounded(steps: Tensor, by_block: Tensor, fmt: Format) -> Tensor:
    """Each code times its multiplier."""
    half, each = 2 ** (fmt.bits - 1), spread(by_block, steps, fmt.block)
    return (steps / each).round_().clamp_(-half, half - 1).mul_(each)
