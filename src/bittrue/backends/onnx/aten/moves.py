"""Operations that only rearrange values, and so work on codes as they do on floats."""

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer
from bittrue.ir.groups import TRANSPOSES
from bittrue.ir.values import END, AtenCall, Value


@translates("reshape flatten unflatten squeeze unsqueeze")
def _reshape(e: Writer, call: AtenCall) -> ir.Value | None:
    x, dynamic = e.read(call.first), sum(isinstance(size, str) for size in call.sizes)
    if call.op == "unsqueeze" and (dynamic or not e.standard):
        return e.op("Unsqueeze", x, e.ints([call.args["dim"]]), main=True)
    if dynamic > 1 and call.op == "reshape":
        sizes = e.sizes_once(call, lambda: e.ints(call.args["shape"]))
        return e.op("Reshape", x, sizes, main=True)
    return None if dynamic > 1 and call.op == "unflatten" else e.reshape_like(x, call)


@translates(TRANSPOSES)
def _transpose(e: Writer, call: AtenCall) -> ir.Value:
    probe = torch.empty(tuple(range(2, call.rank + 2)), device="meta")
    order = [size - 2 for size in call.of(probe).shape]
    return e.op("Transpose", e.read(call.first), perm=order or None, main=True)


@translates("slice")
def _slice(e: Writer, call: AtenCall) -> ir.Value:
    x, dim, start, end, step = call.args.values()
    limits = start or 0, END if end is None else end, dim, step
    return e.op("Slice", e.read(x), *(e.ints([value]) for value in limits), main=True)


@translates("select")
def _select(e: Writer, call: AtenCall) -> ir.Value:
    x, dim, index = call.args.values()
    return e.op("Gather", e.read(x), e.read(index, torch.int64), axis=dim, main=True)


@translates("expand broadcast_to")
def _expand(e: Writer, call: AtenCall) -> ir.Value:
    sizes = [1 if size == -1 else size for size in call.args["size"]]
    return e.op("Expand", e.read(call.first), e.ints(sizes), main=True)


@translates("roll")
def _roll(e: Writer, call: AtenCall) -> ir.Value | None:
    dims, shifts = call.args["dims"], call.args["shifts"]
    if not dims or len(call.inputs) > 1 or any(isinstance(call.sizes[d], str) for d in dims):
        return None
    x = e.read(call.first)
    for dim, shift in zip(dims, shifts, strict=True):
        order = np.roll(np.arange(call.example[dim]), shift)
        x = e.op("Gather", x, e.constant(order, np.int64), axis=dim)
    return x


@translates("slice_scatter select_scatter")
def _slice_write(e: Writer, call: AtenCall) -> ir.Value | None:
    args, dim = call.args, call.args["dim"] % call.rank
    if len(call.inputs) > 2 or isinstance(call.sizes[dim], str):
        return None
    order, new = np.arange(call.example[dim]), e.read(args["src"], call.dtype)
    if call.op == "select_scatter":
        order[args["index"]] = len(order)
        new = e.op("Unsqueeze", new, e.ints([dim]))
    else:
        written = order[args["start"] : args["end"] : args["step"]]
        written[:] = len(order) + np.arange(len(written))
    both = e.op("Concat", e.read(call.first), new, axis=dim)
    return e.op("Gather", both, e.constant(order, np.int64), axis=dim, main=True)


@translates("pixel_shuffle")
def _pixel_shuffle(e: Writer, call: AtenCall) -> ir.Value | None:
    if call.rank != 4:
        return None
    factor = call.args["upscale_factor"]
    return e.op("DepthToSpace", e.read(call.first), blocksize=factor, mode="CRD", main=True)


@translates("channel_shuffle")
def _channel_shuffle(e: Writer, call: AtenCall) -> ir.Value:
    order = np.arange(call.example[1]).reshape(call.args["groups"], -1).T.flatten()
    return e.op("Gather", e.read(call.first), e.constant(order, np.int64), axis=1, main=True)


@translates("pad constant_pad_nd")
def _pad(e: Writer, call: AtenCall) -> ir.Value:
    amounts = [*call.args["pad"], *[0] * (2 * call.rank - len(call.args["pad"]))]
    pads = e.ints(amounts[-2::-2] + amounts[::-2])
    mode = call.args.get("mode", "constant")
    if mode != "constant":
        mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
        if mode == "wrap" or all(isinstance(n, int) and n >= 0 for n in amounts):
            return e.op("Pad", e.read(call.first), pads, mode=mode, main=True)
        # In these modes PyTorch pads before it crops, and ONNX after.
        added, cut = (e.op(kind, pads, e.ints([0])) for kind in ("Max", "Min"))
        return e.op("Pad", e.op("Pad", e.read(call.first), added, mode=mode, main=True), cut)
    value = call.args["value"] or 0
    if e.on_codes:
        value = call.first.grid.zero_point
    dtype = e.type_of(call.first)
    fill = e.read(value, call.dtype) if isinstance(value, Value) else e.constant(value, dtype)
    return e.op("Pad", e.read(call.first), pads, fill, main=True)


@translates("cat")
def _concat(e: Writer, call: AtenCall) -> ir.Value:
    parts = [e.read(ref, call.dtype) for ref in call.first]
    return e.op("Concat", *parts, axis=call.args["dim"] % call.rank, main=True)
