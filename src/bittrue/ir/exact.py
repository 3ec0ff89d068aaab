"""Float functions that give the same bits on every machine.

They take three kinds of step: single IEEE operations, sums of whole numbers, and look-ups. Each
formula is written once. The interpreter runs it on tensors, and a backend on stand-ins that write
a node for each step.

A norm errs by about 2 ** -15 of its row's largest value. With a coarse table, a softmax errs by 2%
of a share and GELU by 0.004; with a fine one, by 0.3% and 0.0003. Sigmoid, tanh, erf, sine and
cosine err by 0.0013, and sums and products about as float32 does.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.ir.composites import SOFTMAX
from bittrue.ir.geometry import epsilon, reduced_axes
from bittrue.ir.types import Grid, QType
from bittrue.ir.values import AtenCall, Shaped, Value
from bittrue.numerics.formats import EXACT_SUM

COARSE, FINE = 8, 12  # the bits of a table's index. A norm is less fine with the first too
SLOPED = 20  # a fine table of lines, in place of values
_FAR = 1e30  # in place of a mask's infinity, since two of those have no difference
_TINY = 1e-12


class Steps(Protocol):
    """The steps for which a tensor's own method is not the same everywhere, or does not exist."""

    def quotient(self, a: Any, b: Any) -> Any:
        """One division, where either side may be a number."""

    def root(self, x: Any) -> Any:
        """The correctly rounded square root."""

    def look_up(self, table: Tensor, x: Any, grid: Grid) -> Any:
        """The table's entry for the code of each `x`, counted from the grid's lowest."""

    def whole_sum(self, x: Any, axis: int, most: int) -> Any:
        """Of float32 whole numbers from 0 to `most`: exact, and then rounded to float32."""

    def count(self, x: Any, axes: Sequence[int]) -> Any:
        """How many elements lie along these axes, in float64."""

    def viewed(self, x: Any, like: Any, groups: int | None = None) -> Any:
        """With the shape of `like`, or as (batch, groups, the rest)."""


# From the steps, the call, its arguments' values and the bits of an index, to the result.
Formula = Callable[[Steps, AtenCall, dict[str, Any], int], Any]
FORMULAS: dict[str, Formula] = {}


def _formula(names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(names.split(), formula))
        return formula

    return register


def has_formula(call: AtenCall, args: dict[str, Any]) -> bool:
    """`args` are the call's, with each tensor's shape and type."""
    if call.op not in FORMULAS or call.dtype != torch.float32:
        return False
    tensors = [x for x in args.values() if isinstance(x, Shaped)]
    if any(0 in x.sizes for x in tensors) or not (
        tensors and tensors[0].rank and tensors[0].is_float
    ):
        return False
    if call.op in ("matmul", "bmm", "mm"):  # an outer product has no sum, and is exact as it is
        return min(x.rank for x in tensors) > 1 and tensors[0].sizes[-1] != 1
    if call.op.startswith("adaptive"):
        return set(call.sizes[-int(call.op[-2]) :]) == {1}
    if call.op == "pow":
        return isinstance(args["exponent"], int | float) and args["exponent"] in _POWERS
    plain = args.get("ord", 2) == 2 and args.get("use_input_stats", True)
    return plain and not args.get("running_mean")


@cache
def _curve(function: Callable[[Tensor], Tensor], reach: float, bits: int) -> tuple[Tensor, Grid]:
    """A function that has settled at -1, 0 or 1 by `reach` on either side of zero."""
    half = 2 ** (bits - 1)
    grid = QType(reach / half, half, -half, half - 1, bits)
    table = function(torch.arange(-half, half, dtype=torch.float64) * grid.scale)
    table[[0, -1]] = table[[0, -1]].round()
    # Rounding hides the last bits, in which libraries differ.
    return ((table * 2**20).round() / 2**20 + 0.0).float(), grid


def _looked_up(s: Steps, x: Any, function: Callable, reach: float, bits: int = FINE) -> Any:
    table, grid = _curve(function, reach, bits)
    return s.look_up(table, x, grid)


def _tanh_gate(x: Tensor) -> Tensor:
    return torch.where(x == 0, 0.5, F.gelu(x, approximate="tanh") / x)


@_formula("gelu")
def _gelu(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    gate = torch.special.ndtr if args["approximate"] == "none" else _tanh_gate
    return args["self"] * _looked_up(s, args["self"], gate, 4.0, bits)


def _tanh_slope(x: Tensor) -> Tensor:
    return 1 - x.tanh() ** 2


def _tanh_intercept(x: Tensor) -> Tensor:
    return x.tanh() - x * _tanh_slope(x)


@_formula("sigmoid tanh erf")
def _squashed(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    x, reach = args["self"], {"sigmoid": 10.0, "tanh": 5.0, "erf": 3.0}[call.op]
    if (call.op, bits) == ("tanh", SLOPED):
        slope, start = (_looked_up(s, x, part, reach) for part in (_tanh_slope, _tanh_intercept))
        return x.clamp(-reach, reach) * slope + start
    return _looked_up(s, x, getattr(torch, call.op), reach)


@cache
def _wave(name: str) -> tuple[Tensor, Grid]:
    half = 2 ** (FINE - 1)
    turns = torch.arange(-half, half + 1, dtype=torch.float64) / (2 * half)
    table = (getattr(torch, name)(2 * math.pi * turns) * 2**20).round() / 2**20 + 0.0
    return table.float(), QType(1 / (2 * half), half, -half, half, FINE + 1)


@_formula("sin cos")
def _periodic(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    turns, (table, grid) = args["self"].double() * (0.5 / math.pi), _wave(call.op)
    return s.look_up(table, (turns - turns.round()).float(), grid)


@cache
def _exponentials(bits: int) -> tuple[Tensor, Grid]:
    """Whole numbers, by the distance below a row's largest score. The last one is zero."""
    top, step = (2**15, 11 / 256) if bits == COARSE else (2**36, 25 / 4096)
    table = (top * torch.exp(torch.arange(2**bits, dtype=torch.float64) * -step)).round()
    table[-1] = 0
    return table.float(), QType(step, 0, 0, 2**bits - 1, bits)


@_formula(SOFTMAX)
def _softmax(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    (scores, axis, keep, bias), (table, grid) = args.values(), _exponentials(bits)
    if bias is not None:
        scores = scores + bias.clamp(min=-_FAR)
    if keep is not None:
        scores = scores + (keep.float() - 1.0) * _FAR
    largest = scores.amax([axis], keepdim=True)
    powers = s.look_up(table, largest - scores, grid)
    total = s.whole_sum(powers, axis, int(table[0]))
    if keep is not None:
        return powers * s.quotient(keep.float().amax([-1], keepdim=True), total)
    if bias is not None:
        return powers * s.quotient((bias > -math.inf).float().amax([-1], keepdim=True), total)
    return s.quotient(powers, total)


def whole(s: Steps, x: Any, axes: Sequence[int], most: float) -> tuple[Any, Any]:
    """Whole numbers up to `most`, and the gain of each row that gives them."""
    gain = s.quotient(most, x.abs().amax(axes, keepdim=True).clamp(min=_TINY))
    return (x * gain).round(), gain


def _normalized(s: Steps, x: Any, axes: list[int], count: Any, call: AtenCall, bits: int) -> Any:
    """Divided by the root of the sum of its squares, and not of their mean."""
    # In a short row, even the sum of 15-bit numbers is whole in float32.
    short, eps = bits == COARSE and isinstance(count, int) and count <= 2**10, epsilon(call)
    k, gain = whole(s, x, axes, min(2**15, EXACT_SUM // count) if short else 2**18)
    if call.op != "rms_norm":
        total = (k if short else k.double()).sum(axes, keepdim=True)
        k = k - s.quotient(total, count).round().float()
    squares = (k * k).double().sum(axes, keepdim=True).float()
    slack = count * eps if isinstance(count, int) else (count * eps).float()
    return s.quotient(k, s.root(squares + gain * gain * slack))


def _count(s: Steps, x: Any, source: Value, axes: Sequence[int]) -> Any:
    sizes: list[Any] = [source.sizes[axis] for axis in axes]
    return math.prod(sizes) if all(isinstance(n, int) for n in sizes) else s.count(x, axes)


def _root_of(s: Steps, count: Any) -> Any:
    return math.sqrt(count) if isinstance(count, int) else s.root(count.float())


@_formula("layer_norm rms_norm")
def _layer_norm(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    x, axes = args["input"], list(range(-len(args["normalized_shape"]), 0))
    count = _count(s, x, call.first, axes)
    y, gain = _normalized(s, x, axes, count, call, bits), _root_of(s, count)
    y = y * (gain if args["weight"] is None else args["weight"] * gain)
    return y if args.get("bias") is None else y + args["bias"]


@_formula("group_norm instance_norm")
def _group_norm(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    x = s.viewed(args["input"], None, args.get("num_groups", call.example[1]))
    count, column = s.count(x, [2]), [-1] + [1] * (call.rank - 2)
    y = _normalized(s, x, [2], count, call, bits) * _root_of(s, count)
    y = s.viewed(y, args["input"])
    y = y if args["weight"] is None else y * args["weight"].reshape(column)
    return y if args["bias"] is None else y + args["bias"].reshape(column)


def _sum(s: Steps, x: Any, axes: Sequence[int]) -> Any:
    """In float64, with each value rounded to 2 ** -30 of the largest. The axes stay."""
    largest = x.abs().amax(axes, keepdim=True).double()  # which float32 finds much faster
    gain = s.quotient(2**30, largest.clamp(min=_TINY))
    return s.quotient((x.double() * gain).round().sum(axes, keepdim=True), gain)


@_formula("sum mean var std linalg_vector_norm")
def _reduction(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    x, axes = args["self"], reduced_axes(call, call.first)
    count = _count(s, x, call.first, axes)
    if call.op in ("var", "std"):
        x = x.double() - s.quotient(_sum(s, x, axes), count)
        correction = args.get("correction", args.get("unbiased"))
        count = count - (1 if correction is None else float(correction))
    y = _sum(s, x if call.op in ("sum", "mean") else x.double() * x.double(), axes)
    y = (s.quotient(y, count) if call.op in ("mean", "var", "std") else y).float()
    y = s.root(y) if call.op in ("std", "linalg_vector_norm") else y
    return y if args.get("keepdim") else y.squeeze(axes)


@_formula("matmul bmm mm")
def _product(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    """With factors of 18 bits, float64 holds the sum of 2 ** 17 products."""
    factors = zip(args.values(), (-1, -2), strict=True)
    (a, left), (b, right) = (whole(s, x.double(), [axis], 2**18) for x, axis in factors)
    return s.quotient(s.quotient(a @ b, left), right).float()


@_formula("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _global_average(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    x, axes = args["self"], list(range(-int(call.op[-2]), 0))
    return s.quotient(_sum(s, x, axes), _count(s, x, call.first, axes)).float()


_POWERS: dict[float, Callable[[Steps, Any], Any]] = {
    2: lambda s, x: x * x,
    3: lambda s, x: x * x * x,
    0.5: lambda s, x: s.root(x),
    # A runtime may turn `1 / x * y` into `y / x`, but leaves any other numerator alone.
    -1: lambda s, x: s.quotient(2.0, x) * 0.5,
    -0.5: lambda s, x: s.quotient(2.0, s.root(x)) * 0.5,
}
_EXPONENTS = {"square": 2, "sqrt": 0.5, "reciprocal": -1, "rsqrt": -0.5}


@_formula("pow square sqrt reciprocal rsqrt")
def _power(s: Steps, call: AtenCall, args: dict[str, Any], bits: int) -> Any:
    return _POWERS[args.get("exponent") or _EXPONENTS[call.op]](s, args["self"].float())
