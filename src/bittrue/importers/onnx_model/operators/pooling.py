"""Pools."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Ints, Unsupported, converts
from bittrue.importers.onnx_model.operators.windows import AUTO_PADS, Window, amounts


def _named(name: str, x: Tensor) -> Any:
    return getattr(F, f"{name}{x.dim() - 2}d")


def _own_ceil_mode(x: Tensor, w: Window, ceil: bool) -> bool | None:
    """The mode in which PyTorch's pool, which pads both ends alike, has the same windows."""
    if any(pad > k // 2 for pad, k in zip(w.before, w.kernel, strict=True)):
        return None
    if w.before == w.after:
        return ceil
    wanted = w.counts(x.shape[2:], w.after, ceil)
    return next((m for m in (False, True) if w.counts(x.shape[2:], w.before, m) == wanted), None)


def _overhang(x: Tensor, w: Window, ceil: bool) -> Ints:
    """How far the last window passes the padding."""
    lists = w.counts(x.shape[2:], w.after, ceil), w.strides, w.spans, x.shape[2:], w.before, w.after
    return [(c - 1) * s + span - n - a - b for c, s, span, n, a, b in zip(*lists, strict=True)]


@converts("MaxPool", auto_pad=AUTO_PADS)
def _max_pool(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,  # of the indices, which are refused
) -> Tensor:
    w = Window.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    pool, ceil = _named("max_pool", x), bool(ceil_mode) and auto_pad == "NOTSET"
    if (mode := _own_ceil_mode(x, w, ceil)) is not None:
        return pool(x, w.kernel, w.strides, w.before, w.dilations, mode)
    after = [a + b for a, b in zip(w.after, _overhang(x, w, ceil), strict=True)]
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return pool(
        F.pad(x, amounts(w.before, after), value=lowest), w.kernel, w.strides, 0, w.dilations
    )


@converts("AveragePool", auto_pad=AUTO_PADS)
def _average_pool(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    w = Window.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    ceil, counted = bool(ceil_mode) and auto_pad == "NOTSET", bool(count_include_pad)
    mode = _own_ceil_mode(x, w, ceil)
    if mode is not None and max(w.dilations) == 1 and (w.before == w.after or not counted):
        counted = counted or not any(w.before + w.after)  # which devices prefer
        return _named("avg_pool", x)(x, w.kernel, w.strides, w.before, mode, counted)
    overhang = amounts([0] * len(w.kernel), _overhang(x, w, ceil))
    if counted and max(w.dilations) > 1 and max(overhang) > 0:
        # ONNX's own test counts what a window has beyond the padding, and ONNX Runtime does not.
        raise Unsupported("dilations, ceil_mode and count_include_pad together")

    def sums(values: Tensor, padding: float) -> Tensor:
        padded = F.pad(F.pad(values, amounts(w.before, w.after), value=padding), overhang)
        ones = x.new_ones(values.shape[1], 1, *w.kernel)
        return _named("conv", x)(padded, ones, None, w.strides, 0, w.dilations, len(ones))

    return sums(x, 0) / sums(x.new_ones(1, 1, *x.shape[2:]), counted)


converts("GlobalAveragePool")(lambda x: _named("adaptive_avg_pool", x)(x, 1))
converts("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.dim())), keepdim=True))
