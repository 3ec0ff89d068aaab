"""Layers with weights, and pools, in integers or in float."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bittrue.backends.litert import moves
from bittrue.backends.litert.flatbuffer import schema
from bittrue.backends.litert.writer import Held, Tensor, Writer
from bittrue.errors import Unwritable
from bittrue.ir.geometry import Convolution, Window, spans, undilated
from bittrue.ir.layout import NHWC, Order, plain
from bittrue.ir.types import Grid

_SAME, _VALID = schema.Padding.SAME, schema.Padding.VALID


@dataclass(frozen=True)
class Parameters:
    """Codes if there are `scales`, and else real values. Output channels come first."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor | None = None
    bits: int = 32

    def stored(self, e: Writer, x: Held, order: Order, packs: bool) -> list[Tensor]:
        """With `packs`, the kernel takes 4-bit codes two to a byte."""
        data, count = self.weight.cpu().permute(order).numpy(), len(self.weight)
        bias = np.zeros(count) if self.bias is None else self.bias.cpu().numpy()
        weight = Tensor(f"{e.scope}.weight", list(data.shape), "FLOAT32")
        offsets = Tensor(f"{e.scope}.bias", [count], "FLOAT32")
        if self.scales is not None and x.grid:
            scales = self.scales.cpu().expand(count)
            weight.type, weight.scales, weight.axis = "INT8", scales.tolist(), order.index(0)
            offsets.type = "INT64" if x.grid.bits > 8 else "INT32"
            offsets.scales = (scales * x.grid.scale).tolist()
        weight.data, offsets.data = (
            data.astype(weight.type.lower()),
            bias.astype(offsets.type.lower()),
        )
        weight.packs = packs and self.bits <= 4 and offsets.type == "INT32"
        return [weight, offsets]


def planar(sizes: Sequence[Any], filler: Any = 1) -> list[Any]:
    """Something for each axis of a signal or an image, as that of an image."""
    if len(sizes) > 2:
        raise Unwritable("a layer over three axes")
    return [filler] * (2 - len(sizes)) + list(sizes)


def as_image(e: Writer, x: Held) -> Held:
    return e.arranged(e.reshaped(x, (*x.shape[:2], *planar(x.shape[2:]))), NHWC)


def _same_padding(sizes: Sequence[int], reach: Sequence[int], strides: Sequence[int]) -> list[Any]:
    """What LiteRT's SAME adds before and after each axis."""
    found = zip(sizes, reach, strides, strict=True)
    totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in found]
    return [(total // 2, total - total // 2) for total in totals]


def _unpadded(x: Held, reach: list[int], strides: list[int], shape: Sequence[int]) -> Held | None:
    """The image before its padding, if SAME adds just that. It then needs no second copy."""
    if not (pad := x.tensor.maker) or pad.kind != "PAD":
        return None
    (count, *sizes, depth), amounts = pad.inputs[0].shape, pad.inputs[1].numbers
    same = [[0, 0], *map(list, _same_padding(sizes, reach, strides)), [0, 0]]
    counts = [math.ceil(n / s) for n, s in zip(sizes, strides, strict=True)]
    fits = amounts == same and counts == list(shape[2:])
    return replace(x, shape=(count, depth, *sizes), tensor=pad.inputs[0]) if fits else None


def _framed(
    e: Writer, x: Held, reach: list[int], window: Any, shape: Sequence[int], value: float = 0
) -> tuple[Held, int]:
    """The image and the mode of padding that give a result of this shape."""
    strides, before = planar(window.strides), planar(window.before, 0)
    is_bare = isinstance(window, Convolution) and not any(before)  # a pool counts its padding
    if is_bare and (image := _unpadded(x, reach, strides, shape)):
        return image, _SAME
    same = _same_padding(x.shape[2:], reach, strides)
    counts = [math.ceil(n / s) for n, s in zip(x.shape[2:], strides, strict=True)]
    if [first for first, _ in same] == before and counts == list(shape[2:]):
        return x, _SAME if any(map(any, same)) else _VALID
    axes = zip(x.shape[2:], shape[2:], reach, strides, before, strict=True)
    amounts = [(p, max((out - 1) * s + k - n - p, 0)) for n, out, k, s, p in axes]
    return moves.padded(e, x, [(0, 0), (0, 0), *amounts], value), _VALID


def convolution(
    e: Writer, x: Held, given: Parameters, geometry: Convolution, shape: Any, grid: Grid | None
) -> Held:
    weight = given.weight.reshape(*given.weight.shape[:2], *planar(given.weight.shape[2:]))
    given, image = replace(given, weight=weight), (*shape[:2], *planar(shape[2:]))
    strides, dilations = planar(geometry.strides), planar(geometry.dilations)
    x, padding = _framed(e, as_image(e, x), spans(weight.shape[2:], dilations), geometry, image)
    options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    kind, order = "CONV_2D", NHWC
    if geometry.groups == x.shape[1] > 1:
        kind, order = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
        options["depthMultiplier"] = len(weight) // geometry.groups
    # XNNPACK leaves packed weights here to kernels that differ by CPU, and Vela crashes on them.
    # CMSIS-NN's depthwise kernels for them give wrong values.
    packs = e.target.file.form == "tflite-micro" and kind == "CONV_2D"
    stored = given.stored(e, x, order, packs)
    return e.op(kind, [x, *stored], image, NHWC, grid, **options)


def transposed_convolution(
    e: Writer, x: Held, given: Parameters, geometry: Convolution, shape: Any, grid: Grid | None
) -> Held:
    """LiteRT's has no groups, dilation or padding, so the kernel grows and the result is cut."""
    weight = given.weight.reshape(*given.weight.shape[:2], *planar(given.weight.shape[2:]))
    x, strides, dilations = as_image(e, x), planar(geometry.strides), planar(geometry.dilations)
    starts = planar(geometry.before, 0)
    kept = [range(p, p + n) for p, n in zip(starts, planar(shape[2:]), strict=True)]
    last = [(n - 1) * s for n, s in zip(x.shape[2:], strides, strict=True)]
    needed = [part.stop - at for part, at in zip(kept, last, strict=True)]
    sizes = list(map(max, spans(weight.shape[2:], dilations), needed, strides))
    blocks = undilated(weight, dilations, sizes).chunk(geometry.groups)
    dense = weight.new_zeros(len(weight), x.shape[1], *sizes)
    for index, rows in enumerate(dense.chunk(geometry.groups)):
        rows.chunk(geometry.groups, 1)[index].copy_(blocks[index])
    whole = (*shape[:2], *(at + size for at, size in zip(last, sizes, strict=True)))
    stored = replace(given, weight=dense).stored(e, x, NHWC, packs=False)
    inputs = e.numbers([whole[axis] for axis in NHWC]), stored[0], x, stored[1]
    options = {"padding": _VALID, "strideH": strides[0], "strideW": strides[1]}
    y = e.op("TRANSPOSE_CONV", inputs, whole, NHWC, grid, **options)
    return moves.sliced(e, y, dict(enumerate(kept, 2)))


def linear(e: Writer, x: Held, given: Parameters, grid: Grid | None) -> Held:
    """The result has the order that its rows were stored in."""
    shape, (count, width) = (*x.shape[:-1], len(given.weight)), given.weight.shape
    image, rank = x.source, len(x.shape)
    if image and rank == 2 and image.shape[0] == x.shape[0] and image.order[0] == 0:
        # The weight's columns are put in the image's order, and so the image stays as it is.
        weight = given.weight.reshape(count, *image.shape[1:]).permute(image.order)
        x, given = e.recut(image, x.shape, plain(2)), replace(given, weight=weight.flatten(1))
    order = (*(axis for axis in x.order if axis != rank - 1), rank - 1)
    x, rows = e.arranged(x, order), math.prod(shape[:-1])
    if grid is None or (e.target.arithmetic == "xnnpack" and grid.bits <= 8):
        x = e.recut(x, (rows, width), plain(2))
        stored = given.stored(e, x, plain(2), packs=width % 2 == 0)
        return e.recut(
            e.op("FULLY_CONNECTED", [x, *stored], (rows, count), None, grid), shape, order
        )
    # The runtimes agree on how a convolution rounds, and not on a fully connected layer.
    pointwise = Convolution([1, 1], [1, 1], [0, 0], [0, 0], 1, [0, 0])
    x = e.recut(x, (1, width, 1, rows), NHWC)
    given = replace(given, weight=given.weight[..., None, None])
    y = convolution(e, x, given, pointwise, (1, count, 1, rows), grid)
    return e.recut(y, shape, order)


def scale(e: Writer, x: Held, given: Parameters, grid: Grid | None) -> Held:
    """One weight for each channel."""
    shape = x.shape if len(x.shape) == 4 else (*x.shape[:2], 1, math.prod(x.shape[2:]))
    pointwise = Convolution([1, 1], [1, 1], [0, 0], [0, 0], shape[1], [0, 0])
    given = replace(given, weight=given.weight.view(-1, 1, 1, 1))
    return convolution(e, e.reshaped(x, shape), given, pointwise, shape, grid)


def _pool(e: Writer, kind: str, x: Held, window: Window, shape: Any, padding: int) -> Held:
    (height, width), strides = planar(window.kernel), planar(window.strides)
    sizes = {"filterHeight": height, "filterWidth": width, "padding": padding}
    return e.op(kind, [x], shape, strideH=strides[0], strideW=strides[1], **sizes)


def pooled(e: Writer, kind: str, x: Held, window: Window, shape: Any) -> Held:
    """`kind` is MAX_POOL_2D or AVERAGE_POOL_2D, and the result has the input's grid."""
    x, image, kernel = as_image(e, x), (*shape[:2], *planar(shape[2:])), planar(window.kernel)
    lowest = (x.grid.low if x.grid else -math.inf) if kind == "MAX_POOL_2D" else 0
    if count := len(window.outer) // 2:
        outer = list(zip(window.outer[:count], window.outer[count:], strict=True))
        x = moves.padded(e, x, [(0, 0), (0, 0), *planar(outer, (0, 0))], lowest)
    framed, padding = _framed(e, x, kernel, window, image, lowest)
    counted = padding == _VALID and (window.is_even or framed is x)
    if kind == "MAX_POOL_2D" or counted or (padding == _SAME and not window.counts_padding):
        return _pool(e, kind, framed, window, image, padding)
    if window.is_even:
        amounts = zip(planar(window.before, 0), planar(window.after, 0), strict=True)
        return _pool(
            e, kind, moves.padded(e, x, [(0, 0), (0, 0), *amounts], 0), window, image, _VALID
        )
    # Only SAME leaves padding out of an average. At a stride of 1 it has every window.
    axes = zip(kernel, planar(window.before, 0), planar(window.strides), image[2:], strict=True)
    kept = [range((k - 1) // 2 - p, (k - 1) // 2 - p + (n - 1) * s + 1, s) for k, p, s, n in axes]
    if any(part.start < 0 or part.stop > n for part, n in zip(kept, x.shape[2:], strict=True)):
        raise Unwritable("an average that leaves out this much padding")
    every = _pool(e, kind, x, replace(window, strides=[1, 1]), x.shape, _SAME)
    return moves.sliced(e, every, dict(enumerate(kept, 2)))
