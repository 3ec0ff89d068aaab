"""Reductions, and softmax."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Ints, converts, wide

Reduce = Callable[[Tensor, Ints, bool], Tensor]


def _product(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep)
    return x


def _mean(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    return (x if x.is_floating_point() else x.double()).mean(axes, keep)


_REDUCTIONS: dict[str, Reduce] = {
    "Sum": torch.sum,
    "Mean": _mean,
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": _product,
    "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "L2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "LogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "LogSumExp": lambda x, axes, keep: wide(x).logsumexp(axes, keep),
    "SumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
}


def _reduction(reduce: Reduce) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axes: Ints | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not x.dim() or (noop_with_empty_axes and not axes):  # a square or a log still applies
            return reduce(x[None], [0], False).to(x.dtype)
        chosen = [axis % x.dim() for axis in axes or range(x.dim())]
        return reduce(x, chosen, bool(keepdims)).to(x.dtype)

    return run


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return run


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        along = ((-1 if opset >= 13 else 1) if axis is None else axis) % x.dim()
        if along == x.dim() - 1:
            return function(x, -1)
        if opset >= 13:
            return function(x, along)
        rows = x.reshape(math.prod(x.shape[:along]), -1)  # all later axes count as one
        return function(rows, -1).reshape(x.shape)

    return run


for _kind, _reduce in _REDUCTIONS.items():
    converts(f"Reduce{_kind}", plain="axes")(_reduction(_reduce))
converts("ArgMax")(_position(torch.argmax))
converts("ArgMin")(_position(torch.argmin))
converts("Softmax")(_softmax(torch.softmax))
converts("LogSoftmax")(_softmax(torch.log_softmax))


@converts("CumSum", plain="axis")
def _running_sum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    x = x.flip(axis) if reverse else x
    if exclusive:
        first = torch.zeros_like(x.narrow(axis, 0, 1))
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    total = x.cumsum(axis, dtype=x.dtype)
    return total.flip(axis) if reverse else total
