"""A cache that holds codes, in place of the float keys and values that they are rounded from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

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
        if held is None or (whole := held.inputs[0]) not in returned:
            continue
        grid, dtype = op.output.grid, getattr(torch, op.output.grid.dtype.name)
        joined, name = _maker(makers, whole, "cat"), whole.name
        past: Any
        new: list[Any]
        past, *new = joined.call.args["tensors"] if joined else [None]
        if not every[whole] == every[held.output] == 1:
            continue
        if joined is None or past not in program.inputs:  # they are those of an encoder's states
            name = f"{name}/stored"
        elif len(new) == readers[past] == 1 and joined.call.args["dim"] in (-2, whole.rank - 2):
            codes = replace(new[0], name=f"{op.output.name}/new", type=grid)
            ends[past] = replace(past, dtype=dtype)
            append = ops.Append(inputs=(ends[past], codes), output=op.output)
            rewrites |= {joined: [], held: []}
            rewrites[op] = [replace(op, inputs=(new[0],), output=codes), append]
        else:
            continue
        ends[whole] = replace(whole, name=name, dtype=dtype)
        stores.append(Stage(name, (ops.Store(inputs=(op.output,), output=ends[whole]),)))
    stages = program.rewritten(lambda op: rewrites.get(op, [op])).stages
    return replace(
        program,
        inputs=tuple(ends.get(x, x) for x in program.inputs),
        stages=(*(stage for stage in stages if stage.ops), *stores),
        outputs={name: ends.get(y, y) for name, y in program.outputs.items()},
    )


def given(program: Program, names: Sequence[str]) -> Program:
    """With these outputs as its last inputs, and without what made them."""
    kept = [program.outputs[name] for name in names]
    stores = {
        op.inputs[0]: op.output for op in program if type(op) is ops.Store and op.output in kept
    }
    stages = [
        Stage(stage.name, (ops.Load(inputs=(stores[y],), output=y),)) if y in stores else stage
        for stage in program.stages
        if (y := stage.output) not in kept
    ]
    return replace(program, inputs=(*program.inputs, *kept), stages=tuple(stages)).pruned()


def _maker(makers: dict[Value, ops.Op], x: Value, name: str) -> ops.Op | None:
    op = makers.get(x)
    return op if isinstance(op, ops.FloatOp) and op.call.op == name else None
