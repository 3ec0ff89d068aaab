"""Integer or channels-last inputs and outputs, around a graph that is written already."""

import onnx_ir as ir

from bittrue.backends.onnx.dialect import Dialect
from bittrue.ir.ends import Ends
from bittrue.ir.layout import NCHW, NHWC
from bittrue.ir.types import Grid


def with_ends(
    e: Dialect, ends: Ends, inputs: list[ir.Value], outputs: list[ir.Value]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """The graph's new inputs and outputs, which take the names of the old."""
    body, e.nodes = e.nodes, []
    sources = [_input(e, *each) for each in zip(inputs, ends.inputs, ends.turned[0], strict=True)]
    e.nodes += body
    return sources, [
        _output(e, y, e.values[x] if x.type else None, x.type, last)
        for y, x, last in zip(outputs, ends.returned, ends.turned[1], strict=True)
    ]


def _like(old: ir.Value, new: ir.Value, grid: Grid | None, last: bool) -> ir.Value:
    assert old.shape is not None
    new.name, old.name = old.name, f"{old.name}/own"
    new.type = ir.TensorType(ir.DataType.from_numpy(grid.dtype)) if grid else old.type
    new.shape = ir.Shape([old.shape[axis] for axis in NHWC]) if last else old.shape
    return new


def _input(e: Dialect, old: ir.Value, grid: Grid | None, last: bool) -> ir.Value:
    if not (last or grid):
        return old
    e.scope = f"{old.name}/given"
    x = new = _like(old, ir.Value(), grid, last)
    x = e.op("Transpose", x, perm=NCHW) if last else x
    for node in old.consumers() if grid else ():
        if node.op_type == "QuantizeLinear":
            codes, same = node.outputs[0], e.op("Identity", x)
            codes.replace_all_uses_with(same)
            codes.name, same.name = same.name, codes.name
    old.replace_all_uses_with(e.dequantize(x, grid) if grid else x)  # for what reads only its size
    return new


def _output(
    e: Dialect, old: ir.Value, codes: ir.Value | None, grid: Grid | None, last: bool
) -> ir.Value:
    if not (last or grid):
        return old
    e.scope, y = f"{old.name}/returned", old if codes is None else codes
    return _like(old, e.op("Transpose", y, perm=NHWC) if last else e.op("Identity", y), grid, last)
