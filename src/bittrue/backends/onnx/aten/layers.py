"""Convolutions, products, normalization and attention."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer
from bittrue.ir.composites import HELD, RSQRT, SOFTMAX
from bittrue.ir.geometry import Convolution
from bittrue.ir.values import AtenCall


def conv_options(geometry: Convolution) -> dict[str, Any]:
    steps = {"strides": geometry.strides, "dilations": geometry.dilations}
    return steps | {"pads": geometry.before + geometry.after, "group": geometry.groups}


def transposed_ending(geometry: Convolution) -> tuple[list[int], dict[str, Any]]:
    """Taps of zero to append, and options with an output padding below the stride.

    PyTorch lets the output padding reach the dilation, which ONNX Runtime refuses.
    """
    extra, options = geometry.output_padding, conv_options(geometry)
    if (np.array(extra) < geometry.strides).all():
        return [0] * len(extra), options | {"output_padding": extra}
    taps = np.ceil(np.divide(extra, geometry.dilations)).astype(int)
    pads = geometry.before + (taps * geometry.dilations + geometry.after - extra).tolist()
    return taps.tolist(), options | {"pads": pads, "output_padding": [0] * len(extra)}


def _operands(e: Writer, call: AtenCall) -> list[ir.Value]:
    return [e.read(call.args[key]) for key in ("input", "weight", "bias") if call.args[key]]


@translates("conv1d conv2d conv3d")
def _conv(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.rank != (weight := call.args["weight"]).rank:
        return None
    options = conv_options(Convolution.of(call, weight.example[2:]))
    return e.op("Conv", *_operands(e, call), main=True, **options)


@translates("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(e: Writer, call: AtenCall) -> ir.Value:
    weight, (x, *parameters) = call.args["weight"], _operands(e, call)
    taps, options = transposed_ending(Convolution.of(call, weight.example[2:]))
    if any(taps):
        parameters[0] = e.op("Pad", parameters[0], e.ints([0] * (weight.rank + 2) + taps))
    alone = call.rank < weight.rank  # it has no batch axis
    x = e.op("Unsqueeze", x, e.ints([0])) if alone else x
    y = e.op("ConvTranspose", x, *parameters, main=True, **options)
    return e.op("Squeeze", y, e.ints([0])) if alone else y


@translates("linear")
def _linear(e: Writer, call: AtenCall) -> ir.Value:
    x, weight, bias = call.args.values()
    if call.rank == 2 and weight.rank == 2:
        return e.op("Gemm", *(e.read(v) for v in (x, weight, bias) if v), transB=1, main=True)
    product = e.op("MatMul", e.read(x), e.op("Transpose", e.read(weight)), main=True)
    return e.op("Add", product, e.read(bias)) if bias else product


@translates("embedding")
def _embedding(e: Writer, call: AtenCall) -> ir.Value:
    return e.op("Gather", e.read(call.args["weight"]), e.read(call.args["indices"]), main=True)


@translates("matmul mm bmm")
def _matmul(e: Writer, call: AtenCall) -> ir.Value:
    return e.op("MatMul", *map(e.read, call.args.values()), main=True)


def _parameter(e: Writer, call: AtenCall, key: str, shape: Any) -> ir.Value:
    if call.args.get(key) is not None:
        return e.read(call.args[key])
    return e.constant(np.full(shape, key == "weight"), np.float32)


def _scaled(e: Writer, call: AtenCall, y: ir.Value) -> ir.Value:
    for kind, key in (("Mul", "weight"), ("Add", "bias")):
        if call.args[key] is not None:
            column = e.ints([-1] + [1] * (call.rank - 2))
            y = e.op(kind, y, e.op("Reshape", e.read(call.args[key]), column))
    return y


@translates("batch_norm", inert=True)
def _batch_norm(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.args["training"]:  # PyTorch's exporter would use the running statistics
        x, axes = e.read(call.first), e.ints([0, *range(2, call.rank)])
        x = e.op("Sub", x, e.op("ReduceMean", x, axes))
        variance = e.op("ReduceMean", e.op("Mul", x, x), axes)
        spread = e.op("Add", variance, e.constant(call.args["eps"], np.float32))
        return _scaled(e, call, e.op("Div", x, e.op("Sqrt", spread), main=True))
    keys = "weight", "bias", "running_mean", "running_var"
    parameters = [_parameter(e, call, key, call.example[1]) for key in keys]
    return e.op(
        "BatchNormalization",
        e.read(call.first),
        *parameters,
        epsilon=call.args["eps"],
        main=True,
    )


@translates("layer_norm rms_norm", inert=True)
def _layer_norm(e: Writer, call: AtenCall) -> ir.Value | None:
    shape = call.sizes[-len(call.args["normalized_shape"]) :]
    if call.op == "rms_norm" or any(isinstance(size, str) for size in shape):
        return None
    parameters = [_parameter(e, call, key, shape) for key in ("weight", "bias")]
    return e.op(
        "LayerNormalization",
        e.read(call.first),
        *parameters,
        axis=-len(shape),
        epsilon=call.args["eps"],
        main=True,
    )


@translates("group_norm instance_norm", inert=True)
def _group_norm(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.op != "group_norm" or not e.standard:
        return None
    # GroupNormalization is newer than the opset of some compilers.
    groups, x = call.args["num_groups"], e.read(call.first)
    grouped = e.op("Reshape", x, e.ints([0, groups, -1]))
    neutral = (e.constant(np.full(groups, value), np.float32) for value in (1, 0))
    y = e.op("InstanceNormalization", grouped, *neutral, epsilon=call.args["eps"], main=True)
    return _scaled(e, call, e.reshape_like(y, call))


@translates("softmax _softmax _safe_softmax log_softmax _log_softmax")
def _softmax(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.op == "_safe_softmax" or not call.rank:
        return None
    kind = "LogSoftmax" if "log" in call.op else "Softmax"
    return e.op(kind, e.read(call.first, call.dtype), axis=call.args["dim"], main=True)


@translates(SOFTMAX)
def _masked_softmax(e: Writer, call: AtenCall) -> ir.Value:
    x, axis, keep, bias = call.args.values()
    scores, zero = e.read(x), e.constant(0, np.float32)
    scores = scores if bias is None else e.op("Add", scores, e.read(bias))
    if keep is not None:
        scores = e.op("Where", e.read(keep), scores, e.constant(-np.inf, np.float32))
    shares = e.op("Softmax", scores, axis=axis, main=True)
    masked = keep is not None or bias is not None
    return e.op("Where", e.op("IsNaN", shares), zero, shares) if masked else shares


@translates(HELD, inert=True)
def _held(e: Writer, call: AtenCall) -> ir.Value:
    return e.op("Identity", e.read(call.first))


@translates(RSQRT, inert=True)
def _inverse_root(e: Writer, call: AtenCall) -> ir.Value:
    squares = e.op("Add", e.op("Relu", e.read(call.first)), e.read(call.args["eps"], torch.float32))
    return e.op("Reciprocal", e.op("Sqrt", squares), main=True)


@translates("scaled_dot_product_attention")
def _attention(e: Writer, call: AtenCall) -> ir.Value | None:
    args, mask = call.args, call.args["attn_mask"]
    varies = args["scale"] is None and isinstance(args["query"].sizes[-1], str)
    if args["is_causal"] or args["enable_gqa"] or args["dropout_p"] or varies:
        return None
    order = [*range(call.rank - 2), call.rank - 1, call.rank - 2]
    scale = args["query"].example[-1] ** -0.5 if args["scale"] is None else args["scale"]
    scores = e.op(
        "MatMul", e.read(args["query"]), e.op("Transpose", e.read(args["key"]), perm=order)
    )
    scores = e.op("Mul", scores, e.read(scale, torch.float32))
    if mask is not None and mask.dtype == torch.bool:
        scores = e.op("Where", e.read(mask), scores, e.constant(-np.inf, np.float32))
    elif mask is not None:
        scores = e.op("Add", scores, e.read(mask))
    weights = e.op("Softmax", scores, axis=-1)
    if mask is not None:  # PyTorch gives zeros for a row that is masked throughout
        weights = e.op("Where", e.op("IsNaN", weights), e.constant(0, np.float32), weights)
    return e.op("MatMul", weights, e.read(args["value"]), main=True)
