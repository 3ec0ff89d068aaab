"""A QDQ file computed in plain integers, with ties rounded up. It shares no code with bittrue."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view


@dataclass
class Real:
    """`top / bottom`, in Python's unbounded integers."""

    top: np.ndarray
    bottom: int
    codes: np.ndarray | None = None  # set if it comes straight from a DequantizeLinear
    scales: list | None = None

    def map(self, function):
        return Real(function(self.top), self.bottom)


def fractions(array):
    return [Fraction(float(value)) for value in np.ravel(array)]


def scaled(integers, scales, axis=0):
    bottom = math.lcm(*(s.denominator for s in scales))
    tops = np.array([int(s * bottom) for s in scales], object)
    shape = [-1] + [1] * (integers.ndim - axis - 1) if len(scales) > 1 else []
    return Real(integers.astype(object) * tops.reshape(shape), bottom)


def real(value):
    if isinstance(value, Real):
        return value
    parts = fractions(value)
    bottom = math.lcm(*(part.denominator for part in parts))
    return Real(np.array([int(p * bottom) for p in parts], object).reshape(value.shape), bottom)


def aligned(*values):
    values = list(map(real, values))
    bottom = math.lcm(*(value.bottom for value in values))
    return [value.top * (bottom // value.bottom) for value in values], bottom


def windows(x, a, fill=0):
    pads, strides = a.get("pads", [0] * 4), a.get("strides", [1, 1])
    x = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]], constant_values=fill)
    dilations = a.get("dilations", [1, 1])
    spans = [d * (k - 1) + 1 for d, k in zip(dilations, a["kernel_shape"], strict=True)]
    view = sliding_window_view(x, spans, (2, 3))
    return view[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


def convolve(x, w, a):
    groups, view = a.get("group", 1), windows(x, a)
    view = view.reshape(len(x), groups, -1, *view.shape[2:])
    sums = np.einsum("ngchwij,gocij->ngohw", view, w.reshape(groups, -1, *w.shape[1:]))
    return sums.reshape(len(x), len(w), *sums.shape[3:])


def convolve_transposed(x, w, a):
    (down, across), (top, left, bottom, right) = a["strides"], a["pads"]
    height, width = (x.shape[2] - 1) * down + 1, (x.shape[3] - 1) * across + 1
    y = np.zeros((len(x), w.shape[1], height + w.shape[2] - 1, width + w.shape[3] - 1), np.int64)
    for i, j in np.ndindex(w.shape[2:]):
        part = np.einsum("nchw,co->nohw", x, w[:, :, i, j])
        y[:, :, i : i + height : down, j : j + width : across] += part
    return y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]


def with_bias(sums, x, w, b):
    units = [x.scales[0] * scale for scale in w.scales]
    shift = round(b.scales[0] / units[0])  # 1 for a 32-bit bias
    return scaled(sums + b.codes.reshape(-1, *[1] * (sums.ndim - 2)) * shift, units, 1)


def doubled(top, axis):
    """Half-pixel linear interpolation, times four."""
    index, last = np.arange(2 * top.shape[axis]), top.shape[axis] - 1
    other = np.clip(index // 2 + 2 * (index % 2) - 1, 0, last)
    return 3 * top.take(index // 2, axis) + top.take(other, axis)


def compute(kind, inputs, a):
    x = inputs[0]
    match kind:
        case "QuantizeLinear":
            x, (scale,), zero = real(x), fractions(inputs[1]), inputs[2]
            top, bottom = x.top * scale.denominator, x.bottom * scale.numerator
            codes, limits = (2 * top + bottom) // (2 * bottom) + int(zero), np.iinfo(zero.dtype)
            return np.clip(codes, limits.min, limits.max).astype(zero.dtype)
        case "DequantizeLinear":
            codes, scales = x.astype(np.int64) - int(inputs[2].flat[0]), fractions(inputs[1])
            value = scaled(codes, scales, a.get("axis", 1))
            return Real(value.top, value.bottom, codes, scales)
        case "Conv":
            return with_bias(convolve(x.codes, inputs[1].codes, a), *inputs)
        case "ConvTranspose":
            return with_bias(convolve_transposed(x.codes, inputs[1].codes, a), *inputs)
        case "Gemm":
            return with_bias(x.codes @ inputs[1].codes.T, *inputs)
        case "Add":
            tops, bottom = aligned(*inputs)
            return Real(tops[0] + tops[1], bottom)
        case "Mul":
            return Real(x.top * real(inputs[1]).top, x.bottom * real(inputs[1]).bottom)
        case "Concat":
            tops, bottom = aligned(*inputs)
            return Real(np.concatenate(tops, a["axis"]), bottom)
        case "Relu":
            return x.map(lambda top: np.maximum(top, 0))
        case "Clip":
            tops, bottom = aligned(*inputs)
            return Real(np.minimum(np.maximum(tops[0], tops[1]), tops[2]), bottom)
        case "LeakyRelu":
            slope = Fraction(a["alpha"])
            top = np.where(x.top < 0, x.top * slope.numerator, x.top * slope.denominator)
            return Real(top, x.bottom * slope.denominator)
        case "HardSigmoid":
            return Real(np.clip(x.top + 3 * x.bottom, 0, 6 * x.bottom), 6 * x.bottom)
        case "HardSwish":
            return compute("Mul", [x, compute("HardSigmoid", [x], {})], {})
        case "MaxPool":
            return scaled(windows(x.codes, a, -1000).max((4, 5)), x.scales)
        case "AveragePool":
            counts = windows(np.ones_like(x.codes), a, a["count_include_pad"]).sum((4, 5))
            (count,) = np.unique(counts)  # all windows hold equally many values
            unit = x.scales[0] / int(count)
            return scaled(windows(x.codes, a).sum((4, 5)), [unit])
        case "GlobalAveragePool":
            unit = x.scales[0] / math.prod(x.codes.shape[2:])
            return scaled(x.codes.sum((2, 3), keepdims=True), [unit])
        case "Reshape":
            shape = [size or x.top.shape[axis] for axis, size in enumerate(inputs[1])]
            return x.map(lambda top: top.reshape(shape))
        case "Slice":
            start, end, axis, step = (int(value[0]) for value in inputs[1:])
            return x.map(lambda top: top.take(range(top.shape[axis])[start:end:step], axis))
        case "Pad":
            assert a.get("mode", b"constant") == b"constant" and not any(map(np.any, inputs[2:]))
            return scaled(np.pad(x.codes, inputs[1].reshape(2, -1).T), x.scales)
        case "Resize":
            assert inputs[2].tolist() == [1, 1, 2, 2]
            if a.get("mode") == b"linear":
                return Real(doubled(doubled(x.top, 2), 3), 16 * x.bottom)
            return x.map(lambda top: top.repeat(2, 2).repeat(2, 3))
    raise NotImplementedError(kind)


def attributes(node):
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def run(path, x):
    """Every tensor of the file by name, with the graph's outputs as float32."""
    graph = onnx.load(path).graph
    values = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    values[graph.input[0].name] = x
    for node in graph.node:
        inputs = [values.get(name) for name in node.input]
        values[node.output[0]] = compute(node.op_type, inputs, attributes(node))
    for output in graph.output:
        y = values[output.name]
        values[output.name] = y.codes.astype(np.float32) * np.float32(y.scales[0])
    return values
