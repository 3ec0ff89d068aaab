"""For devices whose operations have one width throughout: converting 8-bit tensors to 16 bits."""

import math
from dataclasses import replace

from bittrue.ir import ops
from bittrue.ir.composites import SOFTMAX
from bittrue.ir.program import Program
from bittrue.ir.values import Value
from bittrue.targets.arithmetic import ARITHMETIC


def _wide(x: Value, name: str, program: Program) -> Value:
    if x.type is None or x.type.bits > 8:
        return x
    return replace(x, name=name, type=ARITHMETIC[program.arithmetic].widened(x.type))


def _widened(op: ops.Op, program: Program) -> list[ops.Op]:
    arithmetic = ARITHMETIC[program.arithmetic]
    narrow = isinstance(op, ops.MatMul) and arithmetic.narrow_factors
    kept = {x for x in op.inputs[1:] if narrow and x.grid.bits <= 8} - set(op.inputs[:1])
    widths = {x.type.storage_bits for x in (*op.inputs, op.output) if x.type and x not in kept}
    if isinstance(op, ops.Softmax) and op.call.op == SOFTMAX and arithmetic.widens_softmax:
        widths.add(16)
    if len(widths) < 2 or op.output.type is None or isinstance(op, ops.Convert):
        return [op]
    layer = op.call.name if op.aten else op.output.name.removesuffix("/codes")
    wide = {
        x: x if x in kept else _wide(x, f"{layer}/wide{i}", program)
        for i, x in enumerate(dict.fromkeys(op.inputs))
    }
    result = _wide(op.output, f"{layer}/wide", program)
    new = replace(op.reading(*(wide[x] for x in op.inputs)), output=result)
    if isinstance(new, ops.Weighted) and new.bias is not None and op.inputs[0].grid.bits <= 8:
        new = replace(
            new, bias=new.bias * round(op.inputs[0].grid.scale / new.inputs[0].grid.scale)
        )
    before = [ops.Convert(inputs=(x,), output=y) for x, y in wide.items() if x is not y]
    after = [ops.Convert(inputs=(result,), output=op.output)] * (result is not op.output)
    return [*before, new, *after]


def widen(program: Program) -> Program:
    return program.rewritten(lambda op: _widened(op, program))


def widen_layers(program: Program) -> Program:
    """Only layers with weights, and means."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        plain = not (op.in_float or op.activation)
        return _widened(op, program) if plain and isinstance(op, ops.Weighted | ops.Mean) else [op]

    return program.rewritten(rewrite)


def widen_large_outputs(program: Program) -> Program:
    """From 8 bits, the emulator dequantizes a large output with long rows up to a step wrong."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not (isinstance(op, ops.Dequantize) and op.output in program.outputs.values()):
            return [op]
        (x,), shape = op.inputs, op.output.example
        if x.grid.bits > 8 or not shape or shape[-1] <= 200 or math.prod(shape) <= 2048:
            return [op]
        wide = _wide(x, f"{op.output.name}/wide", program)
        return [ops.Convert(inputs=(x,), output=wide), op.reading(wide)]

    return program.rewritten(rewrite)
