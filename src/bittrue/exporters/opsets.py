"""Rewriting opset 21's nodes for a compiler that reads an older one."""

import math

import numpy as np
import onnx
from onnx import helper

from bittrue.operators.onnx_graph import OnnxGraph

IR_VERSIONS = {17: 8, 18: 8, 19: 9, 20: 9, 21: 10}
_GRID_SAMPLE_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def lowered(nodes: list[onnx.NodeProto], body: OnnxGraph, opset: int) -> list[onnx.NodeProto]:
    """Equal nodes of `opset`. What has no older form is left for the checker to name."""
    outer, body.nodes = body.nodes, []
    for node in nodes:
        body.scope = node.name
        if (node.op_type, opset < 20) == ("Gelu", True) or (node.op_type, opset) == ("Mish", 17):
            _expand(node, body)
            continue
        for attribute in node.attribute:
            if attribute.HasField("g"):
                inner = lowered(list(attribute.g.node), body, opset)
                del attribute.g.node[:]
                attribute.g.node.extend(inner)
            if node.op_type == "GridSample" and opset < 20:
                attribute.s = _GRID_SAMPLE_MODES.get(attribute.s, attribute.s)
        _adapt(node, body, opset)
        body.nodes.append(node)
    result, body.nodes = body.nodes, outer
    return result


def _adapt(node: onnx.NodeProto, body: OnnxGraph, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        return
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, 21))
    if "axes" in old.attributes and node.op_type.startswith("Reduce") and len(node.input) > 1:
        axes = body.initializers.get(node.input[1])
        if axes is not None:
            del node.input[1]
            if axes.size:
                node.attribute.append(helper.make_attribute("axes", axes.flatten().tolist()))
    for attribute in [a for a in node.attribute if a.name not in old.attributes]:
        default = new.attributes[attribute.name].default_value
        value = helper.get_attribute_value(attribute)
        if attribute.name == "num_outputs" or (
            default.type and helper.get_attribute_value(default) == value
        ):
            node.attribute.remove(attribute)


def _expand(node: onnx.NodeProto, body: OnnxGraph) -> None:
    def number(value: float) -> str:
        return body.constant(value, np.float32)

    x = node.input[0]
    if node.op_type == "Mish":
        body.op("Mul", x, body.op("Tanh", body.op("Softplus", x)))
    else:
        if any(attribute.s == b"tanh" for attribute in node.attribute):
            cubic = body.op("Mul", body.op("Pow", x, number(3)), number(0.044715))
            scaled = body.op("Mul", body.op("Add", x, cubic), number(math.sqrt(2 / math.pi)))
            gate = body.op("Tanh", scaled)
        else:
            gate = body.op("Erf", body.op("Div", x, number(math.sqrt(2))))
        body.op("Mul", body.op("Mul", x, body.op("Add", gate, number(1))), number(0.5))
    body.nodes[-1].output[0] = node.output[0]
