"""Hadamard rotations, which spread a large channel over its neighbours before it is rounded.

Turning both the input and the weight of a linear layer leaves its result as it was.
"""

from functools import cache

import torch
from torch import Tensor

from bittrue.numerics.device_constants import kept_on_device
from bittrue.numerics.rows import spans

MOST_CHANNELS = 32  # that are turned together


@cache
def signs(size: int) -> Tensor:
    """Sylvester's matrix of 1 and -1. Over the root of its size, it is its own inverse."""
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float64, device="cpu")
        while len(matrix) < size:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix


def summed(x: Tensor, size: int) -> Tensor:
    """Each `size` neighbours along the last axis, times those signs."""
    return (x.reshape(-1, size) @ kept_on_device(_typed, x.device, size, x.dtype)).reshape(x.shape)


def _typed(size: int, dtype: torch.dtype) -> Tensor:
    return signs(size).to(dtype)


def turned(x: Tensor, size: int) -> Tensor:
    """The rotation along the last axis. Turning twice gives `x` again."""
    return x if size == 1 else summed(x, size).mul_(size**-0.5)


def turn_weight(weight: Tensor, size: int) -> Tensor:
    """In place, and in float64, which hides the order in which a machine adds."""
    for rows in spans(weight) if size > 1 else ():
        weight[rows] = turned(weight[rows] if weight.is_mps else weight[rows].double(), size)
    return weight
