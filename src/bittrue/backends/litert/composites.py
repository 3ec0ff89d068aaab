"""Float operations that take several of LiteRT's operators."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from bittrue.backends.litert.aten import along_last, combined, product, reduced, translates
from bittrue.backends.litert.flatbuffer import schema
from bittrue.backends.litert.logic import selected
from bittrue.backends.litert.moves import padded
from bittrue.backends.litert.writer import Held, Writer
from bittrue.errors import Unwritable
from bittrue.ir.composites import RSQRT, SOFTMAX
from bittrue.ir.geometry import Convolution, epsilon, reduced_axes
from bittrue.ir.values import AtenCall

_FAR = 1e30  # in place of a mask's infinity, which a product with zero would turn into NaN


@translates("reciprocal")
def _reciprocal(e: Writer, call: AtenCall) -> Held:
    return combined(e, "DIV", 1.0, call.first)


@translates("hardsigmoid")
def _hardsigmoid(e: Writer, call: AtenCall) -> Held:
    return combined(e, "DIV", e.op("RELU6", [combined(e, "ADD", call.first, 3.0)]), 6.0)


@translates("leaky_relu prelu")
def _leaky_relu(e: Writer, call: AtenCall) -> Held:
    slopes = torch.as_tensor(call.known("weight" if call.op == "prelu" else "negative_slope"))
    below = combined(e, "MINIMUM", call.first, 0.0)
    below = combined(e, "MUL", below, slopes.view(-1, *[1] * (call.rank - 2)))
    return combined(e, "ADD", e.op("RELU", [e.read(call.first)]), below)


@translates("softplus mish")
def _softplus(e: Writer, call: AtenCall) -> Held:
    x = combined(e, "MUL", call.first, beta := call.args.get("beta", 1))
    rest = e.op("LOG", [combined(e, "ADD", e.op("EXP", [e.op("NEG", [e.op("ABS", [x])])]), 1.0)])
    y = combined(e, "ADD", e.op("RELU", [x]), rest)
    if call.op == "mish":
        return combined(e, "MUL", x, e.op("TANH", [y]))
    return combined(e, "DIV", y, beta)


def _normalized(e: Writer, x: Held, axes: Sequence[int], eps: float, centres: bool = True) -> Held:
    x = combined(e, "SUB", x, reduced(e, "MEAN", x, axes, None)) if centres else x
    variance = reduced(e, "MEAN", e.op("SQUARE", [x]), axes, None)
    return combined(e, "MUL", x, e.op("RSQRT", [combined(e, "ADD", variance, eps)]))


def _affine(e: Writer, x: Held, call: AtenCall, trailing: int = 0) -> Held:
    for kind, key in (("MUL", "weight"), ("ADD", "bias")):
        if call.args.get(key) is not None:
            x = combined(e, kind, x, call.known(key)[(..., *[None] * trailing)])
    return x


@translates("layer_norm rms_norm")
def _layer_norm(e: Writer, call: AtenCall) -> Held:
    axes = range(call.rank - len(call.args["normalized_shape"]), call.rank)
    y = _normalized(e, e.read(call.first), axes, epsilon(call), call.op != "rms_norm")
    return _affine(e, y, call)


@translates("group_norm instance_norm")
def _group_norm(e: Writer, call: AtenCall) -> Held:
    if not call.args.get("use_input_stats", True):
        raise Unwritable("an instance norm with running statistics")
    (batch, channels, *sizes), x = call.example, e.read(call.first)
    groups = call.args.get("num_groups", channels)
    x = e.reshaped(x, (batch, groups, channels // groups, math.prod(sizes)))
    x = e.reshaped(_normalized(e, x, (2, 3), call.args["eps"]), call.example)
    return _affine(e, x, call, len(sizes))


@translates("masked_fill")
def _masked_fill(e: Writer, call: AtenCall) -> Held:
    mask, value = call.known("mask"), max(min(float(call.known("value")), _FAR), -_FAR)
    return combined(e, "ADD", combined(e, "MUL", call.first, ~mask), mask * value)


@translates(SOFTMAX)
def _masked_softmax(e: Writer, call: AtenCall) -> Held:
    x, axis, keep, bias = call.args.values()
    x = along_last(e, e.read(x) if bias is None else combined(e, "ADD", x, bias), axis)
    if keep is None:
        return e.op("SOFTMAX", [x], beta=1.0)
    return selected(e, keep, e.op("SOFTMAX", [selected(e, keep, x, -_FAR)], beta=1.0), 0)


@translates(RSQRT)
def _inverse_root(e: Writer, call: AtenCall) -> Held:
    squares = e.op("RELU", [e.read(call.first)])
    return e.op("RSQRT", [combined(e, "ADD", squares, call.args["eps"])])


@translates("scaled_dot_product_attention")
def _attention(e: Writer, call: AtenCall) -> Held:
    query, key, value = (e.read(call.args[name]) for name in ("query", "key", "value"))
    if call.args["dropout_p"] or query.shape[:-2] != key.shape[:-2]:
        raise Unwritable("attention with dropout or grouped queries")
    swapped = [*range(len(key.shape) - 2), len(key.shape) - 1, len(key.shape) - 2]
    order, shape = (
        tuple(items[a] for a in axes)
        for items, axes in ((swapped, key.order), (key.shape, swapped))
    )
    scores = product(e, query, replace(key, shape=shape, order=order, source=None), None)
    scores = combined(e, "MUL", scores, call.args["scale"] or query.shape[-1] ** -0.5)
    mask = call.args["attn_mask"]
    if call.args["is_causal"]:
        mask = torch.full(scores.shape[-2:], -_FAR).triu(1)
    elif mask is not None and not mask.is_float:
        mask = ~call.known("attn_mask") * -_FAR
    scores = scores if mask is None else combined(e, "ADD", scores, mask)
    return product(e, e.op("SOFTMAX", [along_last(e, scores, -1)], beta=1.0), value, None)


@translates("argmax argmin")
def _place_of_extreme(e: Writer, call: AtenCall) -> Held:
    x, axis = e.read(call.first), (call.args["dim"] or 0) % max(call.first.rank, 1)
    x = e.reshaped(x, (math.prod(x.shape),)) if call.args["dim"] is None else x
    is_micro, maker = e.target.abilities.integers_only, x.tensor.maker
    if is_micro and maker and maker.kind == "DEQUANTIZE" and maker.inputs[0].type == "INT8":
        x = replace(x, tensor=maker.inputs[0])  # codes have the order of their values
    shape = [size for a, size in enumerate(x.shape) if a != axis]
    order = tuple(a - (a > axis) for a in x.order if a != axis)
    kind, whole = call.op.replace("arg", "arg_").upper(), "INT32" if is_micro else "INT64"
    options = {"outputType": getattr(schema.TensorType, whole)}
    y = e.op(kind, [x, e.numbers([x.axis(axis)])], shape, order, None, **options)
    y.tensor.type = "INT64"  # a microcontroller's are shortened at the end
    return y


@translates("linalg_vector_norm")
def _length(e: Writer, call: AtenCall) -> Held:
    if (power := call.args["ord"]) not in (1, 2):
        raise Unwritable(f"a norm of the order {power}")
    terms = e.op("SQUARE" if power == 2 else "ABS", [e.read(call.first)])
    total = reduced(e, "SUM", terms, reduced_axes(call, call.first), None)
    return e.op("SQRT", [total]) if power == 2 else total


@translates("upsample_bicubic2d")
def _bicubic(e: Writer, call: AtenCall) -> Held:
    """A matrix of shares for each axis, which is what the call makes of single pixels."""
    x, factors = e.read(call.first), call.args.get("scale_factors")

    def shares(axis: int) -> torch.Tensor:
        pixels = torch.eye(x.shape[axis])[None, :, :, None]
        size = (
            {"scale_factor": (factors[axis - 2], 1)}
            if factors
            else {"size": (call.example[axis], 1)}
        )
        options: Any = {"mode": "bicubic", "align_corners": call.args["align_corners"], **size}
        return torch.nn.functional.interpolate(pixels, **options)[0, :, :, 0]

    return product(e, product(e, e.constant(shares(2).T), x, None), e.constant(shares(3)), None)


@translates("conv3d")
def _volume_convolution(e: Writer, call: AtenCall) -> Held:
    weight, bias, order = call.known("weight"), call.known("bias"), (0, 2, 3, 4, 1)
    found = Convolution.of(call, weight.shape[2:])
    if found.groups > 1 or call.rank != 5:
        raise Unwritable("a conv3d with groups, or with no batch axis")
    amounts = [(0, 0), (0, 0), *zip(found.before, found.after, strict=True)]
    inputs = [padded(e, e.read(call.first, order), amounts, 0), e.constant(weight, (2, 3, 4, 1, 0))]
    options: dict[str, Any] = {"padding": schema.Padding.VALID}
    for axis, stride, dilation in zip("DHW", found.strides, found.dilations, strict=True):
        options |= {f"stride{axis}": stride, f"dilation{axis}Factor": dilation}
    inputs.append(e.constant(torch.zeros(len(weight)) if bias is None else bias))
    return e.op("CONV_3D", inputs, call.example, **options)
