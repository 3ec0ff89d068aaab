"""Operators that read a whole axis at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Unsupported
from bittrue.importers.tflite_model.operators.table import converts
from bittrue.importers.tflite_model.values import Batched, Known, Value, combined


def _product(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, keepdim)
    return x


_REDUCERS: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    "MEAN": (np.mean, torch.mean), "SUM": (np.sum, torch.sum), "REDUCE_PROD": (np.prod, _product),
    "REDUCE_MAX": (np.max, torch.amax), "REDUCE_MIN": (np.min, torch.amin),
    "REDUCE_ANY": (np.any, torch.any), "REDUCE_ALL": (np.all, torch.all),
}  # fmt: skip


def _reduced(x: Batched, axes: set[int], keeps: bool, function: Callable[..., Tensor]) -> Batched:
    own = x.axes()
    if dims := [dim for dim, axis in enumerate(own, 1) if axis in axes]:
        x = x.like(function(x.tensor, dims, keeps), [a for a in own if keeps or a not in axes])
    return x if keeps else x.reshaped([n for a, n in enumerate(x.shape) if a not in axes])


def _register(kind: str, on_host: Callable[..., Any], function: Callable[..., Tensor]) -> None:
    @converts(kind, plain="axes", knows=True)
    def _(x: Value, axes: Any, *, keepDims: bool = False) -> Value:
        chosen = {range(len(x.shape))[axis] for axis in np.ravel(axes).tolist()}
        if isinstance(x, Known):
            return Known(np.asarray(on_host(x.array, tuple(chosen), keepdims=keepDims)))
        return _reduced(x, chosen, keepDims, function)


for _kind, _functions in _REDUCERS.items():
    _register(_kind, *_functions)


def _place(function: Callable[..., Tensor], x: Batched, axis: Any, dtype: np.dtype) -> Batched:
    axis = range(len(x.shape))[np.ravel(axis).item()]
    own = x.axes(axis)
    found = function(x.held(own), own.index(axis) + 1).to(getattr(torch, dtype.name))
    y = x.like(found, [a for a in own if a != axis])
    return y.reshaped([n for a, n in enumerate(x.shape) if a != axis])


converts("ARG_MAX", plain="axis")(lambda x, axis, *, dtype: _place(torch.argmax, x, axis, dtype))
converts("ARG_MIN", plain="axis")(lambda x, axis, *, dtype: _place(torch.argmin, x, axis, dtype))
converts("LOG_SOFTMAX")(lambda x: x.along(-1, torch.log_softmax))
converts("L2_NORMALIZATION")(lambda x: x.along(-1, lambda t, dim: F.normalize(t, 2, dim, 1e-6)))


@converts("SOFTMAX")
def _softmax(x: Batched, *, beta: float = 1.0) -> Batched:
    return x.along(-1, lambda t, dim: (t if beta == 1 else t * beta).softmax(dim))


@converts("CUMSUM", plain="axis")
def _running_sum(x: Batched, axis: Any, *, exclusive: bool, reverse: bool) -> Batched:
    def summed(t: Tensor, dim: int) -> Tensor:
        return t.flip(dim).cumsum(dim).flip(dim) if reverse else t.cumsum(dim)

    y = x.along(np.ravel(axis).item(), summed)
    return combined(torch.sub, [y, x], False) if exclusive else y


@converts("RFFT2D", plain="lengths")
def _spectrum(x: Batched, lengths: list[int]) -> Batched:
    if lengths[0] != 1 or x.shape[-2] != 1:
        raise Unsupported("a transform over two axes")
    return x.along(-1, lambda t, dim: torch.fft.rfft(t, lengths[1], dim))
