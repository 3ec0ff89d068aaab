"""Signed 8-bit weights that cannot saturate.

Without VNNI, x86 kernels multiply two neighbouring weights at once, and add the products in 16
bits. That is safe for any input if the two weights add up to at most 128 in magnitude.

Weights here are laid out (output channels, input channels, *kernel). The kernels read a row with
its channels innermost and pair it from the start, so with an odd number of channels a pair may
span two taps.

Leaving that room makes a typical row's scale about a fifth larger. `export` checks the integers
themselves, and stores a layer with an unsafe pair as uint8, whose kernel is safe but slower.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics import kernels, statistics_kernels

PAIR_LIMIT = 128
_UNROUNDED_LIMIT = PAIR_LIMIT - 0.01  # rounding adds at most one code to a pair's sum


@lru_cache(64)
def _firsts(length: int, apart: int) -> np.ndarray:
    """A mask of the magnitude's bits at the first element of each pair."""
    return np.where(np.arange(length - apart) // apart % 2, 0, 2**31 - 1).astype(np.int32)


def largest_pairs(weight: Tensor) -> Tensor:
    """The greatest magnitude of a pair's sum, in each row."""
    if weight.is_contiguous() and weight.shape[1] % 2 == 0:
        rows, apart = weight.flatten(1), weight.shape[2:].numel()
    else:
        rows, apart = weight.movedim(1, -1).flatten(1), 1
    found, length = rows.new_zeros(len(rows)), rows.shape[1] // 2 * 2
    if length and kernels.usable(rows) and rows.is_contiguous():
        arrays = kernels.array(rows), _firsts(length, apart), kernels.array(found.view(torch.int32))
        statistics_kernels.largest_pairs(*arrays, apart)
    elif length:
        first, second = rows[:, :length].unflatten(1, (-1, 2, apart)).unbind(2)
        found = (first + second).abs_().amax((1, 2))
    return found


def cannot_saturate(codes: Tensor) -> bool:
    return bool(largest_pairs(codes.short()).max() <= PAIR_LIMIT)


def can_overflow_on_arm(codes: Tensor) -> bool:
    """Arm64 convolutions move inputs by 128 and add two products: -128 * -128 twice is 2**15."""
    return bool((codes == -128).flatten(1).sum(1).max() > 1)


def finest_scale(largest: Tensor) -> Tensor:
    """The one at which pairs with these sums are safe once they are rounded."""
    # A tensor divisor: CUDA turns division by a Python number into a multiplication.
    return largest / torch.full_like(largest, _UNROUNDED_LIMIT)


def partners(shape: torch.Size) -> Tensor:
    """For each column of a flattened row, the one that it is added to, or else itself."""
    columns = torch.arange(shape[1:].numel())
    paired = columns.view(shape[1], -1).T.flatten()[: len(columns) // 2 * 2]
    return columns.index_put((paired,), paired.view(-1, 2).flip(1).flatten())
