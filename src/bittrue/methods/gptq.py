"""Rounding a weight matrix so that the layer's *output* changes least.

For inputs with covariance H, a row's output error is e H e', where e is its weight error.
Tensors here have a leading axis for the groups of a convolution.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bittrue.numerics import kernels
from bittrue.numerics.formats import MOST_MULTIPLIER
from bittrue.numerics.levels import Levels
from bittrue.numerics.pairs import PAIR_LIMIT

_BLOCK, _RUN = 128, 256


def _beside(code: Tensor, partner: Tensor) -> Tensor:
    return code.add_(partner).clamp_(-PAIR_LIMIT, PAIR_LIMIT).sub_(partner)


def _nearest(column: Tensor, low: Tensor, high: Tensor, each: Tensor | None, k: int) -> Tensor:
    if each is None:
        return column.round().clamp_(low, high)
    ends, step = (low / MOST_MULTIPLIER, high / MOST_MULTIPLIER), each[:, k : k + 1]
    return (column / step).round_().clamp_(*ends).mul_(step)


@kernels.kernel(fastmath={"contract"})
def _round_block(
    feedback: Any,
    wanted: Any,
    aim: Any,
    errors: Any,
    ends: Any,
    partners: Any,
    start: int,
    stop: int,
) -> None:
    """The inner loop of `Curvature.round`, on runs of rows that stay in the cache."""
    runs, limit = (wanted.shape[2] + _RUN - 1) // _RUN, np.float32(PAIR_LIMIT)
    for task in prange(wanted.shape[0] * runs):
        g, a = task // runs, task % runs * _RUN
        b = min(a + _RUN, wanted.shape[2])
        low, high = ends[g, 0, a:b], ends[g, 1, a:b]
        for k in range(start, stop):
            column, want, error = aim[g, k, a:b], wanted[g, k, a:b], errors[g, k, a:b]
            for j in range(start, k):
                share, earlier = feedback[g, k - start, j - start], errors[g, j, a:b]
                for i in range(column.size):
                    column[i] += share * earlier[i]
            other = partners[k] if partners.size else k
            for i in range(column.size):
                code = min(max(np.rint(column[i]), low[i]), high[i])
                if other < k:
                    taken = np.rint(wanted[g, other, a + i] - errors[g, other, a + i])
                    code = min(max(code + taken, -limit), limit) - taken
                error[i] = want[i] - code


class Curvature:
    """A damped covariance, with its columns in the order in which they are rounded."""

    def __init__(self, covariance: Tensor, damping: float, partners: Tensor | None = None) -> None:
        """With `partners`, each column's code and its partner's keep to `PAIR_LIMIT`."""
        diagonal = covariance.diagonal(dim1=1, dim2=2)
        mean = diagonal.mean(1, keepdim=True)
        # The largest inputs go first, while most columns are left to make up for them.
        self.order = diagonal.sum(0).argsort(descending=True, stable=True)
        self._partners: list[int] | None = None
        if partners is not None:
            self._partners = self.order.argsort().cpu()[partners[self.order.cpu()]].tolist()
        extra = (damping * (diagonal + 0.1 * mean) + 1e-20)[:, self.order]
        backwards = self.order.flip(0)
        self._matrix = covariance.index_select(1, backwards).gather(
            2, backwards.expand_as(covariance)
        )
        while True:
            self._matrix.diagonal(dim1=1, dim2=2).add_(extra.flip(1))
            self._reversed, failed = torch.linalg.cholesky_ex(self._matrix)
            if not failed.any() or not extra.isfinite().all():
                break
            extra = extra * 10

    def solve(self, right: Tensor) -> Tensor:
        """H^-1 applied to (groups, columns, rows), given and returned in the original order."""
        backwards = self.order.flip(0)
        half = torch.linalg.solve_triangular(self._reversed, right[:, backwards], upper=False)
        solution = torch.linalg.solve_triangular(self._reversed.mT, half, upper=True)
        return solution[:, backwards.argsort()]

    def _in_order(self, x: Tensor) -> Tensor:
        return x.mT.contiguous().index_select(1, self.order)

    def round(
        self,
        weight: Tensor,
        levels: Levels,
        multipliers: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Codes for (groups, rows, columns), and each row's output error.

        With `multipliers`, of that shape too, each code is a multiple of its own. With `kept`, the
        codes are zero where that is.

        With H = U D U' for a unit upper triangular U, the error is a weighted sum of squares of
        which the k-th depends on the first k columns only. Each column makes its own term least.
        """
        upper = self._reversed.flip(1, 2)
        pivots = upper.diagonal(dim1=1, dim2=2)
        feedback = (upper / pivots[:, None]).transpose(1, 2)
        scale, low, high = (part.unsqueeze(1) for part in levels)  # (groups, 1, rows)
        wanted = self._in_order(weight).div_(scale)
        aim, errors = wanted.clone(), torch.empty_like(wanted)
        each, mask = (x if x is None else self._in_order(x) for x in (multipliers, kept))
        fused = kernels.usable(wanted) and each is None and mask is None
        ends, partners = torch.cat([low, high], 1), np.array(self._partners or [], np.int64)
        for start in range(0, wanted.shape[1], _BLOCK):
            stop = min(start + _BLOCK, wanted.shape[1])
            aim[:, start:stop].baddbmm_(feedback[:, start:stop, :start], errors[:, :start])
            local = feedback[:, start:stop, start:stop].contiguous()
            if fused:
                arrays = (t.numpy() for t in (local, wanted, aim, errors, ends))
                _round_block(*arrays, partners, start, stop)
                continue
            for k in range(start, stop):
                column = aim[:, k : k + 1]
                column.baddbmm_(
                    local[:, k - start : k - start + 1, : k - start], errors[:, start:k]
                )
                code = _nearest(column, low, high, each, k)
                if self._partners and (other := self._partners[k]) < k:
                    taken = (wanted[:, other : other + 1] - errors[:, other : other + 1]).round_()
                    code = _beside(code, taken)
                code = code if mask is None else code.mul_(mask[:, k : k + 1])
                torch.sub(wanted[:, k : k + 1], code, out=errors[:, k : k + 1])
        codes = (wanted - errors).round_()
        loss = ((aim - codes) * pivots[:, :, None]).square_().sum(1) * levels.scale**2
        return codes.index_select(1, self.order.argsort()).mT, loss

    def polish(
        self,
        weight: Tensor,
        codes: Tensor,
        levels: Levels,
        sweeps: int,
        multipliers: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> Tensor:
        """Revisit each weight, and move it to whichever code is best given all the others."""
        scale, low, high = (part.unsqueeze(1) for part in levels)
        wanted = weight[:, :, self.order].transpose(1, 2) / scale
        codes = self._in_order(codes)
        each, mask = (x if x is None else self._in_order(x) for x in (multipliers, kept))
        pull = (self._matrix / self._matrix.diagonal(dim1=1, dim2=2)[:, :, None]).flip(1, 2)
        for _ in range(sweeps):
            before = codes.clone()
            errors = wanted - codes
            for start in range(0, codes.shape[1], _BLOCK):
                stop = min(start + _BLOCK, codes.shape[1])
                steps = pull[:, start:stop] @ errors
                for k in range(start, stop):
                    column = codes[:, k : k + 1]
                    code = _nearest(
                        column + steps[:, k - start : k - start + 1], low, high, each, k
                    )
                    if self._partners and self._partners[k] != k:
                        code = _beside(code, codes[:, self._partners[k], None])
                    change = (code if mask is None else code * mask[:, k : k + 1]) - column
                    column += change
                    steps.baddbmm_(pull[:, start:stop, k : k + 1], change, alpha=-1)
                errors[:, start:stop] = wanted[:, start:stop] - codes[:, start:stop]
            if torch.equal(before, codes):
                break
        return codes.transpose(1, 2)[:, :, self.order.argsort()]
