"""One kernel for the linear layers that read one tensor, such as queries, keys and values."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import torch

from bittrue.ir import ops
from bittrue.ir.program import Program, Stage
from bittrue.ir.types import Weight
from bittrue.ir.values import Value


def merge_layers(program: Program) -> Program:
    """No code changes, with an arithmetic that multiplies each sum by a float32 ratio of scales."""
    uses = Counter(weight.name for op in program if (weight := getattr(op, "weight", None)))
    groups: dict[object, list[Any]] = defaultdict(list)
    for op in (stage.ops[0] for stage in program.stages if len(stage.ops) == 1):
        if isinstance(op, ops.Linear) and _is_plain(op):
            groups[op.inputs, replace(op.output.grid, scale=1.0), op.weight.type.low].append(op)
        elif isinstance(op, ops.TokenLinear) and op.weight.type.block and uses[op.weight.name] == 1:
            groups[op.inputs, _token_kind(op)].append(op)
    merged: dict[ops.Op, Stage] = {}
    pieces: dict[ops.Op, ops.Op] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        layer = (_merged if isinstance(group[0], ops.Linear) else _merged_by_token)(group)
        widths = tuple(len(op.weight.codes) for op in group)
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


def _token_kind(op: ops.TokenLinear) -> tuple[Any, ...]:
    """What must be the same in layers that are to share their input's codes."""
    kinds = (replace(kind, scale=1.0) for kind in (op.weight.type, op.weight.blocks) if kind)  # type: ignore[arg-type]
    factors = op.factors and tuple(torch.cat(op.factors).tolist())
    return *kinds, factors, op.rotation, op.bits


def _merged_by_token(group: list[ops.TokenLinear]) -> ops.TokenLinear:
    first, weights = group[0], [op.weight for op in group]
    name, codes = f"{first.call.name}/merged", torch.cat([w.codes for w in weights])
    kind = replace(first.weight.type, scale=torch.cat([w.scale for w in weights]))
    blocks = first.weight.blocks
    blocks = blocks and replace(blocks, scale=torch.cat([w.block_type.scale for w in weights]))
    offsets = [
        torch.zeros_like(op.weight.scale) if op.offset is None else op.offset for op in group
    ]
    return replace(
        first,
        aten=first.call.with_last_axis(len(codes)),
        output=first.output.with_last_axis(len(codes), name=name),
        weight=Weight(f"{name}.weight", codes, kind, blocks),
        offset=torch.cat(offsets) if any(op.offset is not None for op in group) else None,
    )


def _piece(op: ops.Op, whole: Value, widths: tuple[int, ...], index: int) -> ops.Piece:
    ends = {"start": sum(widths[:index]), "end": sum(widths[: index + 1])}
    args = {"self": whole, "dim": -1, **ends, "step": 1}
    call = replace(op.call, op="slice", overload="Tensor", args=args)
    return ops.Piece(widths, index, inputs=(whole,), output=op.output, aten=call)
