"""The steps of `ir.per_token`, on tensors."""

import torch.nn.functional as F
from torch import Tensor

from bittrue.execution.exact_steps import TensorSteps
from bittrue.ir.types import Grid, Weight
from bittrue.numerics import hadamard_rotation
from bittrue.numerics.formats import EXACT_SUM

# A weight is made float in pieces of this many codes, so that no float copy of it is kept.
_PIECE = 2**20


class TokenSteps(TensorSteps):
    def turned(self, x: Tensor, size: int) -> Tensor:
        return hadamard_rotation.summed(x, size)

    def by_weight(self, x: Tensor, grid: Grid, weight: Weight, unit: Tensor) -> Tensor:
        (rows, columns), kind = weight.codes.shape, weight.type
        span, codes = (
            EXACT_SUM // (2**7 * max(-kind.low, kind.high)),
            grid.quantize(x).nan_to_num_(0.0),
        )
        if kind.bits > 8:
            span, codes = columns, codes.double()
        sums, step = x.new_empty(*x.shape[:-1], rows), _PIECE // columns + 1
        for result, piece in zip(sums.split(step, -1), weight.codes.split(step), strict=True):
            pairs = zip(codes.split(span, -1), piece.split(span, 1), strict=True)
            first, *others = (F.linear(k, part.to(k.dtype)) for k, part in pairs)
            # One float32 addition rounds the true total once, as the runtime's cast does.
            result.copy_(sum(others, first.double() if others[1:] else first))
        return sums.mul_(unit)

    def regrouped(self, x: Tensor, heads: int) -> Tensor:
        return x.reshape(len(x), heads, x.shape[1] * x.shape[2] // heads, x.shape[3])

    def columns(self, x: Tensor) -> Tensor:
        return x.mT

    def apart(self, x: Tensor) -> Tensor:
        return x
