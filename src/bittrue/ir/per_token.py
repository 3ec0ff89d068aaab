"""Products whose float factor is scaled for each token.

They take the same steps as `ir.exact`, and no step mixes two tokens' scales. So a token's result
does not depend on the others in its call, and decoding gives the bits of a whole sequence.

One half of a rotation is folded into the weights, and the other runs on the input, so it needs no
knowledge of the architecture. Queries and a softmax's shares become whole numbers of about 11 and
16 bits, so that float32 holds their sums with the cache's codes.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from bittrue.ir import exact, ops
from bittrue.ir.composites import SCORES
from bittrue.ir.types import Grid, QType, Weight
from bittrue.numerics.formats import EXACT_SUM
from bittrue.numerics.levels import as_float32
from bittrue.numerics.precision import whole_product

# An input becomes a whole number of these parts, so that its rotation is a sum of whole numbers.
_PARTS = 2.0**20
_SHARES = 2.0**16  # what a row of a softmax adds up to
_LEAST_QUERY = 2**8


class Steps(exact.Steps, Protocol):
    def turned(self, x: Any, size: int) -> Any:
        """`hadamard_rotation.summed`, of whole numbers."""

    def by_weight(self, x: Any, grid: Grid, weight: Weight, unit: Tensor) -> Any:
        """The exact sums of the codes of `x` times the weight's, as float32, times `unit`.

        NaN may take any code.
        """

    def regrouped(self, x: Any, heads: int) -> Any:
        """(batch, some heads, tokens, width), with the same rows shared out among `heads`."""

    def columns(self, x: Any) -> Any:
        """With its last two axes swapped."""

    def apart(self, x: Any) -> Any:
        """The same values, so that a runtime folds no number into the product that gave them."""


def _byte(step: float) -> Grid:
    return QType(as_float32(step), 128, -128, 127)


def linear(s: Steps, op: ops.TokenLinear, x: Any) -> Any:
    gain, shift = op.factors or (1.0, None)
    x = (x if shift is None or not shift.any() else x - shift) * (gain * _PARTS)
    if op.rotation > 1:
        x = s.turned(x.round().double(), op.rotation).float()
    # A row of zeros becomes NaN, and whichever codes that takes are multiplied by its peak of 0.
    peak = x.abs().amax([-1], keepdim=True)
    x, top = s.quotient(x, peak), 2 ** (min(op.bits, 8) - 1) - 1
    unit = op.weight.scale * as_float32(op.rotation**-0.5 / (top * _PARTS))
    if op.bits <= 8:
        y = s.by_weight(x, _byte(1 / top), op.weight, unit)
    else:  # a second byte holds what the first one misses
        first, step = (x * top).round(), 2.0 ** (8 - op.bits)
        rest = s.by_weight(x * top - first, _byte(step), op.weight, unit * step)
        y = s.by_weight(first, _byte(1.0), op.weight, unit) + rest
    return y * peak if op.offset is None else y * peak + op.offset


def product(s: Steps, op: ops.TokenProduct, x: Any, codes: Any) -> Any:
    """`codes` are centred, as whole float32 numbers."""
    first, second = op.inputs
    grid, heads = second.grid, [value.sizes[1] for value in op.inputs]
    unit = grid.scale if op.gain is None else torch.full_like(op.gain, grid.scale) / op.gain
    grouped = first.rank == 4 and heads[0] != heads[1]
    x = s.regrouped(x, int(heads[1])) if grouped else x
    if op.call.op == SCORES:
        most = EXACT_SUM // (2 ** (grid.bits - 1) * int(second.sizes[-1]))
        wide = most < _LEAST_QUERY or grid.bits > 8
        whole, scale = exact.whole(s, x * unit, [-1], 2**18 if wide else most)
        y = s.quotient(_sums(whole, s.columns(codes), wide), scale)
    else:
        y = _sums((x * _SHARES).round(), codes, grid.bits > 8)
        y = (s.apart(y) if torch.as_tensor(unit).numel() == 1 else y) * (unit / _SHARES)
    return s.regrouped(y, int(heads[0])) if grouped else y


def _sums(a: Any, b: Any, wide: bool) -> Any:
    return (a.double() @ b.double()).float() if wide else whole_product(a, b)
