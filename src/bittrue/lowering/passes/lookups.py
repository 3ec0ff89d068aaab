"""Embeddings, for a device that only gathers codes."""

from dataclasses import replace

from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.program import Program
from bittrue.ir.types import Grid, QType
from bittrue.ir.values import Value
from bittrue.numerics.levels import as_float32
from bittrue.targets.arithmetic import ARITHMETIC

_LARGEST = 2**15 - 1


def lookups_as_moves(program: Program) -> Program:
    """A row's codes and its scale are both gathered, and then multiplied."""
    usable = ARITHMETIC[program.arithmetic].usable_scale

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.Lookup) or (out := op.output.type) is None:
            return [op]
        codes, scales = op.weight.codes, op.weight.scale.expand(len(op.weight.codes))
        step = usable(as_float32(float(scales.max()) * 2**7 / _LARGEST))
        narrow = QType(2.0**-7, 2**7, -(2**7), 2**7 - 1, signed=False, rounding=out.rounding)
        wide = replace(narrow, scale=step, zero_point=2**15, bits=16).unclamped()
        factors = wide.quantize(scales[:, None] * 2**7)
        moves = [_gathered(op, "rows", codes, narrow), _gathered(op, "scales", factors, wide)]
        parts = tuple(move.output for move in moves)
        args = dict(zip(("self", "other"), parts, strict=True))
        call = replace(op.call, op="mul", overload="Tensor", args=args)
        return [*moves, ops.Mul(inputs=parts, output=op.output, aten=call, scalar=None)]

    return program.rewritten(rewrite)


def _gathered(op: ops.Lookup, label: str, codes: Tensor, grid: Grid) -> ops.Move:
    table, width = Value.constant(f"{op.weight.name}/{label}", codes, grid), codes.shape[1]
    rows = op.output.with_last_axis(width, name=f"{op.call.name}/{label}", type=grid)
    args = {"weight": table, "indices": op.call.args["indices"]}
    return ops.Move(inputs=op.inputs, output=rows, aten=op.call.with_last_axis(width, args=args))
