"""Rounding modes."""

from typing import get_args

import torch
from torch import Tensor

from bittrue.numerics.formats import Rounding

ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)


def round_to_integer(x: Tensor, mode: Rounding = "half_even") -> Tensor:
    if mode == "floor":
        return x.floor()
    if mode == "stochastic":
        below = x.floor()
        return below + (torch.rand_like(x) < x - below)
    nearest = x.round()
    if mode == "half_even":
        return nearest
    # floor(x + 0.5) is wrong just below a half, where the sum itself rounds up.
    nudge = 0.5 if mode == "half_up" else x.sign() * (0.5 if mode == "half_away" else -0.5)
    return torch.where((x - nearest).abs() == 0.5, x + nudge, nearest)


def straight_through(rounded: Tensor, x: Tensor) -> Tensor:
    """Exactly the value of `rounded`, with the gradient of `x`."""
    return rounded.detach() + (x - x.detach()) if x.requires_grad else rounded


def rounded_by_token(x: Tensor, bits: int) -> Tensor:
    """Each row of the last axis, on a symmetric grid that just holds it."""
    step = x.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / (2 ** (bits - 1) - 1)
    return (x / step).round_().mul_(step)
