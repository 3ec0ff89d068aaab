"""Operators that rearrange values, or make them from a shape."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Unsupported
from bittrue.importers.tflite_model.operators.table import converts
from bittrue.importers.tflite_model.values import Batched, Known, Value, joined, lifted

Ints = list[int]
_MOST_KNOWN = 2**24  # elements that an operator may make from a few numbers

converts("SHAPE", knows=True)(lambda x: Known(np.array(x.shape, np.int64)))
converts("RANK", knows=True)(lambda x: Known(np.array(len(x.shape))))
converts("TRANSPOSE", "axes", knows=True)(lambda x, axes: x.transposed(axes))
converts("CONCATENATION", knows=True)(lambda *xs, axis=0: joined(xs, axis))


def _modest(count: float) -> None:
    if count > _MOST_KNOWN:
        raise Unsupported(f"a result of over {_MOST_KNOWN:,} elements")


@converts("FILL", "shape value")
def _fill(shape: Ints, value: Any) -> Known:
    _modest(math.prod(shape))
    return Known(np.full(shape, value))


@converts("RANGE", "start stop step")
def _range(start: Any, stop: Any, step: Any) -> Known:
    _modest((stop - start) / step)
    return Known(np.arange(start, stop, step))


@converts("RESHAPE", "shape", knows=True)
def _reshape(x: Value, shape: Any = None, *, newShape: Ints | None = None) -> Value:
    return x.reshaped(np.ravel(newShape or [] if shape is None else shape).astype(int).tolist())


@converts("EXPAND_DIMS", "axis", knows=True)
def _expand(x: Value, axis: Any) -> Value:
    axis = range(len(x.shape) + 1)[np.ravel(axis).item()]
    return x.reshaped((*x.shape[:axis], 1, *x.shape[axis:]))


@converts("SQUEEZE", knows=True)
def _squeeze(x: Value, *, squeezeDims: Ints | None = None) -> Value:
    every = range(len(x.shape))
    gone = [every[a] for a in squeezeDims or ()] or [a for a in every if x.shape[a] == 1]
    return x.reshaped([n for axis, n in enumerate(x.shape) if axis not in gone])


@converts("PACK", knows=True)
def _pack(*xs: Value, axis: int = 0) -> Value:
    return joined([_expand(x, axis) for x in xs], axis)


@converts("UNPACK", knows=True)
def _unpack(x: Value, *, axis: int = 0) -> list[Value]:
    return [_squeeze(y, squeezeDims=[axis]) for y in _split_by(x, [1] * x.shape[axis], axis)]


@converts("SPLIT", "axis", knows=True)
def _split(axis: Any, x: Value, *, numSplits: int) -> list[Value]:
    _modest(numSplits)
    return _split_by(x, [x.shape[np.ravel(axis).item()] // numSplits] * numSplits, axis)


@converts("SPLIT_V", "sizes axis", knows=True)
def _split_by(x: Value, sizes: Ints, axis: Any) -> list[Value]:
    axis = range(len(x.shape))[np.ravel(axis).item()]
    sizes = [x.shape[axis] - sum(sizes) - 1 if n < 0 else n for n in sizes]
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x.sliced(axis, range(*pair)) for pair in ends]


def _cut(x: Value, parts: Sequence[slice]) -> Value:
    for axis, part in enumerate(parts):
        x = x.sliced(axis, range(x.shape[axis])[part])
    return x


@converts("SLICE", "starts sizes", knows=True)
def _slice(x: Value, starts: Ints, sizes: Ints) -> Value:
    return _cut(x, [slice(a, None if n < 0 else a + n) for a, n in zip(starts, sizes, strict=True)])


@converts("STRIDED_SLICE", "starts stops steps", knows=True)
def _strided_slice(
    x: Value,
    starts: Ints,
    stops: Ints,
    steps: Ints,
    *,
    beginMask: int = 0,
    endMask: int = 0,
    ellipsisMask: int = 0,
    newAxisMask: int = 0,
    shrinkAxisMask: int = 0,
    offset: bool = False,
) -> Value:
    parts, shape = list[slice](), list[int]()
    for bit, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if ellipsisMask >> bit & 1:
            count = len(x.shape) - len(starts) + 1 + newAxisMask.bit_count()
            shape += x.shape[len(parts) :][:count]
            parts += [slice(None)] * count
        elif newAxisMask >> bit & 1:
            shape.append(1)
        elif shrinkAxisMask >> bit & 1:
            start = range(x.shape[len(parts)])[0 if beginMask >> bit & 1 else start]
            parts.append(slice(start, start + 1))
        else:
            end = None if endMask >> bit & 1 else stop + start * offset
            part = slice(None if beginMask >> bit & 1 else start, end, step)
            shape.append(len(range(x.shape[len(parts)])[part]))
            parts.append(part)
    return _cut(x, parts).reshaped([*shape, *x.shape[len(parts) :]])


@converts("DYNAMIC_UPDATE_SLICE", "starts", knows=True)
def _update(x: Value, new: Value, starts: Ints) -> Value:
    axes = [a for a, n in enumerate(new.shape) if n != x.shape[a]]
    if len(axes) > 1:
        raise Unsupported("an update of a part of two axes")
    for axis in axes:
        start = min(max(starts[axis], 0), x.shape[axis] - new.shape[axis])
        before, _, after = _split_by(x, [start, new.shape[axis], -1], axis)
        return joined([before, new, after], axis)
    return new


@converts("REVERSE_V2", "axes", knows=True)
def _reverse(x: Value, axes: Ints) -> Value:
    for axis in (range(len(x.shape))[axis] for axis in axes):
        x = x.sliced(axis, range(x.shape[axis])[::-1])
    return x


@converts("PAD PADV2", "amounts value")
def pad(x: Batched, amounts: list[Ints], value: Any = 0) -> Batched:
    """A negative amount cuts."""
    x = _cut(x, [slice(max(-a, 0), min(b, 0) or None) for a, b in amounts])  # type: ignore[assignment]
    if not (padded := [axis for axis, pair in enumerate(amounts) if max(pair) > 0]):
        return x
    axes = x.axes(*padded)
    inner = axes[min(map(axes.index, padded)) :]
    ends = [max(n, 0) for a in reversed(inner) for n in ((0, 0) if a is None else amounts[a])]
    return x.like(F.pad(x.held(axes), ends, value=np.ravel(value).item()), axes)


@converts("MIRROR_PAD", "amounts", knows=True)
def _mirror(x: Value, amounts: list[Ints], *, mode: int = 0) -> Value:
    """The mode 1 repeats the edge."""
    for axis, (before, after) in enumerate(amounts):
        backward = range(x.shape[axis])[::-1]
        first, last = range(1 - mode, before + 1 - mode)[::-1], backward[1 - mode :][:after]
        x = joined([x.sliced(axis, first), x, x.sliced(axis, last)], axis)
    return x


@converts("GATHER", knows=True)
def _gather(table: Value, indices: Value, *, axis: int = 0, batchDims: int = 0) -> Value:
    axis = range(len(table.shape))[axis]
    if math.prod(table.shape[:batchDims]) > 1 or batchDims < 0:
        raise Unsupported("a list of indices for each row")
    shape = *table.shape[:axis], *indices.shape[batchDims:], *table.shape[axis + 1 :]
    if isinstance(indices, Known):
        places = [range(table.shape[axis])[i] for i in indices.array.ravel().tolist()]
        if isinstance(table, Known):
            return Known(table.array.take(places, axis).reshape(shape))
        if places == list(run := range(places[0], places[-1] + 1)):
            return table.sliced(axis, run).reshaped(shape)
        chosen = torch.tensor(places, device=table.tensor.device)
        return table.along(axis, lambda x, dim: x.index_select(dim, chosen)).reshaped(shape)
    table, indices = lifted([table, indices])
    if not table.is_shared or axis:
        raise Unsupported("indices that depend on the input, other than into a table's rows")
    rows = table.reshaped((table.shape[0], -1)).held([0, 1])[0]
    return _embedding(indices, rows).reshaped(shape)


@converts("EMBEDDING_LOOKUP", weight=None)
def _embedding(indices: Batched, weight: Tensor) -> Batched:
    axes, rank = sorted(indices.order), len(indices.shape)
    y = F.embedding(indices.held(axes), weight if weight.dim() == 2 else weight.flatten(1))
    rows = Batched.of(y, [*axes, rank], rank + 1, indices.is_shared)
    return rows.reshaped((*indices.shape, *weight.shape[1:]))


@converts("TILE", "counts", knows=True)
def _tile(x: Value, counts: Ints, *, is_reshaped: bool = False) -> Value:
    """If the result `is_reshaped`, only the order of its values counts."""
    if isinstance(x, Known):
        _modest(x.array.size * math.prod(counts))
        return Known(np.tile(x.array, counts))
    grown = [axis for axis, n in enumerate(counts) if n != 1]
    if is_reshaped and len(counts) == 5 and grown in ([2], [3]) and x.shape[grown[0]] == 1:
        image, factors = _squeeze(x, squeezeDims=grown), counts[2:4]  # as Keras enlarges images
        return on_image(image, lambda t: F.interpolate(t, scale_factor=tuple(factors)))  # type: ignore[arg-type]
    axes = x.axes(*grown)
    return x.like(x.held(axes).repeat(1, *(1 if a is None else counts[a] for a in axes)), axes)


@converts("BROADCAST_TO", "shape", knows=True)
def _broadcast(x: Value, shape: Ints) -> Value:
    x = x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape)
    return _tile(x, [new // old for new, old in zip(shape, x.shape, strict=True)])


def on_image(x: Batched, function: Any) -> Batched:
    """`function` takes and gives PyTorch's layout."""
    axes, count = [len(x.shape) - 1, *range(1, len(x.shape) - 1)], x.shape[0]
    if count == 1:
        return x.like(function(x.held(axes)), axes)
    return x.like(function(x.held([0, *axes]).flatten(0, 1)).unflatten(0, (-1, count)), [0, *axes])


def _regrouped(x: Batched, sizes: Ints, order: Ints, shape: Ints) -> Batched:
    return x.reshaped(sizes).transposed(order).reshaped(shape)


@converts("DEPTH_TO_SPACE")
def _depth_to_space(x: Batched, *, blockSize: int) -> Batched:
    """PyTorch counts the channels of a block in another order."""
    order = np.arange(x.shape[3]).reshape(blockSize**2, -1).T
    x = _gather(x, Known(order.ravel()), axis=3)  # type: ignore[assignment]
    return on_image(x, lambda t: F.pixel_shuffle(t, blockSize))


@converts("SPACE_TO_DEPTH")
def _space_to_depth(x: Batched, *, blockSize: int) -> Value:
    y = on_image(x, lambda t: F.pixel_unshuffle(t, blockSize))
    return _gather(y, Known(np.arange(y.shape[3]).reshape(-1, blockSize**2).T.ravel()), axis=3)


@converts("SPACE_TO_BATCH_ND", "block amounts")
def _space_to_batch(x: Batched, block: Ints, amounts: list[Ints]) -> Batched:
    count, *sizes, depth = (x := pad(x, [[0, 0], *amounts, [0, 0]])).shape
    small, end = [n // b for n, b in zip(sizes, block, strict=True)], 2 * len(block) + 1
    parted = [count, *itertools.chain(*zip(small, block, strict=True)), depth]
    order = [*range(2, end, 2), 0, *range(1, end, 2), end]
    return _regrouped(x, parted, order, [-1, *small, depth])


@converts("BATCH_TO_SPACE_ND", "block crops")
def _batch_to_space(x: Batched, block: Ints, crops: list[Ints]) -> Batched:
    (_, *sizes, depth), rank = x.shape, len(block)
    order = [rank, *(a for i in range(rank) for a in (rank + 1 + i, i)), 2 * rank + 1]
    large = [n * b for n, b in zip(sizes, block, strict=True)]
    y = _regrouped(x, [*block, -1, *sizes, depth], order, [-1, *large, depth])
    return pad(y, [[0, 0], *([-a, -b] for a, b in crops), [0, 0]])
