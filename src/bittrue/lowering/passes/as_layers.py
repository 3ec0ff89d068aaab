"""Layers with weights in place of operations that a runtime lacks, or rounds coarsely."""

from dataclasses import replace

import torch

from bittrue.ir import ops
from bittrue.ir.program import Program
from bittrue.ir.types import QType, Weight
from bittrue.lowering.passes.kernels import as_convolution

_PEAK = 127


def averages_as_layers(program: Program) -> Program:
    """LiteRT's own average has one grid for its input and its result."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        return [as_convolution(op) if isinstance(op, ops.AveragePool) and op.window.is_even else op]

    return program.rewritten(rewrite)


def hardsigmoid_as_layer(program: Program) -> Program:
    def rewrite(op: ops.Op) -> list[ops.Op]:
        channels = op.output.sizes[1:2]
        if not (isinstance(op, ops.Table) and op.call.op == "hardsigmoid") or not channels:
            return [op]
        if not isinstance(count := channels[0], int):
            return [op]
        grid = op.output.grid
        kind = QType(torch.tensor([1 / (6 * _PEAK)]), 0, -_PEAK, _PEAK, signed=True)
        held = grid.within((0, 1))
        layer = ops.ChannelScale(
            inputs=op.inputs,
            output=replace(op.output, type=held),
            aten=op.aten,
            weight=Weight(f"{op.call.name}/slope", torch.full((count, 1), _PEAK).char(), kind),
            bias=torch.full((count,), min(round(3 * _PEAK / op.inputs[0].grid.scale), 2**30)).int(),
            bias_shift=None,
        )
        return [layer]

    return program.rewritten(rewrite)
