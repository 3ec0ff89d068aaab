"""The steps of `ir.exact`, on tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.ir.types import Grid
from bittrue.numerics.formats import EXACT_SUM
from bittrue.targets.arithmetic import integer


class TensorSteps:
    def quotient(self, a: Any, b: Any) -> Tensor:
        # PyTorch would multiply by a reciprocal wherever one side is a Python number.
        a = a if isinstance(a, Tensor) else b.new_full((1,) * b.dim(), a)
        return a / (b if isinstance(b, Tensor) else a.new_full((1,) * a.dim(), b))

    def root(self, x: Tensor) -> Tensor:
        # PyTorch's can be a bit off, which in float64 is too little to change the float32.
        return x.double().sqrt().float()

    def look_up(self, table: Tensor, x: Tensor, grid: Grid) -> Tensor:
        return integer.look_up(table, [grid.quantize(x).nan_to_num_(0.0)], [grid])

    def whole_sum(self, x: Tensor, axis: int, most: int) -> Tensor:
        fits = most * x.shape[axis] <= EXACT_SUM
        return x.sum(axis, keepdim=True, dtype=torch.float32 if fits else torch.float64).float()

    def count(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        count = math.prod(x.shape[axis] for axis in axes)
        return x.new_full((1,) * x.dim(), count, dtype=torch.float64)

    def viewed(self, x: Tensor, like: Any, groups: int | None = None) -> Tensor:
        return x.reshape(like.shape if groups is None else (len(x), groups, -1))
