"""Operators with weights, pools and resizing. Most are ONNX's, in another layout."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators import CONVERTERS as ONNX
from bittrue.importers.onnx_model.operators.table import Unsupported
from bittrue.importers.tflite_model.operators.moves import on_image, pad
from bittrue.importers.tflite_model.operators.table import converts
from bittrue.importers.tflite_model.values import Batched

Ints = list[int]
_PADDINGS = "SAME_UPPER", "VALID"  # by the numbers of the schema's Padding
_FILTER, _DEPTHWISE = (0, 3, 1, 2), (3, 0, 1, 2)


@converts("CONV_2D", weight=_FILTER, bias=None)
@converts("DEPTHWISE_CONV_2D", weight=_DEPTHWISE, bias=None)
@converts("CONV_3D", weight=(4, 3, 0, 1, 2), bias=None)
def _convolution(
    x: Batched,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int,
    strideH: int,
    strideW: int,
    strideD: int = 1,
    dilationHFactor: int = 1,
    dilationWFactor: int = 1,
    dilationDFactor: int = 1,
) -> Batched:
    strides = [strideD, strideH, strideW][2 - weight.dim() :]
    dilations = [dilationDFactor, dilationHFactor, dilationWFactor][2 - weight.dim() :]
    window = strides, dilations, None, _PADDINGS[padding], x.shape[-1] // weight.shape[1]
    return on_image(x, lambda t: ONNX["Conv"].function(t, weight, bias, *window))


@converts("DILATED_CONV_2D", "block amounts crops", weight=_FILTER, bias=None)
@converts("DILATED_DEPTHWISE_CONV_2D", "block amounts crops", weight=_DEPTHWISE, bias=None)
def _dilated(
    x: Batched,
    block: Ints,
    amounts: list[Ints],
    crops: list[Ints],
    weight: Tensor,
    bias: Tensor | None = None,
) -> Batched:
    """What `patterns` makes of a convolution between SPACE_TO_BATCH_ND and its reverse."""
    ends = [[a - c, b - d] for (a, b), (c, d) in zip(amounts, crops, strict=True)]
    x = pad(x, [[0, 0], *([min(n, 0) for n in pair] for pair in ends), [0, 0]])
    pads = [max(pair[side], 0) for side in (0, 1) for pair in ends]
    kernel = weight.flatten(2) if len(block) == 1 else weight
    window = None, block, pads, "NOTSET", x.shape[-1] // weight.shape[1]
    return on_image(x, lambda t: ONNX["Conv"].function(t, kernel, bias, *window))


@converts("TRANSPOSE_CONV", "shape", weight=_DEPTHWISE, bias=None)
def _transposed(
    shape: Ints,
    weight: Tensor,
    x: Batched,
    bias: Tensor | None = None,
    *,
    padding: int,
    strideH: int,
    strideW: int,
) -> Batched:
    strides, before, after, extra = [strideH, strideW], Ints(), Ints(), Ints()
    for n, wanted, k, s in zip(x.shape[1:3], shape[1:3], weight.shape[2:], strides, strict=True):
        count = math.ceil(wanted / s) if padding == 0 else (wanted - k) // s + 1
        before.append(max((count - 1) * s + k - wanted, 0) // 2)
        rest = (n - 1) * s + k - before[-1] - wanted
        after, extra = [*after, max(rest, 0)], [*extra, max(-rest, 0)]
    options = {"strides": strides, "pads": before + after, "output_padding": extra}
    return on_image(x, lambda t: ONNX["ConvTranspose"].function(t, weight, bias, **options))


@converts("FULLY_CONNECTED", weight=None, bias=None)
def _dense(
    x: Batched,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    keepNumDims: bool = False,
    weightsFormat: int = 0,
) -> Batched:
    if weightsFormat:
        raise Unsupported("shuffled weights")
    rows = x if x.shape[-1:] == weight.shape[1:] else x.reshaped((-1, weight.shape[1]))
    axes = [*(axis for axis in rows.order if axis < len(rows.shape) - 1), len(rows.shape) - 1]
    y = rows.like(F.linear(rows.held(axes), weight, bias), axes)
    return y if keepNumDims else y.reshaped((-1, len(weight)))


@converts("BATCH_MATMUL")
def _product(a: Batched, b: Batched, *, adjX: bool = False, adjY: bool = False) -> Batched:
    rank = max(len(a.shape), len(b.shape))
    a, b = (x.reshaped((1,) * (rank - len(x.shape)) + x.shape) for x in (a, b))
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    a, b = a.transposed(swapped) if adjX else a, b.transposed(swapped) if adjY else b
    if b.is_shared and math.prod(b.shape[:-2]) == 1:
        return _dense(a, b.held(swapped[-2:])[0], keepNumDims=True)
    axes = [*(n for n in range(rank - 2) if a.shape[n] * b.shape[n] > 1), rank - 2, rank - 1]
    return Batched.of(a.held(axes) @ b.held(axes), axes, rank, a.is_shared and b.is_shared)


def _pool(kind: str) -> Callable[..., Batched]:
    def pool(
        x: Batched, *, padding: int, strideH: int, strideW: int, filterHeight: int, filterWidth: int
    ) -> Batched:
        kernel = [filterHeight, filterWidth]
        if kind == "AveragePool" and kernel == list(x.shape[1:3]) and padding == 1:
            return on_image(x, ONNX["GlobalAveragePool"].function)
        options = {"strides": [strideH, strideW], "auto_pad": _PADDINGS[padding]}
        return on_image(x, partial(ONNX[kind].function, kernel_shape=kernel, **options))

    return pool


converts("MAX_POOL_2D")(_pool("MaxPool"))
converts("AVERAGE_POOL_2D")(_pool("AveragePool"))


def _resizing(mode: str) -> Callable[..., Batched]:
    def resize(
        x: Batched, size: Ints, *, alignCorners: bool = False, halfPixelCenters: bool = False
    ) -> Batched:
        options: dict[str, Any] = {"sizes": size, "axes": [2, 3], "mode": mode}
        centred = "half_pixel" if mode == "linear" else "tf_half_pixel_for_nn"
        how = "align_corners" if alignCorners else centred if halfPixelCenters else "asymmetric"
        options["coordinate_transformation_mode"] = how
        options["nearest_mode"] = "round_prefer_ceil" if alignCorners else "floor"
        return on_image(x, partial(ONNX["Resize"].function, **options))

    return resize


converts("RESIZE_BILINEAR", "size")(_resizing("linear"))
converts("RESIZE_NEAREST_NEIGHBOR", "size")(_resizing("nearest"))


@converts("LAYER_NORM", weight=None, bias=None)
def _layer_norm(x: Batched, weight: Tensor, bias: Tensor, *, epsilon: float, axis: int) -> Batched:
    """What `patterns` makes of its pieces."""
    axes = [*(other for other in x.order if other != axis), axis]
    return x.like(torch.layer_norm(x.held(axes), weight.shape, weight, bias, epsilon), axes)
