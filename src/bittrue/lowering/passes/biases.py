"""Biases as sums of their own, for a compiler whose kernel for weights in blocks takes none."""

from dataclasses import replace

import torch

from bittrue.ir import ops
from bittrue.ir.program import Program, Stage
from bittrue.ir.types import Grid, grid_of
from bittrue.ir.values import Value
from bittrue.numerics.formats import UNBOUNDED, Format
from bittrue.numerics.levels import fit
from bittrue.targets.arithmetic import ARITHMETIC, Arithmetic


def biases_apart(program: Program) -> Program:
    """The product is rounded, and so is a stage of its own, which `verify` can compare."""
    arithmetic = ARITHMETIC[program.arithmetic]
    stages = (part for stage in program.stages for part in _split(stage, arithmetic))
    return replace(program, stages=tuple(stages))


def _split(stage: Stage, arithmetic: Arithmetic) -> list[Stage]:
    *before, op = stage.ops
    if not (isinstance(op, ops.Linear) and op.weight.blocks and op.output.type):
        return [stage]
    if op.bias is None or not op.bias.any():
        return [replace(stage, ops=(*before, replace(op, bias=None)))]
    out, (least, most) = op.output.grid, map(float, op.real_bias.aminmax())
    fmt = Format(max(out.storage_bits, op.inputs[0].grid.storage_bits), rounding=out.rounding)

    def covering(low: float, high: float) -> Grid:
        scale, first, last = map(float, fit(torch.tensor(low), torch.tensor(high), fmt))
        return grid_of(arithmetic.usable_scale(scale), first, last, fmt)

    own, name = covering(least, most), f"{stage.name}.product"
    bias = Value.constant(f"{stage.name}.bias", own.quantize(op.real_bias), own)
    grid = covering(out.low * out.scale - most, out.high * out.scale - least)
    sums = replace(op.output, name=f"{name}/codes", type=grid)
    product = replace(
        op, aten=replace(op.call, name=name), output=sums, bias=None, bounds=UNBOUNDED
    )
    args = {"self": sums, "other": bias, "alpha": 1}
    call = replace(op.call, op="add", overload="Tensor", args=args)
    add = ops.Add(inputs=(sums, bias), output=op.output, aten=call, bounds=op.bounds, scalar=None)
    return [Stage(name, (*before, product), stage.operands), Stage(stage.name, (add,), (sums,))]
