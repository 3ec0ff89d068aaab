"""Opset 21's nodes, for a compiler that reads an older one."""

import math
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

OPSET = 21
IR_VERSIONS = {17: 8, 18: 8, 19: 9, 20: 9, 21: 10, 23: 11}
RMS_NORM_FROM = 23
EXPANDED_BEFORE = {"Gelu": 20, "Mish": 18}
_GRID_SAMPLE_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def adapt(node: ir.Node, opset: int) -> None:
    """What has no older form is left for the checker to name."""
    if opset >= OPSET or not onnx.defs.has(node.op_type, opset):
        return
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, OPSET))
    attributes, axes = node.attributes, node.inputs[-1] if len(node.inputs) > 1 else None
    if "axes" in old.attributes and "Reduce" in node.op_type and axes and axes.const_value:
        node.resize_inputs(1)
        if listed := axes.const_value.numpy().flatten().tolist():
            attributes.add(ir.AttrInt64s("axes", listed))
    if node.op_type == "GridSample" and opset < 20 and (mode := attributes.get_string("mode")):
        attributes.add(ir.AttrString("mode", _GRID_SAMPLE_MODES.get(mode, mode)))
    for name in [name for name in attributes if name not in old.attributes]:
        default = new.attributes[name].default_value
        is_default = (
            default.type and ir.serde.deserialize_attribute(default).value == attributes[name].value
        )
        if name == "num_outputs" or is_default:
            del attributes[name]


def expanded(
    kind: str, x: ir.Value, attributes: dict[str, Any], op: Callable, number: Callable
) -> ir.Value:
    """`op` adds a node, and `number` a float constant."""
    if kind == "Mish":
        return op("Mul", x, op("Tanh", op("Softplus", x)))
    if getattr(form := attributes.get("approximate"), "value", form) == "tanh":
        cubic = op("Mul", op("Pow", x, number(3)), number(0.044715))
        gate = op("Tanh", op("Mul", op("Add", x, cubic), number(math.sqrt(2 / math.pi))))
    else:
        gate = op("Erf", op("Div", x, number(math.sqrt(2))))
    return op("Mul", op("Mul", x, op("Add", gate, number(1))), number(0.5))
