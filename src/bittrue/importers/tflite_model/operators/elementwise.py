"""Operators that work on each element alone."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.tflite_model.operators.table import converts
from bittrue.importers.tflite_model.values import Batched, Known, Value, combined

_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": torch.abs, "CEIL": torch.ceil, "COMPLEX_ABS": torch.abs, "COS": torch.cos, "ELU": F.elu,
    "EXP": torch.exp, "FLOOR": torch.floor, "HARD_SWISH": F.hardswish, "IMAG": torch.imag,
    "LOG": torch.log, "LOGISTIC": torch.sigmoid, "REAL": torch.real, "RELU": F.relu,
    "RELU6": F.relu6, "RELU_0_TO_1": lambda x: x.clamp(0, 1), "RELU_N1_TO_1": F.hardtanh,
    "ROUND": torch.round, "RSQRT": torch.rsqrt, "SIGN": torch.sign, "SIN": torch.sin,
    "SQRT": torch.sqrt, "SQUARE": lambda x: x * x, "TANH": torch.tanh,
}  # fmt: skip
# By the numbers of the schema's ActivationFunctionType.
FUSED = dict(enumerate(map(_CURVES.__getitem__, ("RELU", "RELU_N1_TO_1", "RELU6", "TANH")), 1))


def _quotient(a: Any, b: Any) -> Any:
    """That of whole numbers is rounded toward zero."""
    if any(isinstance(x, float) or "float" in str(getattr(x, "dtype", "")) for x in (a, b)):
        return a / b
    return np.trunc(a / b).astype(a.dtype) if isinstance(a, np.ndarray) else (a / b).long()


def _extreme(is_greatest: bool, a: Any, b: Any) -> Any:
    if isinstance(a, np.ndarray):
        return np.maximum(a, b) if is_greatest else np.minimum(a, b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.maximum(b) if is_greatest else a.minimum(b)
    a, b = (a, b) if isinstance(a, Tensor) else (b, a)
    return a.clamp(min=b) if is_greatest else a.clamp(max=b)


def _chosen(truth: Any, a: Any, b: Any) -> Any:
    return np.where(truth, a, b) if isinstance(truth, np.ndarray) else torch.where(truth, a, b)


# Each takes arrays, tensors and numbers.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul, "DIV": _quotient,
    "NEG": operator.neg, "POW": operator.pow, "FLOOR_DIV": operator.floordiv,
    "FLOOR_MOD": operator.mod, "SQUARED_DIFFERENCE": lambda a, b: (d := a - b) * d,
    "MAXIMUM": partial(_extreme, True), "MINIMUM": partial(_extreme, False),
    "EQUAL": operator.eq, "NOT_EQUAL": operator.ne, "LESS": operator.lt, "LESS_EQUAL": operator.le,
    "GREATER": operator.gt, "GREATER_EQUAL": operator.ge, "LOGICAL_AND": operator.and_,
    "LOGICAL_OR": operator.or_, "LOGICAL_NOT": operator.invert,
    "ADD_N": lambda *xs: reduce(operator.add, xs),
}  # fmt: skip


def _computed(function: Callable[..., Any], *xs: Value, numbers: bool = True) -> Value:
    if len(arrays := [x.array for x in xs if isinstance(x, Known)]) == len(xs):
        return Known(np.asarray(function(*arrays)))
    return combined(function, xs, numbers)


def _register() -> None:
    def curve(function: Callable[[Tensor], Tensor]) -> Callable[[Batched], Batched]:
        return lambda x: x.mapped(function)

    def arithmetic(function: Callable[..., Any]) -> Callable[..., Value]:
        return lambda *terms: _computed(function, *terms)

    for kind, each in _CURVES.items():
        converts(kind)(curve(each))
    for kind, each in _ARITHMETIC.items():
        converts(kind, knows=True)(arithmetic(each))


_register()
converts("QUANTIZE DEQUANTIZE", knows=True)(lambda x: x)
converts("ZEROS_LIKE")(lambda x: x.mapped(torch.zeros_like))
converts("LEAKY_RELU")(lambda x, *, alpha: x.mapped(lambda t: F.leaky_relu(t, alpha)))


@converts("GELU")
def _gelu(x: Batched, *, approximate: bool = False) -> Batched:
    return x.mapped(partial(F.gelu, approximate="tanh" if approximate else "none"))


@converts("SELECT_V2", knows=True)
def _select(truth: Value, a: Value, b: Value) -> Value:
    return _computed(_chosen, truth, a, b, numbers=False)


@converts("SELECT", knows=True)
def _select_rows(truth: Value, a: Value, b: Value) -> Value:
    return _select(truth.reshaped(truth.shape + (1,) * (len(a.shape) - len(truth.shape))), a, b)


@converts("PRELU")
def _prelu(x: Batched, slope: Batched) -> Batched:
    if not (slope.is_shared and set(slope.shape[:-1]) <= {1}):
        return combined(lambda t, a: F.relu(t) - a * F.relu(-t), [x, slope], False)
    axes = [last := len(x.shape) - 1, *(axis for axis in x.axes(last) if axis != last)]
    return x.like(F.prelu(x.held(axes), slope.tensor.flatten()), axes)


@converts("CAST", knows=True)
def _cast(x: Value, *, dtype: np.dtype) -> Value:
    dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
    if isinstance(x, Known):
        return Known(x.array.astype(dtype))
    is_same = x.tensor.is_floating_point() and dtype.kind == "f"
    return x if is_same else x.mapped(lambda t: t.to(getattr(torch, dtype.name)))
