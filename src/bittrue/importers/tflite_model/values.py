"""The values that pass between a file's operators. Each has the shape that the file gives it.

A file is written for one sample, with its channels last. `Batched` keeps a batch in front of that
shape, and its axes in whatever order the last layer left them. So the file's own reshapes cannot
mix up samples, and a chain of convolutions has no transposes. `Known` is what Python can compute,
such as a shape or a loop's counter. Both have the same few methods, which make the operators.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, ...]
Axes = Sequence[int | None]  # of the file's shape. None stands for a spare axis of size 1


@dataclass(frozen=True)
class Known:
    array: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def reshaped(self, shape: Sequence[int]) -> "Known":
        return Known(self.array.reshape(shape))

    def transposed(self, axes: Sequence[int]) -> "Known":
        return Known(self.array.transpose(axes))

    def sliced(self, axis: int, kept: range) -> "Known":
        return Known(self.array.take(np.array(kept, np.int64), axis))

    def lifted(self, like: Tensor) -> "Batched":
        """`like` has the model's device and type."""
        x = torch.tensor(self.array.tolist(), device=like.device)
        return Batched.shared(x.to(like.dtype) if self.array.dtype.kind == "f" else x)


@dataclass(frozen=True)
class Batched:
    """`tensor` has a batch first. Its other sizes, but for any of 1, are those of `order`."""

    tensor: Tensor
    shape: Shape
    order: tuple[int, ...]  # the axes whose size is not 1
    is_shared: bool = False  # its batch is 1, and stands for every sample
    parts: tuple[int, tuple["Batched", ...]] | None = None  # it joins these along that axis

    @classmethod
    def of(cls, tensor: Tensor, axes: Axes, rank: int, is_shared: bool = False) -> "Batched":
        """`axes` tells what each of the tensor's is, after the batch."""
        sizes = dict(zip(axes, map(int, tensor.shape[1:]), strict=True))
        order = tuple(a for a in axes if a is not None and sizes[a] != 1)
        return cls(tensor, tuple(sizes.get(a, 1) for a in range(rank)), order, is_shared)

    @classmethod
    def shared(cls, tensor: Tensor) -> "Batched":
        return cls.of(tensor[None], range(tensor.dim()), tensor.dim(), True)

    def axes(self, *needed: int) -> list[int | None]:
        """Those that the tensor has, with room for the `needed` ones even if their size is 1."""
        large = iter(self.order)
        axes = [None if n == 1 else next(large) for n in self.tensor.shape[1:]]
        for axis in (axis for axis in needed if axis not in axes):
            if None in axes:
                axes[axes.index(None)] = axis
            else:
                axes.insert(sum(a is not None and a < axis for a in axes), axis)
        return axes

    def held(self, axes: Axes) -> Tensor:
        """The tensor with just these axes after the batch."""
        x, own = self.tensor, self.axes()
        if (wanted := [a for a in axes if a in self.order]) != list(self.order):
            if len(wanted) < len(self.order):
                raise ValueError(f"a tensor of the shape {self.shape} has too many axes")
            spare = [dim for dim, axis in enumerate(own, 1) if axis is None]
            dims = [
                own.index(a) + 1 if a in self.order else spare.pop(0) if spare else None
                for a in axes
            ]
            x = x.permute(0, *filter(None, dims), *spare)
        return _with_sizes(x, [1 if axis is None else self.shape[axis] for axis in axes])

    def like(self, tensor: Tensor, axes: Axes) -> "Batched":
        return Batched.of(tensor, axes, len(self.shape), self.is_shared)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Batched":
        return replace(self, tensor=function(self.tensor), parts=None)

    def along(self, axis: int, function: Callable[[Tensor, int], Tensor]) -> "Batched":
        """`function` gets the tensor and the place of `axis` in it, and may change that size."""
        axes = self.axes(axis := range(len(self.shape))[axis])
        return self.like(function(self.held(axes), axes.index(axis) + 1), axes)

    def reshaped(self, shape: Sequence[int]) -> "Batched":
        shape = np.broadcast_to(False, self.shape).reshape(shape).shape
        old, new = ([a for a, n in enumerate(each) if n != 1] for each in (self.shape, shape))
        if shape == self.shape:
            return self
        if [self.shape[a] for a in old] == [shape[a] for a in new]:
            order = tuple(new[old.index(axis)] for axis in self.order)
            return Batched(self.tensor, shape, order, self.is_shared)
        x = self.tensor if list(self.order) == old else self.held(old)
        return Batched(_with_sizes(x, [shape[a] for a in new]), shape, (*new,), self.is_shared)

    def transposed(self, axes: Sequence[int]) -> "Batched":
        axes = [range(len(self.shape))[axis] for axis in axes]
        shape, order = tuple(self.shape[a] for a in axes), tuple(map(axes.index, self.order))
        return Batched(self.tensor, shape, order, self.is_shared)

    def sliced(self, axis: int, kept: range) -> "Batched":
        if kept == range(self.shape[axis]):
            return self
        if self.parts and self.parts[0] == axis and kept.step == 1 and kept:
            return _joined(_within(self.parts[1], axis, kept), axis)
        if kept.step < 0:
            return self.sliced(axis, kept[::-1]).along(axis, lambda x, dim: x.flip(dim))
        part = slice(kept.start, kept.stop, kept.step) if kept else slice(0, 0)
        return self.along(axis, lambda x, dim: x[(slice(None),) * dim + (part,)])

    def lifted(self, like: Tensor) -> "Batched":
        return self


Value = Known | Batched


def _with_sizes(x: Tensor, sizes: list[int]) -> Tensor:
    if list(x.shape[1:]) == sizes:
        return x
    return x.reshape(-1 if math.prod(sizes) else x.shape[0], *sizes)


def _within(parts: Sequence[Batched], axis: int, kept: range) -> list[Batched]:
    """A loop fills its result a row at a time, and each row is to be copied only once."""
    found, start = [], 0
    for part in parts:
        own = range(max(kept.start - start, 0), min(kept.stop - start, part.shape[axis]))
        found += [part.sliced(axis, own)] if own else []
        start += part.shape[axis]
    return found


def lifted(values: Sequence[Value]) -> list[Batched]:
    """At least one is a tensor already."""
    tensors = [x.tensor for x in values if isinstance(x, Batched)]
    like = next((x for x in tensors if x.is_floating_point()), tensors[0].new_empty(0).float())
    return [x.lifted(like) for x in values]


def joined(values: Sequence[Value], axis: int) -> Value:
    axis = range(len(values[0].shape))[axis]
    if all(isinstance(x, Known) for x in values):
        return Known(np.concatenate([x.array for x in values if isinstance(x, Known)], axis))
    parts = [
        part
        for x in lifted([x for x in values if x.shape[axis]])
        for part in (x.parts[1] if x.parts and x.parts[0] == axis == 0 else [x])
    ]
    return _joined(parts, axis)


def _joined(parts: list[Batched], axis: int) -> Batched:
    if len(parts) == 1:
        return parts[0]
    lead = _leading(parts)
    axes, batch = lead.axes(axis), lead.tensor.shape[0]
    tensors = [
        x.held(axes).expand(batch, *[-1] * len(axes))
        if x.is_shared and not lead.is_shared
        else x.held(axes)
        for x in parts
    ]
    whole = lead.like(torch.cat(tensors, axes.index(axis) + 1), axes)
    return replace(whole, parts=(axis, tuple(parts)) if axis == 0 else None)


def _leading(values: Sequence[Batched]) -> Batched:
    """The one whose order the result takes."""
    return max(values, key=lambda x: (not x.is_shared, math.prod(x.shape)))


def combined(function: Callable[..., Tensor], values: Sequence[Value], numbers: bool) -> Batched:
    """Element by element. With `numbers`, a known one is passed as such."""
    shape = np.broadcast_shapes(*(x.shape for x in values))
    ranked = [x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape) for x in values]
    plain = {
        index: x.array.item()
        for index, x in enumerate(ranked)
        if numbers and isinstance(x, Known) and x.array.size == 1
    }
    tensors = lifted([x for index, x in enumerate(ranked) if index not in plain])
    axes = (lead := _leading(tensors)).axes(*(a for a, n in enumerate(shape) if n != 1))
    held: list[Any] = [x.held(axes) for x in tensors]
    for index, number in plain.items():
        held.insert(index, number)
    return lead.like(function(*held), axes)
