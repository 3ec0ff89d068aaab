"""Small tensors that Python computes: a file's shapes, and the constants that they meet.

Their elements are numbers or, during capture, symbolic sizes. So a shape that the file gathers and
concatenates reaches `reshape` as a list, and its dynamic axes stay dynamic.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.importers.onnx_model.operators.moves import bounds
from bittrue.importers.onnx_model.operators.table import Place, torch_type

MOST = 64  # elements
_TYPES = torch.int64, torch.int32, torch.bool, torch.float32, torch.float64, torch.float16
_SYMBOLIC = torch.SymInt, torch.SymFloat


@dataclass(frozen=True)
class Known:
    array: np.ndarray  # of Python objects
    dtype: torch.dtype

    @classmethod
    def of(cls, values: Any, dtype: torch.dtype) -> "Known":
        return cls(np.array(values, object), dtype)

    @classmethod
    def if_small(cls, x: Tensor) -> "Known | None":
        small = x.numel() <= (8 if x.is_floating_point() and x.dim() < 2 else 1)
        small |= x.numel() <= MOST and x.dim() <= 2 and not x.is_floating_point()
        if not (small and x.dtype in _TYPES):
            return None
        return cls(np.array(x.tolist(), object).reshape(x.shape), x.dtype)

    def tolist(self) -> Any:
        return self.array.tolist()

    def tensor(self, place: Place) -> Tensor:
        options: Any = {"dtype": place.dtype(self.dtype), "device": place.device}
        if not any(isinstance(x, _SYMBOLIC) for x in self.array.flat):
            return torch.tensor(self.tolist(), **options).reshape(self.array.shape)
        parts = [torch.full((), x, **options) for x in self.array.flat]
        return torch.stack(parts).reshape(self.array.shape)


def _typed(x: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return bool(x != 0)
    if not dtype.is_floating_point:
        return math.trunc(x) if isinstance(x, torch.SymFloat) else torch.sym_int(x)
    if isinstance(x, _SYMBOLIC):
        return x
    with np.errstate(over="ignore"):
        return float(np.dtype(str(dtype).removeprefix("torch.")).type(x))


def _each(function: Callable[..., Any], *xs: Known, dtype: torch.dtype | None = None) -> Known:
    result = dtype or xs[0].dtype

    def apply(*values: Any) -> Any:
        if any(isinstance(x, torch.SymInt) for x in values):  # twice a size is still a whole size
            values = tuple(int(x) if type(x) is float and x.is_integer() else x for x in values)
        return _typed(function(*values), result)

    return Known.of(np.frompyfunc(apply, len(xs), 1)(*(x.array for x in xs)), result)


def _truncated(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


def _cast(x: Known, to: int, saturate: int = 1, round_mode: str = "") -> Known | None:
    return _each(lambda v: v, x, dtype=dtype) if (dtype := torch_type(to)) in _TYPES else None


def _filled(shape: Known, value: Any = None) -> Known | None:
    sizes = shape.tolist()
    if value is None or value.dtype != torch.int64 or len(sizes) != 1 or type(sizes[0]) is not int:
        return None
    return Known.of([value.array.item()] * sizes[0], value.dtype) if sizes[0] <= MOST else None


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(getattr(axes, "array", axes)))


def _slice(x: Known, starts: Known, ends: Known, axes: Any = None, steps: Any = None) -> Known:
    index, count = [slice(None)] * x.array.ndim, starts.array.size
    lists = _axes(axes) or range(count), starts.tolist(), ends.tolist(), _axes(steps) or [1] * count
    for axis, *each in zip(*lists, strict=True):
        index[axis] = slice(*bounds(x.array.shape[axis], *each))
    return Known(x.array[tuple(index)], x.dtype)


def _reshape(x: Known, shape: Known, allowzero: int = 0) -> Known | None:
    return None if 0 in shape.tolist() else Known(x.array.reshape(shape.tolist()), x.dtype)


def _product(x: Known, axes: Any = None, keepdims: int = 1, **others: int) -> Known | None:
    if x.array.ndim != 1 or any(others.values()):
        return None
    total = _typed(math.prod(x.tolist()), x.dtype)
    return Known.of([total] if keepdims else total, x.dtype)


def _concat(*xs: Known, axis: int) -> Known | None:
    joined = np.concatenate([x.array for x in xs], axis)
    return Known(joined, xs[0].dtype) if joined.size <= MOST else None


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt,
    "GreaterOrEqual": operator.ge, "Not": operator.not_, "And": operator.and_, "Or": operator.or_,
}  # fmt: skip
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg,
    "Abs": abs, "Floor": math.floor, "Ceil": math.ceil, "Sqrt": torch.sym_sqrt,
    "Reciprocal": lambda x: 1 / x, "Pow": math.pow,
    "Min": lambda *xs: reduce(torch.sym_min, xs), "Max": lambda *xs: reduce(torch.sym_max, xs),
}  # fmt: skip
# Each returns None for a case that it leaves to the tensors' own operator.
_FUNCTIONS: dict[str, Callable[..., Known | None]] = {
    **{kind: partial(_each, f, dtype=torch.bool) for kind, f in _COMPARISONS.items()},
    **{kind: partial(_each, f) for kind, f in _ARITHMETIC.items()},
    "Div": lambda a, b: _each(operator.truediv if a.dtype.is_floating_point else _truncated, a, b),
    "Mod": lambda a, b, fmod=0: None if fmod else _each(operator.mod, a, b),
    "Where": lambda c, a, b: _each(lambda c, a, b: a if c else b, c, a, b, dtype=a.dtype),
    "Cast": _cast,
    "Identity": lambda x: x,
    "ConstantOfShape": _filled,
    "Concat": _concat,
    "Gather": lambda x, i, axis=0: Known.of(x.array.take(i.array.astype(int), axis), x.dtype),
    "Slice": _slice,
    "Reshape": _reshape,
    "ReduceProd": _product,
    "Squeeze": lambda x, axes=None: Known(x.array.squeeze(_axes(axes)), x.dtype),
    "Unsqueeze": lambda x, axes: Known(np.expand_dims(x.array, _axes(axes) or ()), x.dtype),
    "Transpose": lambda x, perm=None: Known(x.array.transpose(perm), x.dtype),
}


def compute(kind: str, inputs: list[Any], attributes: dict[str, Any]) -> Known | None:
    """The node's result, if Python can tell it."""
    if kind in ("Shape", "Size"):
        shape = list(getattr(inputs[0], "array", inputs[0]).shape)
        part = shape[attributes.get("start", 0) : attributes.get("end")]
        return Known.of(part if kind == "Shape" else math.prod(shape), torch.int64)
    if kind == "CastLike" and isinstance(inputs[0], Known) and inputs[1].dtype in _TYPES:
        return _each(lambda v: v, inputs[0], dtype=inputs[1].dtype)
    if kind not in _FUNCTIONS or not all(x is None or isinstance(x, Known) for x in inputs):
        return None
    try:
        result = _FUNCTIONS[kind](*inputs, **attributes)
    except (ArithmeticError, ValueError):  # such as a division by zero, which tensors allow
        return None
    return result if result is not None and result.array.size <= MOST**2 else None
