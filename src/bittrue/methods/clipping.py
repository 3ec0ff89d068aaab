"""What rounding and clipping one tensor would add to the energy of the outputs' error."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bittrue.numerics import kernels


def harms(
    x: Tensor, grad: Tensor, gain: Tensor, shift: Tensor, limits: Tensor
) -> tuple[float, Tensor]:
    """The harm of unit noise in `(x - shift) * gain`, and that of clipping it at each limit.

    `x` and its gradient are (rows, positions, channels). `limits` are (2, candidates): rising
    distances from zero, below and above. A side whose limits are zero is left alone.

    Exact zeros, as after a ReLU, are on every grid. The errors of one row are added before they
    are squared, since clipping pushes them all one way.
    """
    gain, shift = (factor.expand(x.shape[2]).contiguous() for factor in (gain, shift))
    edges = limits.where(limits[:, -1:] > 0, torch.inf).float()
    # By row, side and the last limit that a value passes: the sums of grad * value and of grad.
    sums = torch.zeros(len(x), *limits.shape, 2, dtype=torch.float64)
    if kernels.usable(x) and kernels.usable(grad):
        arrays = (t.contiguous().numpy() for t in (x, grad, gain, shift, edges))
        rounding = _add_up(*arrays, sums.numpy())
    else:
        values, weights = (x - shift) * gain, grad / gain
        rounding = weights.square().mul_(x != 0).sum()
        for side, signed in enumerate((-values, values)):
            at = (signed > float(edges[side, 0])).nonzero(as_tuple=True)
            value, weight = signed[at].cpu(), weights[at].cpu()
            slots = at[0].cpu(), torch.bucketize(value, edges[side]) - 1
            terms = torch.stack([weight * value, weight], 1).double()
            sums[:, side].index_put_(slots, terms, accumulate=True)
    moment, total = sums.flip(2).cumsum(2).flip(2).unbind(3)
    return float(rounding), (moment - total * limits).square().sum(0)


@kernels.kernel(fastmath={"reassoc", "contract"})
def _add_up(x: Any, grad: Any, gain: Any, shift: Any, edges: Any, sums: Any) -> float:
    rounding, inverse, zero = np.zeros(x.shape[0]), np.float32(1) / gain, np.float32(0)
    low, high = -edges[0, 0], edges[1, 0]
    for row in prange(x.shape[0]):
        for position in range(x.shape[1]):
            xs, gs, squares, outside = x[row, position], grad[row, position], zero, 0
            for c in range(xs.size):
                value, weight = (xs[c] - shift[c]) * gain[c], gs[c] * inverse[c]
                squares += weight * weight if xs[c] != 0 else zero
                outside += (value < low) | (value > high)
            rounding[row] += squares
            for c in range(xs.size if outside else 0):
                value = (xs[c] - shift[c]) * gain[c]
                if value < low or value > high:
                    side, size, weight, slot = int(value > 0), abs(value), gs[c] * inverse[c], 0
                    for edge in edges[side, 1:]:
                        slot += size > edge
                    sums[row, side, slot, 0] += weight * size
                    sums[row, side, slot, 1] += weight
    total = 0.0
    for row in range(x.shape[0]):  # in one order, whatever the threads
        total += rounding[row]
    return total
