"""Signed 8-bit weights that cannot saturate.

Without VNNI, x86 kernels multiply two neighbouring input channels at once, and add the products
in 16 bits. That is safe for any input if the two weights add up to at most 128 in magnitude.
Weights here are laid out (output channels, input channels, *kernel).
"""

import torch
from torch import Tensor

from bittrue.numerics.formats import Format

PAIR_LIMIT = 128


def pair_sums(weight: Tensor) -> Tensor:
    return (weight[:, 0::2] + weight[:, 1::2]).flatten(1)


def cannot_saturate(codes: Tensor) -> bool:
    # Kernels pad the channels to fours, or run on from one tap into the next.
    return codes.shape[1] % 4 == 0 and bool(pair_sums(codes).abs().max() <= PAIR_LIMIT)


def can_overflow_on_arm(codes: Tensor) -> bool:
    """Arm64 convolutions move inputs by 128 and add two products: -128 * -128 twice is 2**15."""
    return bool((codes == -128).flatten(1).sum(1).max() > 1)


def headroom(weight: Tensor, fmt: Format) -> Tensor:
    """How much wider than its own range a row's grid must be for rounded pairs to be safe."""
    rows, sums = weight.flatten(1), pair_sums(weight)
    own = torch.maximum(
        rows.amax(1) / 127, rows.amin(1) / (-127 if fmt.scheme == "narrow" else -128)
    )
    # Rounding adds less than one code to a pair's sum.
    needed = torch.maximum(sums.amax(1), -sums.amin(1)) / (PAIR_LIMIT - 0.01)
    return (needed / own).nan_to_num(1.0).clamp(min=1)


def partners(shape: torch.Size) -> Tensor:
    """For each column of a flattened row, the one that it is added to."""
    return torch.arange(shape[1:].numel()).view(-1, 2, shape[2:].numel()).flip(1).flatten()
