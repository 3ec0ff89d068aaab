"""Arithmetic, logic and activations."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Place, Unsupported, converts, torch_type

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs, "Acos": torch.acos, "Acosh": torch.acosh, "Asin": torch.asin,
    "Asinh": torch.asinh, "Atan": torch.atan, "Atanh": torch.atanh, "Ceil": torch.ceil,
    "Cos": torch.cos, "Cosh": torch.cosh, "Erf": torch.erf, "Exp": torch.exp,
    "Floor": torch.floor, "HardSwish": F.hardswish, "Identity": lambda x: x, "IsNaN": torch.isnan,
    "Log": torch.log, "Mish": F.mish, "Neg": torch.neg, "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal, "Relu": torch.relu, "Round": torch.round,
    "Sigmoid": torch.sigmoid, "Sign": torch.sign, "Sin": torch.sin, "Sinh": torch.sinh,
    "Softplus": F.softplus, "Softsign": F.softsign, "Sqrt": torch.sqrt, "Tan": torch.tan,
    "Tanh": torch.tanh, "BitwiseNot": torch.bitwise_not, "Expm1": torch.expm1,
    "Log1p": torch.log1p,
}  # fmt: skip
_BINARY = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge, "Less": operator.lt,
    "LessOrEqual": operator.le, "And": operator.and_, "Or": operator.or_, "Xor": operator.xor,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
}  # fmt: skip


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: function(a, b)


for _kind, _one in _UNARY.items():
    converts(_kind)(_unary(_one))
for _kind, _two in _BINARY.items():
    converts(_kind, either="a b")(_binary(_two))
converts("Sum")(lambda *xs: reduce(operator.add, xs))
converts("Mean")(lambda *xs: reduce(operator.add, xs) / len(xs))
converts("Elu")(lambda x, alpha=1.0: F.elu(x, alpha))
converts("Celu")(lambda x, alpha=1.0: F.celu(x, alpha))
converts("LeakyRelu")(lambda x, alpha=0.01: F.leaky_relu(x, alpha))
converts("ThresholdedRelu")(lambda x, alpha=1.0: F.threshold(x, alpha, 0.0))
converts("Gelu")(lambda x, approximate="none": F.gelu(x, approximate=approximate))
converts("Swish")(lambda x, alpha=1.0: x * torch.sigmoid(x if alpha == 1 else alpha * x))
converts("Selu")(lambda x, alpha=1.6732632, gamma=1.0507010: gamma * F.elu(x, alpha))
converts("CastLike")(lambda x, like, saturate=1, round_mode="": x.to(like.dtype))


@converts("Cast")
def _cast(x: Tensor, *, to: int, place: Place, saturate: int = 1, round_mode: str = "") -> Tensor:
    """The two options are for 8-bit floats, which are refused."""
    return x.to(place.dtype(torch_type(to)))


@converts("Div", either="b")
def _divide(a: Tensor, b: Any) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@converts("Mod", either="b")
def _modulo(a: Tensor, b: Any, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@converts("Pow", either="b")
def _power(a: Tensor, b: Any) -> Tensor:
    return torch.pow(a, b).to(a.dtype)


@converts("Where", either="a b")
def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return torch.where(condition, a, b)


def _extreme(function: Callable[[Tensor, Tensor], Tensor], end: str) -> Callable[..., Tensor]:
    def pair(a: Tensor, b: Any) -> Tensor:
        return function(a, b) if isinstance(b, Tensor) else a.clamp(**{end: b})

    return lambda first, *others: reduce(pair, others, first)


converts("Max", either="others")(_extreme(torch.maximum, "min"))
converts("Min", either="others")(_extreme(torch.minimum, "max"))


@converts("Clip", either="low high")
def _clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        x = x if low is None else x.clamp(min=low)
        return x if high is None else x.clamp(max=high)
    if low is None or high is None or low > high or not x.is_floating_point():
        return x if low is high is None else x.clamp(low, high)
    return F.hardtanh(x, low, high)


@converts("HardSigmoid")
def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid(x)
    return F.hardtanh(alpha * x + beta, 0.0, 1.0)


@converts("PRelu", weights="weight")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    sizes = [1] * (x.dim() - weight.dim()) + list(weight.shape)
    if weight.numel() == 1 or (x.dim() > 1 and sizes[1] == weight.numel()):
        return F.prelu(x, weight.reshape(-1))
    return torch.where(x < 0, x * weight, x)


@converts("Shrink")
def _shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x.abs() > lambd, x - bias * x.sign(), 0).to(x.dtype)


@converts("IsInf")
def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


@converts("Dropout", plain="training_mode", most_outputs=2)
def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Any = None, *, outputs: int, seed: int = 0
) -> list[Tensor]:
    if training_mode:
        raise Unsupported("a dropout that is switched on")
    return [x, torch.ones_like(x, dtype=torch.bool)] if outputs > 1 else [x]
