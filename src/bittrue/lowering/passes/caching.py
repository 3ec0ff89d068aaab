"""A cache that holds codes, in place of the float keys and values that they are rounded from."""

from collections import Counter
from dataclasses import replace

import torch

from bittrue.ir import ops
from bittrue.ir.composites import HELD
from bittrue.ir.program import Program, Stage
from bittrue.ir.values import Value


def cache_codes(program: Program) -> Program:
    """Their grids are fixed, so only the new tokens need rounding, and no result changes.

    A cache stays float where attention does not read it as it is.
    """
    makers, returned = {op.output: op for op in program}, set(program.outputs.values())
    reading = (op for op in program if not (op.aten and op.aten.reads_shapes_only))
    readers = Counter(x for op in reading for x in op.inputs)
    every = Counter(x for op in program for x in op.inputs)
    rewrites: dict[ops.Op, list[ops.Op]] = {}
    ends: dict[Value, Value] = {}  # the inputs and outputs that become integers
    stores = []
    for op in (op for op in program if isinstance(op, ops.Quantize)):
        held = _maker(makers, op.inputs[0], HELD)
        if held is None or (joined := _maker(makers, held.inputs[0], "cat")) is None:
            continue
        (past, *new), whole = joined.call.args["tensors"], joined.output
        plain = len(new) == 1 and joined.call.args["dim"] % whole.rank == whole.rank - 2
        alone = readers[past] == every[whole] == every[held.output] == 1
        if not (plain and alone and past in program.inputs and whole in returned):
            continue
        grid, dtype = op.output.grid, getattr(torch, op.output.grid.dtype.name)
        codes = replace(new[0], name=f"{op.output.name}/new", type=grid)
        ends[past] = replace(past, dtype=dtype)
        ends[whole] = replace(whole, dtype=dtype)
        append = ops.Append(inputs=(ends[past], codes), output=op.output)
        rewrites |= {
            joined: [],
            held: [],
            op: [replace(op, inputs=(new[0],), output=codes), append],
        }
        stores.append(Stage(whole.name, (ops.Store(inputs=(op.output,), output=ends[whole]),)))
    stages = program.rewritten(lambda op: rewrites.get(op, [op])).stages
    return replace(
        program,
        inputs=tuple(ends.get(x, x) for x in program.inputs),
        stages=(*(stage for stage in stages if stage.ops), *stores),
        outputs={name: ends.get(y, y) for name, y in program.outputs.items()},
    )


def _maker(makers: dict[Value, ops.Op], x: Value, name: str) -> ops.Op | None:
    op = makers.get(x)
    return op if isinstance(op, ops.FloatOp) and op.call.op == name else None
