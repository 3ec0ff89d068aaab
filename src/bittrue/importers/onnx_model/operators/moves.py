"""Operators that move values or make new tensors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Ints, Place, Unsupported, converts

_FAR = 2**31 - 1  # exporters write this, or more, for the end of an axis


def bounds(size: Any, start: Any, end: Any, step: int) -> tuple[Any, Any, int]:
    """Those of a Python slice. The two differ only for a backward one that starts too early."""
    if step < 0:
        return max(start, -size), end, step
    return start, None if isinstance(end, int) and end >= _FAR else end, step


@converts("Shape")
def _shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


converts("Size")(lambda x: torch.tensor(x.numel(), device=x.device))
converts("Concat")(lambda *xs, axis: torch.cat(xs, axis))
converts("Transpose")(lambda x, perm=None: x.permute(perm or list(range(x.dim()))[::-1]))
converts("Tile", plain="repeats")(lambda x, repeats: x.repeat(repeats))


@converts("Reshape", plain="shape")
def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    copies = [not allowzero and isinstance(n, int) and n == 0 for n in shape]
    return x.reshape([x.shape[axis] if copies[axis] else n for axis, n in enumerate(shape)])


@converts("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    if axis == 1 and x.dim() > 1:
        return x.flatten(1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze", plain="axes")
def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    for axis in sorted((axis % x.dim() for axis in _listed(axes)), reverse=True):
        x = x.squeeze(axis)
    return x


@converts("Unsqueeze", plain="axes")
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.dim() + len(_listed(axes))
    for axis in sorted(axis % rank for axis in _listed(axes)):
        x = x.unsqueeze(axis)
    return x


def _listed(values: Any) -> Ints:
    return values if isinstance(values, list) else [values]


@converts("Expand", plain="shape")
def _expand(x: Tensor, shape: Ints) -> Tensor:
    sizes, new = [1] * (x.dim() - len(shape)) + shape, max(len(shape) - x.dim(), 0)
    kept = (-1 if isinstance(n, int) and n == 1 else n for n in sizes[new:])
    return x.expand([*sizes[:new], *kept])


@converts("Slice", plain="starts ends axes steps")
def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    lists = axes or range(len(starts)), starts, ends, steps or [1] * len(starts)
    for axis, *each in zip(*lists, strict=True):
        start, end, step = bounds(x.shape[axis], *each)
        if step < 0:  # as positions in the reversed axis
            x, far = x.flip(axis), isinstance(end, int) and end <= -_FAR
            start, end, step = -start - 1, None if far else -end - 1, -step
        x = x[(slice(None),) * (axis % x.dim()) + (slice(start, end, step),)]
    return x


@converts("Split", plain="split", most_outputs=math.inf)
def _split(
    x: Tensor, split: Ints | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    if not split:
        count, total = num_outputs or outputs, x.shape[axis]
        each = (total + count - 1) // count
        split = [each] * (count - 1) + [total - each * (count - 1)]
    return list(x.split(split, axis))


@converts("Pad", plain="pads value axes", mode=("constant", "reflect", "edge", "wrap"))
def _pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, mode: str = "constant"
) -> Tensor:
    half, rank = len(pads) // 2, x.dim()
    ends = {axis % rank: (pads[i], pads[half + i]) for i, axis in enumerate(axes or range(half))}
    ends = {axis: pair for axis, pair in ends.items() if not all(map(_is_zero, pair))}
    first = min([*ends, 2 if rank > 2 else rank - 1])
    amounts = [n for axis in range(rank - 1, first - 1, -1) for n in ends.get(axis, (0, 0))]
    if not ends:
        return x
    if mode == "constant":
        return F.pad(x, amounts, value=(_listed(value or 0) or [0])[0])
    if any(n < 0 for n in amounts):
        raise Unsupported(f"negative pads in the mode {mode!r}")
    fits = all(max(pair) < x.shape[axis] for axis, pair in ends.items())
    kind = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    if first == 2 and rank <= 5 and fits:
        return F.pad(x, amounts, kind)
    if fits and isinstance(x.shape[-1], torch.SymInt) and rank < 3 and first == rank - 1:
        return F.pad(x.unsqueeze(0), amounts, kind).squeeze(0)
    for axis, (before, after) in ends.items():
        size = x.shape[axis]
        index = torch.arange(-before, size + after, device=x.device)
        if mode == "reflect":
            index = size - 1 - (_modulo(index, max(2 * size - 2, 1)) - size + 1).abs()
        x = x.index_select(
            axis, _modulo(index, size) if mode == "wrap" else index.clamp(0, size - 1)
        )
    return x


def _modulo(x: Tensor, size: Any) -> Tensor:
    """The exporter has no form for a remainder by a size that varies."""
    return x % (size if isinstance(size, int) else x.new_full((), size))


def _is_zero(size: Any) -> bool:
    return isinstance(size, int) and size == 0


@converts("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@converts("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    return y if mode == "CRD" else y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


@converts("Trilu", plain="k")
def _triangle(x: Tensor, k: Any = None, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, _listed(k or 0)[0])


@converts("ConstantOfShape", plain="shape")
def _filled(shape: Ints, *, place: Place, value: Any = None) -> Tensor:
    dtype = place.dtype(torch.float32 if value is None else value.dtype)
    fill = 0 if value is None else value.array.item()
    return torch.full(shape, fill, dtype=dtype, device=place.device)


@converts("Range", plain="limit delta", either="start")
def _range(start: Any, limit: Any, delta: Any, *, place: Place, stash_type: int = 1) -> Tensor:
    first, limit, delta = (_listed(x)[0] for x in (start, limit, delta))
    dtype = first.dtype if isinstance(first, Tensor) else None
    first = first.item() if isinstance(first, Tensor) else first
    if isinstance(delta, float):
        count = max(math.ceil((limit - first) / delta), 0)
        steps = torch.arange(count, dtype=dtype or place.current, device=place.device)
        return steps if (first, delta) == (0, 1) else first + steps * delta
    limit = limit if (limit - first) * delta >= 0 else first
    return torch.arange(first, limit, delta, dtype=dtype, device=place.device)
