"""Turning a quantized graph into a float one, whose values remember their scales."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor, replace_all_uses_with

GRID = "grid"  # in a value's `meta`: the bits, the scales, and the offset of the lowest code
Values = list[ir.Value | None]
_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_MOVES = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather"}
_MOVES |= {"MaxPool", "Identity", "Resize", "DepthToSpace", "SpaceToDepth"}
_MAY_BE_CLAMPED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization"}
_UNARY = "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"
# By kind: the float operator, where each operand's codes are, the result's scale, and the bias.
_KERNELS: dict[str, tuple[str, tuple[int, ...], int, int | None]] = {
    "QLinearConv": ("Conv", (0, 3), 6, 8),
    "QGemm": ("Gemm", (0, 3), 7, 6),
    **{f"QLinear{kind}": (kind, (0, 3), 6, None) for kind in ("MatMul", "Add", "Mul")},
    **{f"QLinear{kind}": (kind, (0,), 3, None) for kind in _UNARY},
}


def dequantize(graph: ir.Graph) -> None:
    """What has none of the usual forms is left, for the check of the operators to name."""
    for node in list(graph):
        if node.op_type in _KERNELS or node.op_type == "QLinearConcat":
            _between_q_and_dq(node)
        elif node.op_type in ("MatMulInteger", "ConvInteger"):
            _without_dynamic_scales(node)
    quantizers = [node for node in graph if node.op_type == _Q and _is_undone(node.outputs[0])]
    for node in [node for node in graph if node.op_type == _DQ]:
        _strip_dq(node, quantizers)
    for node in quantizers:
        _strip_q(node)


def _array(value: ir.Value | None) -> Any:
    tensor = None if value is None else get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _constant(near: ir.Node, array: np.ndarray) -> ir.Value:
    return _before(near, "Constant", [], value=ir.tensor(array))


def _before(
    near: ir.Node, kind: str, inputs: Values, name: str = "", **attributes: Any
) -> ir.Value:
    near.prepend(node := ir.node(kind, inputs, attributes, name=name or None))
    return node.outputs[0]


def _replace(node: ir.Node, value: ir.Value) -> None:
    old, graph = node.outputs[0], node.graph
    assert graph is not None
    if old.is_graph_output():
        value = _before(node, "Identity", [value])
        old.name, value.name = "", old.name
    replace_all_uses_with(old, value, replace_graph_outputs=True)
    graph.remove(node, safe=True)


def _between_q_and_dq(node: ir.Node) -> None:
    """An integer kernel, as the float operator that it stands for."""
    inputs, attributes = [*node.inputs, None, None, None], dict(node.attributes)
    joined = "Concat", tuple(range(2, len(node.inputs), 3)), 0, None
    kind, operands, result, bias = _KERNELS.get(node.op_type, joined)
    if node.attributes.get_int("channels_last"):
        return
    is_transposed = kind == "Conv" or node.attributes.get_int("transB")
    read: Values = [
        _before(node, _DQ, inputs[at : at + 3], axis=0 if is_transposed else -1) for at in operands
    ]
    if bias and inputs[bias] is not None:
        scales = [_array(inputs[at + 1]) for at in operands]
        if any(scale is None for scale in scales):
            return
        read.append(
            _before(node, _DQ, [inputs[bias], _constant(node, np.multiply(*scales))], axis=0)
        )
    own = {k: v for k, v in attributes.items() if k not in ("channels_last", "opset")}
    y = _before(node, kind, read, f"{node.name or kind}".removesuffix("_quant"), **own)
    _replace(node, _before(node, _Q, [y, *inputs[result : result + 2]]) if inputs[result] else y)


def _without_dynamic_scales(node: ir.Node) -> None:
    """DynamicQuantizeLinear, the integer product, a Cast, and a Mul by the two scales' product."""
    codes, weight, _, zero = [*node.inputs, None, None][:4]
    source, chain = codes and codes.producer(), [node]
    while len(chain) < 3 and len(readers := chain[-1].outputs[0].consumers()) == 1:
        chain.append(readers[0])
    if [n.op_type for n in chain[1:]] != ["Cast", "Mul"] or not source:
        return
    makers = (x.producer() for x in chain[2].inputs if x)
    product = next((n for n in makers if n and n.op_type == "Mul"), None)
    if source.op_type != "DynamicQuantizeLinear" or not product:
        return
    if len(scales := [x for x in product.inputs if x is not source.outputs[1]]) == 1:
        kind, last = node.op_type.removesuffix("Integer"), chain[2]
        real = _before(last, _DQ, [weight, scales[0], zero], axis=0 if kind == "Conv" else -1)
        name = f"{node.name or kind}".removesuffix("_quant")
        _replace(last, _before(last, kind, [source.inputs[0], real], name, **node.attributes))


def _is_undone(codes: ir.Value) -> bool:
    """Whether they are only moved about until they are dequantized, or returned."""
    return all(
        not slot
        and (node.op_type == _DQ or (node.op_type in _MOVES and all(map(_is_undone, node.outputs))))
        for node, slot in codes.uses()
        if node.op_type != "Shape"
    )


def _grid(node: ir.Node, kind: ir.DataType) -> tuple[int, tuple[float, ...], int] | None:
    scale, zero = (_array(x) for x in [*node.inputs, None][1:3])
    zeros = {0} if zero is None else set(np.ravel(zero).astype(int).tolist())
    if scale is None or scale.ndim > 1 or len(zeros) > 1 or not kind.is_integer():
        return None
    return kind.bitwidth, tuple(np.ravel(scale).tolist()), int(kind.min) - zeros.pop()


def _real(node: ir.Node, codes: np.ndarray) -> np.ndarray:
    scale, zero = (_array(x) for x in [*node.inputs, None][1:3])
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)

    def spread(x: np.ndarray) -> np.ndarray:
        if block:
            return x.repeat(block, axis).take(range(codes.shape[axis]), axis)
        return (
            x.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim)) if x.size > 1 else x.flat[0]
        )

    centred = codes.astype(np.float64) - (0 if zero is None else spread(zero.astype(np.float64)))
    return np.asarray(centred.astype(np.float32) * spread(scale), scale.dtype)


def _strip_dq(node: ir.Node, quantizers: list[ir.Node]) -> None:
    codes, reader = node.inputs[0], node
    while codes and (maker := codes.producer()) and maker.op_type in _MOVES:
        codes, reader = maker.inputs[0], maker
    given, scale = node.inputs[0], _array(node.inputs[1])
    assert codes and given
    if scale is None or (reader is not node and scale.size > 1):
        return
    if GRID not in codes.meta and (stored := get_const_tensor(codes)) is not None:
        real = _constant(reader, _real(node, stored.numpy()))
        real.meta[GRID] = _grid(node, stored.dtype)
        real.meta["axis"] = node.attributes.get_int("axis", 1) if scale.size > 1 else None
        reader.replace_input_with(0, real)
    elif codes.is_graph_input() and GRID not in codes.meta and codes.dtype and _is_undone(codes):
        codes.meta[GRID] = _grid(node, codes.dtype)
        codes.dtype = ir.DataType.FLOAT
    elif codes.producer() not in quantizers and GRID not in codes.meta:
        return
    _replace(node, node.inputs[0])  # type: ignore[arg-type]


def _strip_q(node: ir.Node) -> None:
    x, _, zero = [*node.inputs, None][:3]
    assert x is not None
    stored = get_const_tensor(zero) if zero else None
    usual = ir.DataType(node.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)
    grid = _grid(node, kind := stored.dtype if stored is not None else usual)
    if (weight := _array(x)) is not None and kind.is_integer():  # as training has left it
        unit = _real(node, np.ones_like(weight)) - (origin := _real(node, np.zeros_like(weight)))
        codes = np.clip(np.round(weight / unit) + np.round(-origin / unit), kind.min, kind.max)
        x = _constant(node, _real(node, codes))
        x.meta["axis"] = node.attributes.get_int("axis", 1) if grid and grid[1][1:] else None
    elif grid and len(grid[1]) > 1:
        grid = None
    elif grid and not grid[2] and (maker := x.producer()) and maker.op_type in _MAY_BE_CLAMPED:
        # A quantizer leaves a ReLU to the range of the result.
        is_six = abs(2 ** grid[0] - 1 - 6 / grid[1][0]) < 0.5
        limits = [_constant(node, np.array(n, np.float32)) for n in (0, 6) * is_six]
        name = f"{maker.name or maker.op_type}_relu"
        x = _before(node, "Clip" if is_six else "Relu", [x, *limits], name)
    x.meta.setdefault(GRID, grid)
    _replace(node, x)
