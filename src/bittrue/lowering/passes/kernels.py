"""Equal convolutions in place of those layers that the HTP or its emulator gets wrong."""

import math
from dataclasses import replace

import torch

from bittrue.ir import ops
from bittrue.ir.composites import OWN_RSQRT, RSQRT
from bittrue.ir.geometry import Convolution, padded, spans, undilated
from bittrue.ir.program import Program
from bittrue.ir.types import QType, Weight
from bittrue.targets.arithmetic.hexagon import pools_by_convolution


def undilate(program: Program) -> Program:
    """It refuses most depthwise layers with both stride and dilation, and misrounds others."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.Conv) or 1 in (
            max(op.geometry.dilations),
            max(op.geometry.strides),
        ):
            return [op]
        codes, dilations = op.weight.codes, op.geometry.dilations
        codes = undilated(codes, dilations, spans(codes.shape[2:], dilations))
        geometry = replace(op.geometry, dilations=[1] * len(dilations))
        return [replace(op, weight=replace(op.weight, codes=codes), geometry=geometry)]

    return program.rewritten(rewrite)


def reach_every_output(program: Program) -> Program:
    """It gets a transposed convolution's outputs wrong where no tap reaches, so zeros do."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.ConvTranspose) or max(op.geometry.dilations) > 1:
            return [op]
        extra, none = op.geometry.output_padding, [0] * len(op.geometry.strides)
        if all(more <= pad for more, pad in zip(extra, op.geometry.after, strict=True)):
            return [op]
        weight = replace(op.weight, codes=padded(op.weight.codes, none, extra))
        return [replace(op, weight=weight, geometry=replace(op.geometry, output_padding=none))]

    return program.rewritten(rewrite)


def pool_as_conv(program: Program) -> Program:
    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.AveragePool) or not (window := op.window).is_even:
            return [op]
        wanted = pools_by_convolution(window.kernel, window.strides, window.has_padding)
        return [as_convolution(op, program.device) if wanted else op]

    return program.rewritten(rewrite)


def as_convolution(op: ops.AveragePool, device: torch.device) -> ops.Conv:
    """For windows that all have one divisor."""
    window, channels, dims = op.window, op.output.example[1], len(op.window.kernel)
    scale = torch.tensor([1 / math.prod(window.kernel)], device=device)
    kind = QType(scale, 0, -128, 127, signed=True)
    ones = torch.ones(channels, 1, *window.kernel, dtype=torch.int8, device=device)
    pads = list(
        map(sum, zip(window.before + window.after, window.outer or [0] * 2 * dims, strict=True))
    )
    return ops.Conv(
        **{key: getattr(op, key) for key in ("inputs", "output", "activation", "bounds")},
        weight=Weight(f"{op.call.name}/ones", ones, kind),
        bias=None,
        bias_shift=None,
        geometry=Convolution(
            window.strides, [1] * dims, pads[:dims], pads[dims:], channels, [0] * dims
        ),
    )


def own_roots(program: Program) -> Program:
    """A norm takes the device's own inverse root, since a table of 16 bits would fill 128 kB."""

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.Table) or op.call.op != RSQRT or op.output.grid.bits <= 8:
            return [op]
        return [replace(op, aten=replace(op.call, op=OWN_RSQRT))]

    return program.rewritten(rewrite)
