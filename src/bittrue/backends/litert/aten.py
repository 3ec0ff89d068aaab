"""ATen calls as LiteRT's operators: moves on codes or floats, and whatever else stays float."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from bittrue.backends.litert import layers, logic, moves
from bittrue.backends.litert.writer import MOST_JOINED, Held, Writer
from bittrue.backends.protocol import registering
from bittrue.errors import Unwritable
from bittrue.ir import geometry
from bittrue.ir.groups import RESHAPES, TRANSPOSES
from bittrue.ir.layout import NHWC, plain
from bittrue.ir.types import Grid
from bittrue.ir.values import AtenCall, Value

Translation = Callable[[Writer, AtenCall], Held]
_TRANSLATIONS: dict[str, Translation] = {}
translates = partial(registering, _TRANSLATIONS)
_RENAMED = {
    "sigmoid": "LOGISTIC", "hardswish": "HARD_SWISH", "amax": "REDUCE_MAX", "amin": "REDUCE_MIN",
    "rsub": "SUB", "true_divide": "DIV",
}  # fmt: skip
_PICKS = (
    "slice select narrow flip repeat tile index index_select gather repeat_interleave unfold "
    "expand broadcast_to roll channel_shuffle upsample_nearest1d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact3d"
)


def translate(e: Writer, call: AtenCall) -> Held:
    if found := logic.translate(e, call):
        return found
    any_type = call.op in ("argmax", "argmin", *_PICKS.split(), *RESHAPES, *TRANSPOSES)
    if call.op not in _TRANSLATIONS or not (call.is_float or any_type):
        raise Unwritable(f"the operation {call.op.removeprefix('bittrue::')}")
    return _TRANSLATIONS[call.op](e, call)


def kind_of(call: AtenCall) -> str:
    return _RENAMED.get(call.op, call.op.upper())


def combined(e: Writer, kind: str, *operands: Any, grid: Grid | None = None) -> Held:
    """An elementwise operator. The operands are held tensors, the program's values, or numbers."""
    given = [_operand(e, x) for x in operands]
    shape = tuple(torch.broadcast_shapes(*(x.shape for x in given)))
    held = [x for x in given if isinstance(x, Held) and len(x.shape) == len(shape)]
    held = [x for x in held if x.tensor.data is None] or held
    order = max(held, key=lambda x: math.prod(x.shape)).order if held else plain(len(shape))

    def aligned(x: Any) -> Held:
        sizes = (1,) * (len(shape) - len(x.shape)) + tuple(x.shape)
        if isinstance(x, Held):
            return e.arranged(e.reshaped(x, sizes), order)
        return e.constant(x.float().reshape(sizes), order)

    options = {"potScaleInt16": False} if kind == "ADD" else {}
    return e.op(kind, list(map(aligned, given)), shape, order, grid, **options)


def _operand(e: Writer, x: Any) -> Any:
    if isinstance(x, Value) and not (x.is_constant or x.is_float):
        return logic.read(e, x, torch.float32, x.rank)
    if isinstance(x, Value):
        return torch.as_tensor(x.data) if x.is_constant and not x.type else e.read(x)
    return x if isinstance(x, Held) else torch.as_tensor(x)


@translates("relu relu6 hardtanh clamp clamp_min clamp_max")
def _clamp(e: Writer, call: AtenCall) -> Held:
    if len(call.inputs) > 1:
        raise Unwritable("a clamp whose limits are tensors")
    x = e.read(call.first)
    for kind, limit in zip(("MAXIMUM", "MINIMUM"), geometry.clamp_bounds(call), strict=True):
        x = combined(e, kind, x, limit) if math.isfinite(limit) else x
    return x


@translates("sigmoid tanh exp log neg abs sqrt rsqrt square sin cos floor ceil round hardswish")
def _function(e: Writer, call: AtenCall) -> Held:
    return e.op(kind_of(call), [e.read(call.first)])


@translates("gelu")
def _gelu(e: Writer, call: AtenCall) -> Held:
    return e.op("GELU", [e.read(call.first)], approximate=call.args["approximate"] != "none")


@translates("elu")
def _elu(e: Writer, call: AtenCall) -> Held:
    if (call.args["alpha"], call.args["scale"], call.args["input_scale"]) != (1, 1, 1):
        raise Unwritable("a float elu whose alpha is not 1")
    return e.op("ELU", [e.read(call.first)])


@translates("add sub rsub mul div true_divide maximum minimum pow")
def _arithmetic(e: Writer, call: AtenCall) -> Held:
    if call.args.get("rounding_mode"):
        raise Unwritable("a division that rounds")
    a, b = (call.args["other"], call.first) if call.op == "rsub" else list(call.args.values())[:2]
    if (alpha := call.args.get("alpha", 1)) != 1:
        b = combined(e, "MUL", b, alpha) if isinstance(b, Value) else b * alpha
    return combined(e, kind_of(call), a, b)


def along_last(e: Writer, x: Held, dim: int) -> Held:
    dim %= max(len(x.shape), 1)
    return e.arranged(x, (*(axis for axis in x.order if axis != dim), dim)) if x.shape else x


@translates("softmax _softmax log_softmax _log_softmax")
def _softmax(e: Writer, call: AtenCall) -> Held:
    x = along_last(e, e.read(call.first), call.args["dim"])
    return e.op("LOG_SOFTMAX", [x]) if "log" in call.op else e.op("SOFTMAX", [x], beta=1.0)


def reduced(e: Writer, kind: str, x: Held, axes: Sequence[int], grid: Grid | None) -> Held:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    stored = e.numbers(sorted(map(x.axis, axes)) or [0])
    return e.op(kind, [x, stored], shape, None, grid, keepDims=True)


@translates("mean sum amax amin")
def _reduction(e: Writer, call: AtenCall) -> Held:
    x = e.read(call.first)
    return reduced(e, kind_of(call), x, geometry.reduced_axes(call, call.first), x.grid)


@translates("batch_norm")
def _batch_norm(e: Writer, call: AtenCall) -> Held:
    if call.args["training"]:
        raise Unwritable("a batch norm that has no running statistics")
    return layers.scale(e, e.read(call.first), layers.Parameters(*geometry.folded_norm(call)), None)


@translates("conv1d conv2d conv_transpose1d conv_transpose2d")
def _convolution(e: Writer, call: AtenCall) -> Held:
    weight, transposed = call.known("weight"), "transpose" in call.op
    if call.rank != weight.dim():
        raise Unwritable("a convolution with no batch axis")
    found = geometry.Convolution.of(call, weight.shape[2:])
    weight = geometry.swapped_channels(weight, found.groups) if transposed else weight
    write = layers.transposed_convolution if transposed else layers.convolution
    given = layers.Parameters(weight, call.known("bias"))
    return write(e, e.read(call.first), given, found, call.example, None)


@translates("linear")
def _linear(e: Writer, call: AtenCall) -> Held:
    given = layers.Parameters(call.known("weight"), call.known("bias"))
    if given.weight.dim() != 2:
        raise Unwritable("a linear layer whose weight is no matrix")
    return layers.linear(e, e.read(call.first), given, None)


@translates("embedding")
def _embedding(e: Writer, call: AtenCall) -> Held:
    rows = e.read(call.args["indices"], plain(call.rank - 1))
    return e.op("GATHER", [e.read(call.first), rows], call.example, plain(call.rank), axis=0)


def product(e: Writer, a: Held, b: Held, grid: Grid | None) -> Held:
    if (rank := max(len(a.shape), len(b.shape))) > 5 or min(len(a.shape), len(b.shape)) < 2:
        raise Unwritable("a product with a vector, or of more than five axes")
    a, b = (e.reshaped(x, (1,) * (rank - len(x.shape)) + x.shape) for x in (a, b))
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return e.op("BATCH_MATMUL", [e.arranged(x, plain(rank)) for x in (a, b)], shape, None, grid)


@translates("matmul mm bmm")
def _matmul(e: Writer, call: AtenCall) -> Held:
    a, b = map(e.read, call.args.values())
    return product(e, a, b, None)


@translates("max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d")
def _pool(e: Writer, call: AtenCall) -> Held:
    window, x = geometry.pooling_window(call, call.first), e.read(call.first)
    if window is None and call.op == "adaptive_avg_pool2d":  # a matrix of shares for each axis
        rows, columns = (
            F.adaptive_avg_pool1d(torch.eye(old), new)
            for old, new in zip(x.shape[-2:], call.example[-2:], strict=True)
        )
        return product(e, product(e, e.constant(rows.T), x, None), e.constant(columns), None)
    if window is None or max(geometry.per_axis(call.args.get("dilation", 1), 1)) > 1:
        raise Unwritable("a pool with dilation, uneven windows, a divisor or no batch axis")
    kind = "MAX_POOL_2D" if "max" in call.op else "AVERAGE_POOL_2D"
    return layers.pooled(e, kind, x, window, call.example)


@translates(RESHAPES)
def _reshape(e: Writer, call: AtenCall) -> Held:
    return e.reshaped(e.read(call.first), call.example)


@translates(TRANSPOSES)
def _transpose(e: Writer, call: AtenCall) -> Held:
    x = e.read(call.first)
    return replace(x, shape=call.example, order=x.order_after(call), source=None)


translates(_PICKS)(moves.picked)


@translates("pad constant_pad_nd")
def _pad(e: Writer, call: AtenCall) -> Held:
    if call.args.get("mode", "constant") != "constant":
        return moves.picked(e, call)
    pairs, value = geometry.pad_amounts(call), call.known("value") or 0
    x = moves.padded(e, e.read(call.first), [(max(a, 0), max(b, 0)) for a, b in pairs], value)
    cut = {i: range(max(-a, 0), x.shape[i] + min(b, 0)) for i, (a, b) in enumerate(pairs)}
    return moves.sliced(e, x, cut)


def joined(e: Writer, parts: Sequence[Held], dim: int) -> Held:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > MOST_JOINED:
        starts = range(0, len(parts), MOST_JOINED)
        return joined(e, [joined(e, parts[i : i + MOST_JOINED], dim) for i in starts], dim)
    order, shape = max(parts, key=lambda x: math.prod(x.shape)).order, list(parts[0].shape)
    parts, shape[dim] = [e.arranged(x, order) for x in parts], sum(x.shape[dim] for x in parts)
    return e.op("CONCATENATION", parts, shape, axis=parts[0].axis(dim))


@translates("cat")
def _concat(e: Writer, call: AtenCall) -> Held:
    return joined(e, [e.read(x) for x in call.first if 0 not in x.example], call.args["dim"])


@translates("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(e: Writer, call: AtenCall) -> Held:
    if call.rank != 4 or (call.first.type and call.first.grid.bits > 8):
        return moves.picked(e, call)
    return moves.shuffled(e, e.read(call.first), list(call.args.values())[1], call.example)


def _factors(call: AtenCall) -> list[float] | None:
    """None if PyTorch goes by a factor that the sizes do not show."""
    found = [new / old for old, new in zip(call.first.example[2:], call.example[2:], strict=True)]
    return found if list(call.args.get("scale_factors") or found) == found else None


@translates("upsample_nearest2d _upsample_nearest_exact2d")
def _nearest(e: Writer, call: AtenCall) -> Held:
    if not all(factor.is_integer() for factor in _factors(call) or [0.5]):
        return moves.picked(e, call)
    inputs = e.read(call.first, NHWC), e.numbers(call.example[2:])
    return e.op("RESIZE_NEAREST_NEIGHBOR", inputs, call.example, halfPixelCenters=True)


@translates("upsample_linear1d upsample_bilinear2d")
def _bilinear(e: Writer, call: AtenCall) -> Held:
    corners, sizes = bool(call.args["align_corners"]), layers.planar(call.example[2:])
    if not (corners or _factors(call)):
        raise Unwritable("a resize by a factor that gives no whole size")
    inputs = layers.as_image(e, e.read(call.first)), e.numbers(sizes)
    options: dict[str, Any] = {"alignCorners": corners, "halfPixelCenters": not corners}
    return e.op("RESIZE_BILINEAR", inputs, (*call.example[:2], *sizes), **options)
