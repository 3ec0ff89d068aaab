"""ATen calls as XIR operators. Those between two `fix` operators are the DPU's."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bittrue.backends.protocol import registering
from bittrue.backends.xmodel import layers
from bittrue.backends.xmodel.writer import Held, Writer
from bittrue.errors import Unwritable
from bittrue.ir.geometry import (
    Convolution,
    Window,
    clamp_bounds,
    folded_norm,
    pad_amounts,
    per_axis,
    pooling_window,
    pools_everything,
    reduced_axes,
    swapped_channels,
)
from bittrue.ir.groups import TRANSPOSES
from bittrue.ir.layout import NHWC, plain
from bittrue.ir.values import AtenCall, Value
from bittrue.numerics.formats import Bounds

Translation = Callable[[Writer, AtenCall], Held]
_TRANSLATIONS: dict[str, Translation] = {}
_translates = partial(registering, _TRANSLATIONS)
_RENAMED = {"hardsigmoid": "hard-sigmoid", "silu": "swish", "amax": "max"}


def translate(e: Writer, call: AtenCall) -> Held:
    if call.op not in _TRANSLATIONS or not call.is_float:
        raise Unwritable(f"the operation {call.op}")
    return _TRANSLATIONS[call.op](e, call)


def combined(e: Writer, kind: str, *operands: Any) -> Held:
    """An elementwise operator. The operands are held tensors, the program's values, or numbers."""
    given = [
        x if isinstance(x, Held) else _operand(e, x) if isinstance(x, Value) else torch.as_tensor(x)
        for x in operands
    ]
    shape = tuple(torch.broadcast_shapes(*(x.shape for x in given)))
    whole = [x for x in given if isinstance(x, Held) and len(x.shape) == len(shape)]
    order = max(whole, key=lambda x: math.prod(x.shape)).order if whole else plain(len(shape))

    def aligned(x: Any) -> Held:
        sizes = (1,) * (len(shape) - len(x.shape)) + tuple(x.shape)
        if isinstance(x, Held):
            return e.arranged(x if sizes == x.shape else e.reshaped(x, sizes), order)
        return e.constant(x.reshape(sizes), order=order) if x.dim() else e.constant(x)

    return e.op(kind, list(map(aligned, given)), shape, order)


def _operand(e: Writer, value: Value) -> Any:
    return torch.as_tensor(value.data) if value.is_constant else e.read(value)


def clamped(e: Writer, x: Held, bounds: Bounds) -> Held:
    low, high = bounds
    if low == 0 and high in (6, math.inf):
        return e.op("relu6" if high == 6 else "relu", [x])
    x = x if low == -math.inf else combined(e, "max", x, low)
    return x if high == math.inf else combined(e, "min", x, high)


@_translates("relu relu6 hardtanh clamp clamp_min clamp_max")
def _clamp(e: Writer, call: AtenCall) -> Held:
    if len(call.inputs) > 1:
        raise Unwritable("a clamp whose limits are tensors")
    return clamped(e, e.read(call.first), clamp_bounds(call))


@_translates("sigmoid tanh exp neg hardsigmoid silu gelu")
def _function(e: Writer, call: AtenCall) -> Held:
    if call.args.get("approximate", "none") != "none":
        raise Unwritable("the tanh form of GELU")
    return e.op(_RENAMED.get(call.op, call.op), [e.read(call.first)])


@_translates("hardswish")
def _hardswish(e: Writer, call: AtenCall) -> Held:
    x = e.read(call.first)
    return e.op("mul", [e.op("hard-sigmoid", [x]), x])


@_translates("leaky_relu")
def _leaky_relu(e: Writer, call: AtenCall) -> Held:
    slope = float(call.known("negative_slope"))
    return e.op("leaky-relu", [e.read(call.first)], attributes={"alpha": slope})


@_translates("prelu")
def _prelu(e: Writer, call: AtenCall) -> Held:
    x, slopes = e.read(call.first), call.known("weight").view(-1, *[1] * (call.rank - 2))
    below = combined(e, "mul", combined(e, "min", x, 0.0), slopes)
    return combined(e, "add", e.op("relu", [x]), below)


@_translates("add sub rsub mul div true_divide maximum minimum")
def _arithmetic(e: Writer, call: AtenCall) -> Held:
    if call.args.get("rounding_mode"):
        raise Unwritable("a division that rounds")
    a, b = (call.args["other"], call.first) if call.op == "rsub" else list(call.args.values())[:2]
    if (alpha := call.args.get("alpha", 1)) != 1:
        b = combined(e, "mul", b, alpha) if isinstance(b, Value) else b * alpha
    return combined(e, {"rsub": "sub", "true_divide": "div"}.get(call.op, call.op[:3]), a, b)


@_translates("softmax")
def _softmax(e: Writer, call: AtenCall) -> Held:
    x = e.read(call.first)
    return e.op("softmax", [x], attributes={"axis": x.axis(call.args["dim"])})


@_translates("conv1d conv2d conv_transpose1d conv_transpose2d")
def _convolution(e: Writer, call: AtenCall) -> Held:
    weight, transposed = call.known("weight"), "transpose" in call.op
    if call.rank != weight.dim():
        raise Unwritable("a convolution with no batch axis")
    geometry = Convolution.of(call, weight.shape[2:])
    weight = swapped_channels(weight, geometry.groups) if transposed else weight
    given = layers.Parameters(weight, call.known("bias"))
    return layers.convolution(e, e.read(call.first), given, geometry, call.example, transposed)


@_translates("linear")
def _linear(e: Writer, call: AtenCall) -> Held:
    given = layers.Parameters(call.known("weight"), call.known("bias"))
    if given.weight.dim() != 2:
        raise Unwritable("a linear layer whose weight is no matrix")
    return layers.linear(e, e.read(call.first), given)


@_translates("matmul mm bmm")
def _matmul(e: Writer, call: AtenCall) -> Held:
    if min(x.rank for x in call.args.values()) < 2:
        raise Unwritable("a product with a vector")
    factors = [e.read(x, plain(x.rank)) for x in call.args.values()]
    attributes = {"transpose_a": False, "transpose_b": False}
    return e.op("matmul", factors, call.example, plain(call.rank), attributes=attributes)


@_translates("batch_norm")
def _batch_norm(e: Writer, call: AtenCall) -> Held:
    if call.args["training"]:
        raise Unwritable("a batch norm that has no running statistics")
    return layers.scale(e, e.read(call.first), layers.Parameters(*folded_norm(call)))


def pooled(e: Writer, kind: str, x: Held, window: Window, shape: tuple[int, ...]) -> Held:
    """`shape` is the result's, as an image."""
    if window.outer:
        count = len(window.kernel)
        amounts = zip(window.outer[:count], window.outer[count:], strict=True)
        x = _padded(e, x, [(0, 0), (0, 0), *amounts], "CONSTANT", 0.0)
    x = layers.as_image(e, x)
    attributes = {
        "kernel": layers.width_first(window.kernel),
        "stride": layers.width_first(window.strides),
        "pad": layers.sides(window.before, window.after),
        "pad_mode": "FLOOR",
        "global": list(x.shape[-len(window.kernel) :]) == window.kernel and not window.has_padding,
    }
    attributes |= {"count_include_pad": window.is_even} if kind == "avgpool2d" else {}
    return e.op(kind, [x], shape, name=e.scope, attributes=attributes)


@_translates("max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d")
def _pool(e: Writer, call: AtenCall) -> Held:
    window, x, is_maximum = pooling_window(call, call.first), e.read(call.first), "max" in call.op
    if pools_everything(call, call.first) and call.rank == int(call.op[-2]) + 2:
        sizes, zeros = list(x.shape[2:]), [0] * (call.rank - 2)
        window = Window(sizes, sizes, zeros, zeros, False)
    dilated = max(per_axis(call.args.get("dilation", 1), 1)) > 1
    if window is None or dilated or (is_maximum and window.outer):
        raise Unwritable("a pool with dilation, uneven windows, a divisor or no batch axis")
    y = pooled(e, f"{'max' if is_maximum else 'avg'}pool2d", x, window, layers.planar(call.example))
    return y if call.rank == 4 else e.reshaped(y, call.example)


@_translates("mean sum amax")
def _reduction(e: Writer, call: AtenCall) -> Held:
    x, axes = e.read(call.first), reduced_axes(call, call.first)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    attributes = {"axis": sorted(map(x.axis, axes)) or [0], "keep_dims": True}
    y = e.op(f"reduction_{_RENAMED.get(call.op, call.op)}", [x], shape, attributes=attributes)
    return e.reshaped(y, call.example)


@_translates("reshape flatten unflatten squeeze unsqueeze")
def _reshape(e: Writer, call: AtenCall) -> Held:
    return layers.flattened(e, e.read(call.first), call.example)


@_translates(TRANSPOSES)
def _transpose(e: Writer, call: AtenCall) -> Held:
    x = e.read(call.first)
    return replace(x, shape=call.example, order=x.order_after(call), image=None)


def _sliced(e: Writer, x: Held, kept: dict[int, range]) -> Held:
    spans = [kept.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    stored = x.by_stored_axis(spans)
    attributes = {
        "begin": [span.start for span in stored],
        "end": [span.stop for span in stored],
        "strides": [span.step for span in stored],
    }
    y = e.op("strided_slice", [x], list(map(len, spans)), attributes=attributes)
    return e.fix(y, x.position)


@_translates("slice select narrow")
def _slice(e: Writer, call: AtenCall) -> Held:
    x, axis = e.read(call.first), call.args["dim"] % call.first.rank
    indices = range(x.shape[axis])
    if call.op == "slice":
        kept = indices[slice(*(call.known(key) for key in ("start", "end", "step")))]
        return _sliced(e, x, {axis: kept})
    start = indices[int(call.known("index" if call.op == "select" else "start"))]
    kept = range(start, start + call.args.get("length", 1))
    return e.reshaped(_sliced(e, x, {axis: kept}), call.example)


def _padded(e: Writer, x: Held, amounts: list[tuple[int, int]], mode: str, value: float) -> Held:
    shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
    paddings = [amount for pair in x.by_stored_axis(amounts) for amount in pair]
    attributes = {"paddings": paddings, "mode": mode, "constant_values": [value] * len(paddings)}
    return e.fix(e.op("pad", [x], shape, attributes=attributes), None if value else x.position)


@_translates("pad constant_pad_nd")
def _pad(e: Writer, call: AtenCall) -> Held:
    flat, mode = call.args["pad"], call.args.get("mode", "constant")
    if mode == "circular" or (mode == "replicate" and max(flat) > 1):
        raise Unwritable(f"{mode} padding of {max(flat)}")
    pairs = pad_amounts(call)
    mode, value = mode.replace("replicate", "symmetric").upper(), call.known("value") or 0
    x = _padded(
        e, e.read(call.first), [(max(a, 0), max(b, 0)) for a, b in pairs], mode, value * 1.0
    )
    cut = {i: range(max(-a, 0), x.shape[i] + min(b, 0)) for i, (a, b) in enumerate(pairs)}
    return _sliced(e, x, cut) if min(flat) < 0 else x


@_translates("cat")
def _concat(e: Writer, call: AtenCall) -> Held:
    given = [x for x in call.first if 0 not in x.example]
    held = [e.read(x) for x in given if not x.is_constant]
    order = NHWC if any(x.order == NHWC for x in held) else held[0].order
    parts = [e.read(x, order) for x in given]
    if len(parts) == 1:
        return parts[0]
    attributes = {"axis": parts[0].axis(call.args["dim"])}
    return e.op("concat", parts, call.example, name=e.scope, attributes=attributes)


@_translates("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(e: Writer, call: AtenCall) -> Held:
    if call.rank != 4:
        raise Unwritable(f"a {call.op} of {call.rank} axes")
    attributes = {"scale": list(call.args.values())[1], "upscale": call.op == "pixel_shuffle"}
    return e.op("pixel-shuffle", [e.read(call.first, NHWC)], call.example, attributes=attributes)


@_translates("upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d")
def _resize(e: Writer, call: AtenCall) -> Held:
    x, smooth = e.read(call.first, NHWC), "linear" in call.op
    factors = [new / old for old, new in zip(x.shape[2:], call.example[2:], strict=True)]
    whole = all(factor.is_integer() for factor in factors)
    if list(call.args.get("scale_factors") or factors) != factors or (
        "exact" in call.op and not whole
    ):
        raise Unwritable("this resize, whose factor is no whole number")
    corners = bool(call.args.get("align_corners"))
    attributes = {
        "mode": "BILINEAR" if smooth else "NEAREST",
        "align_corners": corners,
        "half_pixel_centers": smooth and not corners,
    } | ({"scale": factors[::-1]} if whole else {})
    size = None if whole else e.constant(call.example[2:], whole=True)
    return e.op("resize", [x], call.example, arguments={"size": size}, attributes=attributes)
