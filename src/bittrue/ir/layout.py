"""Tensors whose axes a file stores in another order than PyTorch does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from bittrue.ir.values import AtenCall

Order = tuple[int, ...]
NHWC: Order = (0, 2, 3, 1)
NCHW: Order = (0, 3, 1, 2)  # the transpose that undoes it


def plain(rank: int) -> Order:
    return tuple(range(rank))


@dataclass(frozen=True)
class Laid:
    """`shape` is PyTorch's, and the file has `permute(order)` of it."""

    shape: tuple[int, ...]
    order: Order

    @property
    def stored_shape(self) -> list[int]:
        return [self.shape[axis] for axis in self.order] or [1]

    def by_stored_axis(self, items: Sequence[Any]) -> list[Any]:
        return [items[axis] for axis in self.order]

    def axis(self, dim: int) -> int:
        return self.order.index(dim % len(self.shape))

    def lies_as(self, order: Order) -> bool:
        """Whether that order would store the same sequence of numbers."""
        mine, other = ([a for a in each if self.shape[a] > 1] for each in (self.order, order))
        return mine == other

    def order_after(self, transpose: AtenCall) -> Order:
        """Nothing moves in a transpose: the same stored numbers have another order."""
        probe = torch.empty(tuple(range(2, len(self.shape) + 2)), device="meta")
        sources = [size - 2 for size in transpose.of(probe).shape]
        return tuple(map(sources.index, self.order))

    def order_for(self, shape: Sequence[int]) -> Order:
        """The nearest order to this one from which that reshape moves nothing."""
        blocks = sorted(
            (old for old, _ in _blocks(self.shape, shape)), key=lambda old: min(map(self.axis, old))
        )
        return (
            *(a for a, n in enumerate(self.shape) if n == 1),
            *(a for old in blocks for a in old),
        )

    def order_as(self, shape: Sequence[int]) -> Order | None:
        """The order in which the stored numbers are the tensor reshaped, if there is one."""
        stored, kept = [a for a in self.order if self.shape[a] > 1], {}
        for old, new in _blocks(self.shape, shape):
            start = stored.index(old[0])
            if stored[start : start + len(old)] != old:
                return None
            kept[start] = new
        axes = [axis for start in sorted(kept) for axis in kept[start]]
        found = Laid(tuple(shape), (*(a for a, n in enumerate(shape) if n == 1), *axes))
        usual = [NHWC] * (len(shape) == 4 and self.order != plain(4)) + [plain(len(shape))]
        return next((order for order in usual if found.lies_as(order)), found.order)


def _blocks(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The axes of two shapes, in the shortest runs that hold equally many values."""
    ends = [{math.prod(shape[: a + 1]) for a in range(len(shape))} for shape in (old, new)]
    cuts = sorted(ends[0] & ends[1] | {1})

    def within(shape: Sequence[int], low: int, high: int) -> list[int]:
        return [a for a, n in enumerate(shape) if n > 1 and low < math.prod(shape[: a + 1]) <= high]

    return [(within(old, *ends), within(new, *ends)) for ends in pairwise(cuts)]
