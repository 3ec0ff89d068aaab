"""One kernel for the linear layers that read one tensor, such as queries, keys and values."""

from collections import defaultdict
from dataclasses import replace

import torch

from bittrue.ir import ops
from bittrue.ir.program import Program, Stage
from bittrue.ir.types import Weight
from bittrue.ir.values import Value


def merge_layers(program: Program) -> Program:
    """No code changes, with an arithmetic that multiplies each sum by a float32 ratio of scales."""
    groups: dict[object, list[ops.Linear]] = defaultdict(list)
    for stage in program.stages:
        op = stage.ops[0]
        if len(stage.ops) == 1 and isinstance(op, ops.Linear) and _is_plain(op):
            kinds = replace(op.output.grid, scale=1.0), op.weight.type.low
            groups[op.inputs, kinds].append(op)
    merged: dict[ops.Op, Stage] = {}
    pieces: dict[ops.Op, ops.Op] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        layer, widths = _merged(group), tuple(len(op.weight.codes) for op in group)
        merged[group[0]] = Stage(f"{group[0].call.name}/merged", (layer,))
        pieces |= {op: _piece(op, layer.output, widths, i) for i, op in enumerate(group)}
    stages = []
    for stage in program.stages:
        stages += [merged[op] for op in stage.ops if op in merged]
        stages.append(replace(stage, ops=tuple(pieces.get(op, op) for op in stage.ops)))
    return replace(program, stages=tuple(stages))


def _is_plain(op: ops.Linear) -> bool:
    exceptions = op.in_float or op.activation or any(limit is not None for limit in op.limits)
    narrow = op.output.type is not None and op.output.grid.bits <= 8
    return not exceptions and narrow and op.weight.type.block == (1,) and not op.weight.blocks


def _merged(group: list[ops.Linear]) -> ops.Linear:
    """Each result has a scale of its own, so the ratios stand in for the weights' scales."""
    first, (x,) = group[0], group[0].inputs
    ratios = [op.unit / torch.full_like(op.unit, op.output.grid.scale) for op in group]
    kind = replace(first.weight.type, scale=torch.cat(ratios))
    codes = torch.cat([op.weight.codes for op in group])
    name, grid = f"{first.call.name}/merged", replace(first.output.grid, scale=1.0)
    return replace(
        first.reading(replace(x, type=replace(x.grid, scale=1.0))),
        aten=first.call.with_last_axis(len(codes)),
        output=first.output.with_last_axis(len(codes), name=f"{name}/codes", type=grid),
        weight=Weight(f"{name}.weight", codes, kind),
        bias=torch.cat([op.bias for op in group if op.bias is not None]),
    )


def _piece(op: ops.Linear, whole: Value, widths: tuple[int, ...], index: int) -> ops.Piece:
    ends = {"start": sum(widths[:index]), "end": sum(widths[: index + 1])}
    args = {"self": whole, "dim": -1, **ends, "step": 1}
    call = replace(op.call, op="slice", overload="Tensor", args=args)
    return ops.Piece(widths, index, inputs=(whole,), output=op.output, aten=call)
