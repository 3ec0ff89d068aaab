"""The constraints that TI and AMD document, checked on a file. It shares no code with bittrue."""

import math
from fractions import Fraction

import numpy as np
import onnx
from integer_reference import attributes

FUSED = ("Relu", "Clip", "LeakyRelu")
LAYERS = ("Conv", "ConvTranspose", "Gemm")
POOL_MULTIPLIERS = {4: Fraction(1, 4), 9: Fraction(7, 64), 16: Fraction(1, 16)}
POOL_MULTIPLIERS |= {2: Fraction(1, 2), 8: Fraction(1, 8)}
POOL_MULTIPLIERS |= {25: Fraction(10, 256), 49: Fraction(21, 1024), 64: Fraction(1, 64)}


class File:
    def __init__(self, path):
        self.model = onnx.load(path)
        graph = self.model.graph
        self.constants = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
        self.maker = {name: node for node in graph.node for name in node.output}
        values = *graph.input, *graph.value_info, *graph.output
        self.shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}
        self.quantizers = [node for node in graph.node if "uantizeLinear" in node.op_type]
        self.operators = [node for node in graph.node if node not in self.quantizers]

    def readers(self, node):
        return [other for other in self.model.graph.node if node.output[0] in other.input]

    def scale(self, node):
        return self.constants[node.input[1]]

    def zero(self, node):
        return self.constants[node.input[2]]

    def position(self, node):
        mantissa, exponent = math.frexp(float(self.scale(node)))
        assert mantissa == 0.5, f"{node.name} has no power-of-two scale"
        return 1 - exponent

    def before(self, node):
        """The DequantizeLinear nodes that it reads."""
        makers = [self.maker[name] for name in node.input if name in self.maker]
        return [maker for maker in makers if maker.op_type == "DequantizeLinear"]

    def after(self, node):
        """The QuantizeLinear that ends it, past a fused activation or a correcting factor."""
        (reader,) = self.readers(node)
        if reader.op_type == "QuantizeLinear":
            return reader
        assert reader.op_type in FUSED or reader.input[1] in self.constants, reader.name
        return self.after(reader)

    def check_common(self):
        assert self.model.opset_import[0].version <= 17 and self.model.ir_version <= 9
        onnx.checker.check_model(self.model, full_check=True)
        for name in self.maker:
            assert name in self.shapes and all(self.shapes[name]), f"{name} has no static shape"
        for node in self.operators:
            assert node.op_type not in ("Shape", "Sum", "Cast", "Min", "Max", "Identity")
            assert self.after(node)
            if node.op_type in LAYERS:
                _, weight, bias = self.before(node)
                assert self.constants[weight.input[0]].dtype == np.int8
                assert not self.zero(weight).any() and not self.zero(bias).any()
            if node.op_type == "Reshape":
                assert node.input[1] in self.constants


def check_tidl(path, symmetric):
    file = File(path)
    file.check_common()
    for node in file.quantizers:
        if symmetric or node.input[0] not in file.constants:
            assert file.scale(node).size == 1
        if symmetric:
            assert file.position(node) is not None and file.zero(node) == 0
    (first,) = (n for n in file.quantizers if n.input[0] == file.model.graph.input[0].name)
    assert file.zero(first) == 0
    for node in file.operators:
        a, kind, sources = attributes(node), node.op_type, file.before(node)
        if sources and kind not in ("Conv", "Gemm", "Add", "Concat", "Reshape", "Softmax"):
            assert not any(file.zero(n).any() for n in [*sources, file.after(node)]), node.name
        if kind in LAYERS:
            x, weight, bias = sources
            assert file.constants[bias.input[0]].dtype == np.int32
            assert np.array_equal(file.scale(bias), file.scale(x) * file.scale(weight))
            assert kind != "ConvTranspose" or file.scale(weight).size == 1
        if kind == "Conv" and a["group"] > 1:
            assert a["kernel_shape"] in ([3, 3], [5, 5], [7, 7])
        if kind == "Clip":
            assert file.constants[node.input[1]] <= 0 < file.constants[node.input[2]]


def check_dpu(path):
    file = File(path)
    file.check_common()
    for node in file.quantizers:
        assert file.zero(node).dtype == np.int8 and file.zero(node) == 0
        assert file.position(node) <= 12
    for node in file.operators:
        kind, inputs = node.op_type, [file.position(n) for n in file.before(node)]
        out = file.position(file.after(node))
        if kind in LAYERS:
            cut, shift = inputs[0] + inputs[1] - out, inputs[0] + inputs[1] - inputs[2]
            assert 0 <= cut <= 16 and 0 <= shift <= 15, (node.name, cut, shift)
        elif kind == "Add":
            assert max(inputs) - min(inputs) <= 7 and -7 <= min(inputs) - out <= 15, node.name
        elif kind == "Mul" and len(inputs) == 2:
            assert 0 <= sum(inputs) - out <= 15, node.name
        elif kind == "HardSigmoid":
            assert 0 <= inputs[0] <= 15 and out >= 7 and 0 <= 14 + inputs[0] - out <= 31
            assert float(file.constants[file.readers(node)[0].input[1]]) == 6 * 2731 / 16384
        elif kind == "LeakyRelu":
            assert attributes(node)["alpha"] == 26 / 256
        elif kind == "Clip":
            assert [file.constants[name] for name in node.input[1:]] == [0, 6]
        elif kind.endswith("Pool") or kind in ("Concat", "Pad", "Slice"):
            assert set(inputs) == {out}, node.name
        if kind.endswith("AveragePool"):
            area = math.prod(attributes(node).get("kernel_shape", file.shapes[node.input[0]][2:]))
            (reader,) = file.readers(node)
            factor = float(file.constants[reader.input[1]]) if reader.op_type == "Mul" else 1
            assert factor == POOL_MULTIPLIERS[area] * area
