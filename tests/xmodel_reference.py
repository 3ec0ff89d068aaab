"""An xmodel, decoded from its bytes and computed in integers. It shares no code with bittrue.

The operators follow their definitions in AMD's XIR, and a `fix` gives exact codes.
"""

import struct
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view


def varint(data, at):
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value - (value >> 63 << 64), at


def fields(data):
    found, at = defaultdict(list), 0
    while at < len(data):
        tag, at = varint(data, at)
        value, at = (4, at) if tag & 7 == 5 else varint(data, at)
        if tag & 7:
            value, at = data[at : at + value], at + value
        found[tag >> 3].append(value)
    return found


def integers(data):
    found, at = [], 0
    while at < len(data):
        value, at = varint(data, at)
        found.append(value)
    return found


def attribute(data):
    ((number, (value,)),) = fields(data).items()
    if number in (4, 5, 9, 11):
        return (
            struct.unpack("f", value)[0]
            if number == 9
            else value.decode()
            if number == 11
            else value
        )
    (inner,) = fields(value)[1]
    return inner if number == 12 else integers(inner) if number == 14 else np.frombuffer(inner, "f")


@dataclass
class Op:
    name: str
    kind: str
    attributes: dict
    arguments: dict
    shape: list


def load(path):
    return [
        Op(
            op[1][0].decode(),
            op[2][0].decode(),
            {e[1][0].decode(): attribute(e[2][0]) for e in map(fields, op[3])},
            {a[1][0].decode(): [name.decode() for name in a[2]] for a in map(fields, op[4])},
            integers(fields(op[5][0])[2][0]),
        )
        for op in map(fields, fields(Path(path).read_bytes())[5])
    ]


@dataclass
class Exact:
    """`codes * unit`."""

    codes: np.ndarray
    unit: Fraction

    def map(self, function, factor=1):
        return Exact(function(self.codes), self.unit * factor)


def real(x):
    return (x.codes * float(x.unit)).astype(np.float32) if isinstance(x, Exact) else x


def aligned(*values):
    unit = min(x.unit for x in values)
    assert all((x.unit / unit).denominator == 1 for x in values)
    return [x.codes * int(x.unit / unit) for x in values], unit


def biased(y, bias):
    codes, unit = aligned(y, *bias)
    return Exact(sum(codes), unit)


def windows(x, a, pads, strides, fill=0):
    """(batch, row, column, channel, kernel row, kernel column). Attributes have the width first."""
    (dw, dh), (kw, kh) = a.get("dilation", (1, 1)), a["kernel"]
    x = np.pad(x, [(0, 0), pads[2:], pads[:2], (0, 0)], constant_values=fill)
    view = sliding_window_view(x, (dh * (kh - 1) + 1, dw * (kw - 1) + 1), (1, 2))
    return view[:, :: strides[1], :: strides[0], :, ::dh, ::dw]


def convolve(kind, x, w, a):
    pads, strides = a["pad"], a["stride"]
    if "transposed" in kind:
        n, rows, columns, c = x.shape
        spread = np.zeros((n, (rows - 1) * strides[1] + 1, (columns - 1) * strides[0] + 1, c), int)
        spread[:, :: strides[1], :: strides[0]] = x
        reach = [d * (k - 1) for d, k in zip(a["dilation"], a["kernel"], strict=True)]
        x, pads, strides = spread, [reach[i // 2] - pad for i, pad in enumerate(pads)], (1, 1)
    view = windows(x, a, pads, strides)
    if "depthwise" in kind:
        return np.einsum("nhwcij,ijc->nhwc", view, w[0])
    sums = np.tensordot(view.astype(float), w.astype(float), ((3, 4, 5), (3, 1, 2)))
    return sums.astype(np.int64)  # float64 holds them exactly, and is far quicker


def upsampled(codes, factor, axis, smooth):
    """Half-pixel interpolation comes out times 2 * factor."""
    index, last = np.arange(factor * codes.shape[axis]), codes.shape[axis] - 1
    if not smooth:
        return codes.take(index // factor, axis)
    low, share = np.divmod(2 * index + 1 - factor, 2 * factor)
    share = share.reshape(-1, *[1] * (3 - axis))
    near, far = (codes.take(np.clip(i, 0, last), axis) for i in (low, low + 1))
    return near * (2 * factor - share) + far * share


def moved(kind, x, a):
    match kind:
        case "reshape":
            return x.reshape(a["shape"])
        case "transpose":
            return x.transpose(a["order"])
        case "strided_slice":
            return x[tuple(map(slice, a["begin"], a["end"], a["strides"]))]
        case "pad":
            assert a["mode"] == "CONSTANT" and not a["constant_values"].any()
            return np.pad(x, np.reshape(a["paddings"], (-1, 2)))
        case "pixel-shuffle":
            (n, rows, columns, _), r = x.shape, a["scale"]
            parts = x.reshape(n, rows, columns, -1, r, r).transpose(0, 1, 4, 2, 5, 3)
            return parts.reshape(n, rows * r, columns * r, -1)


def compute(kind, given, a):
    inputs = given.get("input", [None])
    x = inputs[0]
    match kind:
        case "const":
            return np.frombuffer(a["data"], np.float32).reshape(a["shape"])
        case "fix":
            assert (a["bit_width"], a["if_signed"], a["round_mode"]) == (8, 1, "DPU_ROUND")
            unit = Fraction(2) ** -a["fix_point"]
            if isinstance(x, Exact):
                ratio = x.unit / unit
                codes = (2 * x.codes * ratio.numerator + ratio.denominator) // (
                    2 * ratio.denominator
                )
            else:
                codes = np.floor(x.astype(float) / float(unit) + 0.5).astype(np.int64)
            return Exact(codes.clip(-128, 127), unit)
        case _ if kind.endswith("conv2d"):
            (w,) = given["weights"]
            y = Exact(convolve(kind, x.codes, w.codes, a), x.unit * w.unit)
            return biased(y, given.get("bias", []))
        case "matmul":
            assert a["transpose_b"] and not a["transpose_a"]
            y = Exact(x.codes @ inputs[1].codes.T, x.unit * inputs[1].unit)
            return biased(y, given.get("bias", []))
        case "scale":
            assert a["axis"] == x.codes.ndim - 1
            (gain,) = given["scale"]
            return biased(x.map(lambda k: k * gain.codes, gain.unit), given.get("bias", []))
        case "add":
            return biased(x, inputs[1:])
        case "mul" if isinstance(inputs[1], Exact):
            return x.map(lambda k: k * inputs[1].codes, inputs[1].unit)
        case "mul":
            return Exact(x.codes, x.unit * Fraction(inputs[1].item()))
        case "concat" if all(isinstance(part, Exact) for part in inputs):
            codes, unit = aligned(*inputs)
            return Exact(np.concatenate(codes, a["axis"]), unit)
        case "concat":
            return np.concatenate(list(map(real, inputs)), a["axis"])
        case "relu":
            return x.map(lambda k: k.clip(0))
        case "relu6" | "hard-sigmoid":
            (codes, three), unit = aligned(x, Exact(np.array(3), Fraction(1)))
            if kind == "relu6":
                return Exact(codes.clip(0, 2 * three), unit)
            return Exact((codes + three).clip(0, 2 * three), unit / 6)
        case "leaky-relu":
            top, bottom = Fraction(a["alpha"]).as_integer_ratio()
            return x.map(lambda k: k * np.where(k < 0, top, bottom), Fraction(1, bottom))
        case "maxpool2d":
            return x.map(lambda k: windows(k, a, a["pad"], a["stride"], -1000).max((4, 5)))
        case "avgpool2d":
            assert a["count_include_pad"]
            share = Fraction(1, a["kernel"][0] * a["kernel"][1])
            return x.map(lambda k: windows(k, a, a["pad"], a["stride"]).sum((4, 5)), share)
        case "resize":
            (across, down), smooth = map(int, a["scale"]), a["mode"] == "BILINEAR"
            assert a["half_pixel_centers"] == smooth and not a["align_corners"]
            codes = upsampled(upsampled(x.codes, down, 1, smooth), across, 2, smooth)
            return Exact(codes, x.unit / (4 * down * across if smooth else 1))
        case "sigmoid":  # on the board's CPU, in float
            return torch.from_numpy(real(x)).sigmoid().numpy()
    return x.map(lambda k: moved(kind, k, a)) if isinstance(x, Exact) else moved(kind, x, a)


def run(path, *inputs):
    """Every operator's result by name, and the real values of those that nothing reads."""
    ops, values, inputs = load(path), {}, list(inputs)
    for op in ops:
        given = {key: [values[name] for name in names] for key, names in op.arguments.items()}
        values[op.name] = (
            inputs.pop(0) if op.kind == "data" else compute(op.kind, given, op.attributes)
        )
        assert list(real(values[op.name]).shape) == op.shape, op.name
    read = {name for op in ops for names in op.arguments.values() for name in names}
    return values, [real(values[op.name]) for op in ops if op.name not in read]
