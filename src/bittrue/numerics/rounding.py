"""Rounding modes."""

from typing import Literal, get_args

import torch
from torch import Tensor

# `half_up` sends ties toward +infinity, and `half_down` toward zero.
Rounding = Literal["half_even", "half_up", "half_away", "half_down", "floor", "stochastic"]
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
