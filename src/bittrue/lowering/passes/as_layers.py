"""Layers with weights in place of operations that a runtime lacks, or rounds coarsely."""

from dataclasses import replace
from functools import partial

import torch

from bittrue.ir import ops
from bittrue.ir.program import Program
from bittrue.ir.types import QType, Weight
from bittrue.lowering.passes.kernels import as_convolution

_PEAK = 127


def averages_as_layers(program: Program) -> Program:
    """LiteRT's own average has one grid for its input and its result."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if isinstance(op, ops.AveragePool) and op.window.is_even:
            return [as_convolution(op, program.device)]
        return [op]

    return program.rewritten(rewrite)


def hardsigmoid_as_layer(program: Program) -> Program:
    def rewrite(op: ops.Op) -> list[ops.Op]:
        channels = op.output.sizes[1:2]
        if not (isinstance(op, ops.Table) and op.call.op == "hardsigmoid") or not channels:
            return [op]
        if not isinstance(count := channels[0], int):
            return [op]
        grid, filled = op.output.grid, partial(torch.full, device=program.device)
        kind = QType(filled((1,), 1 / (6 * _PEAK)), 0, -_PEAK, _PEAK, signed=True)
        held = grid.within((0, 1))
        layer = ops.ChannelScale(
            inputs=op.inputs,
            output=replace(op.output, type=held),
            aten=op.aten,
            weight=Weight(f"{op.call.name}/slope", filled((count, 1), _PEAK).char(), kind),
            bias=filled((count,), min(round(3 * _PEAK / op.inputs[0].grid.scale), 2**30)).int(),
            bias_shift=None,
        )
        return [layer]

    return program.rewritten(rewrite)
