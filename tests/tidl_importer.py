"""What TI's importer makes of a file's layers, in plain integers. It uses no bittrue code."""

import math
from fractions import Fraction

import numpy as np
import onnx
from integer_reference import (
    Real,
    attributes,
    compute,
    convolve,
    convolve_transposed,
    scaled,
)
from vendor_rules import LAYERS, File


def multiplier(ratio):
    """The largest shift, up to 40, that keeps m within 255."""
    shift = max(s for s in range(41) if ratio * 2**s <= 255.001)
    return Fraction(round(ratio * 2**shift), 2**shift)


def half_away(x):
    return (np.sign(x) * np.floor(np.abs(x) + 0.5)).astype(np.int64)


def by_range(values):
    """Eight bits within the next power of two: the codes, and their step."""
    step = 2.0 ** math.ceil(math.log2(np.abs(values).max() or 1)) / 128
    return half_away(values / step).clip(-128, 127), step


def narrow_bias(real, unit, signed_input):
    """TDA4VM's bias, in accumulator steps."""
    (codes, step), most = by_range(real), 127 if signed_input else 255
    steps = np.trunc(codes * step / unit)
    if step // unit <= most:
        return steps.astype(np.int64)
    return np.trunc(steps.clip(-(2**15), 2**15 - 1) / most).clip(-128, 127).astype(np.int64) * most


def real_values(x):
    return (x.top / x.bottom).astype(np.float64).astype(np.float32).astype(np.float64)


def layer(file, node, x, w, b, per_channel):
    """The layer's result, and how many of its weights and biases the importer changed."""
    a, out, codes = attributes(node), file.after(node), w.codes
    step, zero = Fraction(float(file.scale(out))), int(file.zero(out))
    unit, scales = float(x.scales[0]), np.array(w.scales, float)
    if per_channel:
        rows = real_values(w).reshape(len(scales), -1)
        scales = np.abs(rows).max(1) / 127
        codes = half_away(rows / scales[:, None]).reshape(codes.shape)
        bias = half_away((b.top / b.bottom).astype(float) / np.array(b.scales, float))
    else:
        signed = file.zero(file.before(node)[0]).dtype == np.int8
        bias = narrow_bias(real_values(b), unit * scales[0], signed)
    changed = int((codes != w.codes).sum() + (bias != b.codes).sum())
    product = {"Conv": convolve, "ConvTranspose": convolve_transposed}.get(node.op_type)
    sums = product(x.codes, codes, a) if product else x.codes @ codes.T
    ratios = [multiplier(unit * scale / float(step)) for scale in scales]
    for ratio, scale in zip(ratios, w.scales, strict=True):
        changed += abs(ratio / (x.scales[0] * scale / step) - 1) > 1e-6
    bias = bias + np.array([math.floor(zero / ratio + Fraction(1, 2)) for ratio in ratios])
    y = scaled(sums + bias.reshape(-1, *[1] * (sums.ndim - 2)), ratios, 1)
    return Real((y.top - zero * y.bottom) * step.numerator, y.bottom * step.denominator), changed


def run(path, x, per_channel):
    """Every tensor of the file by name, and the number of constants that the importer changed."""
    file, changed = File(path), 0
    graph, values = file.model.graph, dict(file.constants)
    values[graph.input[0].name] = x
    for node in graph.node:
        inputs = [values.get(name) for name in node.input]
        if node.op_type in LAYERS:
            values[node.output[0]], count = layer(file, node, *inputs, per_channel)
            changed += count
        else:
            values[node.output[0]] = compute(node.op_type, inputs, attributes(node))
    for output in graph.output:
        y = values[output.name]
        values[output.name] = y.codes.astype(np.float32) * np.float32(y.scales[0])
    return values, changed


def changes_from_clip_form(clip_path, qdq_path):
    """The layers whose weight or bias TIDL derives otherwise than the QDQ form has them."""
    floats, integers, changed = File(clip_path), File(qdq_path), []
    assert not floats.quantizers and onnx.load(clip_path).opset_import[0].version == 17
    for node in (node for node in integers.operators if node.op_type in LAYERS):
        x, w, b = integers.before(node)
        codes, step = by_range(floats.constants[w.input[0]].astype(float))
        unit, signed = step * float(integers.scale(x)), integers.zero(x).dtype == np.int8
        bias = narrow_bias(floats.constants[b.input[0]].astype(float), unit, signed) * unit
        ours = [integers.constants[n.input[0]] * float(integers.scale(n)) for n in (w, b)]
        if not (np.array_equal(codes * step, ours[0]) and np.array_equal(bias, ours[1])):
            changed.append(node.name.partition("/")[0])
    return changed
